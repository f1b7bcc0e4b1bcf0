"""Ray workers that are forked from a process that has already imported the large libraries.

The tests start hundreds of workers, and each would spend seconds on these imports. With this
directory on a raylet's `PYTHONPATH`, `sitecustomize.py` hands each of its workers to `server.py`.
The workers are otherwise real, and import raysuite themselves.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.commands import extend_python_path


def is_forking_enabled():
    """A forked process cannot use CUDA, and DeepSpeed selects its device on import."""
    is_supported = sys.platform == "linux" and not torch.cuda.is_available()
    return is_supported and os.environ.get("RAYSUITE_FORK_TEST_WORKERS") != "0"


def build_forking_python_path():
    """Return the `PYTHONPATH` with which a raylet forks its workers, if `is_forking_enabled`."""
    if is_forking_enabled():
        return extend_python_path(Path(__file__).parent)
    return os.environ["PYTHONPATH"]


@contextmanager
def fork_ray_workers():
    """Make each Ray that starts within the context fork its workers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", build_forking_python_path())
        yield
