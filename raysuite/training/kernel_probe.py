"""The self-test subprocess, which compares each fast kernel with its reference implementation.

Run it as `python -m raysuite.training.kernel_probe DEVICE < SPEC.json`. It prints the name of each
kernel before testing it on a small random model, and exits at the first failure.
"""

import copy
import json
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from raysuite.config.loader import load_settings
from raysuite.config.resolved import ResolvedModelSettings
from raysuite.data.schema import TokenizedDocument
from raysuite.models.batch import Batch, Packing
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import get_position_offset
from raysuite.models.heads.layers import Head, HeadOutput, build_head_output, compute_masked_mean
from raysuite.models.kernels import Kernels
from raysuite.models.packed import encoder as packed
from raysuite.models.packed.encoder import ENCODER_ADAPTERS
from raysuite.models.self_test import MISMATCH_PREFIX, TESTING_PREFIX, ObjectiveSpec, ProbeSpec
from raysuite.training.cuda_graphs import CAPTURERS, MicroBatchGraphs, OptimizerGraph
from raysuite.training.objective import (
    MAX_FIXED_SECOND_ORDER_LENGTH,
    LossSpec,
    MicroBatch,
    Objective,
    build_micro_batch,
    register_gradient_clipping,
)
from raysuite.training.rows import TokenizedRows

NamedTensors = dict[str, Tensor]

_VOCABULARY_SIZE = 512
_LABEL_COUNT = 3
# These lengths exceed the local attention window, straddle the flash kernel's tile sizes, and
# include a single token.
_DOCUMENT_LENGTHS = (700, 257, 129, 128, 31, 5, 1)
# In a window of 512, one wrong key would change the result by less than rounding.
_MAX_ATTENTION_WINDOW = 32
# A kernel may be this many times as far from the float32 result as transformers' own path is in
# the same precision.
_MAX_ERROR_RATIO = 3
_ROUNDING_ERRORS = {"float32": 1e-3, "float16": 2e-3, "bfloat16": 1e-2}
# Some gradients, such as a key bias's, are zero apart from rounding. So each error is relative to
# the tensor's norm plus this fraction of the largest norm.
_NORM_FLOOR = 0.02


class KernelMismatchError(Exception):
    """A kernel's result differs from its reference by more than rounding."""


class _LinearHead(Head):
    """A linear layer on the first token's state or the mean state, to test the encoder alone."""

    def __init__(self, hidden_size: int, use_first_token_only: bool) -> None:
        super().__init__()
        self.use_first_token_only = use_first_token_only
        self.to_labels = nn.Linear(hidden_size, _LABEL_COUNT)

    def forward(self, states: Tensor, batch: Batch) -> HeadOutput:
        if not self.use_first_token_only:
            states = compute_masked_mean(batch.packing.unpack(states), batch.is_word)
        return build_head_output(self.to_labels(states), batch.is_word.float(), batch)


