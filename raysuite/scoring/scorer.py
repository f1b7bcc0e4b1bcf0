"""The scorer, which runs a saved model on documents to get probabilities and token weights."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from raysuite.config.resolved import InferenceSettings
from raysuite.config.schema import ATTENTION_METHODS
from raysuite.data.occurrences import TokenizedTexts, WordOccurrences
from raysuite.data.schema import NO_WORD, Span, TokenizedDocument
from raysuite.devices import select_device
from raysuite.explanations.attribution import (
    SALIENCY_FUNCTIONS,
    DocumentAttribution,
    TokenLogitCache,
    WordAttributions,
    build_concept_table,
    build_heat_map,
    compute_embedding_gradients,
    compute_integrated_gradients,
)
from raysuite.explanations.occlusion import (
    EXPLAIN_BUDGET,
    OCCLUSION,
    REPORT_BUDGET,
    ZERO_BUDGET,
    OcclusionBudget,
    OcclusionMeasurement,
    measure_occlusion,
    rank_deletion_candidates,
)
from raysuite.models.batch import Batch, to_device
from raysuite.models.heads.layers import HeadOutput, normalize_weights
from raysuite.models.hidden_state_cache import HiddenStateCache
from raysuite.models.int8 import Int8Layers, find_int8_problem
from raysuite.models.kernels import Kernels, plan_kernels, supports_bfloat16
from raysuite.models.saved_model import SavedModel
from raysuite.models.self_test import find_kernel_failures
from raysuite.models.weights import load_classifier
from raysuite.scoring.micro_batches import MicroBatchRunner
from raysuite.scoring.precision import PrecisionSampleResult, find_precision_disagreement

# A CPU is fastest while activations fit its caches; a GPU needs much larger batches.
BATCH_TOKENS = {"cpu": 1024, "cuda": 32_768}
# A gradient needs every layer's activations, and attention weights need quadratic memory.
_SALIENCY_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
# Of the single-pass methods, this one most often finds the word with the largest occlusion effect.
_CANDIDATE_SALIENCY = "gradient_norm"
# Longer documents skip that saliency, because a backward pass holds all their windows' activations.
_MAX_CANDIDATE_SALIENCY_TOKENS = 1024
_LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True)
class DocumentScores:
    """The model outputs and token attributions of a list of documents, in input order."""

    probabilities: np.ndarray  # (documents, labels)
    concept_weights: np.ndarray  # (documents, concepts)
    token_weights: Tensor  # (all tokens, 1 + concepts), still on the device
    masked_predictions: np.ndarray | None  # from `Head.predict_with_masked_concepts`

    def attribute_words(self, occurrences: WordOccurrences) -> WordAttributions:
        """Return the token weights aggregated to the words of `occurrences`."""
        return WordAttributions(occurrences, self.token_weights)


class Scorer:
    """Holds a saved model on one device, and computes its predictions and attributions."""

    def __init__(
        self,
        model: SavedModel,
        settings: InferenceSettings,
        use_gpu: bool | None,
        expected_token_count: float = 0,
        encoder: Any = None,
        hidden_state_cache: HiddenStateCache | None = None,
        sample: pa.Table | None = None,
    ) -> None:
        """Load the model, and select its precision and kernels.

        `expected_token_count` is the approximate workload, which decides whether to compile.
        Passing the model's `encoder` avoids loading it, and `hidden_state_cache` avoids running it.
        `sample` holds usable examples on which a saliency in bfloat16 is compared with float32.
        Without it, `score.precision=auto` computes saliency in float32.
        """
        self.labels = model.labels
        self.tokenizer = model.load_tokenizer(settings.data.parser)
        self._reported_token_count = 0
        self._count_lock = threading.Lock()
        self.is_interactive = False  # True if the caller scores one text at a time.
        self._settings = settings
        self._device = select_device(use_gpu)
        self._classifier = load_classifier(model, encoder).requires_grad_(False).to(self._device)
        self._runner = MicroBatchRunner(self._classifier, settings, self._device)

        precision = "float32" if model.settings.vectors else settings.score.precision
        if precision == "auto" and not supports_bfloat16(self._device):
            precision = "float32"
        if precision == "int8":
            self._configure_int8(expected_token_count)
        elif precision != "auto":
            self._configure_precision(precision, expected_token_count)
        elif self._is_forward_only(settings.audit.method):
            self._configure_precision("bfloat16", expected_token_count)
        elif sample is None:
            self._configure_precision("float32", expected_token_count)
        else:
            self._select_precision_from_sample(sample, expected_token_count)
        if hidden_state_cache and hidden_state_cache.precision == self._precision:
            self._runner.hidden_state_cache = hidden_state_cache
        self._runner.processed_token_count = 0

    @property
    def processed_token_count(self) -> int:
        """Return the number of tokens that the model has read."""
        return self._runner.processed_token_count

    @property
    def kernels(self) -> dict[str, Any]:
        """Return the device, precision and kernels that the scorer uses."""
        return self._classifier.kernels.describe(self._device, self._precision)

    def take_token_count(self) -> int:
        """Return the number of tokens that the model has read since the last call."""
        with self._count_lock:
            token_count = (total := self.processed_token_count) - self._reported_token_count
            self._reported_token_count = total
        return token_count

    @torch.no_grad()
    def score_documents(
        self,
        documents: Sequence[TokenizedDocument],
        method: str,
        should_mask_concepts: bool = False,
    ) -> DocumentScores:
        """Return the probabilities, concept weights and token attributions by `method`.

        Attributions explain the predicted label and never use the true one. `should_mask_concepts`
        also computes `masked_predictions`.
        """
        is_forward_only = self._is_forward_only(method)
        token_budgets = BATCH_TOKENS if is_forward_only else _SALIENCY_BATCH_TOKENS
        if method == "signed_attention":
            # In int8, a token's error would recur in all its documents, and bias the keywords.
            with self._runner.disable_int8():
                self._token_logit_cache.cache_new_tokens(documents)
        with self._runner.disable_int8(not is_forward_only):
            results = self._runner.process_documents(
                documents,
                token_budgets[self._device.type],
                partial(
                    self._score_batch, method=method, should_mask_concepts=should_mask_concepts
                ),
            )
        logits, concept_weights, token_weights, *masked = results.tensors
        result_indices = results.find_row_indices()
        token_indices = results.find_token_indices(np.array(list(map(len, documents))))
        token_weights = token_weights.index_select(0, to_device(token_indices, self._device))
        ordered_concept_weights, *masked_labels = (
            tensor.cpu().numpy()[result_indices] for tensor in (concept_weights, *masked)
        )
        return DocumentScores(
            _to_probabilities(logits)[result_indices],
            ordered_concept_weights,
            token_weights,
            *masked_labels or [None],
        )

    @torch.no_grad()
    def predict_probabilities(self, documents: Sequence[TokenizedDocument]) -> np.ndarray:
        """Return the (documents, labels) probabilities, without computing attributions."""
        if not documents:
            return np.empty((0, len(self.labels)))
        return _to_probabilities(self._compute_logits(documents))

    def describe_prediction(self, probabilities: np.ndarray) -> dict[str, Any]:
        """Return the predicted label, its confidence and all (labels,) `probabilities` by name."""
        return {
            "prediction": self.labels[probabilities.argmax()],
            "confidence": float(probabilities.max()),
            "probabilities": dict(zip(self.labels, probabilities.tolist(), strict=True)),
        }

    def describe_scored_example(
        self,
        example: dict[str, Any],
        texts: TokenizedTexts,
        scores: DocumentScores,
        attribution: DocumentAttribution,
        document_index: int,
    ) -> dict[str, Any]:
        """Return the prediction, heat map and concept table of the example at `document_index`."""
        probabilities = scores.probabilities[document_index]
        stripped_text = self.tokenizer.strip_text(example["text"], attribution.spans.max(initial=0))
        return {
            "text": example["text"],
            "aspect": example.get("aspect"),
            "opinions": example.get("opinions") or [],
            **self.describe_prediction(probabilities),
            "truncated": texts.is_truncated[document_index],
            "words": build_heat_map(stripped_text, attribution, example.get("shaded", [])),
            "concepts": build_concept_table(attribution, scores.concept_weights[document_index]),
        }

    def describe_examples(
        self, examples: pa.Table, unit: str | None = None, budget: OcclusionBudget | None = None
    ) -> list[dict[str, Any]]:
        """Score `examples`, and return each one's prediction, word weights and concepts.

        The word weights come from `audit.method`, or from occlusion if `budget` is given. The
        optional column `shaded` lists the concepts whose attention is added to each word, and the
        optional column `is_occluded` is False for the examples that get no occlusion.
        """
        audit = self._settings.audit
        texts = TokenizedTexts.from_examples(examples, self.tokenizer, [unit := unit or audit.unit])
        # One word's effect on one document can be smaller than the error of int8.
        with self._runner.disable_int8(budget is not None):
            scores = self.score_documents(texts.tokens, audit.method)
        attributions = scores.attribute_words(texts.occurrences_by_unit[unit])
        rows = examples.to_pylist()
        descriptions = [
            self.describe_scored_example(
                example, texts, scores, attributions.get_document_attribution(index), index
            )
            for index, example in enumerate(rows)
        ]
        if budget is None:
            return descriptions
        measurements, token_start = [], 0
        budgets = [budget if row.get("is_occluded", True) else ZERO_BUDGET for row in rows]
        for index, probabilities in enumerate(scores.probabilities):
            tokens = texts.occurrences_by_unit[unit].map_word_indices(
                texts.tokens[index], index, token_start
            )
            weights = attributions.get_document_attribution(index).weights
            measurements.append(
                self._plan_occlusion(tokens, probabilities, weights, budgets[index])
            )
            token_start += len(tokens)
        with self._runner.disable_int8():
            measure_occlusion(measurements, self.predict_probabilities)
        return list(map(OcclusionMeasurement.add_to_description, measurements, descriptions))

    def describe_by_occlusion(self, examples: pa.Table) -> list[dict[str, Any]]:
        """Return `describe_examples` with occlusion weights, within the budget for reports."""
        return self.describe_examples(examples, budget=REPORT_BUDGET)

    def explain_text(
        self, text: str, aspect: Span | None = None, use_occlusion: bool = False
    ) -> dict[str, Any]:
        """Return the prediction and word weights of one text, and the `method` that was used."""
        examples = pa.Table.from_pylist([{"text": text, "aspect": aspect}])
        (description,) = self.describe_examples(
            examples, budget=EXPLAIN_BUDGET if use_occlusion else None
        )
        method = OCCLUSION if description.get(OCCLUSION) else self._settings.audit.method
        return description | {"method": method}

    def _plan_occlusion(
        self,
        tokens: TokenizedDocument,
        probabilities: np.ndarray,
        weights: np.ndarray,
        budget: OcclusionBudget,
    ) -> OcclusionMeasurement:
        """Rank the words to delete by `weights`, the (words,) attributions of `audit.method`.

        If `budget` does not cover every word, a saliency adds the context that attention lacks.
        """
        rankings, max_deletions = [weights], budget.count_deletions(len(tokens))
        if (
            0 < max_deletions < len(weights)
            and len(tokens) <= _MAX_CANDIDATE_SALIENCY_TOKENS
            and self._settings.audit.method != _CANDIDATE_SALIENCY
        ):
            scores = self.score_documents([tokens], _CANDIDATE_SALIENCY)
            saliency = scores.token_weights[:, 0].double().cpu()
            is_word = tokens.word_index != NO_WORD
            rankings.append(np.bincount(tokens.word_index[is_word], saliency.numpy()[is_word]))
        return OcclusionMeasurement(
            tokens, probabilities, rank_deletion_candidates(tokens, rankings), max_deletions
        )

    def _configure_precision(self, precision: str, token_count: float) -> None:
        """Cast the encoder to `precision`, and enable the kernels that pass their self-test."""
        classifier, speed = self._classifier, self._settings.speed
        self._precision, encoder = precision, classifier.encoder
        for parameter in encoder.parameters():  # Buffers (rotary frequencies) keep their dtype.
            parameter.data = parameter.data.to(getattr(torch, precision))
        if not (classifier.is_packed and speed.packed):
            classifier.kernels = Kernels(packed=False)
            return
        kernels = plan_kernels(speed, encoder, self._device, precision, token_count)
        failures = find_kernel_failures(kernels, speed, encoder.config, self._device, precision)
        classifier.kernels = kernels.disable(failures)

    def _configure_int8(self, token_count: float) -> None:
        """Add int8 layers to the float32 encoder, and record the work that cannot use them."""
        self._configure_precision("float32", token_count)
        classifier, method = self._classifier, self._settings.audit.method
        if problem := find_int8_problem(classifier.encoder.config, self._device):
            self._record_fallback(f"int8 is disabled: {problem}", logging.WARNING)
            return
        self._precision, self._runner.int8_layers = "int8", Int8Layers(classifier.encoder)
        if not self._is_forward_only(method):
            cause = f"audit.method={method} needs float32 for this model"
            self._record_fallback(f"int8 is disabled for attributions: {cause}", logging.WARNING)

    def _record_fallback(self, message: str, log_level: int = logging.DEBUG) -> None:
        """Log `message`, and add it to the `fallbacks` of `kernels`."""
        _LOGGER.log(log_level, "raysuite: %s", message)
        kernels = self._classifier.kernels
        self._classifier.kernels = replace(kernels, fallbacks=(*kernels.fallbacks, message))

    def _select_precision_from_sample(self, sample: pa.Table, token_count: float) -> None:
        """Use bfloat16 if it predicts and ranks words as float32 does on `sample`.

        The agreement depends on the weights, so it is measured for each model.
        """
        classifier, method = self._classifier, self._settings.audit.method
        texts = TokenizedTexts.from_examples(sample, self.tokenizer)

        def score_sample() -> PrecisionSampleResult:
            """Return the sample's predicted labels and word rankings at the current precision."""
            scores = self.score_documents(texts.tokens, method)
            rankings = scores.attribute_words(texts.occurrences_by_unit["word"]).rank_words()
            return PrecisionSampleResult(scores.probabilities.argmax(axis=1), rankings)

        classifier.kernels = Kernels(packed=self._settings.speed.packed)
        expected = score_sample()
        float32_weights = {
            parameter: parameter.data.cpu() for parameter in classifier.encoder.parameters()
        }
        self._configure_precision("bfloat16", token_count)
        if cause := find_precision_disagreement(expected, score_sample()):
            for parameter, weight in float32_weights.items():
                parameter.data = weight.to(self._device)
            self._configure_precision("float32", token_count)
            self._record_fallback(f"bfloat16 is disabled: {cause}")

    @cached_property
    def _token_logit_cache(self) -> TokenLogitCache:
        """Create the cache of the logits of single-token documents on first use."""
        return TokenLogitCache(
            lambda token_ids: self._compute_logits(
                self.tokenizer.build_single_token_documents(token_ids)
            ),
            self._classifier.encoder.config.vocab_size,
            len(self.labels),
            self._device,
            self.is_interactive,
        )

    def _compute_logits(self, documents: Sequence[TokenizedDocument]) -> Tensor:
        """Return the (documents, labels) logits in input order, on the model's device."""
        return self._runner.process_documents(
            documents,
            BATCH_TOKENS[self._device.type],
            lambda batch: [self._classifier(batch).logits],
        ).gather_logits()

    def _is_forward_only(self, method: str | None) -> bool:
        """Return whether one forward pass gives both the prediction and the `method` weights."""
        return method in ATTENTION_METHODS and not self._classifier.head.use_first_token_only

    def _score_batch(self, batch: Batch, method: str, should_mask_concepts: bool) -> list[Tensor]:
        """Return one micro-batch's logits, concept weights and packed token weights.

        With `should_mask_concepts`, the masked predictions follow as a fourth tensor.
        """
        output, weights = self._compute_token_weights(batch, method)
        padded_weights = torch.cat([weights[..., None], output.concept_token_weights.mT], dim=-1)
        masked_predictions = (
            [self._classifier.head.predict_with_masked_concepts(output)]
            if should_mask_concepts
            else []
        )
        return [
            output.logits,
            output.concept_weights,
            batch.packing.pack(padded_weights),
            *masked_predictions,
        ]

    def _compute_token_weights(self, batch: Batch, method: str) -> tuple[HeadOutput, Tensor]:
        """Return the head's output and the (documents, tokens) attributions by `method`."""
        classifier = self._classifier
        if method in SALIENCY_FUNCTIONS:
            gradients = compute_embedding_gradients(classifier, batch)
            output = HeadOutput(*(tensor.detach() for tensor in gradients.output))
            return output, gradients.compute_saliency(method, batch)
        output = classifier(batch)
        if method == "integrated_gradients":
            predicted_ids, step_count = output.logits.argmax(dim=1), self._settings.audit.steps
            attributions = compute_integrated_gradients(
                classifier, batch, predicted_ids, step_count
            )
            return output, normalize_weights(attributions.abs(), batch.is_word)
        if method == "signed_attention":
            return output, self._token_logit_cache.compute_signed_attention(output, batch)
        if self._is_forward_only(method):
            return output, output.token_weights
        return output, classifier.compute_first_token_attention(batch)


