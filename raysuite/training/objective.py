"""The training objective: its losses, micro-batches, optimizer and schedules.

The IEGA loss moves each row's saliency onto its opinion words. docs/iega.md has the formulas.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy

from raysuite.config.schema import Settings
from raysuite.data.batching import build_padding_sequences
from raysuite.data.schema import TokenizedDocument
from raysuite.explanations.attribution import EmbeddingGradients, compute_embedding_gradients
from raysuite.models.batch import Batch, Collator, to_device
from raysuite.models.classifier import Classifier
from raysuite.models.heads.layers import HeadOutput, cast_to_at_least_float32
from raysuite.training.cuda_graphs import MicroBatchGraphs
from raysuite.training.rows import TokenizedRows

# This bounds the slope of the logarithm, so that a row with almost no saliency on its opinion words
# cannot dominate a step.
_LOG_OFFSET = 0.05

# Second-order attention is unfused, and padding would triple its memory on longer documents.
MAX_FIXED_SECOND_ORDER_LENGTH = 128

LOGGED_METRICS = ("classification", "diversity", "opinion_share")
OPINION_SHARE_INDEX = LOGGED_METRICS.index("opinion_share")


class IegaOutput(NamedTuple):
    """The result of a second-order forward pass."""

    output: HeadOutput
    loss: Tensor  # (documents,)
    opinion_share: Tensor  # (documents,) fraction of gradient × input on opinion words


def build_opinion_mask(
    documents: Sequence[TokenizedDocument],
    opinions: Sequence[np.ndarray],
    padded_shape: Sequence[int],
) -> np.ndarray:
    """Return a boolean (documents, tokens) mask of the tokens that belong to opinion words.

    `opinions` holds word indices. Rows of `padded_shape` beyond `documents` are False.
    """
    mask = np.zeros(padded_shape, dtype=bool)
    for mask_row, document, word_indices in zip(mask, documents, opinions, strict=False):
        mask_row[: len(document)] = np.isin(document.word_index, word_indices)
    return mask


def _compute_unsigned_loss(
    input_gradients: EmbeddingGradients, batch: Batch, is_opinion: Tensor
) -> Tensor:
    """Return minus the fraction of each document's gradient × input saliency on opinion tokens."""
    return -(input_gradients.compute_saliency("gradient_x_input", batch) * is_opinion).sum(dim=1)


def _compute_signed_loss(
    input_gradients: EmbeddingGradients, batch: Batch, is_opinion: Tensor
) -> Tensor:
    """Return each document's signed IEGA loss, which rewards opinion words that support the label.

    Without the sign, each row keeps whichever sign it starts with, and the gradients of rows
    conflict. The gradient norm term makes the model depend on the opinion words in every direction,
    not only along their embeddings.
    """
    signs = batch.packing.unpack(
        (input_gradients.gradient * input_gradients.embeddings).sum(dim=-1).sign()
    )
    norm_fraction = (input_gradients.compute_saliency("gradient_norm", batch) * is_opinion).sum(
        dim=1
    )
    return (
        _compute_unsigned_loss(input_gradients, batch, signs * is_opinion)
        - (norm_fraction + _LOG_OFFSET).log()
    )


def _compute_repair_penalty(
    input_gradients: EmbeddingGradients, batch: Batch, is_repair_word: Tensor
) -> Tensor:
    """Return the saliency on the words to unlearn, per document and summed over two methods."""
    methods = ("gradient_x_input", "gradient_norm")
    saliencies = torch.stack(
        [input_gradients.compute_saliency(method, batch) for method in methods]
    )
    return (saliencies * is_repair_word).sum(dim=(0, 2))


# By the value of `iega.loss`.
SALIENCY_LOSSES: dict[str, Callable[[EmbeddingGradients, Batch, Tensor], Tensor]] = {
    "signed": _compute_signed_loss,
    "share": _compute_unsigned_loss,
}


def compute_iega_loss(
    classifier: Classifier, batch: Batch, labels: Tensor, is_opinion: Tensor, settings: Settings
) -> IegaOutput:
    """Return the head's output and each document's saliency loss, which is differentiable.

    With `repair.method=penalty`, `is_opinion` marks the words to unlearn.
    """
    uses_penalty = settings.repair.method == "penalty"
    compute_loss = _compute_repair_penalty if uses_penalty else SALIENCY_LOSSES[settings.iega.loss]
    with _enable_double_backward(classifier, settings.iega.dropout):
        input_gradients = compute_embedding_gradients(classifier, batch, labels, create_graph=True)
    with torch.no_grad():
        opinion_share = -_compute_unsigned_loss(input_gradients, batch, is_opinion)
    return IegaOutput(
        input_gradients.output, compute_loss(input_gradients, batch, is_opinion), opinion_share
    )


