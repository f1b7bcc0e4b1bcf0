"""The self-test on correct kernels, and on kernels that fail on purpose."""

import subprocess
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from raysuite.config.schema import SpeedSettings
from raysuite.models import self_test
from raysuite.models.encoders import load_encoder_config
from raysuite.models.kernels import FAST_KERNELS, Kernels
from raysuite.models.self_test import ObjectiveSpec, ProbeSpec, find_kernel_failures
from raysuite.training.kernel_probe import KernelMismatchError, KernelProbe
from tests.devices import DEVICES, needs_gpu
from tests.faulty_kernels import inject_fault
from tests.tiny_models import FAMILIES, save_tiny_encoder

CPU = torch.device("cpu")
ALL_KERNELS = Kernels(
    fused_qkv=True,
    flash_attention=True,
    cuda_graphs=True,
    optimizer_in_graph=True,
    autocast=torch.bfloat16,
)
# Each head that graphs capture, and each second-order loss, appears at least once.
CASES = [
    ("bert", ObjectiveSpec("spc", True, {"iega.loss": "signed"})),
    ("distilbert", ObjectiveSpec("rgat", False, {"repair.method": "penalty"})),
    ("roberta", ObjectiveSpec("san", False, {"iega.loss": "share"})),
    ("xlm-roberta", ObjectiveSpec("cnn")),
    ("modernbert", ObjectiveSpec("aan")),
    ("longformer", ObjectiveSpec("aan")),
    ("bert", ObjectiveSpec(None, False, {"iega.loss": "signed"})),
    ("roberta", ObjectiveSpec(None, True, {"repair.method": "penalty"})),
]
assert {family for family, *_ in CASES} == set(FAMILIES) - {"electra"}


def capture_spec(monkeypatch, config, objective=None) -> ProbeSpec:
    specs = []
    with monkeypatch.context() as patch:
        patch.setattr(self_test, "_load_or_probe", lambda spec, _: specs.append(spec) or {})
        find_kernel_failures(ALL_KERNELS, SpeedSettings(), config, CPU, "bfloat16", objective)
    return specs[0]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "objective"), CASES)
def test_probe_accepts_correct_kernels_and_rejects_wrong_ones(
    tmp_path, monkeypatch, family, objective, device
):
    spec = capture_spec(
        monkeypatch, load_encoder_config(save_tiny_encoder(tmp_path, family)), objective
    )
    inject_fault(monkeypatch, "none")
    probe = KernelProbe(spec, torch.device(device))
    for fault in ("wrong output", "wrong gradient", "other dropout mask"):
        inject_fault(monkeypatch, fault)
        with pytest.raises(KernelMismatchError, match="relative error"):
            probe.test_kernel("flash_attention", [])
    inject_fault(monkeypatch, "none")
    # Tracing is slow, so a CPU captures graphs for one case.
    tested = spec.tested if device == "cuda" or family == "bert" else spec.tested[:2]
    for index, name in enumerate(tested):
        probe.test_kernel(name, tested[:index])


def test_probe_rejects_a_longformer_kernel_without_the_global_key(tmp_path, monkeypatch):
    sizes = {"attention_window": 512, "max_position_embeddings": 4098, "hidden_size": 64}
    config = load_encoder_config(save_tiny_encoder(tmp_path, "longformer", **sizes))
    probe = KernelProbe(capture_spec(monkeypatch, config), CPU)
    inject_fault(monkeypatch, "no first key")
    with pytest.raises(KernelMismatchError, match="relative error"):
        probe.test_kernel("flash_attention", [])


def test_probe_rejects_a_graph_that_ignores_new_inputs(encoder, monkeypatch):
    from raysuite.training.cuda_graphs import CAPTURERS

    def capture_constant(function):
        outputs = function()
        return outputs, lambda: outputs

    probe = KernelProbe(capture_spec(monkeypatch, load_encoder_config(encoder)), CPU)
    monkeypatch.setitem(CAPTURERS, "cpu", lambda: capture_constant)
    for name in ("cuda_graphs", "optimizer_in_graph"):
        with pytest.raises(KernelMismatchError):
            probe.test_kernel(name, [])


