"""Self-attention within each sequence of a packed batch.

`attend` runs on any device. `attend_with_flash` needs CUDA and half precision.
"""

from contextlib import nullcontext
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from raysuite.models.batch import Packing
from raysuite.models.kernels import apply_dropout, compile_if

# With smaller query blocks, fused kernels lose more time than skipping out-of-window keys saves.
_MIN_QUERY_BLOCK_SIZE = 128
_NON_CUDNN_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionWindow(NamedTuple):
    """The extent of sliding-window attention."""

    radius: int  # tokens to each side
    has_global_first_token: bool  # whether every token also attends to its sequence's first


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    packing: Packing,
    window: AttentionWindow | None,
    dropout: float,
) -> Tensor:
    """Return self-attention within each packed sequence. `window=None` means full attention.

    `queries`, `keys`, `values` and the result have the shape (tokens, heads, head_size).
    """
    if packing.lengths is None:
        padded_inputs = [packing.unpack(tensor) for tensor in (queries, keys, values)]
        return packing.pack(_attend_padded(padded_inputs, packing.attention_mask, window, dropout))
    # Consecutive sequences of equal length form a batch without a copy, padding or mask.
    shapes = [(len(list(group)), length) for length, group in groupby(packing.lengths)]
    sizes = [count * length for count, length in shapes]
    length_groups = zip(
        shapes, *(tensor.split(sizes) for tensor in (queries, keys, values)), strict=True
    )
    outputs = [
        _attend_padded([tensor.unflatten(0, shape) for tensor in group], None, window, dropout)
        for shape, *group in length_groups
    ]
    return _concatenate_tensors([tensor.flatten(0, 1) for tensor in outputs], dim=0)


def _attend_padded(
    inputs: list[Tensor],
    attention_mask: Tensor | None,
    window: AttentionWindow | None,
    dropout: float,
) -> Tensor:
    """Return full or sliding-window self-attention on padded tensors.

    `inputs` holds the queries, keys and values, each (sequences, length, heads, head_size).
    `attention_mask=None` means that there is no padding.
    """
    queries, keys, values = inputs
    padding_bias = (
        None
        if attention_mask is None
        else _convert_mask_to_bias(attention_mask, queries)[:, None, None]
    )
    if window is None or queries.shape[1] <= window.radius + 1:
        return _compute_dot_product_attention(queries, keys, values, padding_bias, dropout)

    # A block of queries needs only the keys of the same block and of the two adjacent blocks.
    # Column 0 of `band_bias` is for the sequence's first key, and those three blocks follow.
    block_size = max(window.radius, _MIN_QUERY_BLOCK_SIZE)
    key_positions = torch.arange(-block_size - 1, 2 * block_size, device=queries.device)
    query_positions = key_positions[block_size + 1 : 2 * block_size + 1, None]
    is_in_window = (query_positions - key_positions).abs() <= window.radius
    band_bias = _convert_mask_to_bias(is_in_window, queries)
    band_bias[:, 0] = 0
    split_inputs = [(tensor[:, :1], tensor.split(block_size, dim=1)) for tensor in (keys, values)]
    if attention_mask is not None:
        split_inputs.append((attention_mask[:, :1], attention_mask.split(block_size, dim=1)))
    outputs = []
    for block_index, query_block in enumerate(queries.split(block_size, dim=1)):
        neighbors = slice(max(block_index - 1, 0), block_index + 2)
        should_add_first_key = window.has_global_first_token and block_index > 1
        block_keys, block_values, *block_masks = (
            _concatenate_tensors(
                [first_column] * should_add_first_key + list(blocks[neighbors]), dim=1
            )
            for first_column, blocks in split_inputs
        )
        start = 0 if should_add_first_key else 1 if block_index else 1 + block_size
        bias = band_bias[: query_block.shape[1], start : start + block_keys.shape[1]]
        if window.has_global_first_token and not should_add_first_key:
            bias = pad(bias[:, 1:], (1, 0))
        if block_masks:
            bias = bias.minimum(_convert_mask_to_bias(block_masks[0], queries)[:, None, None])
        outputs.append(
            _compute_dot_product_attention(query_block, block_keys, block_values, bias, dropout)
        )
    return _concatenate_tensors(outputs, dim=1)


def _convert_mask_to_bias(mask: Tensor, reference: Tensor) -> Tensor:
    """Return an additive bias in the dtype of `reference`: very negative where `mask` is False.

    The bias is finite, so that a fully masked padding row does not become NaN.
    """
    return reference.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(reference.dtype).min / 2)


def _compute_dot_product_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, dropout: float
) -> Tensor:
    """Return scaled dot-product attention on (sequences, length, heads, head_size) tensors."""
    queries, keys, values = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
    if not dropout or queries.device.type != "cpu":
        # cuDNN's kernel builds a plan for each new shape, and nearly every micro-batch has one.
        should_avoid_cudnn = queries.is_cuda and torch.backends.cuda.cudnn_sdp_enabled()
        with sdpa_kernel(_NON_CUDNN_BACKENDS) if should_avoid_cudnn else nullcontext():
            output = scaled_dot_product_attention(queries, keys, values, bias, dropout)
        return output.transpose(1, 2)
    # The fused CPU kernel has no dropout, and torch's fallback would use the slow dropout.
    scores = queries / keys.shape[-1] ** 0.5 @ keys.mT
    weights = (scores if bias is None else scores + bias).softmax(dim=-1)
    return (apply_dropout(weights, dropout) @ values).transpose(1, 2)


