"""A Ray instance with logical GPUs: workers reserve GPUs, and their tensors stay on the CPU."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
from ray._private.state import state
from ray.core.generated.gcs_pb2 import ActorTableData

from raysuite.cluster.ray_runtime import start_embedded_ray
from raysuite.devices import LOGICAL_GPUS_VARIABLE
from tests.forked_workers import fork_ray_workers


@contextmanager
def start_logical_gpu_ray(cpu_count=4, gpu_count=2):
    """Start the product's embedded Ray. No other Ray may be running in this process."""
    with fork_ray_workers(), pytest.MonkeyPatch.context() as patch:
        patch.setenv(LOGICAL_GPUS_VARIABLE, "1")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with start_embedded_ray(cpu_count, gpu_count):
            yield


class ActorInfo(NamedTuple):
    id: bytes
    class_name: str
    gpu_count: float


def list_actors():
    """Return every actor that this Ray has started, alive or dead, with its reserved GPUs."""
    # The public state API needs the dashboard, which an embedded Ray lacks.
    rows = map(
        ActorTableData.FromString, state._connect_and_get_accessor().get_actor_table(None, None)
    )
    return [
        ActorInfo(row.actor_id, row.class_name, _count_gpus(row.required_resources))
        for row in rows
        if row.pid
    ]


def _count_gpus(resources):
    """In a placement group, Ray lists a GPU as GPU_group_ID and again as GPU_group_INDEX_ID."""
    return max((count for name, count in resources.items() if name.startswith("GPU")), default=0)