class KernelProbe:
    """A small random classifier with float32 reference results to test kernels against."""

    def __init__(self, spec: ProbeSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._dtype = getattr(torch, spec.precision)
        self._autocast = self._dtype if spec.uses_autocast else None
        torch.manual_seed(0)
        encoder = _create_encoder(spec.encoder_config)
        max_length = encoder.config.max_position_embeddings - get_position_offset(encoder)
        self._lengths = [min(length, max_length) for length in _DOCUMENT_LENGTHS]
        objective = spec.objective
        model_overrides = {"head": objective.head, "max_length": max(self._lengths)}
        self._settings = load_settings({"model": model_overrides}, objective.second_order_settings)
        model_settings, head = ResolvedModelSettings.from_settings(self._settings.model), None
        if objective.head is None:
            head = _LinearHead(encoder.config.hidden_size, objective.use_first_token_only)
            encoder.pooler = None  # every parameter must receive a gradient
        self._classifier = Classifier(encoder, _LABEL_COUNT, model_settings, head).to(device).eval()
        self._expected = self._run_encoder(self._classifier, Kernels(packed=False))
        if not spec.uses_autocast:
            for parameter in self._classifier.parameters():
                parameter.data = parameter.data.to(self._dtype)
        padded_results = self._run_encoder(
            self._classifier, Kernels(False, autocast=self._autocast)
        )
        self._reference_errors = _compute_errors(padded_results, self._expected)

    def test_kernel(self, name: str, enabled: list[str]) -> None:
        """Raise `KernelMismatchError` if `name`, together with `enabled`, gives a wrong result."""
        flags: dict[str, Any] = dict.fromkeys([*enabled, name], True)
        kernels = Kernels(**flags, autocast=self._autocast)
        if name == "cuda_graphs":
            self._test_micro_batch_graphs(kernels)
        elif name == "optimizer_in_graph":
            self._test_optimizer_graph()
        else:
            actual = self._run_encoder(self._classifier, kernels)
            self._require_close(actual, self._expected, self._reference_errors)
        if name == "flash_attention":
            self._test_attention_dropout()

    def _run_encoder(self, classifier: Classifier, kernels: Kernels) -> NamedTensors:
        """Return the token states, and the gradients of a fixed random projection of them."""
        classifier.kernels = kernels
        batch = classifier.collate(self._create_rows(seed=0).documents, self._device)
        states = classifier.compute_hidden_states(batch).float()
        direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
        names, parameters = zip(*classifier.encoder.named_parameters(), strict=True)
        loss = (states * direction.to(self._device)).sum() / len(states)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        # Without gradients, torch.compile generates different code.
        with torch.no_grad():
            outputs = torch.stack([states, classifier.compute_hidden_states(batch).float()])
        return {"output": outputs} | _map_gradients_by_name(names, gradients)

    def _test_attention_dropout(self) -> None:
        """Test that the backward pass uses the forward pass's dropout mask.

        The output is linear in the values, so with one mask ⟨output, g⟩ = ⟨values, their gradient⟩.
        """
        encoder = self._classifier.encoder
        adapter = ENCODER_ADAPTERS[encoder.config.model_type](encoder)
        packing = Packing.from_lengths(self._lengths, self._device, None)
        shape = (
            sum(self._lengths),
            adapter.head_count,
            encoder.config.hidden_size // adapter.head_count,
        )
        queries, keys, values = (
            torch.randn(shape, dtype=self._dtype, device=self._device, requires_grad=True)
            for _ in range(3)
        )
        for window in set(map(adapter.get_attention_window, adapter.layers)):
            output = packed.attend_with_flash(queries, keys, values, packing, window, 0.5, False)
            (gradient,) = torch.autograd.grad(output, values, output.detach())
            products = (values.float() * gradient).sum(), output.float().square().sum()
            actual, expected = ({"gradient with dropout": total.detach()} for total in products)
            self._require_close(actual, expected, {})

    def _test_micro_batch_graphs(self, kernels: Kernels) -> None:
        """Compare graph replays with eager runs on new inputs and weights, then test dropout."""
        self._classifier.kernels = kernels
        objective = Objective(self._classifier, self._settings).eval()
        names, parameters = zip(*objective.named_parameters(), strict=True)
        graphs = MicroBatchGraphs(objective, CAPTURERS[self._device.type]())

        def run_micro_batch(micro_batch: MicroBatch, is_fixed: bool) -> NamedTensors:
            """Return the loss and gradients of `micro_batch`, starting from zeroed gradients."""
            torch._foreach_zero_(graphs.gradients)
            loss, *_ = graphs.accumulate(objective.compute_outputs, micro_batch, is_fixed)
            return {"output": loss} | _map_gradients_by_name(names, graphs.gradients)

        for is_annotated in {False, bool(self._spec.objective.second_order_settings)}:
            for seed in range(3):
                micro_batch = self._create_micro_batch(seed, is_annotated)
                run_micro_batch(micro_batch, is_fixed=True)
                torch._foreach_mul_([parameter.data for parameter in parameters], 0.95)
            self._require_close(
                run_micro_batch(micro_batch, is_fixed=True),
                run_micro_batch(micro_batch, is_fixed=False),
                {},
            )
        if graphs.is_disabled:
            raise torch.OutOfMemoryError("out of memory during graph capture")

        objective.train()
        graphs = MicroBatchGraphs(objective, CAPTURERS[self._device.type]())
        micro_batch = self._create_micro_batch(0, is_annotated=False)
        *_, previous, actual = (run_micro_batch(micro_batch, is_fixed=True) for _ in range(4))
        objective.eval()
        if not all(tensor.isfinite().all() for tensor in actual.values()):
            raise KernelMismatchError("a replay with dropout gives NaN or infinite values")
        if all(torch.equal(actual[name], previous[name]) for name in actual):
            raise KernelMismatchError("two replays draw the same dropout masks")

    def _test_optimizer_graph(self) -> None:
        """Compare four captured updates, at changing gradients and rates, with eager AdamW."""
        initial_head, updates = self._classifier.head, []
        for is_captured in (True, False):
            module = copy.deepcopy(initial_head)
            parameters = list(module.parameters())
            optimizer = torch.optim.AdamW(parameters, fused=True)
            register_gradient_clipping(optimizer, parameters, max_norm=1.0)
            if is_captured:
                create_capturer = CAPTURERS[self._device.type]
                graphs = MicroBatchGraphs(module, create_capturer())
                graph = OptimizerGraph(optimizer, graphs, create_capturer())
            for step in range(1, 5):
                torch.manual_seed(step)
                gradients = [step * torch.randn_like(parameter) for parameter in parameters]
                torch.autograd.backward(parameters, gradients)
                if is_captured:
                    graph.step([0.01 * step])
                else:
                    optimizer.param_groups[0]["lr"] = 0.01 * step
                    optimizer.step()
                    optimizer.zero_grad()
            pairs = zip(module.named_parameters(), initial_head.parameters(), strict=True)
            updates.append(
                {
                    f"update of {name}": (updated - original).detach()
                    for (name, updated), original in pairs
                }
            )
        self._require_close(updates[0], updates[1], {})

    def _require_close(
        self, actual: NamedTensors, expected: NamedTensors, baseline: dict[str, float]
    ) -> None:
        """Raise `KernelMismatchError` if the relative error of a tensor exceeds its limit.

        The limit is a multiple of the tensor's error in `baseline`, or of the precision's rounding
        error if that is larger.
        """
        for name, error in _compute_errors(actual, expected).items():
            limit = _MAX_ERROR_RATIO * max(
                baseline.get(name, 0), _ROUNDING_ERRORS[self._spec.precision]
            )
            if not error <= limit:  # also for NaN
                raise KernelMismatchError(
                    f"the {name} has a relative error of {error:.3g}, and the limit is {limit:.3g}"
                )

    def _create_rows(self, seed: int, is_annotated: bool = False) -> TokenizedRows:
        """Return random tokenized rows. With `is_annotated`, each first word is an opinion word."""
        rng = np.random.default_rng(seed)
        max_length = MAX_FIXED_SECOND_ORDER_LENGTH if is_annotated else None
        lengths: list[int] = rng.permutation(self._lengths).clip(1, max_length).tolist()
        documents = [
            TokenizedDocument(rng.integers(4, _VOCABULARY_SIZE, length), np.arange(length))
            for length in lengths
        ]
        opinions = [np.arange(int(is_annotated))] * len(lengths)
        labels = rng.integers(0, _LABEL_COUNT, len(lengths))
        return TokenizedRows(np.arange(len(lengths)), labels, documents, opinions)

    def _create_micro_batch(self, seed: int, is_annotated: bool) -> MicroBatch:
        """Return a fixed-shape micro-batch of random rows, second-order if `is_annotated`."""
        rows = self._create_rows(seed, is_annotated)
        loss_spec = LossSpec(0.1 * (seed + 1), 0.05, is_second_order=is_annotated)
        collate = self._classifier.collate
        return build_micro_batch(rows, collate, self._device, loss_spec, is_fixed=True)


def _create_encoder(architecture: dict[str, Any]) -> Any:
    """Return the user's architecture with random weights, few layers and a small vocabulary."""
    values = {key: value for key, value in architecture.items() if not key.endswith("_token_id")}
    values |= {"vocab_size": _VOCABULARY_SIZE, "pad_token_id": 1}
    layer_count = 2  # ModernBERT's first layer is global, and its second local
    for key, value in values.items():
        if key in ("num_hidden_layers", "n_layers"):
            values[key] = min(value, layer_count)
        elif key in ("layer_types", "attention_window") and isinstance(value, list):
            values[key] = value[:layer_count]
    if "attention_window" in values:
        values["attention_window"] = np.minimum(
            values["attention_window"], _MAX_ATTENTION_WINDOW
        ).tolist()
    config = AutoConfig.for_model(**values)
    encoder = AutoModel.from_config(
        config, dtype=torch.float32, attn_implementation=None, trust_remote_code=False
    )
    # With the default initialization attention is nearly uniform and biases are zero, which would
    # hide a kernel that gets either wrong.
    for module in encoder.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=module.in_features**-0.5)
            if module.bias is not None:
                nn.init.normal_(module.bias, std=0.1)
        elif isinstance(module, nn.Dropout):
            module.p = 0.1
    return encoder


