import socket

import pytest

from raysuite import UserError
from raysuite.cluster.node_pool import Node
from raysuite.cluster.resources import (
    WorkerGroupSpec,
    add_offload_cpus,
    clip_workers_to_batch_size,
    plan_trial_workers,
    plan_workers,
    select_nodes_to_add,
)
from raysuite.cluster.session import _attach_to_cluster
from raysuite.config.loader import load_settings
from raysuite.config.schema import ClusterSettings
from raysuite.sweeps.trainable import build_trial_resources

GPU_CLUSTER = [Node(cpu_count=4, gpu_count=0), Node(32, 4), Node(32, 4)]


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({}, [Node(2, 0)], WorkerGroupSpec(1, 2, False)),
        ({"workers": 2}, [Node(2, 0)], WorkerGroupSpec(2, 1, False)),
        ({"workers": 3}, [Node(5, 0), Node(4, 0)], WorkerGroupSpec(3, 2, False)),
        ({}, GPU_CLUSTER, WorkerGroupSpec(8, 2, True)),
        ({"device": "cpu"}, GPU_CLUSTER, WorkerGroupSpec(1, 16, False)),
    ],
)
def test_plan_workers_fits_available_nodes(settings, nodes, expected):
    assert plan_workers(ClusterSettings(**settings), nodes, default_cpu_worker_count=1) == expected


@pytest.mark.parametrize(
    ("settings", "nodes", "message"),
    [
        ({"workers": 3}, [Node(2, 0)], "capacity for 2"),
        ({"workers": 9}, GPU_CLUSTER, "a GPU and a CPU core, and there is capacity for 8"),
        ({"device": "gpu"}, [Node(2, 0)], "finds no GPU"),
        ({}, [Node(0, 0)], "capacity for 0"),
    ],
)
def test_plan_workers_rejects_infeasible_request(settings, nodes, message):
    with pytest.raises(UserError, match=message):
        plan_workers(ClusterSettings(**settings), nodes, default_cpu_worker_count=1)


def test_attach_to_cluster_fails_fast_on_closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Cannot reach a Ray cluster"):
            _attach_to_cluster(f"127.0.0.1:{bound_socket.getsockname()[1]}")


@pytest.mark.parametrize(
    ("nodes", "worker_count", "options", "expected"),
    [
        ([Node(2, 0)], None, {}, (WorkerGroupSpec(1, 1, False), 2)),
        ([Node(2, 0)], 2, {}, (WorkerGroupSpec(2, 1, False), 1)),
        ([Node(2, 0)], None, {"max_trial_count": 1}, (WorkerGroupSpec(1, 2, False), 1)),
        ([Node(64, 0)], None, {}, (WorkerGroupSpec(1, 8, False), 8)),
        ([Node(64, 0)], None, {"requested_concurrency": 100}, (WorkerGroupSpec(1, 1, False), 64)),
        ([Node(64, 0)], 16, {}, (WorkerGroupSpec(16, 4, False), 1)),
        ([Node(3, 0), Node(3, 0), Node(1, 0)], 2, {}, (WorkerGroupSpec(2, 1, False), 3)),
        ([Node(4, 0), *[Node(32, 8)] * 8], 4, {}, (WorkerGroupSpec(4, 2, True), 16)),
        (
            [Node(16, 2)],
            None,
            {"trials_per_gpu": 3},
            (WorkerGroupSpec(1, 2, True, workers_per_gpu=3), 6),
        ),
        (
            [Node(4, 2)],
            None,
            {"trials_per_gpu": 8},
            (WorkerGroupSpec(1, 1, True, workers_per_gpu=8), 4),
        ),
    ],
)
def test_plan_trial_workers_fits_all_concurrent_trials(nodes, worker_count, options, expected):
    kwargs = {"trials_per_gpu": 1, "requested_concurrency": None, "max_trial_count": None} | options
    assert plan_trial_workers(ClusterSettings(workers=worker_count), nodes, **kwargs) == expected


def test_trial_gpu_fractions_sum_to_at_most_one():
    assert build_trial_resources(WorkerGroupSpec(1, 2, True, workers_per_gpu=6)).bundles == [
        {"CPU": 2, "GPU": 0.1666}
    ]


@pytest.mark.parametrize(
    ("device", "worker_count", "alive_nodes", "expected"),
    [
        ("auto", 1, [], [Node(48, 4)]),
        ("auto", 1, [Node(32, 0)], [Node(48, 4)]),
        ("auto", 1, [Node(48, 4)], []),
        ("auto", 9, [Node(48, 4)], [Node(48, 4)] * 2),
        ("cpu", 1, [], [Node(32, 0)]),
        ("cpu", 1, [Node(48, 4)], []),
    ],
)
def test_select_nodes_to_add_returns_minimal_set(device, worker_count, alive_nodes, expected):
    addable_nodes = [Node(48, 4)] * 5 + [Node(32, 0)] * 5
    actual = select_nodes_to_add(
        ClusterSettings(device=device), worker_count, [Node(0, 0), *alive_nodes], addable_nodes
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("overrides", "use_gpu", "expected_count", "has_message"),
    [
        ({}, True, 2, True),
        ({"train.batch_size": 8}, True, 1, True),
        ({"train.batch_size": 128}, True, 8, False),
        ({"cluster.workers": 8}, True, 8, True),
        ({"deepspeed.zero_stage": 3}, True, 8, True),
        ({}, False, 8, False),
    ],
)
def test_small_batch_size_limits_default_gpu_count(overrides, use_gpu, expected_count, has_message):
    messages = []
    workers = clip_workers_to_batch_size(
        WorkerGroupSpec(8, 2, use_gpu), load_settings(overrides), messages.append
    )
    assert workers == WorkerGroupSpec(expected_count, 2, use_gpu)
    matches = ["Raise train.batch_size to 128" in message for message in messages]
    assert matches == [True] * has_message


@pytest.mark.parametrize(
    ("workers", "nodes", "expected_cpus"),
    [
        (WorkerGroupSpec(8, 2, True), GPU_CLUSTER, 7),
        (WorkerGroupSpec(1, 2, True), [Node(64, 1)], 16),
        (WorkerGroupSpec(8, 2, True), [Node(48, 4), Node(16, 4)], 3),
        (WorkerGroupSpec(4, 1, True), [Node(4, 4)], 1),
        (WorkerGroupSpec(1, 2, True, workers_per_gpu=2), [Node(32, 2)], 7),
        (WorkerGroupSpec(2, 4, False), [Node(8, 0)], 4),
    ],
)
def test_add_offload_cpus_divides_node_cores_among_gpus(workers, nodes, expected_cpus):
    actual = add_offload_cpus(workers, nodes)
    assert (actual.count, actual.cpus_per_worker) == (workers.count, expected_cpus)
    assert actual.can_fit_on(nodes)


@pytest.mark.parametrize("overrides", [{"device": "gpu"}, {"workers": 3}])
@pytest.mark.parametrize("address", ["auto", None])
def test_plan_workers_error_names_autoscaling_variable_on_remote_cluster(overrides, address):
    with pytest.raises(UserError) as info:
        plan_workers(
            ClusterSettings(address=address, **overrides), [Node(2, 0)], default_cpu_worker_count=1
        )
    assert ("RAYSUITE_AUTOSCALING" in str(info.value)) == bool(address)
