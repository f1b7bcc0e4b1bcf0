import pytest
from ray.data.exceptions import omit_traceback_stdout
from ray.exceptions import RayActorError, WorkerCrashedError
from ray.train.v2._internal.execution.failure_handling import DefaultFailurePolicy, FailureDecision
from ray.train.v2.api.exceptions import PreemptionError
from ray.train.v2.api.preemption import PreemptionInfo
from ray.tune.experiment import Trial

from raysuite import JobError
from raysuite.cluster import retry
from raysuite.cluster.node_pool import InsufficientResourcesError
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.retry import RetryPolicy, wait_for_capacity
from raysuite.cluster.train_launcher import FAILURE_CONFIG
from raysuite.sweeps.tune_adapter import build_tune_environment


def test_retry_counts_only_consecutive_failures_without_progress(shared_ray):
    remaining, messages = [3, 2, 1], []

    def run_attempt():
        if remaining:
            yield remaining.pop()
        raise WorkerCrashedError

    actual = []
    with pytest.raises(JobError, match=r"cluster\.retries=2"):
        actual.extend(RetryPolicy(2, messages.append).iterate(run_attempt))
    assert actual == [1, 2, 3] and len(messages) == 2 + 2


def test_retry_propagates_application_errors():
    with pytest.raises(ZeroDivisionError):
        RetryPolicy(3, pytest.fail).run(lambda: 1 / 0)


def test_record_failure_allows_max_retries_for_each_progress_value():
    checkpoint_steps = [0, 0, 5, 5, 5]
    policy = RetryPolicy(2, pytest.fail, iter(checkpoint_steps).__next__)
    assert [policy.record_failure() for _ in checkpoint_steps] == [True, True, True, True, False]


def test_wait_for_capacity_raises_when_infeasible(shared_ray, monkeypatch):
    monkeypatch.setattr(retry, "_POLL_INTERVAL_SECONDS", 0.2)
    with pytest.raises(InsufficientResourcesError):
        wait_for_capacity(WorkerGroupSpec(3, 1, False), pytest.fail)


def test_retry_policy_treats_unavailable_storage_as_no_progress(shared_ray):
    def read_storage():
        raise OSError("AWS Error UNKNOWN (HTTP status 503) during HeadObject operation")

    messages = []
    policy = RetryPolicy(2, messages.append, read_storage)
    with pytest.raises(JobError, match=r"cluster\.retries=2"):
        policy.run(read_storage)
    assert len(messages) == 2


def test_ray_train_defers_preemption_to_retry_policy():
    error = PreemptionError(PreemptionInfo(None, {"node": [0]}))
    assert DefaultFailurePolicy(FAILURE_CONFIG).make_decision(error) == FailureDecision.RAISE
    assert retry.is_retryable_error(error)


def test_tune_defers_preemption_to_retry_policy(monkeypatch):
    trial, error = Trial("trial", stub=True), RayActorError(preempted=True)
    trial._handle_ray_actor_error(error)
    assert trial.should_recover()
    for name, value in build_tune_environment(1, is_ray_external=False).items():
        monkeypatch.setenv(name, value)
    trial._handle_ray_actor_error(error)
    assert not trial.should_recover() and retry.is_retryable_error(error)


def test_worker_crash_reraised_by_ray_data_is_retryable():
    @omit_traceback_stdout
    def execute():
        raise WorkerCrashedError

    with pytest.raises(WorkerCrashedError) as info:
        execute()
    assert retry.is_retryable_error(info.value)