def _map_gradients_by_name(names: Any, gradients: Any) -> NamedTensors:
    """Return float32 copies of `gradients` under the keys "gradient of NAME"."""
    pairs = zip(names, gradients, strict=True)
    return {
        f"gradient of {name}": gradient.to(torch.float32, copy=True) for name, gradient in pairs
    }


def _compute_errors(actual: NamedTensors, expected: NamedTensors) -> dict[str, float]:
    """Return the relative L2 error of each tensor in `actual` against `expected`, by name."""
    norms = {name: float(tensor.norm()) for name, tensor in expected.items()}
    floor = _NORM_FLOOR * max(norm for name, norm in norms.items() if name != "output")
    return {
        name: float((actual[name] - tensor).norm()) / (norms[name] + floor * (name != "output"))
        for name, tensor in expected.items()
    }


def main() -> None:
    """Test the kernels in the `ProbeSpec` on standard input. Exit with status 1 on a mismatch."""
    fields, device = json.load(sys.stdin), torch.device(sys.argv[1])
    spec = ProbeSpec(**fields | {"objective": ObjectiveSpec(**fields["objective"])})
    if device.type == "cuda":
        torch.cuda.set_device(device)
    probe = KernelProbe(spec, device)
    for name in spec.tested:
        print(f"{TESTING_PREFIX}{name}", flush=True)
        try:
            probe.test_kernel(name, spec.enabled)
        except KernelMismatchError as error:
            print(f"{MISMATCH_PREFIX}{error}", flush=True)
            sys.exit(1)
        spec = replace(spec, enabled=[*spec.enabled, name])


if __name__ == "__main__":
    main()
