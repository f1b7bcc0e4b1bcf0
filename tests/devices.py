"""Device parameters for tests, and CPU substitutes for CUDA graphs and flash attention."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def capture_by_tracing(function):
    """Trace `function`, and return its outputs and a replay function: a `GraphCapturer` for CPUs.

    As in a CUDA graph, Python values are fixed while tensor values are not, reading a tensor's
    value on the host is an error, and autograd does not record a replay.
    """
    outputs = []

    def run():
        outputs.extend(function())
        return tuple(outputs)

    replay = torch.no_grad()(make_fx(run)())
    return tuple(outputs), replay


def _compute_attention_scores(
    queries, keys, offsets, max_length, window_size_left=-1, window_size_right=-1, scale=None
):
    assert offsets.dtype == torch.int32 and offsets[-1] == len(queries) and scale is None
    attention_mask = torch.zeros(len(queries), len(queries), dtype=torch.bool)
    for start, end in pairwise(offsets.tolist()):
        assert end - start <= max_length
        attention_mask[start:end, start:end] = True
    if window_size_left >= 0:
        attention_mask = attention_mask.triu(-window_size_left).tril(window_size_right)
    scores = torch.einsum("qhw,khw->hqk", queries, keys) / keys.shape[-1] ** 0.5
    return scores.masked_fill(~attention_mask, float("-inf"))


def _compute_flash_forward(
    queries, keys, values, offsets, _, max_length, __, dropout, is_causal, debug, **options
):
    assert not (dropout or is_causal or debug)
    scores = _compute_attention_scores(queries, keys, offsets, max_length, **options)
    unused = torch.empty(0)
    output = torch.einsum("hqk,khw->qhw", scores.softmax(dim=-1), values)
    return output, scores.logsumexp(dim=-1), unused, unused.clone(), unused.clone()


def _compute_flash_backward(
    gradient, queries, keys, values, output, normalizer, offsets, _, max_length, *__, **options
):
    """Return the input gradients from the given `output` and `normalizer`, as the kernel does."""
    scores = _compute_attention_scores(queries, keys, offsets, max_length, **options)
    weights = (scores - normalizer[..., None]).exp()
    weight_gradient = (
        torch.einsum("qhw,khw->hqk", gradient, values) - (gradient * output).sum(-1).T[..., None]
    )
    score_gradient = weights * weight_gradient / keys.shape[-1] ** 0.5
    return (
        torch.einsum("hqk,khw->qhw", score_gradient, keys),
        torch.einsum("hqk,qhw->khw", score_gradient, queries),
        torch.einsum("hqk,qhw->khw", weights, gradient),
    )


@contextmanager
def register_cpu_flash_kernels():
    """Register CPU kernels for the flash operators, keeping torch's schemas and autograd rules."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _compute_flash_forward, "CPU")
        library.impl("_flash_attention_backward", _compute_flash_backward, "CPU")
        yield