@contextmanager
def _enable_double_backward(classifier: Classifier, use_dropout: bool) -> Iterator[None]:
    """Temporarily switch `classifier` to kernels that have second derivatives.

    Fused and compiled kernels have none. Activation checkpointing is suspended because its
    recomputation would use those kernels again. Dropout is disabled unless `use_dropout` is set.
    """
    eval_modules = [
        module
        for module in classifier.modules()
        if module.training and (not use_dropout or getattr(module, "gradient_checkpointing", False))
    ]
    for module in eval_modules:
        module.training = False
    kernels = classifier.kernels
    classifier.kernels = kernels.to_twice_differentiable()
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        classifier.kernels = kernels
        for module in eval_modules:
            module.training = True


class LossSpec(NamedTuple):
    """Which loss terms a micro-batch computes, and the multiplier of each row's terms."""

    loss_factor: float = 0.0
    iega_factor: float = 0.0
    is_second_order: bool = False  # whether it computes the IEGA loss, with an opinion mask
    is_masked: bool = False  # whether all rows are masked out, as in a dummy micro-batch


class MicroBatch(NamedTuple):
    """The inputs of one forward and backward pass through `Objective`."""

    batch: Batch
    # These four tensors have the shape (documents,).
    labels: Tensor
    row_mask: Tensor  # 0 for a padding row, and 1 otherwise
    loss_factors: Tensor
    iega_factors: Tensor
    is_opinion: Tensor | None  # (documents, tokens); None unless the pass is second-order
    is_fixed: bool  # whether it is padded to a shape that a CUDA graph can replay


def build_micro_batch(
    rows: TokenizedRows,
    collate: Collator,
    device: torch.device,
    loss_spec: LossSpec,
    is_fixed: bool,
) -> MicroBatch:
    """Collate `rows` into a `MicroBatch` on `device`.

    `is_fixed` requests padding to a shape that a CUDA graph can replay, where the rows allow it.
    """
    documents, padded_length, is_opinion = rows.documents, None, None
    is_too_long = loss_spec.is_second_order and rows.lengths.max() > MAX_FIXED_SECOND_ORDER_LENGTH
    if is_fixed := is_fixed and collate.is_single_sequence(documents) and not is_too_long:
        padding_documents, padded_length = build_padding_sequences(documents, collate.max_length)
        documents = documents + padding_documents
    batch = collate(documents, device, padded_length)
    # This applies even if all rows are masked out: under ZeRO 2, all ranks must produce their
    # gradients in the same order.
    if loss_spec.is_second_order:
        mask = build_opinion_mask(rows.documents, rows.opinions, batch.is_word.shape)
        is_opinion = to_device(mask, device)
    labels = np.pad(rows.labels, (0, len(documents) - len(rows)))
    columns = np.zeros((3, len(documents)), dtype=np.float32)
    if not loss_spec.is_masked:
        row_values = np.array([1, loss_spec.loss_factor, loss_spec.iega_factor])
        columns[:, : len(rows)] = row_values[:, None]
    row_mask, loss_factors, iega_factors = to_device(columns, device)
    return MicroBatch(
        batch, to_device(labels, device), row_mask, loss_factors, iega_factors, is_opinion, is_fixed
    )


def compute_ramp_factor(step: int, total_steps: int, ramp: float) -> float:
    """Return the multiplier of `iega.weight` at the 1-based `step`.

    It rises linearly to 1 over the fraction `ramp` of `total_steps`.
    """
    return min(step / (ramp * total_steps), 1.0) if ramp else 1.0


def compute_learning_rate_factor(
    step: int, total_steps: int, warmup: float, delay: int = 0
) -> float:
    """Return the multiplier of the peak learning rate at the 1-based `step`.

    It is zero for `delay` steps, rises linearly for the fraction `warmup` of `total_steps`, and
    then decays linearly.
    """
    if step <= delay:
        return 0.0
    step, active_steps = step - delay, total_steps - delay
    warmup_steps = min(max(round(warmup * total_steps), 1), active_steps)
    return min(step / warmup_steps, (active_steps - step + 1) / (active_steps - warmup_steps + 1))


def compute_bias_correction(step: int, delay: int, betas: tuple[float, float]) -> float:
    """Return the learning rate factor that makes Adam behave as if it had started after `delay`.

    Adam counts the `delay` steps in which a parameter group's gradients were zero, because ZeRO
    keeps one step count for all groups. Its own correction would double the first updates.
    """
    if step <= delay:
        return 1.0
    first_moment_ratio, second_moment_ratio = (
        (1 - beta ** (step - delay)) / (1 - beta**step) for beta in betas
    )
    return second_moment_ratio**0.5 / first_moment_ratio


class Losses(NamedTuple):
    """Per-document losses and metrics, each of shape (documents,).

    Dividing their sums by a global row count makes the result independent of the world size.
    """

    total: Tensor  # excludes `iega`, which is averaged over the annotated rows only
    iega: Tensor
    classification: Tensor
    diversity: Tensor
    opinion_share: Tensor
    predictions: Tensor


