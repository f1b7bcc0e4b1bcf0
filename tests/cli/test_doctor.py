import os

import pytest
import torch

import raysuite
from raysuite.api.installation import _check_gpus
from raysuite.config.schema import ClusterSettings
from raysuite.devices import GPU_REQUIREMENTS, find_gpu_problem
from raysuite.diagnostics.gpu_probe import find_kernel_error
from tests.commands import run_json_command
from tests.devices import DEVICES
from tests.result_schemas import assert_matches_schema

WORKING_GPU_PROBE = {"problem": None, "has_driver": True, "gpus": [{"name": "L4", "error": None}]}
FAILING_GPU_PROBE = WORKING_GPU_PROBE | {
    "gpus": [*WORKING_GPU_PROBE["gpus"], {"name": "A10", "error": "ECC error"}]
}
NO_GPU_PROBE = {"problem": "no driver", "has_driver": False, "gpus": []}


@pytest.mark.slow
def test_doctor_passes_and_reports_selected_device(tmp_path):
    (tmp_path / "nvidia-smi").touch(mode=0o755)
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:{tmp_path}"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    result = run_json_command("doctor", env=environment)
    assert_matches_schema(raysuite.doctor, result)
    checks = {check["name"]: check for check in result["checks"]}
    assert {"ray", "deepspeed", "torch", "imports", "GPUs"} <= checks.keys()
    assert all(check["ok"] for check in checks.values())
    if problem := find_gpu_problem():
        assert checks["GPUs"]["found"] == f"none usable: {problem}; work runs on the CPU"
        assert checks["GPUs"]["fix"] == GPU_REQUIREMENTS
    else:
        assert "work runs on the GPU" in checks["GPUs"]["found"]


@pytest.mark.parametrize("device", DEVICES)
def test_find_kernel_error_returns_none_on_working_device(device):
    assert find_kernel_error(device) is None


def test_find_kernel_error_returns_error_for_missing_device():
    assert find_kernel_error(f"cuda:{torch.cuda.device_count()}")


@pytest.mark.parametrize(
    ("probe", "cluster", "is_ok", "has_fix", "expected"),
    [
        (WORKING_GPU_PROBE, {}, True, False, "L4; work runs on the GPU"),
        (WORKING_GPU_PROBE, {"device": "cpu"}, True, False, "L4; work runs on the CPU"),
        (
            FAILING_GPU_PROBE,
            {},
            False,
            True,
            "L4, A10 failed a test kernel: ECC error; work would start",
        ),
        (FAILING_GPU_PROBE, {"device": "cpu"}, True, False, "work runs on the CPU"),
        (NO_GPU_PROBE, {}, True, False, "no driver; work runs on the CPU"),
        (NO_GPU_PROBE, {"device": "gpu"}, False, True, "cluster.device=gpu is refused"),
        (
            NO_GPU_PROBE,
            {"device": "gpu", "address": "auto"},
            True,
            False,
            "work runs on the cluster",
        ),
    ],
)
def test_check_gpus_reflects_probe_and_settings(probe, cluster, is_ok, has_fix, expected):
    check = _check_gpus(ClusterSettings(**cluster), **probe)
    assert (check["ok"], bool(check["fix"])) == (is_ok, has_fix)
    assert expected in check["found"]