@pytest.mark.slow
@needs_gpu
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("none", []),
        ("wrong output", ["flash_attention"]),
        ("crash", ["flash_attention"]),
        ("host read", ["cuda_graphs"]),
    ],
)
def test_child_reports_the_failed_kernel_and_leaves_the_gpu_usable(
    encoder, tmp_path, monkeypatch, fault, expected
):
    inject_fault(monkeypatch, fault, tmp_path)
    arguments = SpeedSettings(), load_encoder_config(encoder), torch.device("cuda:0"), "bfloat16"
    assert list(find_kernel_failures(ALL_KERNELS, *arguments)) == expected
    assert torch.ones(3, device="cuda").sum().item() == 3


@pytest.fixture
def scripted_child(encoder, tmp_path, monkeypatch):
    """Return a function that runs the self-test with scripted results in place of the child."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    results, specs = [], []

    def run_probe(spec, device):
        specs.append(spec)
        if isinstance(result := results.pop(0), Exception):
            raise result
        return_code, started, stderr = result
        stdout = "".join(f"{self_test.TESTING_PREFIX}{name}\n" for name in started)
        return subprocess.CompletedProcess([], return_code, stdout, stderr)

    def run_self_test(*new_results, kernels=ALL_KERNELS, config=None, **settings):
        results[:], specs[:] = new_results, []
        config = config or load_encoder_config(encoder)
        failures = find_kernel_failures(kernels, SpeedSettings(**settings), config, CPU, "bfloat16")
        assert not results
        return failures, list(specs)

    monkeypatch.setattr(self_test, "_run_probe", run_probe)
    return run_self_test


SUCCESS = (0, [], "")


def test_self_test_result_is_cached_per_platform_and_architecture(
    scripted_child, encoder, monkeypatch
):
    failure = (1, ["fused_qkv", "flash_attention"], "RuntimeError: no kernel image\nadvice")
    expected = {"flash_attention": "RuntimeError: no kernel image"}
    failures, (_, second_spec) = scripted_child(failure, SUCCESS)
    assert failures == expected
    assert second_spec.enabled == ["fused_qkv"]
    assert second_spec.tested == ["cuda_graphs", "optimizer_in_graph"]
    assert scripted_child(config=load_encoder_config(encoder, dropout=0.3)) == (expected, [])

    (larger_config := load_encoder_config(encoder)).hidden_size = 32
    assert scripted_child(SUCCESS, config=larger_config)[0] == {}
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert scripted_child(SUCCESS)[0] == {}


@pytest.mark.parametrize(
    "result",
    [
        subprocess.TimeoutExpired([], 1),
        (1, [], ""),
        (1, ["fused_qkv"], "torch.OutOfMemoryError: CUDA out of memory"),
        (-9, ["fused_qkv"], ""),
    ],
)
def test_transient_failure_is_cached_only_briefly(scripted_child, result, monkeypatch):
    kernels = Kernels(fused_qkv=True)
    assert list(scripted_child(result, kernels=kernels)[0]) == ["fused_qkv"]
    assert list(scripted_child(kernels=kernels)[0]) == ["fused_qkv"]
    later = time.time() + 3600
    monkeypatch.setattr(self_test, "time", SimpleNamespace(time=lambda: later))
    assert scripted_child(SUCCESS, kernels=kernels)[0] == {}


def test_timeout_fails_only_the_kernel_under_test(scripted_child):
    output = "".join(f"{self_test.TESTING_PREFIX}{name}\n" for name in FAST_KERNELS[:3]).encode()
    timeout = subprocess.TimeoutExpired([], 1, output)
    failures, _ = scripted_child(timeout, SUCCESS, kernels=replace(ALL_KERNELS, compiled=True))
    assert list(failures) == ["compiled"]


def test_cuda_graph_failure_also_disables_optimizer_graph(scripted_child):
    failures, _ = scripted_child((1, ["fused_qkv", "flash_attention", "cuda_graphs"], ""))
    assert ALL_KERNELS.disable(failures) == replace(
        ALL_KERNELS,
        cuda_graphs=False,
        optimizer_in_graph=False,
        fallbacks=("cuda_graphs is disabled: exit code 1",),
    )


def test_forced_kernels_are_not_tested(scripted_child):
    forced = {"flash_attention": True, "cuda_graphs": True}
    assert scripted_child(SUCCESS, **forced)[1][0].tested == ["fused_qkv"]
    assert scripted_child(kernels=replace(ALL_KERNELS, fused_qkv=False), **forced) == ({}, [])
