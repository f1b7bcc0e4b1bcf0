"""Selection of the torch device. Device-specific code branches on the selected device's `type`."""

import os
import shutil
import subprocess
from typing import TYPE_CHECKING

from raysuite.errors import UserError
from raysuite.imports import import_without_gc

if TYPE_CHECKING:
    import torch

# For tests: workers keep the GPUs that Ray reserved for them, and their tensors stay on the CPU.
LOGICAL_GPUS_VARIABLE = "RAYSUITE_LOGICAL_GPUS"
GPU_REQUIREMENTS = (
    "PyPI's torch needs NVIDIA driver 580 or later and a Turing GPU or later. Install a driver "
    "and a torch build that match the GPU, or set cluster.device=cpu."
)
_DRIVER_QUERY = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
_DRIVER_TIMEOUT_SECONDS = 60


def select_device(use_gpu: bool | None, local_rank: int = 0) -> "torch.device":
    """Return this process's device, and make a GPU the current CUDA device.

    With `use_gpu=None`, a GPU is used if torch can use one. With `use_gpu=True`, a GPU that torch
    cannot use raises `UserError`.
    """
    torch = import_without_gc("torch")
    if use_gpu is False or os.environ.get(LOGICAL_GPUS_VARIABLE):
        return torch.device("cpu")
    if problem := find_gpu_problem():
        if use_gpu:
            raise UserError(f"Cannot run on a GPU: {problem}. {GPU_REQUIREMENTS}")
        return torch.device("cpu")
    # DeepSpeed and NCCL bind the GPU at LOCAL_RANK. Ray's `get_device` sorts GPU ids as text, and
    # so returns a different GPU on a node with more than ten.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def find_gpu_problem() -> str | None:
    """Return the reason why torch cannot use this machine's GPUs, or None. It runs no kernel."""
    torch = import_without_gc("torch")
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} (CUDA {torch.version.cuda}) finds no usable GPU driver"
    # Entries have the form sm_75, sm_90a or compute_120.
    architectures = [name.rpartition("_")[2].rstrip("af") for name in torch.cuda.get_arch_list()]
    min_capability = divmod(min(map(int, architectures)), 10)
    for index in range(torch.cuda.device_count()):
        if (capability := torch.cuda.get_device_capability(index)) < min_capability:
            return (
                f"{torch.cuda.get_device_name(index)} has compute capability "
                f"{capability[0]}.{capability[1]}, and torch {torch.__version__} needs "
                f"{min_capability[0]}.{min_capability[1]}"
            )
    return None


def describe_cpu_fallback() -> str | None:
    """Return a notice if this machine has an NVIDIA GPU that `cluster.device=auto` cannot use."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not shutil.which("nvidia-smi") or not (problem := find_gpu_problem()):
        return None
    return f"Running on the CPU, because {problem}. {GPU_REQUIREMENTS}"


def query_driver() -> tuple[str | None, list[str]]:
    """Return the NVIDIA driver's version and the distinct GPU models. This reserves no GPU."""
    try:
        output = subprocess.check_output(_DRIVER_QUERY, text=True, timeout=_DRIVER_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None, []
    rows = [line.split(", ", 1) for line in output.splitlines() if ", " in line]
    return rows[0][0] if rows else None, sorted({model for _, model in rows})
