"""Selection of the device, precision and kernels, with mocked CUDA queries."""

from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # its import queries CUDA, and must precede the replacement
import torch.distributed as dist

from raysuite import JobError, UserError
from raysuite.config.loader import load_settings
from raysuite.data.splits import open_splits
from raysuite.devices import describe_cpu_fallback, query_driver, select_device
from raysuite.models.kernels import FAST_KERNELS, Kernels
from raysuite.training import engine
from raysuite.training.config_resolution import resolve_data_defaults
from raysuite.training.job import TrainingState
from tests.aspect_reviews import generate_aspect_records, write_records
from tests.tiny_models import create_untrained_classifier

CUDA = torch.device("cuda:0")
DEFAULT_KERNELS = set(FAST_KERNELS) - {"compiled"}


@pytest.fixture
def fake_machine(monkeypatch):
    """Mock four H100 GPUs, and return attributes that a test can change."""
    state = SimpleNamespace(has_driver=True, capability=(9, 0), current_device=None)
    queries = {
        "is_available": lambda: state.has_driver,
        "device_count": lambda: 4,
        "get_arch_list": lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"],
        "get_device_capability": lambda _: state.capability,
        "get_device_name": lambda _: "the GPU",
        "is_bf16_supported": lambda **_: state.capability >= (8, 0),
        "set_device": lambda device: setattr(state, "current_device", device),
    }
    for name, query in queries.items():
        monkeypatch.setattr(torch.cuda, name, query)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(dist, "get_world_size", lambda: 1)
    return state


def test_select_device_binds_the_gpu_at_the_local_rank(fake_machine):
    assert (
        select_device(True, local_rank=6) == fake_machine.current_device == torch.device("cuda:2")
    )
    assert select_device(None) == CUDA
    assert select_device(False).type == "cpu"
    assert describe_cpu_fallback() is None


@pytest.mark.parametrize("problem", ["without CUDA", "no usable GPU driver", "capability 7.0"])
def test_select_device_raises_or_falls_back_on_unusable_gpu(fake_machine, monkeypatch, problem):
    if problem == "without CUDA":
        monkeypatch.setattr(torch.version, "cuda", None)
    fake_machine.has_driver, fake_machine.capability = "driver" not in problem, (7, 0)
    with pytest.raises(UserError, match=f"{problem}.*driver 580.*cluster.device=cpu"):
        select_device(True)
    assert select_device(None).type == "cpu"
    assert problem in describe_cpu_fallback()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert describe_cpu_fallback() is None


@pytest.mark.parametrize(
    ("capability", "overrides", "expected"),
    [
        ((9, 0), {}, "bfloat16"),
        ((9, 0), {"iega.fraction": 0.1}, "bfloat16"),
        ((9, 0), {"model.vectors": "glove.txt"}, "float32"),
        ((7, 5), {}, "float16"),
        ((7, 5), {"iega.fraction": 0.1}, "float32"),
        ((7, 5), {"repair.method": "penalty"}, "float32"),
    ],
)
def test_select_precision_follows_capability_and_settings(
    fake_machine, capability, overrides, expected
):
    fake_machine.capability = capability
    assert engine.select_precision(load_settings(overrides), CUDA) == expected


