"""The public functions that apply a trained model: `evaluate`, `predict`, `load` and `explain`.

`load` and `explain` always run in the calling process, without Ray.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast, overload

import pyarrow as pa

from raysuite.api.model_inputs import (
    list_corpus_files,
    list_input_paths,
    open_corpus_for_model,
    open_model,
    open_reference_corpora,
)
from raysuite.api.workspace import open_workspace
from raysuite.config.loader import DataSource, Overrides, PathLike
from raysuite.config.resolved import InferenceSettings, has_explicit_method
from raysuite.data.corpus import Corpus, count_read_characters
from raysuite.data.readers.absa.spans import find_term_spans
from raysuite.data.readers.text_io import MAX_DOCUMENT_CHARACTERS
from raysuite.data.schema import Span
from raysuite.data.text import has_words
from raysuite.errors import UserError
from raysuite.explanations.aggregation import DOCUMENT_KEYS, RunningSum
from raysuite.inference.checkpoint import (
    ScoringCheckpoint,
    build_scoring_manifest,
    open_temporary_checkpoint,
)
from raysuite.inference.evaluation import ReduceOptions, evaluate_corpora
from raysuite.inference.execution import score_corpora, select_executor
from raysuite.inference.executor import ScoringExecutor, load_scorer
from raysuite.inference.summaries import select_prediction_columns, validate_keep_columns
from raysuite.models.saved_model import SavedModel
from raysuite.progress import Progress
from raysuite.report.pages import render_explanation_page
from raysuite.results.scoring import EvaluateResult, ExplainResult, PredictResult, TextPrediction
from raysuite.scoring.assessment import (
    build_corpus_assessment,
    count_rows_and_tokens,
    list_prediction_warnings,
)
from raysuite.scoring.interface import FaithfulnessConfig, ScoringRequest
from raysuite.storage.atomic import write_atomically, write_text
from raysuite.storage.filesystem import Location, list_children
from raysuite.storage.output_directory import (
    SCORING_CHECKPOINT_DIRECTORY,
    check_output_file,
    resolve_output_path,
)
from raysuite.storage.partitions import PartitionedTable
from raysuite.storage.staging import (
    clear_staging_directory,
    open_file_staging_directory,
    open_staged_directory,
)
from raysuite.storage.tables import TABLE_SUFFIXES, write_tables


def evaluate(
    model: PathLike, data: DataSource, settings: Overrides | None = None, *, quiet: bool = False
) -> EvaluateResult:
    """Compute a model's classification and explanation faithfulness metrics on labelled data.

    Args:
        model: A run directory, its `model` subdirectory, or the directory or hub name of a Hugging
            Face sequence classifier.
        data: A file, directory, glob, dataset name or data frame with labels.
        settings: Setting overrides, as dotted keys such as `{"train.epochs": 2}` or as nested
            sections.
        quiet: Whether to suppress progress messages.

    Returns:
        The metrics, including `rows`, `accuracy`, `macro_f1`, `per_label`, faithfulness metrics
        such as `aopc`, and the baseline check under `trust`, plus the model's `assessment` and
        `warnings`.

    Raises:
        UserError: If the model or a setting is invalid, or `data` has no usable rows, no labels, or
            a label that the model lacks.
        JobError: If the work fails after it has started, or the disk is full.
    """
    with Progress(quiet) as progress, ExitStack() as stack:
        saved_model, resolved_settings = open_model(model, settings, progress)
        progress.start_phase("Reading")
        workspace = stack.enter_context(open_workspace(resolved_settings.cluster, None, progress))
        corpus = open_corpus_for_model(
            saved_model, "data", data, resolved_settings, "required", progress, workspace
        )
        corpus.require_rows().require_known_labels(saved_model.labels, saved_model.label_hint)
        reference_corpora = open_reference_corpora(saved_model, corpus, resolved_settings, progress)
        audit_settings = resolved_settings.audit
        units = (audit_settings.unit,) if reference_corpora else ()
        faithfulness_config = FaithfulnessConfig.with_all_metrics(
            corpus.name, audit_settings
        ).with_row_limit(corpus, audit_settings)
        request = ScoringRequest(audit_settings, units, faithfulness_config).with_baseline_check(
            corpus
        )
        options = ReduceOptions(reference_corpora=reference_corpora)
        all_corpora = [*reference_corpora, corpus]
        with (
            _open_executor(saved_model, all_corpora, resolved_settings, progress) as executor,
            open_temporary_checkpoint() as checkpoint,
        ):
            scored = evaluate_corpora(executor, [corpus], request, options, checkpoint)
    summary = scored.summaries[corpus.name]
    assessment = build_corpus_assessment({corpus.name: summary}, saved_model)
    return cast(EvaluateResult, summary | assessment)


def predict(
    model: PathLike,
    data: DataSource,
    settings: Overrides | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    quiet: bool = False,
) -> PredictResult:
    """Write one row of predictions for each input row.

    A row that cannot be scored has no prediction, and its `reason` column gives the cause.
    Repeating an interrupted call resumes it.

    Args:
        model: A run directory, its `model` subdirectory, or the directory or hub name of a Hugging
            Face sequence classifier.
        data: A file, directory, glob, dataset name or data frame. Labels are ignored.
        settings: Setting overrides. `data.keep` names input columns to copy to the output.
        out: A .parquet, .csv or .jsonl file, or a directory for Parquet shards. The path names a
            directory if it is an existing directory, has no suffix or ends in a slash.
        overwrite: Whether to replace an existing result at `out`, and to discard interrupted work
            that this call cannot resume.
        quiet: Whether to suppress progress messages.

    Returns:
        A dictionary with the path `out`, the counts of input `rows`, `scored` rows and `truncated`
        rows, the `skipped` row counts by reason, and `warnings`.

    Raises:
        UserError: If the model, `data` or a setting is invalid, or `out` has an unsupported suffix
            or cannot be replaced or resumed.
        JobError: If the work fails after it has started, or the disk is full.
    """
    with Progress(quiet) as progress, ExitStack() as stack:
        saved_model, resolved_settings = open_model(model, settings, progress)
        validate_keep_columns(resolved_settings.data.keep, saved_model.labels, is_audit=False)
        progress.start_phase("Reading")
        destination = resolve_output_path(out)
        workspace = stack.enter_context(
            open_workspace(resolved_settings.cluster, destination, progress)
        )
        corpus = open_corpus_for_model(
            saved_model, "data", data, resolved_settings, "ignored", progress, workspace
        )
        input_paths = [
            *list_corpus_files([corpus]),
            saved_model.directory,
            *list_input_paths(resolved_settings),
        ]
        document_sums = RunningSum(DOCUMENT_KEYS)

        request = ScoringRequest(resolved_settings.audit)
        manifest = build_scoring_manifest(saved_model, [corpus], request, resolved_settings)

        @contextmanager
        def score_rows(staging_directory: Location) -> Iterator[PartitionedTable]:
            """Score the corpus with a checkpoint in `staging_directory`, and yield the output."""
            checkpoint = ScoringCheckpoint.open(staging_directory, manifest, overwrite)
            with _open_executor(saved_model, [corpus], resolved_settings, progress) as executor:
                scored_parts = score_corpora(executor, [corpus], request, checkpoint)
                for sums in scored_parts.iter_document_sums():
                    document_sums.add_table(sums)
                yield scored_parts.open_table().transform(
                    partial(
                        select_prediction_columns,
                        labels=saved_model.labels,
                        has_aspects=saved_model.settings.reads_aspects,
                        is_audit=False,
                    )
                )

        if (
            destination.is_dir()
            or not destination.suffix
            or str(out).partition("?")[0].endswith("/")
        ):
            with open_staged_directory(
                destination, overwrite, input_paths, "prediction"
            ) as staging_directory:
                clear_staging_directory(
                    staging_directory, excluded_names=[SCORING_CHECKPOINT_DIRECTORY]
                )
                with score_rows(staging_directory) as predictions:
                    predictions.write_directory(staging_directory)
        elif destination.suffix.lower() in TABLE_SUFFIXES:
            with (
                open_file_staging_directory(
                    destination, overwrite, input_paths, "prediction"
                ) as staging_directory,
                write_atomically(destination) as temporary_path,
                score_rows(staging_directory) as predictions,
            ):
                write_tables(
                    predictions.iter_partitions(), temporary_path, destination.suffix.lower()
                )
        else:
            raise UserError(
                f"--out {out}: end it in .parquet, .csv or .jsonl, or in / for a directory."
            )
    counts = count_rows_and_tokens(document_sums.compute_total()) if document_sums else {}
    return {
        "out": str(destination),
        "rows": corpus.stats.total_row_count,
        "scored": corpus.stats.row_count,
        "skipped": dict(corpus.stats.skip_counts),
        "truncated": counts.get("truncated", 0),
        "warnings": list_prediction_warnings(saved_model, document_sums),
    }


@contextmanager
def _open_executor(
    model: SavedModel, corpora: list[Corpus], settings: InferenceSettings, progress: Progress
) -> Iterator[ScoringExecutor]:
    """Yield the executor for `corpora`, and keep a Ray connection open if it needs one."""
    character_count = count_read_characters(corpora, model.settings)
    executor = select_executor(model, character_count, settings, progress)
    if not executor.uses_ray:
        yield executor
        return
    from raysuite.api.sessions import use_ray_with_temporary_log
    from raysuite.cluster.resources import check_local_capacity

    check_local_capacity(settings.cluster)
    shared_paths = [*list_corpus_files(corpora), *model.list_shared_files()]
    with use_ray_with_temporary_log(settings.cluster, progress, shared_paths):
        yield executor


class LoadedModel:
    """A model in the calling process's memory, as `raysuite.load` returns it.

    The model runs on the CPU unless `cluster.device=gpu`. It is not thread-safe.

    Attributes:
        labels: The class labels, in the order of the model's outputs.
    """

    def __init__(
        self, saved_model: SavedModel, settings: InferenceSettings, use_occlusion: bool = True
    ) -> None:
        self.labels = list(saved_model.labels)
        self._saved_model = saved_model
        self._use_occlusion = use_occlusion
        # The stored baseline check applies to `audit.method`, not to occlusion.
        self._baseline_check = (
            None if use_occlusion else saved_model.get_baseline_check(settings.audit.method)
        )
        self._scorer = load_scorer(saved_model, settings, use_gpu=settings.cluster.device == "gpu")
        self._scorer.is_interactive = True

    @overload
    def predict(  # type: ignore[overload-overlap]  # a string is also an iterable
        self, texts: str, aspect: str | None = None, occurrence: int | None = None
    ) -> TextPrediction: ...

    @overload
    def predict(
        self, texts: Iterable[str], aspect: str | None = None, occurrence: int | None = None
    ) -> list[TextPrediction]: ...

    def predict(
        self, texts: str | Iterable[str], aspect: str | None = None, occurrence: int | None = None
    ) -> TextPrediction | list[TextPrediction]:
        """Predict the label of one text or of several texts.

        Args:
            texts: One text, or an iterable of texts. `aspect` and `occurrence` apply to each.
            aspect: The aspect term. An aspect model requires it, and a document model rejects it.
            occurrence: The 1-based occurrence of `aspect`, required if the term occurs more than
                once in the text.

        Returns:
            For a single string, a dictionary with the `prediction`, its `confidence`, the
            `probabilities` by label, and whether the text was `truncated`. For an iterable, a list
            of such dictionaries in input order.

        Raises:
            UserError: If a text has no words or is too long, or `aspect` or `occurrence` does not
                match the model or the text.
        """
        text_list = [texts] if isinstance(texts, str) else list(texts)
        examples = [
            _build_example(self._saved_model, text, aspect, occurrence) for text in text_list
        ]
        documents = self._scorer.tokenizer(pa.Table.from_pylist(examples)) if examples else []
        probabilities = self._scorer.predict_probabilities(
            [document.tokens for document in documents]
        )
        results: list[Any] = [
            self._scorer.describe_prediction(document_probabilities)
            | {"truncated": document.is_truncated}
            for document_probabilities, document in zip(probabilities, documents, strict=True)
        ]
        return results[0] if isinstance(texts, str) else results

    def explain(
        self, text: str, aspect: str | None = None, occurrence: int | None = None
    ) -> ExplainResult:
        """Predict the label of one text, and attribute the prediction to its words.

        Args:
            text: The text to explain.
            aspect: The aspect term. An aspect model requires it, and a document model rejects it.
            occurrence: The 1-based occurrence of `aspect`, required if the term occurs more than
                once in the text.

        Returns:
            The same dictionary as `raysuite.explain`.

        Raises:
            UserError: If `text` has no words or is too long, or `aspect` or `occurrence` does not
                match the model or the text.
        """
        example = _build_example(self._saved_model, text, aspect, occurrence)
        explanation = self._scorer.explain_text(**example, use_occlusion=self._use_occlusion)
        return cast(ExplainResult, explanation | {"trust": self._baseline_check})


def load(model: PathLike, settings: Overrides | None = None, *, quiet: bool = False) -> LoadedModel:
    """Load a model into the calling process, for repeated predictions and explanations.

    Args:
        model: A run directory, its `model` subdirectory, or the directory or hub name of a Hugging
            Face sequence classifier.
        settings: Setting overrides. `cluster.device=gpu` loads the model on a GPU, and
            `audit.method` replaces occlusion as the attribution method.
        quiet: Whether to suppress progress messages.

    Returns:
        A `LoadedModel`, with the methods `predict` and `explain`.

    Raises:
        UserError: If the model or a setting is invalid.
    """
    with Progress(quiet) as progress:
        return LoadedModel(
            *open_model(model, settings, progress), use_occlusion=not has_explicit_method(settings)
        )


def explain(
    model: PathLike,
    text: str,
    settings: Overrides | None = None,
    *,
    aspect: str | None = None,
    occurrence: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> ExplainResult:
    """Predict the label of one text, and attribute the prediction to its words and concepts.

    Each call loads the model. To explain many texts, use `load`.

    Args:
        model: A run directory, its `model` subdirectory, or the directory or hub name of a Hugging
            Face sequence classifier.
        text: The text to explain.
        settings: Setting overrides. Attributions come from occlusion, which deletes each word in
            turn, unless `audit.method` is set.
        aspect: The aspect term. An aspect model requires it, and a document model rejects it.
        occurrence: The 1-based occurrence of `aspect`, required if the term occurs more than once
            in the text.
        out: The path of an HTML page to write, or None to write nothing.
        overwrite: Whether to replace an existing result at `out`.
        quiet: Whether to suppress progress messages.

    Returns:
        A dictionary that includes the `prediction`, `confidence`, `probabilities`, the `words` with
        their character offsets and weights, the `concepts`, the attribution `method`, and whether
        the text was `truncated`. `trust` is the model's stored baseline check for an explicit
        `audit.method`, or None.

    Raises:
        UserError: If the model or a setting is invalid, `text` has no words or is too long,
            `aspect` or `occurrence` does not match the model or the text, or `out` cannot be
            replaced.
    """
    with Progress(quiet) as progress:
        saved_model, resolved_settings = open_model(model, settings, progress)
    # Validate the input before the slow import of torch.
    _build_example(saved_model, text, aspect, occurrence)
    if out is not None:
        check_output_file(resolve_output_path(out), overwrite, list_children(saved_model.directory))
    loaded_model = LoadedModel(
        saved_model, resolved_settings, use_occlusion=not has_explicit_method(settings)
    )
    explanation = loaded_model.explain(text, aspect, occurrence)
    if out is not None:
        write_text(resolve_output_path(out), render_explanation_page(dict(explanation)))
    return explanation


def _build_example(
    model: SavedModel, text: str, aspect: str | None, occurrence: int | None
) -> dict[str, Any]:
    """Validate `text`, and return it with its aspect span as an input row for the scorer."""
    if not isinstance(text, str) or not has_words(text):
        raise UserError(f"The text {str(text)[:40]!r} has no words.")
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(
            f"A text has over {MAX_DOCUMENT_CHARACTERS:,} characters, which is the limit."
        )
    # Undecodable bytes in a command-line argument arrive as lone surrogates.
    text = text.encode(errors="replace").decode()
    return {"text": text, "aspect": _find_aspect_span(model, text, aspect, occurrence)}


def _find_aspect_span(
    model: SavedModel, text: str, term: str | None, occurrence: int | None
) -> Span | None:
    """Return the span of the 1-based `occurrence` of `term`, or None for a document model."""
    if not model.settings.reads_aspects:
        if term is not None or occurrence is not None:
            raise UserError("This model classifies whole documents. Leave --aspect out.")
        return None
    if term is None:
        raise UserError("This model classifies an aspect of a text. Name it with --aspect TERM.")
    spans = find_term_spans(text, term) if has_words(term) else []
    if not spans:
        raise UserError(f"The aspect {term!r} is not in the text.")
    if occurrence is None and len(spans) == 1:
        return spans[0]
    if occurrence is None or not 1 <= occurrence <= len(spans):
        raise UserError(
            f"The text contains {term!r} {len(spans)} time(s). "
            f"Choose one with --occurrence, from 1 to {len(spans)}."
        )
    return spans[occurrence - 1]
