"""8-bit integer matrix products for an encoder's linear layers, on an x86 CPU.

They use the oneDNN operators that torch's own compiler generates for quantized models.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from raysuite.models.onednn_linear import OneDnnLinear
from raysuite.models.packed.encoder import ENCODER_ADAPTERS, LongformerAdapter, can_pack

_MAX_ACTIVATION = 255
# Without VNNI instructions, a CPU adds pairs of products in 16 bits, which saturates unless
# 2 × 255 × weight < 2¹⁵. Every CPU uses this range, so that all compute the same integers.
_MAX_WEIGHT = 64
_MIN_SCALE = 1e-20  # for a row of zeros
# Adding this rounds a float32 to an integer, which is then the low byte of its bit pattern. That is
# several times as fast as torch's conversion.
_ROUNDING_CONSTANT = 2.0**23
# oneDNN compiles and caches a kernel for each row count, so the count is rounded up to a multiple.
_ROW_COUNT_MULTIPLE = 16


class Int8Linear(nn.Module):
    """An inference-only copy of a linear layer, which multiplies in 8-bit integers.

    Weights have one scale per output feature. Activations have one scale and offset per token, and
    integer sums are exact, so a token's output does not depend on the other tokens.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach()
        self._scales = (weight.abs().amax(dim=1) / _MAX_WEIGHT).clamp(min=_MIN_SCALE)
        integers = (weight / self._scales[:, None]).round()
        self._packed_weight = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._weight_sums = integers.sum(dim=1) * self._scales
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, values: Tensor) -> Tensor:
        """Map float32 (tokens, in_features) to float32 (tokens, out_features)."""
        offsets = values.amin(dim=-1, keepdim=True)
        scales = (values.amax(dim=-1, keepdim=True) - offsets) / _MAX_ACTIVATION
        scales = scales.clamp_(min=_MIN_SCALE)
        rounded = (values - offsets).div_(scales).add_(_ROUNDING_CONSTANT)
        token_count, feature_count = values.shape
        row_count = token_count + -token_count % _ROW_COUNT_MULTIPLE
        integers = torch.zeros(row_count, feature_count, dtype=torch.uint8)
        integers[:token_count] = rounded.view(torch.int32)
        # The operator takes only one activation scale, so the tokens' scales are applied after it.
        output = torch.ops.onednn.qlinear_pointwise(
            qx=integers,
            x_scale=1.0,
            x_zero_point=0,
            qw=self._packed_weight,
            w_scale=self._scales,
            w_zero_point=self._zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )[:token_count]
        output.mul_(scales).addcmul_(offsets, self._weight_sums)
        return output if self._bias is None else output.add_(self._bias)


class Int8Layers:
    """The `Int8Linear` copies of a packed encoder's linear layers.

    The encoder keeps its float32 layers, and uses them outside of `substitute_layers`.

    Attributes:
        is_batch_invariant: False if a document's float32 rounding depends on its batch.
            Quantization amplifies such a difference, so each document then needs its own batch.
    """

    def __init__(self, encoder: Any) -> None:
        adapter = ENCODER_ADAPTERS[encoder.config.model_type](encoder)
        # Longformer's global attention pads the batch, and reads its projections' weights directly.
        self.is_batch_invariant = not isinstance(adapter, LongformerAdapter)
        self._substitutions = [
            (parent, name, child, Int8Linear(child))
            for layer in adapter.layers
            for parent in layer.modules()
            for name, child in parent.named_children()
            if type(child) in (nn.Linear, OneDnnLinear) and not name.endswith("_global")
        ]

    @contextmanager
    def substitute_layers(self) -> Iterator[None]:
        """Make the encoder use the int8 layers within the context. They have no gradients."""
        try:
            for parent, name, _, int8_layer in self._substitutions:
                setattr(parent, name, int8_layer)
            yield
        finally:
            for parent, name, float32_layer, _ in self._substitutions:
                setattr(parent, name, float32_layer)


def find_int8_problem(config: Any, device: torch.device) -> str | None:
    """Return why the encoder that `config` describes cannot use int8 on `device`, or None."""
    if device.type != "cpu":
        return "it needs a CPU, and this worker has a GPU. Set cluster.device=cpu"
    if not can_pack(config):
        return f"it needs the packed path, which this {config.model_type} model does not have"
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "it needs an x86 CPU with AVX2"
    try:
        return None if _is_product_exact() else "this CPU's integer products failed the self-test"
    except (AttributeError, RuntimeError) as error:
        return f"torch {torch.__version__} cannot run oneDNN's integer operators: {error}"


def _is_product_exact() -> bool:
    """Return whether the largest integers, which would saturate first, multiply exactly."""
    size = 64
    linear = nn.utils.skip_init(nn.Linear, size, size, bias=False).requires_grad_(False)
    linear.weight.fill_(_MAX_WEIGHT)[::2] *= -1
    values = (1 - torch.eye(size)) * _MAX_ACTIVATION
    return torch.equal(Int8Linear(linear)(values), linear(values))