def test_query_driver_parses_nvidia_smi_and_tolerates_its_absence(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert query_driver() == (None, [])
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\necho '580.1, L4'; echo '580.1, L4'; echo '580.1, A10'\n")
    script.chmod(0o755)
    assert query_driver() == ("580.1", ["A10", "L4"])


def test_float16_with_iega_is_rejected_before_training(tmp_path):
    train = write_records(tmp_path / "train.jsonl", generate_aspect_records(30))
    settings = load_settings({"data.train": train, "deepspeed.precision": "float16"})
    with pytest.raises(UserError, match="float16 does not support IEGA"):
        resolve_data_defaults(settings, open_splits(settings.data, needs_test=False))


def test_record_skipped_step_raises_after_too_many_skips():
    state = TrainingState(precision="float16")
    for state.step in [*range(1, 11), *range(100, 2000, 100)]:
        state.record_skipped_step()
    assert state.skipped_steps == 29
    with pytest.raises(JobError, match=r"skipped \d+ of \d+ steps.*precision=float32"):
        for state.step in range(2000, 2200):
            state.record_skipped_step()


@pytest.fixture
def select_kernels(fake_machine, encoder, monkeypatch):
    """Return a function that lists a job's kernels, assuming that all pass the self-test."""
    monkeypatch.setattr(engine, "find_kernel_failures", lambda *_: {})

    def select(overrides, device=CUDA, token_count=1e6, deepspeed_json=None):
        settings = load_settings({"model.head": "aan"}, overrides)
        job = SimpleNamespace(
            settings=settings, encoder_token_count=token_count, deepspeed_json=deepspeed_json
        )
        classifier, _ = create_untrained_classifier(encoder, settings.model.head)
        precision = engine.select_precision(settings, device)
        kernels = engine.select_kernels(job, classifier, device, precision)
        return {name for name in FAST_KERNELS if getattr(kernels, name)}

    with torch._dynamo.config.patch(suppress_errors=False):  # automatic compiling sets it
        yield select


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, DEFAULT_KERNELS),
        ({"speed.compile": True}, set(FAST_KERNELS)),
        ({"speed.packed": False}, set()),
        ({"speed.cuda_graphs": False}, {"fused_qkv", "flash_attention"}),
        ({"speed.flash_attention": False}, {"fused_qkv"}),
        ({"deepspeed.zero_stage": 2}, DEFAULT_KERNELS - {"optimizer_in_graph"}),
        ({"deepspeed.zero_stage": 3}, {"flash_attention"}),
        ({"deepspeed.precision": "float16"}, {"fused_qkv", "flash_attention"}),
        ({"deepspeed.precision": "float32"}, {"fused_qkv"}),
        ({"deepspeed.activation_checkpointing": True}, {"fused_qkv", "flash_attention"}),
        ({"model.freeze_encoder": True}, {"fused_qkv", "flash_attention"}),
        (
            {"deepspeed.precision": "float32", "model.head": "spc"},
            DEFAULT_KERNELS - {"flash_attention"},
        ),
    ],
)
def test_select_kernels_follows_settings(select_kernels, overrides, expected):
    assert select_kernels(overrides) == expected


def test_select_kernels_follows_device_and_job(select_kernels, fake_machine):
    assert select_kernels({}, torch.device("cpu"), token_count=1e18) == set()
    assert select_kernels({}, token_count=1e18) == set(FAST_KERNELS)
    assert select_kernels({"speed.compile": False}, token_count=1e18) == DEFAULT_KERNELS
    with_json = select_kernels({}, deepspeed_json={"wall_clock_breakdown": True})
    assert with_json == DEFAULT_KERNELS - {"optimizer_in_graph"}
    fake_machine.capability = (7, 5)
    assert select_kernels({}) == {"fused_qkv"}
    with pytest.raises(UserError, match="Ampere"):
        select_kernels({"speed.flash_attention": True})


def test_automatic_cuda_graphs_require_flash_attention(select_kernels, monkeypatch):
    failures = {"flash_attention": "a mismatch"}
    monkeypatch.setattr(engine, "find_kernel_failures", lambda *_: failures)
    assert select_kernels({}) == {"fused_qkv"}
    assert select_kernels({"speed.cuda_graphs": True}) == DEFAULT_KERNELS - {"flash_attention"}


def test_oldest_gpu_determines_precision_and_kernels_of_all_ranks(select_kernels, monkeypatch):
    def gather(value):
        return [value, {bool: False, Kernels: Kernels(fused_qkv=True), dict: {}}[type(value)]]

    monkeypatch.setattr(engine, "_gather_from_ranks", gather)
    assert engine.select_precision(load_settings({}), CUDA) == "float16"
    assert select_kernels({}) == {"fused_qkv"}
