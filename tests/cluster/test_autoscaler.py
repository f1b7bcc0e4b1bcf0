"""Resource planning on the shared two-CPU Ray, with addable nodes that never start."""

import threading
import time

import pytest
import ray

from raysuite import JobError
from raysuite.cluster import node_pool, resources, retry
from raysuite.cluster.node_pool import Node
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.config.schema import ClusterSettings

pytestmark = pytest.mark.usefixtures("shared_ray")
SHORT_TIMEOUT = {"wait_minutes": 0.002}


@pytest.fixture(autouse=True)
def addable_nodes(monkeypatch):
    nodes = [Node(2, 0)]
    monkeypatch.setattr(resources, "list_addable_nodes", lambda: nodes)
    monkeypatch.setattr(node_pool, "scale_up_timed_out", threading.Event())
    monkeypatch.setattr(node_pool, "_POLL_INTERVAL_SECONDS", 0.05)
    return nodes


def list_pending_bundles():
    groups = ray.util.placement_group_table().values()
    return [[*group["bundles"].values()] for group in groups if group["state"] == "PENDING"]


@pytest.mark.parametrize(
    "count_workers",
    [
        lambda settings, log_info: resources.plan_training_workers(settings, log_info).count,
        lambda settings, log_info: resources.plan_cluster_wide_workers(settings, log_info).count,
        lambda settings, log_info: resources.plan_scoring_workers(settings, 9, log_info).count,
        lambda settings, log_info: resources.plan_cpu_worker_count(settings, 9, log_info),
        lambda settings, log_info: (
            resources.acquire_trial_workers(settings, 1, None, 9, log_info)[0].count
        ),
    ],
    ids=["training", "check", "scoring", "robustness", "sweep"],
)
def test_planning_uses_alive_nodes_after_scale_up_timeout(count_workers):
    messages = []
    assert count_workers(ClusterSettings(workers=4, **SHORT_TIMEOUT), messages.append) == 2
    assert (
        "Waiting for the autoscaler to add 1 node" in messages[0] and "`ray status`" in messages[1]
    )
    assert not list_pending_bundles()


def test_scale_up_is_awaited_once_per_command():
    settings, messages = ClusterSettings(workers=4, **SHORT_TIMEOUT), []
    for _ in range(2):
        resources.check_cluster_capacity(settings)
        resources.plan_training_workers(settings, messages.append)
        resources.plan_scoring_workers(settings, 9, messages.append)
    assert sum("Waiting" in message for message in messages) == 2


def test_plan_training_workers_raises_if_no_gpu_node_starts(addable_nodes):
    addable_nodes.append(Node(8, 1))
    with pytest.raises(JobError, match=r"wait_minutes=0\.002.*`ray status`.*device=cpu") as info:
        resources.plan_training_workers(ClusterSettings(**SHORT_TIMEOUT), print)
    assert not retry.is_retryable_error(info.value)


def test_acquire_trial_workers_waits_for_requested_nodes(monkeypatch, addable_nodes):
    """The driver must wait: a `TrialActor` on a worker node cannot read the autoscaler config."""
    nodes, requests = resources.list_alive_nodes(), []

    def add_node(message):
        requests.extend(list_pending_bundles())
        nodes.append(addable_nodes.pop())

    monkeypatch.setattr(resources, "list_alive_nodes", lambda: list(nodes))
    plan = resources.acquire_trial_workers(ClusterSettings(workers=4), 1, None, 9, add_node)
    assert plan == (WorkerGroupSpec(4, 1, False), 1)
    assert requests == [[{"CPU": 1}] * 4]


def test_multi_worker_trial_concurrency_is_reduced_after_scale_up_timeout():
    plan = resources.acquire_trial_workers(
        ClusterSettings(workers=2, **SHORT_TIMEOUT), 1, 2, 9, print
    )
    assert plan == (WorkerGroupSpec(2, 1, False), 1)


def test_single_worker_trials_start_without_waiting_if_one_fits():
    plan = resources.acquire_trial_workers(ClusterSettings(**SHORT_TIMEOUT), 1, 4, 9, pytest.fail)
    assert plan == (WorkerGroupSpec(1, 1, False), 4)


def test_wait_for_capacity_logs_while_another_job_holds_resources(monkeypatch):
    monkeypatch.setattr(retry, "_POLL_INTERVAL_SECONDS", 0.2)
    messages = []
    other_job = ray.util.placement_group([{"CPU": 2}])
    assert other_job.wait(60)
    timer = threading.Timer(1, ray.util.remove_placement_group, [other_job])
    start_time = time.monotonic()
    timer.start()
    retry.wait_for_single_worker_capacity(WorkerGroupSpec(2, 1, False), messages.append)
    assert time.monotonic() - start_time >= 1 and "`ray status`" in messages[0]


def test_cpu_fallback_on_remote_cluster_names_autoscaling_variable(addable_nodes):
    addable_nodes.clear()
    messages = []
    resources.plan_training_workers(ClusterSettings(address="auto"), messages.append)
    assert "RAYSUITE_AUTOSCALING" in messages[0]
    for settings in (ClusterSettings(), ClusterSettings(address="auto", device="cpu")):
        resources.plan_training_workers(settings, pytest.fail)