class Objective(nn.Module):
    """The module that DeepSpeed wraps, which computes the loss of a micro-batch.

    A frozen encoder is not a submodule, and its hidden states arrive in `Batch.states`.
    """

    def __init__(self, classifier: Classifier, settings: Settings) -> None:
        super().__init__()
        self.trained = classifier.head if settings.model.freeze_encoder else classifier
        self.settings = settings.train
        self.graphs: MicroBatchGraphs | None = None
        self.trains_encoder = True  # false during `train.head_steps`
        self._compute_iega_loss = partial(compute_iega_loss, classifier, settings=settings)

    def forward(self, micro_batch: MicroBatch) -> tuple[Tensor, ...]:
        """Return the scalar loss, the sums of `LOGGED_METRICS` and the predicted label indices.

        DeepSpeed allows a second-order pass only inside this method.
        """
        if self.graphs and self.training and self.trains_encoder:
            loss, *other_outputs = self.accumulate_gradients(micro_batch)
            return self.graphs.attach_gradients(loss), *other_outputs
        with self._freeze_encoder():
            return self.compute_outputs(micro_batch)

    def accumulate_gradients(self, micro_batch: MicroBatch) -> tuple[Tensor, ...]:
        """Return what `forward` does, and add the loss's gradients to `self.graphs.gradients`."""
        assert self.graphs is not None
        with self._freeze_encoder():
            return self.graphs.accumulate(self.compute_outputs, micro_batch, micro_batch.is_fixed)

    @contextmanager
    def _freeze_encoder(self) -> Iterator[None]:
        """Unless `trains_encoder` is set, keep the encoder's weights out of the autograd graph."""
        if self.trains_encoder or not isinstance(classifier := self.trained, Classifier):
            yield
            return
        frozen_weights = [
            weight for weight in classifier.encoder.parameters() if weight.requires_grad
        ]
        kernels = classifier.kernels
        # The head-only steps are too few to justify recompiling the layers without gradients.
        classifier.kernels = replace(kernels, compiled=False)
        for weight in frozen_weights:
            weight.requires_grad_(False)
        try:
            yield
        finally:
            classifier.kernels = kernels
            for weight in frozen_weights:
                weight.requires_grad_(True)

    def compute_losses(
        self, batch: Batch, labels: Tensor, is_opinion: Tensor | None = None
    ) -> Losses:
        """Run the model and return per-document losses. `is_opinion` enables the IEGA loss."""
        iega = opinion_share = torch.zeros(len(labels), device=labels.device)
        if is_opinion is not None:
            output, iega, opinion_share = self._compute_iega_loss(batch, labels, is_opinion)
        elif batch.states is None:
            output = self.trained(batch)
        else:
            output = self.trained(batch.states.to(next(self.parameters()).dtype), batch)
        classification = cross_entropy(
            cast_to_at_least_float32(output.logits), labels, reduction="none"
        )
        return Losses(
            total=classification + self.settings.diversity_weight * output.penalty,
            iega=iega,
            classification=classification.detach(),
            diversity=output.penalty.detach(),
            opinion_share=opinion_share,
            predictions=output.logits.argmax(dim=-1),
        )

    def compute_outputs(self, micro_batch: MicroBatch) -> tuple[Tensor, ...]:
        """Return the weighted scalar loss, the sums of `LOGGED_METRICS` and the predictions."""
        losses = self.compute_losses(micro_batch.batch, micro_batch.labels, micro_batch.is_opinion)
        loss = (
            losses.total * micro_batch.loss_factors + losses.iega * micro_batch.iega_factors
        ).sum()
        row_metrics = torch.stack([getattr(losses, name) for name in LOGGED_METRICS])
        return loss, (row_metrics * micro_batch.row_mask).sum(dim=1), losses.predictions

    def create_optimizer(self) -> torch.optim.AdamW:
        """Create AdamW. Each parameter group also stores its schedule's `peak_lr` and `delay`."""
        settings = self.settings
        groups: dict[tuple[Any, ...], dict[str, Any]] = {}
        for name, parameter in self.trained.named_parameters():
            if not parameter.requires_grad:
                continue
            if name.startswith("encoder."):
                learning_rate, delay = settings.lr, settings.head_steps
            else:
                # At a low learning rate, all concept vectors converge on the same few words.
                is_concept = "concept_vectors" in name
                learning_rate, delay = settings.concept_lr if is_concept else settings.head_lr, 0
            weight_decay = settings.weight_decay if parameter.ndim > 1 else 0.0
            group = {
                "lr": learning_rate,
                "peak_lr": learning_rate,
                "delay": delay,
                "weight_decay": weight_decay,
            }
            key = tuple(group.values())
            groups.setdefault(key, {**group, "params": []})["params"].append(parameter)
        return torch.optim.AdamW(list(groups.values()), fused=True)


def register_gradient_clipping(
    optimizer: torch.optim.Optimizer, parameters: list[nn.Parameter], max_norm: float
) -> None:
    """Make each `optimizer.step()` first clip the gradients of `parameters` to `max_norm`."""

    def clip_gradients(*_: Any) -> None:
        nn.utils.clip_grad_norm_(parameters, max_norm)

    optimizer.register_step_pre_hook(clip_gradients)
