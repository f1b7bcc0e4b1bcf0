"""The phases of a run that need Ray: train, score every split once, and write the results."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from raysuite.api.model_inputs import list_corpus_files
from raysuite.api.sessions import use_ray_cluster
from raysuite.audits.pipeline import score_with_saliency_fallback, write_audit
from raysuite.config.resolved import ResolvedSettings
from raysuite.data.corpus import Corpus, count_read_characters
from raysuite.explanations.faithfulness import BaselineCheck
from raysuite.imports import import_without_gc
from raysuite.inference.checkpoint import ScoringCheckpoint, build_scoring_manifest
from raysuite.inference.evaluation import ReduceOptions, ScoredCorpora, evaluate_corpora
from raysuite.inference.execution import select_executor
from raysuite.progress import Progress
from raysuite.report.pages import render_audit_page
from raysuite.report.rendering import REPORT_FILE
from raysuite.scoring.interface import FaithfulnessConfig, ScoringRequest
from raysuite.storage.atomic import write_text
from raysuite.storage.filesystem import remove_path
from raysuite.storage.output_directory import LOG_FILENAME, MANIFEST_FILENAME
from raysuite.training.data_loader import read_split_datasets
from raysuite.training.job import TrainingJob, build_saved_model
from raysuite.training.metrics_file import build_training_record, write_metrics
from raysuite.training.request import TrainingRequest


def run_training_pipeline(
    request: TrainingRequest,
    title: str,
    progress: Progress,
    *,
    should_audit: bool,
    required_words: list[str],
    allow_fallback: bool,
    use_occlusion: bool,
) -> dict[str, Any]:
    """Train, score the splits, write the metrics and any audit, and return the metrics.

    `title` is the title of the report. The audit always tests `required_words`.
    `allow_fallback` permits rescoring with saliency if the baseline check on dev fails.
    `use_occlusion` selects occlusion for the documents that the report displays.
    """
    splits, run_directory, cluster = request.splits, request.directory, request.settings.cluster
    with ThreadPoolExecutor(1) as executor:
        # Importing torch and transformers takes as long as starting Ray and reading the rows.
        import_future = executor.submit(import_without_gc, "raysuite.training.preparation")
        shared_paths = [run_directory.root / MANIFEST_FILENAME, *list_corpus_files(splits.values())]
        with use_ray_cluster(cluster, run_directory.root / LOG_FILENAME, progress, shared_paths):
            is_trained = request.is_resuming and run_directory.load_state().finished
            examples = {} if is_trained else read_split_datasets(splits)
            progress.start_phase("Loading the encoder")
            import_future.result()
            from raysuite.training.launcher import launch_training
            from raysuite.training.preparation import install_best_weights, prepare_training_job

            job = prepare_training_job(request, progress.log_info)
            launch_training(job, splits, examples, progress)
            install_best_weights(run_directory)
            run_scoring = partial(_score_splits, job, splits, should_audit, progress)
            scoring_result = score_with_saliency_fallback(
                run_scoring, job.settings, "dev", allow_fallback, progress
            )
            if should_audit:
                write_audit(
                    run_directory.root / "audit",
                    scoring_result,
                    True,
                    required_words,
                    progress,
                    is_run=True,
                    use_occlusion=use_occlusion,
                )

    metrics = write_metrics(
        run_directory.root, job.labels, scoring_result.summaries, build_training_record(job)
    )
    for fallback in metrics["training"]["kernels"].get("fallbacks", []):
        progress.log_info(f"In training, {fallback}")
    if should_audit:
        report_html = render_audit_page(run_directory.root / "audit", title, metrics["training"])
        for directory in (run_directory.root, run_directory.root / "audit"):
            write_text(directory / REPORT_FILE, report_html)
    return metrics


def _score_splits(
    job: TrainingJob,
    splits: dict[str, Corpus],
    should_audit: bool,
    progress: Progress,
    settings: ResolvedSettings,
    failed_baseline_check: BaselineCheck | None,
) -> ScoredCorpora:
    """Score all splits in one pass, and finalize the saved model with its keyword statistics.

    The same pass provides the metrics and the audit. `failed_baseline_check` is the check that
    caused a fallback to saliency, or None on the first pass.
    """
    job = replace(job, settings=settings)
    job.write_config()
    model = build_saved_model(job, splits["train"], job.directory.model)
    corpora = list(splits.values())
    request = ScoringRequest(
        settings.audit,
        summed_units=("word", "piece"),
        faithfulness_config=FaithfulnessConfig.from_corpus(splits["test"], settings.audit)
        if should_audit
        else None,
        is_audit=should_audit,
    ).with_baseline_check(splits["dev"])
    if should_audit:
        request = request.with_baseline_check(splits["test"])
    manifest = build_scoring_manifest(model, corpora, request, settings)
    checkpoint = ScoringCheckpoint.open(
        job.directory.root, manifest, overwrite=True, is_fallback=bool(failed_baseline_check)
    )
    remove_path(job.directory.root / "audit")  # an interrupted attempt may have left files
    options = ReduceOptions(
        includes_training=True,
        rejected_check=failed_baseline_check,
        should_store_rows=should_audit,
    )
    character_count = count_read_characters(corpora, settings.model)
    executor = select_executor(model, character_count, settings, progress, "audit")
    scoring_result = evaluate_corpora(executor, corpora, request, options, checkpoint)
    replace(model, baseline_check=scoring_result.summaries["dev"].get("trust")).finalize(
        scoring_result.training_statistics
    )
    return scoring_result
