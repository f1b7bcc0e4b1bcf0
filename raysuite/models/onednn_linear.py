"""Float32 linear layers that multiply with oneDNN, for CPUs on which torch's default is slow.

torch multiplies with MKL, which does not use AVX-512 on AMD processors. oneDNN, which torch also
bundles, does, and is then about twice as fast.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# A smaller product takes less time than oneDNN needs to compile a kernel for its shape.
_MIN_MULTIPLICATION_COUNT = 2**23
_MIN_ROW_COUNT = 64
# oneDNN caches a kernel of about 1 MB for each shape, so a row count is rounded up to this many
# significant bits.
_ROW_COUNT_BITS = 4


class _LinearFunction(torch.autograd.Function):
    """`values @ weight.T + bias` for matrices. It can be differentiated any number of times."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(values, weight)
        return torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (values, weight) = gradients, context.saved_tensors
        needs_values, needs_weight, needs_bias = context.needs_input_grad
        return (
            _LinearFunction.apply(gradient, weight.T, None) if needs_values else None,
            _LinearFunction.apply(gradient.T, values.T, None) if needs_weight else None,
            gradient.sum(dim=0) if needs_bias else None,
        )


class OneDnnLinear(nn.Linear):
    """A linear layer that uses oneDNN for large float32 products on a CPU."""

    def forward(self, values: Tensor) -> Tensor:
        if not self._should_use_onednn(values):
            return super().forward(values)
        rows = values.flatten(end_dim=-2)
        row_count = len(rows)
        if padding_count := -row_count % 2 ** (row_count.bit_length() - _ROW_COUNT_BITS):
            rows = torch.cat([rows, rows.new_zeros(padding_count, self.in_features)])
        output = _LinearFunction.apply(rows, self.weight, self.bias)
        return (output[:row_count] if padding_count else output).unflatten(0, values.shape[:-1])

    def _should_use_onednn(self, values: Tensor) -> bool:
        return (
            not torch.compiler.is_compiling()
            and values.is_cpu
            and values.dtype == self.weight.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and values.numel() >= _MIN_ROW_COUNT * self.in_features
            and values.numel() * self.out_features >= _MIN_MULTIPLICATION_COUNT
        )


@cache
def is_onednn_faster() -> bool:
    """Return whether this is an AMD processor with AVX-512, and torch has both MKL and oneDNN."""
    capabilities = torch.cpu.get_capabilities()
    return bool(
        capabilities.get("avx512_f")
        and capabilities.get("sse4a")  # Only AMD implements it.
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
    )


def install_onednn_linear(model: nn.Module) -> None:
    """Turn every `nn.Linear` in `model` into a `OneDnnLinear` that has the same parameters."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = OneDnnLinear
