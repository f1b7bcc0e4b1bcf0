"""CUDA graphs of micro-batches and of the optimizer step.

A micro-batch's graph holds its forward and backward pass, IEGA's second order included, and adds
the gradients to buffers at fixed addresses. Either DeepSpeed receives those through autograd, or
`OptimizerGraph` applies them.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from raysuite.imports import pause_garbage_collection
from raysuite.models.batch import to_device

GraphOutputs = tuple[Tensor, ...]
GraphReplay = Callable[[], GraphOutputs]

# A capture takes about as long as two micro-batches, so shapes that occur once are not captured.
_MIN_USES_TO_CAPTURE = 2
_MAX_GRAPH_COUNT = 128
OUT_OF_MEMORY_CAUSE = "the GPU ran out of memory with them"
_LOGGER = logging.getLogger(__name__)


class GraphCapturer(Protocol):
    """Captures a function as a graph that can be replayed."""

    def __call__(self, function: GraphReplay) -> tuple[GraphOutputs, GraphReplay | None]:
        """Run `function` exactly once. Return its outputs, and its replay if memory allows one."""


class CudaCapturer:
    """Captures CUDA graphs in one memory pool. A replay invalidates all earlier replay outputs."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, function: GraphReplay) -> tuple[GraphOutputs, GraphReplay | None]:
        stream, graph = _get_capture_stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                # This warm-up run keeps compilation and lazy initialization out of the graph.
                outputs = function()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        # NCCL's watchdog thread keeps querying CUDA events during a capture.
        capture = torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local")
        try:
            # Collecting an earlier graph during a capture would invalidate it.
            with pause_garbage_collection(), capture:
                static_outputs = function()
        except torch.OutOfMemoryError:
            return outputs, None

        def replay() -> GraphOutputs:
            """Replay the graph, and return its output buffers, which the next replay overwrites."""
            graph.replay()
            return static_outputs

        return outputs, replay


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return the CUDA side stream that all graph captures of this process share."""
    return torch.cuda.Stream()


CAPTURERS: dict[str, Callable[[], GraphCapturer]] = {"cuda": CudaCapturer}


class MicroBatchGraphs:
    """Runs the micro-batches of `module`, and replays those whose shape recurs."""

    def __init__(self, module: nn.Module, capture: GraphCapturer) -> None:
        self._module, self._capture = module, capture
        self.parameters = [
            parameter for parameter in module.parameters() if parameter.requires_grad
        ]
        self.gradients = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.graphs: dict[Hashable, tuple[Any, GraphReplay]] = {}
        self.is_disabled = False
        self._use_counts: Counter[Hashable] = Counter()

    def accumulate(
        self, forward: Callable[[Any], GraphOutputs], inputs: Any, is_fixed: bool
    ) -> GraphOutputs:
        """Return `forward(inputs)`, and add its first output's gradients to `self.gradients`.

        If `is_fixed` is set, `inputs` must be nested tuples of tensors and constants, and the call
        may be captured or replayed. If it raises `torch.OutOfMemoryError`, no gradient has been
        added.
        """
        if is_fixed and not self.is_disabled:
            return self._run_fixed_shape(forward, inputs)
        return self._run_eagerly(forward, inputs)

    def disable(self) -> None:
        """Stop using graphs and release their memory pool, which eager micro-batches cannot use."""
        _LOGGER.warning("raysuite: cuda_graphs is disabled: %s", OUT_OF_MEMORY_CAUSE)
        self.is_disabled = True
        self.graphs.clear()
        torch.cuda.empty_cache()

    def attach_gradients(self, loss: Tensor) -> Tensor:
        """Return `loss`, with a backward pass that moves `self.gradients` to the parameters.

        Micro-batches that are not replayed use it too: ZeRO 2 reduces gradients in the order of
        their arrival, and another rank may be replaying.
        """
        return _PrecomputedGradients.apply(loss, self.gradients, *self.parameters)

    def _run_fixed_shape(self, forward: Callable[[Any], GraphOutputs], inputs: Any) -> GraphOutputs:
        """Replay the graph for the shape of `inputs`, or run eagerly and capture a repeat."""
        leaves = tree_leaves(inputs)
        shape = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if shape in self.graphs:
            static_leaves, replay = self.graphs[shape]
            for static_leaf, leaf in zip(static_leaves, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static_leaf.copy_(leaf)
            return tuple(output.clone() for output in replay())
        self._use_counts[shape] += 1
        if self._use_counts[shape] < _MIN_USES_TO_CAPTURE or len(self.graphs) >= _MAX_GRAPH_COUNT:
            return self._run_eagerly(forward, inputs)
        static_inputs = tree_map_only(Tensor, torch.clone, inputs)
        outputs, new_replay = self._capture(partial(self._run_eagerly, forward, static_inputs))
        if new_replay is None:
            self.disable()
        else:
            self.graphs[shape] = tree_leaves(static_inputs), new_replay
        return outputs

    def _run_eagerly(self, forward: Callable[[Any], GraphOutputs], inputs: Any) -> GraphOutputs:
        """Run `forward` and its backward pass without a graph, and accumulate the gradients."""
        with _use_parameter_aliases(self._module) as aliases:
            outputs = forward(inputs)
        pairs = [
            (aliases[parameter], buffer)
            for parameter, buffer in zip(self.parameters, self.gradients, strict=True)
            if parameter.requires_grad
        ]
        trained_parameters, buffers = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(outputs[0], trained_parameters, materialize_grads=True)
        # A single non-contiguous gradient would make `_foreach_add_` fall back to one kernel per
        # tensor.
        torch._foreach_add_(buffers, [gradient.contiguous() for gradient in gradients])
        return tuple(output.detach() for output in outputs)


class OptimizerGraph:
    """Gradient clipping, the AdamW update and the zeroing of gradients as one graph."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, source: MicroBatchGraphs, capture: GraphCapturer
    ) -> None:
        self._optimizer, self._gradients, self._capture = optimizer, source.gradients, capture
        self._replay: GraphReplay | None = None
        for parameter, gradient in zip(source.parameters, source.gradients, strict=True):
            parameter.grad = gradient
        # A Python number would be a constant of the graph.
        device = self._gradients[0].device
        self._learning_rates = torch.zeros(len(optimizer.param_groups), device=device)
        for group, learning_rate in zip(optimizer.param_groups, self._learning_rates, strict=True):
            group["lr"], group["capturable"] = learning_rate, device.type == "cuda"

    def step(self, learning_rates: Sequence[float]) -> None:
        """Update the weights, with one learning rate for each parameter group."""
        values = np.array(learning_rates, dtype=np.float32)
        self._learning_rates.copy_(to_device(values, self._learning_rates.device))
        if self._replay:
            self._replay()
        elif not any(self._optimizer.state.values()):
            self._update_weights()  # the first update also creates Adam's state
        else:
            _, self._replay = self._capture(self._update_weights)

    def _update_weights(self) -> GraphOutputs:
        """Clip the gradients, apply one AdamW update and zero the gradient buffers."""
        self._optimizer.step()  # its pre-hook clips the gradients
        torch._foreach_zero_(self._gradients)
        return ()


class _PrecomputedGradients(torch.autograd.Function):
    """An autograd function whose backward pass returns, and then zeroes, accumulated gradients."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        """Return a copy of `loss`, and save `gradients` for the backward pass."""
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        """Return the saved gradients multiplied by `scale`, and zero their buffers."""
        scaled = torch._foreach_mul(context.gradients, scale)
        torch._foreach_zero_(context.gradients)
        return None, None, *scaled


@contextmanager
def _use_parameter_aliases(module: nn.Module) -> Iterator[dict[nn.Parameter, nn.Parameter]]:
    """Replace each parameter by a new one on the same memory, and yield that mapping.

    Autograd ties a parameter to the stream of its first use, which a capture must not touch.
    """
    aliases = {
        original: nn.Parameter(original.data, original.requires_grad)
        for original in module.parameters()
    }
    locations = [
        (owner._parameters, name, parameter)
        for owner in module.modules()
        for name, parameter in owner._parameters.items()
        if parameter is not None
    ]
    for parameters, name, parameter in locations:
        parameters[name] = aliases[parameter]
    try:
        yield aliases
    finally:
        for parameters, name, parameter in locations:
            parameters[name] = parameter
