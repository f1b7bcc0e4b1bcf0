"""One rank's part of each optimizer step and dev evaluation.

All ranks must make the same calls in the same order.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from raysuite.data.batching import assign_micro_batches
from raysuite.data.schema import TokenizedDocument
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import load_encoder
from raysuite.models.hidden_state_cache import HiddenStateCache, compute_state_key, count_state_rows
from raysuite.models.huggingface_classifier import load_huggingface_classifier
from raysuite.models.weights import read_classifier
from raysuite.scoring.metrics import compute_classification_metrics
from raysuite.storage.cache import download_to_cache
from raysuite.training.cuda_graphs import (
    CAPTURERS,
    OUT_OF_MEMORY_CAUSE,
    MicroBatchGraphs,
    OptimizerGraph,
)
from raysuite.training.engine import (
    attach_persistent_embedding_gradient,
    initialize_engine,
    select_kernels,
    select_precision,
    uses_torch_optimizer_step,
)
from raysuite.training.job import TrainingJob
from raysuite.training.metrics_logger import to_finite_array
from raysuite.training.objective import (
    OPINION_SHARE_INDEX,
    LossSpec,
    MicroBatch,
    Objective,
    build_micro_batch,
    compute_bias_correction,
    compute_learning_rate_factor,
    compute_ramp_factor,
)
from raysuite.training.row_view import RowView
from raysuite.training.rows import TokenizedRows

_DEFAULT_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
# A second-order micro-batch also stores the graph of its first backward pass, and unfused attention
# weights.
_SECOND_ORDER_MEMORY_FACTOR = 2

# A rank reads the lengths and annotation flags of all rows, and takes only its own rows.
type GlobalBatch = RowView | TokenizedRows


class FrozenEncoderCache:
    """Computes a frozen encoder's hidden states, and caches up to `cache_gb` of them in memory."""

    def __init__(self, classifier: Classifier, device: torch.device, cache_gb: float) -> None:
        classifier.encoder.to(device).eval().requires_grad_(False)
        self.disk_cache: HiddenStateCache | None = None  # states that a sweep has precomputed
        self._classifier, self._device = classifier, device
        self._memory_cache: dict[int, Tensor] = {}
        self._free_bytes = cache_gb * 1e9

    @torch.no_grad()
    def __call__(self, documents: Sequence[TokenizedDocument]) -> Tensor:
        """Return the hidden states of `documents`, as `Classifier.compute_hidden_states` would."""
        states_by_index = {
            index: states
            for index, document in enumerate(documents)
            if (states := self._get_cached_states(document)) is not None
        }
        if uncached_by_index := {
            index: document
            for index, document in enumerate(documents)
            if index not in states_by_index
        }:
            classifier, uncached = self._classifier, list(uncached_by_index.values())
            new_states = classifier.compute_hidden_states(
                classifier.collate(uncached, self._device)
            )
            row_counts = count_state_rows(classifier, uncached)
            states_by_index |= zip(uncached_by_index, new_states.split(row_counts), strict=True)
            # Every epoch reads all rows, so eviction would not improve the hit rate.
            if new_states.nbytes <= self._free_bytes:
                self._memory_cache |= zip(
                    map(compute_state_key, uncached),
                    new_states.cpu().split(row_counts),
                    strict=True,
                )
                self._free_bytes -= new_states.nbytes
        document_states = [
            states_by_index[index].to(self._device, non_blocking=True)
            for index in range(len(documents))
        ]
        return torch.cat(document_states)

    def _get_cached_states(self, document: TokenizedDocument) -> Tensor | None:
        """Return the hidden states of `document` from the disk or memory cache, or None."""
        stored_states = self.disk_cache.get(document) if self.disk_cache else None
        return (
            self._memory_cache.get(compute_state_key(document))
            if stored_states is None
            else stored_states
        )


