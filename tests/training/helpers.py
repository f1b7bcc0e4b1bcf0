"""Helpers that prepare training jobs and run them directly on the training loop."""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from raysuite import JobError
from raysuite.models import classifier, onednn_linear
from raysuite.training.config_resolution import resolve_data_defaults
from raysuite.training.preparation import prepare_training_job
from raysuite.training.request import create_training_request
from tests.devices import capture_by_tracing


def prepare_test_job(settings, splits, directory):
    return prepare_training_job(
        create_training_request(
            resolve_data_defaults(settings, splits), {}, splits, directory, overwrite=False
        )
    )


class SimulatedInterruptionError(Exception):
    pass


class InterruptedStream:
    """Raises at step 7, so that training resumes mid-epoch from the checkpoint of step 4."""

    def __init__(self, stream):
        self.stream, self.epoch_count = stream, 0

    def iter_batches(self, **options):
        self.epoch_count += 1
        if self.epoch_count == 2:
            raise SimulatedInterruptionError
        return self.stream.iter_batches(**options)


class ForbidHostSyncMode(TorchDispatchMode):
    """Fails on the operations that would synchronize the host with a GPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert not re.search("_local_scalar_dense|nonzero|unique|masked_select", operation.name())
        return operation(*arguments, **options or {})


def train_all_jobs(jobs, train, dev, device):
    """Train each job on this worker, and inject the failure that its name specifies."""
    from raysuite.training.cuda_graphs import CAPTURERS
    from raysuite.training.loop import train_model
    from raysuite.training.trainer import Trainer

    def capture(function):
        captured_functions.append(function)
        is_micro_batch = isinstance(function, partial)
        if is_micro_batch and name == "out-of-memory-in-forward" and dist.get_rank() == 0:
            raise torch.OutOfMemoryError
        if is_micro_batch and name == "out-of-memory-in-capture" and dist.get_rank() == 0:
            return function(), None
        return capture_by_tracing(function)

    def train_step_without_sync(*arguments, train_step=Trainer.train_step):
        with ForbidHostSyncMode():
            return train_step(*arguments)

    for name, job in jobs.items():
        if name == "diverging":
            with pytest.raises(JobError, match=r"NaN or infinite( at step \d+)?\. Lower train\.lr"):
                train_model(job, train, dev, device)
            continue
        if name.startswith(("resumed", "rescaled")):
            with pytest.raises(SimulatedInterruptionError), pytest.MonkeyPatch.context() as patch:
                patch.setitem(CAPTURERS, "cpu", lambda: capture_by_tracing)
                train_model(job, InterruptedStream(train), dev, device)
            dist.barrier()  # rank 0 leaves the loop only after its pending write
            assert job.directory.load_state().step == (6 if name == "rescaled-by-time" else 4)
            if name.startswith("rescaled"):
                continue
        with pytest.MonkeyPatch.context() as patch:
            captured_functions = []
            patch.setitem(CAPTURERS, "cpu", lambda: capture)
            if name == "bfloat16-zero0":  # the default on a GPU
                patch.setattr(Trainer, "train_step", train_step_without_sync)
            if name.startswith("onednn") and torch.backends.mkldnn.is_available():
                patch.setattr(classifier, "is_onednn_faster", lambda: True)
                patch.setattr(onednn_linear, "_MIN_MULTIPLICATION_COUNT", 0)
                patch.setattr(onednn_linear, "_MIN_ROW_COUNT", 8)
            train_model(job, train, dev, device)
        assert bool(captured_functions) == bool(job.settings.speed.cuda_graphs)


def load_best_weights(job):
    """Return the job's best weights under the keys of `Classifier.state_dict`."""
    best_directory = job.directory.get_best_weights_path(job.directory.load_state().best_step)
    paths = {
        "head": best_directory / "head.safetensors",
        "encoder": best_directory / "model.safetensors",
    }
    return {
        f"{component}.{name}": tensor
        for component, path in paths.items()
        if path.exists()
        for name, tensor in load_file(path).items()
    }
