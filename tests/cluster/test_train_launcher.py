"""Tests of Ray Train worker setup. One run with two workers collects all of the observations."""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import patch

import pyarrow as pa
import pytest
import ray
import torch
import torch.distributed as dist
from ray._private.accelerators import NvidiaGPUAcceleratorManager

import raysuite
from raysuite import UserError, devices
from raysuite.cluster import train_launcher
from raysuite.cluster.ray_data import read_streams
from raysuite.cluster.ray_runtime import start_embedded_ray
from raysuite.cluster.resources import WorkerGroupSpec, count_local_gpus, plan_training_workers
from raysuite.cluster.retry import RetryPolicy
from raysuite.cluster.session import capture_output_to_log
from raysuite.cluster.train_launcher import run_on_workers
from raysuite.cluster.worker import broadcast_from_rank_zero
from raysuite.config.schema import ClusterSettings

needs_unusable_gpu = pytest.mark.skipif(not devices.find_gpu_problem(), reason="torch has a GPU")


def join_again_with_fake_gpus(gpu_count):
    """Return the device, the device that was made current, and LOCAL_RANK."""
    init_method = broadcast_from_rank_zero(train_launcher.create_init_method)
    dist.barrier()
    dist.destroy_process_group()
    with (
        patch.dict(os.environ, CUDA_VISIBLE_DEVICES="10,2"),  # Ray sorts GPU ids as text
        patch.object(devices, "find_gpu_problem", return_value=None),
        patch.object(torch.cuda, "device_count", return_value=gpu_count),
        patch.object(torch.cuda, "set_device") as set_device,
        patch.object(train_launcher, "select_backend", return_value="gloo"),
    ):
        device = train_launcher.join_process_group(True, init_method)
        return str(device), str(set_device.call_args.args[0]), os.environ["LOCAL_RANK"]


def join_again_without_interface_variable():
    init_method = broadcast_from_rank_zero(train_launcher.create_init_method)
    dist.barrier()
    dist.destroy_process_group()
    del os.environ["GLOO_SOCKET_IFNAME"]
    train_launcher.join_process_group(False, init_method)
    return os.environ["GLOO_SOCKET_IFNAME"]


def collect_worker_observations(rows, device):
    bundles, _, executor = rows._to_ref_bundle_iterator()
    list(bundles)
    observations = {
        "autoscaler": type(executor._cluster_autoscaler).__name__,
        "broadcast": broadcast_from_rank_zero(dist.get_rank),
        "two_gpus": join_again_with_fake_gpus(2),
        "one_gpu": join_again_with_fake_gpus(1),
        "interface": join_again_without_interface_variable(),
    }
    dist.all_gather_object(by_rank := [None, None], observations)
    return {name: [values[name] for values in by_rank] for name in observations}


@pytest.fixture(scope="module")
def observations(shared_ray, tmp_path_factory):
    datasets = {"rows": read_streams([lambda: [pa.table({"row": [1]})]], 1, 1).materialize()}
    scratch_directory = tmp_path_factory.mktemp("trainer")
    return run_on_workers(
        collect_worker_observations, datasets, WorkerGroupSpec(2, 1, False), scratch_directory
    )


def test_join_process_group_selects_device_matching_local_rank(observations):
    assert observations["two_gpus"] == [("cuda:0", "cuda:0", "0"), ("cuda:1", "cuda:1", "1")]
    assert observations["one_gpu"] == [("cuda:0", "cuda:0", "0")] * 2


def test_gloo_uses_interface_of_node_address(observations):
    assert observations["interface"] == [train_launcher.find_network_interface("127.0.0.1")] * 2
    assert observations["interface"][0].startswith("lo")


def test_dataset_executed_on_workers_does_not_scale_up(observations):
    assert observations["autoscaler"] == ["FixedSizeAutoscaler"] * 2


def test_broadcast_from_rank_zero_reaches_all_ranks(observations):
    assert observations["broadcast"] == [0, 0]


@pytest.mark.slow
@needs_unusable_gpu
def test_gpu_worker_without_usable_gpu_fails_without_retries(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    train = partial(run_on_workers, dict, {}, WorkerGroupSpec(1, 1, True), tmp_path / "scratch")
    with (
        pytest.raises(UserError, match=r"driver 580.*cluster\.device=cpu"),
        capture_output_to_log(tmp_path / "ray.log"),
        start_embedded_ray(cpu_count=1, gpu_count=1),
    ):
        RetryPolicy(max_retries=3, log_info=pytest.fail).run(train)


@pytest.mark.slow
@needs_unusable_gpu
def test_embedded_ray_ignores_unusable_gpu_unless_required(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    # The count that NVML would report for a card that torch cannot use.
    monkeypatch.setattr(NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 1)
    with pytest.raises(UserError, match="driver 580"):
        count_local_gpus(ClusterSettings(device="gpu"))
    with raysuite.session():
        assert "GPU" not in ray.cluster_resources()
        assert not plan_training_workers(ClusterSettings(), pytest.fail).use_gpu


@pytest.mark.slow
def test_modules_that_train_controller_imports_load_no_torch():
    modules = "raysuite.cluster.train_launcher, raysuite.training.job"
    script = f"import sys, {modules}; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