class Trainer:
    """The model, optimizer and DeepSpeed engine of one rank."""

    def __init__(self, job: TrainingJob, device: torch.device, encoder: Any = None) -> None:
        """Build the model and engine. An optional preloaded `encoder` is copied, not modified."""
        settings = job.settings
        self.job, self.device = job, device
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.batch_tokens = settings.train.batch_tokens or _DEFAULT_BATCH_TOKENS[device.type]
        self.precision = select_precision(settings, device)

        self.classifier = _create_initial_classifier(job, encoder)
        encoder = self.classifier.encoder
        self.classifier.kernels = select_kernels(job, self.classifier, device, self.precision)
        self.frozen_encoder_cache = None
        if settings.model.freeze_encoder:
            self.frozen_encoder_cache = FrozenEncoderCache(
                self.classifier, device, settings.train.cache_gb
            )
        elif settings.deepspeed.activation_checkpointing:
            encoder.gradient_checkpointing_enable({"use_reentrant": False})
            # Input gradients would add an encoder backward pass to the head-only steps.
            encoder.disable_input_require_grads()

        self.objective = Objective(self.classifier, settings)
        self.optimizer = self.objective.create_optimizer()
        names = {parameter: name for name, parameter in self.objective.named_parameters()}
        # Record the parameters in optimizer order, before DeepSpeed replaces them with its own
        # tensors.
        self.trained_parameters = {
            names[parameter]: parameter
            for group in self.optimizer.param_groups
            for parameter in group["params"]
        }
        self.engine = initialize_engine(self.objective, self.optimizer, job, self.precision)
        self._optimizer_graph = None
        if self.classifier.kernels.cuda_graphs:
            create_capturer = CAPTURERS[device.type]
            self.objective.graphs = graphs = MicroBatchGraphs(self.objective, create_capturer())
            if self.classifier.kernels.optimizer_in_graph:
                self._optimizer_graph = OptimizerGraph(self.optimizer, graphs, create_capturer())
        elif device.type == "cpu" and uses_torch_optimizer_step(settings, self.precision):
            embedding = encoder.get_input_embeddings()
            if self.classifier.is_packed and embedding.weight.requires_grad:
                attach_persistent_embedding_gradient(embedding, self.engine)
        self.engine.train()

    def train_step(self, batch: GlobalBatch, step: int) -> Tensor:
        """Run one optimizer step on a global batch. Return this rank's sums of `LOGGED_METRICS`."""
        settings = self.job.settings.train
        # Seeding each step gives a resumed run the same dropout masks as an uninterrupted run.
        seed = int(np.random.SeedSequence([settings.seed, step, self.rank]).generate_state(1)[0])
        # `torch.manual_seed` is slow: it formats a stack trace for each unavailable device type.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        self.objective.trains_encoder = step > settings.head_steps

        iega = self.job.settings.iega
        all_indices, annotated_indices = np.arange(len(batch)), np.flatnonzero(batch.is_annotated)
        iega_weight = iega.weight * compute_ramp_factor(step, self.job.total_steps, iega.ramp)
        # DeepSpeed averages the workers' gradients, and the batch's mean needs their sum.
        loss_factor = self.world_size / len(batch)
        iega_factor = self.world_size * iega_weight / max(len(annotated_indices), 1)
        # The second-order path has its own dropout and kernels. If only some rows took it for their
        # classification loss, the model would learn the label from the path.
        if self.job.is_fully_annotated:
            loss_spec = LossSpec(loss_factor, iega_factor, is_second_order=True)
            metric_sums = self._accumulate_gradients(batch, all_indices, loss_spec)
        else:
            metric_sums = self._accumulate_gradients(batch, all_indices, LossSpec(loss_factor))
            if len(annotated_indices):
                loss_spec = LossSpec(iega_factor=iega_factor, is_second_order=True)
                iega_sums = self._accumulate_gradients(batch, annotated_indices, loss_spec)
                metric_sums[OPINION_SHARE_INDEX] = iega_sums[OPINION_SHARE_INDEX]
        self._step_optimizer(step)
        return metric_sums

    def describe_kernels(self) -> dict[str, Any]:
        """Return the record of the kernels that this rank uses."""
        kernels, graphs = self.classifier.kernels, self.objective.graphs
        if graphs and graphs.is_disabled:
            kernels = replace(
                kernels.disable({"cuda_graphs": OUT_OF_MEMORY_CAUSE}),
                optimizer_in_graph=kernels.optimizer_in_graph,
            )
        return kernels.describe(self.device, self.precision)

    def close(self) -> None:
        """Remove ZeRO's hooks, which would keep the model and its graphs in memory."""
        self.engine.destroy()

    def _accumulate_gradients(
        self, batch: GlobalBatch, indices: np.ndarray, loss_spec: LossSpec
    ) -> Tensor:
        """Backpropagate this rank's shard of the rows at `indices`, and return its metric sums."""
        min_count, micro_batch_sums = self.job.settings.train.accumulation, []
        for local_rows, local_spec in self._iter_local_rows(batch, indices, loss_spec, min_count):
            loss, metric_sums, _ = self._run_forward(local_rows, local_spec)
            if not self._optimizer_graph:
                self.engine.backward(loss)
            micro_batch_sums.append(metric_sums)
        return torch.stack(micro_batch_sums).sum(dim=0)

    def _run_forward(self, rows: TokenizedRows, loss_spec: LossSpec) -> tuple[Tensor, ...]:
        """Run one micro-batch of `rows` and return the outputs of `Objective.forward`.

        With an optimizer graph, this also accumulates the gradients. If the GPU runs out of memory
        with CUDA graphs, they are disabled and the micro-batch is retried.
        """
        graphs = self.objective.graphs
        forward = self.objective.accumulate_gradients if self._optimizer_graph else self.engine
        if graphs and not graphs.is_disabled and self.objective.trains_encoder:
            with suppress(torch.OutOfMemoryError):
                return forward(self._create_micro_batch(rows, loss_spec, is_fixed=True))
            graphs.disable()  # retry below, without the graphs' memory pool and padding
        return forward(self._create_micro_batch(rows, loss_spec))

    def _step_optimizer(self, step: int) -> None:
        """Set the scheduled learning rates for `step` and apply the accumulated gradients."""
        groups, settings = self.optimizer.param_groups, self.job.settings
        learning_rates = [
            group["peak_lr"]
            * compute_learning_rate_factor(
                step, self.job.total_steps, settings.train.warmup, group["delay"]
            )
            * compute_bias_correction(step, group["delay"], group["betas"])
            for group in groups
        ]
        if self._optimizer_graph:
            if self.world_size > 1:
                # `allreduce_gradients` does nothing outside of `engine.step`.
                self.engine.buffered_allreduce_fallback()
            self._optimizer_graph.step(learning_rates)
            return
        for group, learning_rate in zip(groups, learning_rates, strict=True):
            group["lr"] = learning_rate
        if not self.objective.trains_encoder and uses_torch_optimizer_step(
            settings, self.precision
        ):
            for parameter in self.trained_parameters.values():
                # Adam must count this step for every parameter, as it does under ZeRO.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        self.engine.step()

    @torch.no_grad()
    def evaluate(self, windows: Iterable[GlobalBatch]) -> dict[str, float]:
        """Return the row count, loss, accuracy and macro-F1 on `windows`, over all ranks."""
        self.engine.eval()
        label_count = len(self.job.labels)
        confusion = torch.zeros(label_count * label_count, dtype=torch.int64, device=self.device)
        loss_sum = torch.zeros(1, dtype=torch.float64, device=self.device)
        for window in windows:
            for rows, loss_spec in self._iter_local_rows(
                window, np.arange(len(window)), LossSpec()
            ):
                micro_batch = self._create_micro_batch(rows, loss_spec)
                _, metric_sums, predictions = self.engine(micro_batch)
                confusion.index_add_(
                    0, micro_batch.labels * label_count + predictions, micro_batch.row_mask.long()
                )
                loss_sum += metric_sums[0]
        self.engine.train()
        for sums in (confusion, loss_sum):
            dist.all_reduce(sums)
        matrix = confusion.cpu().numpy().reshape(label_count, label_count)
        metrics = compute_classification_metrics(matrix, self.job.labels)
        return {
            "rows": int(matrix.sum()),
            "loss": float(to_finite_array(loss_sum)[0] / matrix.sum()),
            "accuracy": metrics["accuracy"],
            "macro_f1": metrics["macro_f1"],
        }

    def _iter_local_rows(
        self, batch: GlobalBatch, indices: np.ndarray, loss_spec: LossSpec, min_count: int = 1
    ) -> Iterator[tuple[TokenizedRows, LossSpec]]:
        """Yield the rows and `LossSpec` of this rank's micro-batches of the rows at `indices`.

        A rank without rows gets a dummy micro-batch, so that all ranks run the same collectives.
        """
        lengths = batch.lengths[indices]
        memory_factor = _SECOND_ORDER_MEMORY_FACTOR if loss_spec.is_second_order else 1
        token_budget = self.batch_tokens // memory_factor
        for group in assign_micro_batches(
            lengths, self.rank, self.world_size, token_budget, self.classifier.is_packed, min_count
        ):
            if len(group):
                yield batch.take(indices[group]), loss_spec
            else:
                shortest_row = batch.take(indices[lengths.argmin(keepdims=True)])
                yield shortest_row, loss_spec._replace(is_masked=True)

    def _create_micro_batch(
        self, rows: TokenizedRows, loss_spec: LossSpec, is_fixed: bool = False
    ) -> MicroBatch:
        """Collate `rows` into a micro-batch, with cached hidden states if the encoder is frozen."""
        collate = self.classifier.collate
        micro_batch = build_micro_batch(rows, collate, self.device, loss_spec, is_fixed)
        if self.frozen_encoder_cache and micro_batch.is_opinion is None:
            return micro_batch._replace(
                batch=micro_batch.batch._replace(states=self.frozen_encoder_cache(rows.documents))
            )
        return micro_batch


def _create_initial_classifier(job: TrainingJob, encoder: Any) -> Classifier:
    """Return the model to repair, or a classifier with a new head on a copy of the encoder.

    Even freshly loaded weights are copied: memory-mapped tensors are unaligned, which changes
    floating-point rounding.
    """
    settings, label_count = job.settings.model, len(job.labels)
    dropout = settings.encoder_dropout
    if job.settings.repair.is_requested:
        model_directory = download_to_cache(job.directory.model)
        if job.is_external_model:
            return copy.deepcopy(load_huggingface_classifier(model_directory, settings, dropout))
        return copy.deepcopy(read_classifier(model_directory, label_count, settings, dropout))
    if encoder is None:
        encoder = load_encoder(download_to_cache(job.directory.model), dropout)
    encoder = copy.deepcopy(encoder)
    torch.manual_seed(job.settings.train.seed)
    return Classifier(encoder, label_count, settings)
