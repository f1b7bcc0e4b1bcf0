"""The resources that real Ray Data executions request from the autoscaler."""

import gc
import os
import time

import pyarrow as pa
import pytest
import ray.data
from ray.data._internal.cluster_autoscaler import RateBasedClusterAutoscaler

from raysuite.cluster import ray_internals
from raysuite.cluster.node_pool import InsufficientResourcesError, request_resources
from raysuite.cluster.ray_data import NO_RESTARTS, read_streams
from raysuite.cluster.retry import is_retryable_error
from raysuite.config.schema import TrainSettings
from raysuite.training.data_loader import shuffle_dataset

pytestmark = pytest.mark.usefixtures("shared_ray")


class SlowIdentity:
    def __call__(self, batch):
        time.sleep(0.1)
        return batch


def read_rows():
    return read_streams([lambda: [pa.table({"row": [row]}) for row in range(12)]], 1, 1)


def run_actor_pool(dataset, **resources):
    pool = ray.data.ActorPoolStrategy(size=1)
    dataset.map_batches(SlowIdentity, batch_size=1, compute=pool, **resources).materialize()


@pytest.fixture
def resource_requests(monkeypatch):
    """Record the autoscaler and the CPU count of each request, without the 10 s between them."""
    recorded, send_request = [], RateBasedClusterAutoscaler._send_resource_request

    def record_request(self, bundles):
        self._min_gap_between_autoscaling_requests = 0.1
        recorded.append((self, sum(bundle.get("CPU", 0) for bundle in bundles)))
        send_request(self, bundles)

    monkeypatch.setattr(RateBasedClusterAutoscaler, "_send_resource_request", record_request)
    return recorded


def test_disable_scale_up_limits_requests_for_its_dataset_only(resource_requests):
    run_actor_pool(read_rows(), num_cpus=1)
    assert max(cpu_count for _, cpu_count in resource_requests) == 1
    run_actor_pool(ray.data.from_arrow(pa.table({"row": range(12)})), num_cpus=1)
    assert max(cpu_count for _, cpu_count in resource_requests) > 1


def test_disable_scale_up_persists_through_materialize_and_shuffle(resource_requests):
    settings = TrainSettings(batch_size=2, shuffle_rows=2)
    assert shuffle_dataset(read_rows().materialize(), 12, settings).materialize().count() == 12
    autoscalers = {autoscaler for autoscaler, _ in resource_requests}
    assert len(autoscalers) >= 2
    assert {type(autoscaler).__name__ for autoscaler in autoscalers} == {"FixedSizeAutoscaler"}


def test_unschedulable_actor_pool_raises_retryable_error(monkeypatch):
    monkeypatch.setattr(ray_internals, "_POLL_INTERVAL_SECONDS", 0.2)
    with pytest.raises(InsufficientResourcesError, match="SlowIdentity") as info:
        run_actor_pool(read_rows(), num_cpus=3)
    assert is_retryable_error(info.value)


class ExitOnMiddleRow(SlowIdentity):
    def __call__(self, batch):
        if batch["row"][0] == 6:
            os._exit(1)
        return super().__call__(batch)


def test_failed_dataset_releases_surviving_actors_while_error_is_referenced():
    pool = ray.data.ActorPoolStrategy(size=2)
    rows = read_rows().materialize()
    dataset = rows.map_batches(
        ExitOnMiddleRow, batch_size=1, compute=pool, num_cpus=1, **NO_RESTARTS
    )
    gc.disable()
    try:
        with pytest.raises(Exception) as info:
            list(dataset.iter_batches())
        with request_resources([{"CPU": 1}] * 2) as group:
            assert group.wait(30)
    finally:
        gc.enable()
    assert is_retryable_error(info.value)
