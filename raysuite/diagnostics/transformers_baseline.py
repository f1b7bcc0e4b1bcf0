"""A standard transformers loop that serves as the speed baseline.

It receives token ids, so it does no tokenization, and its head is cheaper than the AAN head.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForSequenceClassification

from raysuite.data.batching import group_by_length
from raysuite.data.schema import TokenizedDocument, TokenRole
from raysuite.models.encoders import load_encoder_config, suppress_transformers_output
from raysuite.training.objective import build_opinion_mask
from raysuite.training.rows import TokenizedRows


@dataclass(frozen=True)
class BaselineConfig:
    """The optimizations that the baseline loop uses."""

    use_bfloat16: bool = False  # applies only on a GPU
    is_tuned: bool = False  # batches of similar length, and fused AdamW
    micro_batch_tokens: int | None = None  # the micro-batch size; None does not split batches
    is_compiled: bool = False
    # Read by the launcher of the process. raysuite's training workers use huge pages too.
    use_huge_pages: bool = True
    # Give annotated rows a separate micro-batch, so that only they need second-order gradients.
    should_split_annotated: bool = False


def build_baseline_step(
    baseline_config: BaselineConfig,
    encoder_directory: str | Path,
    label_count: int,
    dropout: float | None,
    device: torch.device,
    *,
    is_training: bool = True,
    uses_iega: bool = False,
) -> Callable[[TokenizedRows], None]:
    """Load a transformers classifier, and return a function that trains on or scores one batch."""
    use_bfloat16 = baseline_config.use_bfloat16 and device.type == "cuda"
    config = load_encoder_config(encoder_directory, dropout)
    config.num_labels = label_count
    with suppress_transformers_output():
        model = AutoModelForSequenceClassification.from_pretrained(
            encoder_directory,
            config=config,
            attn_implementation="eager" if uses_iega else None,  # SDPA has no second derivative
            dtype=torch.bfloat16 if use_bfloat16 and not is_training else torch.float32,
        )
    model = model.to(device).train(is_training)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-5, fused=baseline_config.is_tuned or None
    )
    forward = torch.compile(model, dynamic=True) if baseline_config.is_compiled else model
    accepts_segments = "token_type_ids" in inspect.signature(model.forward).parameters
    has_token_types = getattr(config, "type_vocab_size", 0) > 1

    def to_device(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device, non_blocking=True)

    def pad_inputs(rows: TokenizedRows) -> dict[str, torch.Tensor]:
        """Return the model's keyword arguments for `rows`, padded to the longest row."""
        attention_mask = np.arange(rows.lengths.max()) < rows.lengths[:, None]
        ids = np.full(attention_mask.shape, config.pad_token_id or 0)
        segment_ids = 0 * attention_mask
        ids[attention_mask] = np.concatenate([document.ids for document in rows.documents])
        if uses_iega and has_token_types:
            segment_ids[attention_mask] = (
                np.concatenate(list(map(_get_roles, rows.documents))) >= TokenRole.ASPECT_QUERY
            )
        arrays = {"input_ids": ids, "attention_mask": 1 * attention_mask}
        if accepts_segments:
            arrays["token_type_ids"] = segment_ids
        return {name: to_device(array) for name, array in arrays.items()}

    def compute_loss_sum(rows: TokenizedRows) -> torch.Tensor:
        """Return the cross-entropy summed over `rows`, plus the IEGA term if `uses_iega`."""
        inputs, labels = pad_inputs(rows), to_device(rows.labels)
        # A tuned loop skips the second-order gradient if no row is annotated.
        if not uses_iega or (baseline_config.is_tuned and not rows.is_annotated.any()):
            return cross_entropy(forward(**inputs).logits, labels, reduction="sum")
        embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
        loss = cross_entropy(
            model(inputs_embeds=embeddings, **inputs).logits, labels, reduction="sum"
        )
        (gradient,) = torch.autograd.grad(loss, embeddings, create_graph=True)
        saliency = (gradient * embeddings).sum(dim=-1).abs() * inputs["attention_mask"]
        is_opinion = to_device(build_opinion_mask(rows.documents, rows.opinions, saliency.shape))
        opinion_fractions = (saliency * is_opinion).sum(dim=1) / (saliency.sum(dim=1) + 1e-12)
        return loss - 0.01 * opinion_fractions.sum()

    def split_batch(batch: TokenizedRows) -> list[TokenizedRows]:
        """Split `batch` into micro-batches by annotation or by length, if configured."""
        if baseline_config.should_split_annotated:
            is_annotated = batch.is_annotated
            return [
                batch.take(np.flatnonzero(is_annotated == value))
                for value in np.unique(is_annotated)
            ]
        if baseline_config.micro_batch_tokens is None:
            return [batch]
        groups = group_by_length(batch.lengths, baseline_config.micro_batch_tokens, is_packed=False)
        return [batch.take(group) for group in groups]

    def train_batch(batch: TokenizedRows) -> None:
        """Accumulate gradients over the micro-batches of `batch`, and take one optimizer step."""
        for rows in split_batch(batch):
            with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
                loss = compute_loss_sum(rows) / len(batch)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    @torch.inference_mode()
    def score_batch(batch: TokenizedRows) -> None:
        """Compute and discard the probabilities of `batch`, for timing."""
        for rows in split_batch(batch):
            forward(**pad_inputs(rows)).logits.softmax(dim=-1)

    return train_batch if is_training else score_batch


def _get_roles(document: TokenizedDocument) -> np.ndarray:
    """Return the `TokenRole` of each token, or zeros if `document` has no aspect."""
    return np.zeros_like(document.ids) if document.roles is None else document.roles
