"""The public function `audit`, which explains a model across whole corpora."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

from raysuite.api.model_inputs import (
    list_corpus_files,
    list_input_paths,
    list_required_words,
    open_corpus_for_model,
    open_model,
    open_reference_corpora,
)
from raysuite.api.sessions import use_ray_cluster
from raysuite.api.workspace import open_workspace
from raysuite.audits.comparison import SUMMARY_FILE
from raysuite.audits.pipeline import (
    score_with_saliency_fallback,
    write_audit,
)
from raysuite.cluster.resources import check_local_capacity
from raysuite.cluster.session import capture_output_to_log
from raysuite.config.loader import DataSource, Overrides, PathLike, override_settings
from raysuite.config.resolved import InferenceSettings, has_explicit_method
from raysuite.data.corpus import count_read_characters
from raysuite.data.readers.discovery import derive_corpus_names
from raysuite.errors import UserError
from raysuite.explanations.faithfulness import BaselineCheck
from raysuite.inference.checkpoint import ScoringCheckpoint, build_scoring_manifest
from raysuite.inference.evaluation import ReduceOptions, ScoredCorpora, evaluate_corpora
from raysuite.inference.execution import select_executor
from raysuite.inference.summaries import validate_keep_columns
from raysuite.progress import Progress
from raysuite.report.pages import render_audit_page
from raysuite.report.rendering import REPORT_FILE
from raysuite.results.scoring import AuditResult
from raysuite.scoring.interface import ScoringRequest
from raysuite.storage.atomic import read_json, write_text
from raysuite.storage.dataframes import is_dataframe, materialize_data_source
from raysuite.storage.output_directory import (
    LOG_FILENAME,
    check_output_directory,
    resolve_output_path,
)
from raysuite.storage.staging import open_staged_directory


def audit(
    model: PathLike,
    corpora: DataSource | Sequence[DataSource],
    settings: Overrides | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    quiet: bool = False,
) -> AuditResult:
    """Audit a model on corpora, and write keywords, concepts, predictions and a report.

    Repeating an interrupted call resumes it. Unless `settings` sets `audit.method`, the audit falls
    back to saliency when the model's default method fails the baseline check.

    Args:
        model: A run directory, its `model` subdirectory, or the directory or hub name of a Hugging
            Face sequence classifier.
        corpora: One corpus or a sequence of corpora, with or without labels. Each is a file,
            directory, glob, dataset name or data frame. The baseline check uses the first corpus.
        settings: Setting overrides, as dotted keys such as `{"train.epochs": 2}` or as nested
            sections.
        out: The output directory, as a local path or a storage URI.
        overwrite: Whether to replace an existing result at `out`, and to discard interrupted work
            that this call cannot resume.
        quiet: Whether to suppress progress messages.

    Returns:
        The content of the audit's `summary.json`, including the metrics of each corpus under
        `corpora`, the `assessment`, `warnings` and `shortcuts`, plus the path of the HTML `report`.

    Raises:
        UserError: If `corpora` is empty, the model, a corpus or a setting is invalid, or `out`
            cannot be replaced or resumed.
        JobError: If the work fails after it has started, or the disk is full.
    """
    is_single_corpus = (
        isinstance(corpora, str) or is_dataframe(corpora) or not isinstance(corpora, Iterable)
    )
    locations: list[Any] = [corpora] if is_single_corpus else list(corpora)
    locations = [
        materialize_data_source(location) if is_dataframe(location) else location
        for location in locations
    ]
    if not locations:
        raise UserError("No corpus was given. Name a file, directory or glob to audit.")
    with Progress(quiet) as progress, ExitStack() as stack:
        saved_model, resolved_settings = open_model(model, settings, progress)
        output_directory = resolve_output_path(out)
        check_output_directory(
            output_directory,
            overwrite,
            [saved_model.directory, *list_input_paths(resolved_settings)],
        )
        validate_keep_columns(resolved_settings.data.keep, saved_model.labels, is_audit=True)
        progress.start_phase("Reading")
        workspace = stack.enter_context(
            open_workspace(resolved_settings.cluster, output_directory, progress)
        )
        audited_corpora = [
            open_corpus_for_model(
                saved_model, name, location, resolved_settings, "optional", progress, workspace
            ).require_rows()
            for name, location in zip(derive_corpus_names(locations), locations, strict=True)
        ]
        check_local_capacity(resolved_settings.cluster)
        mislabeled_corpus_names = tuple(
            corpus.name
            for corpus in audited_corpora
            if corpus.find_unknown_labels(saved_model.labels)
        )
        for name in mislabeled_corpus_names:
            progress.log_info(f"{name} has labels that the model lacks. {saved_model.label_hint}")
        reference_corpora = open_reference_corpora(
            saved_model, audited_corpora[0], resolved_settings, progress
        )
        scored_corpora = [*reference_corpora, *audited_corpora]
        is_default_method = not has_explicit_method(settings)
        required_words = list_required_words(resolved_settings, saved_model.read_repaired_words())
        character_count = count_read_characters(scored_corpora, resolved_settings.model)
        executor = select_executor(
            saved_model, character_count, resolved_settings, progress, "audit"
        )
        cluster = resolved_settings.cluster
        with open_staged_directory(
            output_directory, overwrite, list_corpus_files(scored_corpora), resume_type="audit"
        ) as staging_directory:

            @cache
            def prepare_scoring(
                method: str | None, is_fallback: bool
            ) -> tuple[ScoringRequest, ScoringCheckpoint]:
                """Return the scoring request and the checkpoint for the attribution `method`."""
                method_settings = override_settings(resolved_settings, {"audit.method": method})
                request = ScoringRequest(
                    method_settings.audit,
                    (method_settings.audit.unit,),
                    is_audit=True,
                    label_mismatch_corpora=mislabeled_corpus_names,
                ).with_baseline_check(audited_corpora[0])
                manifest = build_scoring_manifest(
                    saved_model, scored_corpora, request, method_settings
                )
                return request, ScoringCheckpoint.open(
                    staging_directory, manifest, overwrite, is_fallback
                )

            def run_scoring(
                method_settings: InferenceSettings, failed_baseline_check: BaselineCheck | None
            ) -> ScoredCorpora:
                """Score and aggregate all corpora under `method_settings`."""
                request, checkpoint = prepare_scoring(
                    method_settings.audit.method, bool(failed_baseline_check)
                )
                options = ReduceOptions(
                    reference_corpora=reference_corpora,
                    rejected_check=failed_baseline_check,
                    should_store_rows=True,
                )
                method_executor = replace(executor, settings=method_settings)
                return evaluate_corpora(
                    method_executor, audited_corpora, request, options, checkpoint
                )

            # Reject a checkpoint with a different manifest before Ray starts.
            prepare_scoring(resolved_settings.audit.method, False)
            shared_paths = [*list_corpus_files(scored_corpora), *saved_model.list_shared_files()]
            log_path = staging_directory / LOG_FILENAME
            with (
                use_ray_cluster(cluster, log_path, progress, shared_paths)
                if executor.uses_ray
                else capture_output_to_log(log_path)
            ):
                result = score_with_saliency_fallback(
                    run_scoring,
                    resolved_settings,
                    audited_corpora[0].name,
                    is_default_method,
                    progress,
                )
                write_audit(
                    staging_directory,
                    result,
                    not reference_corpora,
                    required_words,
                    progress,
                    use_occlusion=is_default_method,
                )
            write_text(
                staging_directory / REPORT_FILE,
                render_audit_page(staging_directory, output_directory.name),
            )
            summary = read_json(staging_directory / SUMMARY_FILE)
    return summary | {"report": str(output_directory / REPORT_FILE)}
