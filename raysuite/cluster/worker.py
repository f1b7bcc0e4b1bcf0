"""Configure a training worker process and its torch process group."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.devices import select_device
from raysuite.imports import import_without_gc

if TYPE_CHECKING:
    import torch

# Makes torch request transparent huge pages. On a CPU, page faults on newly allocated gradients
# otherwise cost 7% of a step.
WORKER_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1"}


def configure_worker(workers: WorkerGroupSpec, device: "torch.device") -> None:
    """Set the thread count and DeepSpeed's device type. Call it before DeepSpeed is imported."""
    import_without_gc("torch").set_num_threads(workers.cpus_per_worker)
    # DeepSpeed picks its device on import, and would take a GPU that is not this worker's.
    os.environ["DS_ACCELERATOR"] = device.type


def select_backend(device: "torch.device") -> str:
    """Return the name of the `torch.distributed` backend for `device`."""
    return "nccl" if device.type == "cuda" else "gloo"


def init_single_worker(workers: WorkerGroupSpec) -> "torch.device":
    """Make this process a process group of size 1, as Ray Train would, and return its device."""
    os.environ |= WORKER_ENVIRONMENT | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    configure_worker(workers, device := select_device(workers.use_gpu))
    import torch.distributed as dist

    dist.init_process_group(select_backend(device), store=dist.HashStore(), rank=0, world_size=1)
    return device


def broadcast_from_rank_zero[Result](compute: Callable[[], Result]) -> Result:
    """Call `compute` on rank 0 only, and return its result on all ranks. This is a collective.

    Use it for files that rank 0 writes: NFS caches a file's absence on other nodes for up to 60 s.
    """
    import torch.distributed as dist

    results: list[Any] = [compute() if dist.get_rank() == 0 else None]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(results, src=0)
    return results[0]
