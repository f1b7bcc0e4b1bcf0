"""The child process of `doctor`, which isolates crashes from a broken library or GPU driver."""

import json
from importlib import import_module
from typing import Any

from raysuite.devices import describe_cpu_fallback, find_gpu_problem

IMPORTS_MARKER = "raysuite: imports succeeded"
RESULT_MARKER = "raysuite: GPU probe result "
_LIBRARIES = ("torch", "deepspeed", "ray.data", "ray.train.torch", "transformers")


def find_kernel_error(device: str) -> str | None:
    """Run one matrix product on `device`, and return why it failed, or None."""
    import torch

    matrix = torch.arange(64.0).reshape(8, 8)
    try:
        actual = (matrix.to(device) @ matrix.to(device)).cpu()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        return (str(error).strip() or repr(error)).splitlines()[0]
    return None if torch.allclose(actual, matrix @ matrix) else "a matrix product is incorrect"


def probe_gpus() -> dict[str, Any]:
    """Return why torch cannot use the GPUs, or else each GPU's name and test kernel error."""
    import torch

    if problem := find_gpu_problem():
        return {"problem": problem, "has_driver": bool(describe_cpu_fallback()), "gpus": []}
    gpus = [
        {"name": torch.cuda.get_device_name(index), "error": find_kernel_error(f"cuda:{index}")}
        for index in range(torch.cuda.device_count())
    ]
    return {"problem": None, "has_driver": True, "gpus": gpus}


if __name__ == "__main__":
    for library in _LIBRARIES:
        import_module(library)
    print(IMPORTS_MARKER, flush=True)
    print(RESULT_MARKER + json.dumps(probe_gpus()), flush=True)