def _concatenate_tensors(tensors: list[Tensor], dim: int) -> Tensor:
    """Concatenate `tensors` along `dim`, without a copy if there is only one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def attend_with_flash(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    packing: Packing,
    window: AttentionWindow | None,
    dropout: float,
    is_compiled: bool = False,
) -> Tensor:
    """Compute `attend` with one call of PyTorch's variable-length flash attention kernel.

    The public `varlen_attn` calls the same operator, but has no dropout. `is_compiled` applies to
    the operations around the kernel.
    """
    radius = -1 if window is None else window.radius
    offsets, max_length = packing.offsets, packing.padded_length
    layout = offsets, offsets, max_length, max_length, dropout, False
    options = {"window_size_left": radius, "window_size_right": radius}
    if window is None or not window.has_global_first_token or max_length <= window.radius + 1:
        forward = torch.ops.aten._flash_attention_forward
        return forward(queries, keys, values, *layout, False, **options)[0]
    ones = queries.new_ones(queries.shape[:2], dtype=torch.float32)
    dropout_factors = torch.nn.functional.dropout(ones, dropout)
    arguments = packing, layout, options, is_compiled
    return _WindowAndFirstKeyAttention.apply(queries, keys, values, dropout_factors, arguments)


class _WindowAndFirstKeyAttention(torch.autograd.Function):
    """Flash attention with one softmax over a token's window and its sequence's first key.

    The kernel's backward pass recomputes the attention weights from the output and the log
    normalizer. Given the output and normalizer of the combined softmax, it returns the window's
    exact contribution to the gradient.
    """

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        dropout_factors: Tensor,
        arguments: Any,
    ) -> Tensor:
        """Compute sliding-window attention, and merge in each sequence's first key."""
        packing, layout, options, is_compiled = context.arguments = arguments
        local_output, local_normalizer, *random_state, _ = torch.ops.aten._flash_attention_forward(
            queries, keys, values, *layout, False, **options
        )
        first_keys, first_values = (
            tensor[packing.first_token_indices] for tensor in (keys, values)
        )
        inputs = (
            queries.detach(),
            first_keys,
            first_values,
            packing.sequence_indices,
            dropout_factors,
        )
        is_in_window = packing.positions <= options["window_size_left"]
        output, normalizer, weights = compile_if(is_compiled, _merge_first_key)(
            *inputs, is_in_window, local_output, local_normalizer
        )
        context.save_for_backward(keys, values, output, normalizer, weights, *inputs, *random_state)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Return the query, key and value gradients, summed over the window and the first key."""
        keys, values, output, normalizer, weights, *saved_inputs, seed, offset = (
            context.saved_tensors
        )
        queries, first_keys, first_values, sequence_indices, dropout_factors = saved_inputs
        inputs = queries, first_keys, first_values, sequence_indices, dropout_factors
        packing, layout, options, is_compiled = context.arguments
        gradient = gradient.contiguous()
        kernel_inputs = gradient, queries, keys, values, output, normalizer
        query_gradient, *local_gradients = torch.ops.aten._flash_attention_backward(
            *kernel_inputs, *layout, seed, offset, **options
        )
        query_gradient, *first_gradients = compile_if(is_compiled, _compute_first_key_gradients)(
            *inputs, weights, output.detach(), gradient, query_gradient
        )
        for local_gradient, first_gradient in zip(local_gradients, first_gradients, strict=True):
            local_gradient.index_add_(0, packing.first_token_indices, first_gradient)
        return query_gradient, *local_gradients, None, None


def _merge_first_key(
    queries: Tensor,
    first_keys: Tensor,
    first_values: Tensor,
    sequence_indices: Tensor,
    dropout_factors: Tensor,
    is_in_window: Tensor,
    local_output: Tensor,
    local_normalizer: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Add each sequence's first key to the softmax of the window, unless it is in the window.

    Return the output, the log normalizer, (heads, tokens), and the first key's attention weights.
    """
    scores = (queries * first_keys.float()[sequence_indices]).sum(dim=-1) / queries.shape[-1] ** 0.5
    scores = scores.masked_fill(is_in_window[:, None], float("-inf"))
    normalizer = torch.logaddexp(local_normalizer, scores.T).contiguous()
    weights = (scores - normalizer.T).exp()
    first_key_output = first_values[sequence_indices] * (weights * dropout_factors)[..., None]
    output = first_key_output.addcmul(local_output, 1 - weights[..., None])
    return output.to(local_output.dtype), normalizer, weights


def _compute_first_key_gradients(
    queries: Tensor,
    first_keys: Tensor,
    first_values: Tensor,
    sequence_indices: Tensor,
    dropout_factors: Tensor,
    weights: Tensor,
    output: Tensor,
    gradient: Tensor,
    query_gradient: Tensor,
) -> tuple[Tensor, ...]:
    """Return the total query gradient, and the gradients of each sequence's first key and value."""
    factors, weighted_gradient = dropout_factors[..., None], weights[..., None] * gradient
    value_differences = first_values[sequence_indices] * factors - output
    score_gradient = (weighted_gradient * value_differences).sum(-1, keepdim=True)
    score_gradient = score_gradient / queries.shape[-1] ** 0.5
    # In float32, because these are sums over a whole document.
    zeros = torch.zeros_like(first_keys, dtype=torch.float32)
    gradients = (
        query_gradient + score_gradient * first_keys[sequence_indices],
        zeros.index_add(0, sequence_indices, score_gradient * queries),
        zeros.index_add(0, sequence_indices, weighted_gradient * factors),
    )
    return tuple(tensor.to(queries.dtype) for tensor in gradients)
