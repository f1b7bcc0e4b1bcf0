"""Tests of the fork server, without which the tests would still pass but take far longer."""

import os
import sys

import pytest
import ray

from tests.forked_workers import is_forking_enabled


@pytest.mark.skipif(not is_forking_enabled(), reason="Ray starts its workers itself")
def test_forked_workers_have_preloaded_modules_and_own_state(shared_ray):
    @ray.remote(max_calls=1, runtime_env={"env_vars": {"PROBE": "set"}})
    def describe_worker():
        is_preloaded = "deepspeed" in sys.modules and "raysuite" not in sys.modules
        return is_preloaded, os.environ["PROBE"], sys.modules["torch"].initial_seed()

    first, second = ray.get([describe_worker.remote(), describe_worker.remote()])
    assert first[:2] == second[:2] == (True, "set")
    assert first[2] != second[2]
