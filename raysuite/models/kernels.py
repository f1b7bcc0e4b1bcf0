"""Selection of the kernels that run an encoder, and a faster dropout for CPUs.

The choice of kernels affects results only through rounding.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raysuite.config.schema import SpeedSettings
from raysuite.errors import UserError

# The workload, in parameters × tokens, above which compiling saves time. The GPU value is an
# estimate: some minutes on a large GPU. A CPU gains nothing, since matrix products dominate there.
_MIN_WORKLOAD_TO_COMPILE = {"cpu": float("inf"), "cuda": 1e16}
# The optional fields of `Kernels`, in the order in which the self-test enables them.
FAST_KERNELS = ("fused_qkv", "flash_attention", "compiled", "cuda_graphs", "optimizer_in_graph")
_DROPOUT_LEVEL_COUNT = 2**16


@dataclass(frozen=True)
class Kernels:
    """The enabled optimizations of the encoder's forward and backward passes."""

    packed: bool = True
    fused_qkv: bool = False
    flash_attention: bool = False
    compiled: bool = False
    cuda_graphs: bool = False
    optimizer_in_graph: bool = False
    autocast: torch.dtype | None = None
    fallbacks: tuple[str, ...] = ()  # one message for each planned kernel that was disabled

    def to_twice_differentiable(self) -> "Kernels":
        """Return a copy without the kernels that lack second-order gradients."""
        return replace(self, flash_attention=False, compiled=False)

    def disable(self, causes: Mapping[str, str]) -> "Kernels":
        """Return a copy with the keys of `causes` disabled, and the causes added to `fallbacks`."""
        changes: dict[str, Any] = dict.fromkeys(causes, False)
        if "cuda_graphs" in causes:
            changes["optimizer_in_graph"] = False
        fallbacks = (f"{name} is disabled: {cause}" for name, cause in causes.items())
        return replace(self, **changes, fallbacks=(*self.fallbacks, *fallbacks))

    def describe(self, device: torch.device, precision: str) -> dict[str, Any]:
        """Return the device type, precision and kernel flags as `metrics.json` stores them."""
        flags = {name: getattr(self, name) for name in ("packed", *FAST_KERNELS)}
        context = {"device": device.type, "precision": precision}
        return context | flags | {"fallbacks": list(self.fallbacks)}


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device`, which must be the current one, is a GPU with native bfloat16."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def plan_kernels(
    settings: SpeedSettings, encoder: Any, device: torch.device, precision: str, token_count: float
) -> Kernels:
    """Return the packed path's kernels that `settings` and `device` allow, before the self-test.

    `token_count` estimates the tokens that this process will encode. A backward pass counts twice.
    """
    should_compile = settings.compile
    if should_compile is None:
        weight_count = encoder.num_parameters(exclude_embeddings=True)
        should_compile = weight_count * token_count > _MIN_WORKLOAD_TO_COMPILE[device.type]
        if should_compile:  # a recompilation that fails after the self-test must not end the job
            import_module("torch._dynamo").config.suppress_errors = True
    is_half_on_gpu = device.type == "cuda" and precision != "float32"
    has_flash = is_half_on_gpu and _has_flash_kernel(encoder.config, device)
    if settings.flash_attention and is_half_on_gpu and not has_flash:
        raise UserError(
            "speed.flash_attention=true needs an Ampere GPU or later, and attention heads whose "
            "size is a multiple of 8 and at most 256. Leave the setting out."
        )
    return Kernels(
        # On a CPU, concatenating the weights costs as much as one larger product saves.
        fused_qkv=device.type == "cuda",
        flash_attention=has_flash and settings.flash_attention is not False,
        compiled=should_compile,
    )


def _has_flash_kernel(config: Any, device: torch.device) -> bool:
    """Return whether flash attention supports the GPU and the encoder's attention head size."""
    head_size = config.hidden_size // config.num_attention_heads
    is_ampere = torch.cuda.get_device_capability(device)[0] >= 8
    return is_ampere and head_size % 8 == 0 and head_size <= 256


def compile_if[Function: Callable[..., Any]](is_compiled: bool, function: Function) -> Function:
    """Return `function`, compiled with dynamic shapes if `is_compiled`.

    All layers and token counts share one compiled function, which Inductor caches on disk.
    """
    return _compile(function) if is_compiled else function


@cache
def _compile(function: Callable[..., Any]) -> Any:
    """Return `function` compiled for dynamic shapes, once per process."""
    return torch.compile(function, dynamic=True)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` is a failed GPU or CPU memory allocation."""
    # The CPU's allocator has no error class of its own.
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    """Apply dropout to `values`, with a faster random number generator on a CPU.

    torch's CPU dropout spends a quarter of a training step generating random numbers. On a CPU,
    `probability` is rounded down to a multiple of 1/65,536.
    """
    if not probability or values.device.type != "cpu" or torch.compiler.is_compiling():
        return nn.functional.dropout(values, probability)
    # Seeded from torch's generator, which resumed runs and recomputed layers restore.
    random_bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(values.numel() // 4 + 1)
    drop_threshold = int(probability * _DROPOUT_LEVEL_COUNT)
    is_kept = np.asarray(random_bits).view(np.uint16)[: values.numel()] >= drop_threshold
    scale_factors = torch.from_numpy(is_kept.view(np.uint8)).view(values.shape).to(values.dtype)
    return values * scale_factors.mul_(
        _DROPOUT_LEVEL_COUNT / (_DROPOUT_LEVEL_COUNT - drop_threshold)
    )


class FastDropout(nn.Dropout):
    """A dropout module that uses `apply_dropout`."""

    def forward(self, values: Tensor) -> Tensor:
        return apply_dropout(values, self.p) if self.training else values


def install_fast_dropout(model: nn.Module) -> None:
    """Replace every `nn.Dropout` in `model` with a `FastDropout`, in place."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, FastDropout(child.p).train(child.training))