def _to_probabilities(logits: Tensor) -> np.ndarray:
    """Return the softmax of `logits` as a float64 NumPy array."""
    return logits.cpu().double().softmax(dim=-1).numpy()


class ConcurrentScorer(Scorer):
    """A scorer that threads share, so one builds a block's tables while the GPU runs the next.

    The model runs serially, on one thread and the default CUDA stream. Each calling thread gets its
    own stream for its reductions. On the model's stream, reading their results would wait for the
    entire next block.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._model_executor = ThreadPoolExecutor(1)
        self._thread_state = threading.local()
        # Initialize on the model thread too, because torch's compiler settings are thread-local.
        self._model_executor.submit(self._initialize_on_model_thread, *args, **kwargs).result()

    def score_documents(
        self,
        documents: Sequence[TokenizedDocument],
        method: str,
        should_mask_concepts: bool = False,
    ) -> DocumentScores:
        """Score on the model thread, then switch the calling thread to its own CUDA stream."""
        if getattr(self._thread_state, "is_model_thread", False):
            return super().score_documents(documents, method, should_mask_concepts)
        scores = self._model_executor.submit(
            super().score_documents, documents, method, should_mask_concepts
        ).result()
        # `score_documents` ends by reading results back, so the weights are complete on any stream.
        if scores.token_weights.is_cuda:
            if not hasattr(self._thread_state, "stream"):
                self._thread_state.stream = torch.cuda.Stream(self._device, priority=-1)
            torch.cuda.set_stream(self._thread_state.stream)
            scores.token_weights.record_stream(self._thread_state.stream)
        return scores

    def predict_probabilities(self, documents: Sequence[TokenizedDocument]) -> np.ndarray:
        """Return the (documents, labels) probabilities, computed on the model thread."""
        return self._model_executor.submit(super().predict_probabilities, documents).result()

    def _initialize_on_model_thread(self, *args: Any, **kwargs: Any) -> None:
        """Mark the current thread as the model thread, and run `Scorer.__init__` on it."""
        self._thread_state.is_model_thread = True
        super().__init__(*args, **kwargs)
