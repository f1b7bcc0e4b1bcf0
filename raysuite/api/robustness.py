"""The public function `robustness`, which scores models on perturbed data."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import cast

from raysuite.api.model_inputs import (
    list_corpus_files,
    list_input_paths,
    open_corpus_for_model,
    open_model,
)
from raysuite.config.command_settings import RobustnessSettings, TextFlintSettings
from raysuite.config.loader import (
    DataSource,
    Overrides,
    PathLike,
    extract_section,
    override_settings,
)
from raysuite.config.resolved import InferenceSettings
from raysuite.data.corpus import Corpus
from raysuite.data.dependency_parsing import load_parser
from raysuite.data.labels import normalize_label
from raysuite.data.readers.discovery import derive_corpus_names, find_data_files
from raysuite.errors import UserError
from raysuite.models.saved_model import SavedModel
from raysuite.perturbation.gate import (
    ThresholdArguments,
    apply_gate,
    parse_threshold_values,
    resolve_thresholds,
)
from raysuite.perturbation.metrics import compute_robustness_metrics
from raysuite.perturbation.planning import TextTransform, build_robustness_plan, is_arts_corpus
from raysuite.perturbation.prediction import predict_suite
from raysuite.perturbation.suite_builder import build_suite
from raysuite.perturbation.tables import FORMAT_VERSION, write_result_tables
from raysuite.perturbation.textflint_environment import TextFlintEnvironment
from raysuite.progress import Progress
from raysuite.report.pages import render_robustness_page
from raysuite.report.rendering import REPORT_FILE
from raysuite.results.robustness import RobustnessResult
from raysuite.storage.atomic import write_json, write_text
from raysuite.storage.cache import DiskCache, get_user_cache_directory
from raysuite.storage.filesystem import Location, parse_location
from raysuite.storage.output_directory import (
    LOG_FILENAME,
    check_output_directory,
    resolve_output_path,
)
from raysuite.storage.staging import open_staged_directory


def robustness(
    model: PathLike | Sequence[PathLike],
    data: DataSource,
    settings: Overrides | None = None,
    *,
    out: PathLike,
    functions: Mapping[str, TextTransform] | None = None,
    fail_under: ThresholdArguments = None,
    max_drop: ThresholdArguments = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> RobustnessResult:
    """Perturb labelled data, validate each variant, and score models on the accepted variants.

    Variants and predictions are cached between calls. With `fail_under` or `max_drop`, each model
    must also beat the majority-class baseline to pass.

    Args:
        model: One model or a sequence of models with the same task and labels. Each is a run
            directory, its `model` subdirectory, or a Hugging Face sequence classifier.
        data: A file, directory, glob, dataset name or data frame with labels.
        settings: Setting overrides, which may include the `robustness` and `textflint` sections.
        out: The output directory, as a local path or a storage URI.
        functions: Custom tests by name. Each function takes a text and returns a text with the same
            label, or None to skip the row.
        fail_under: The minimum macro-F1 of each test, from 0 to 1. A mapping, or strings of the
            form `NAME=FRACTION`, set thresholds by name: a test, a metric (`macro_f1`, `accuracy`
            or `recall:LABEL`), `TEST:METRIC` or `ars`.
        max_drop: The maximum decrease in macro-F1 that a test may cause, from 0 to 1. It takes the
            same names as `fail_under`, except `ars`.
        overwrite: Whether to replace an existing result at `out`.
        quiet: Whether to suppress progress messages.

    Returns:
        The content of `summary.json`, plus the paths `out` and `report`. `models` has the metrics
        of each model, and those of the first, such as `tests`, are also at the top level. A
        violated threshold sets `passed` to False, is listed in `shortfalls`, and raises nothing.

    Raises:
        UserError: If a model, `data`, a setting or a threshold is invalid, TextFlint is needed but
            not set up, a custom test fails, or `out` cannot be replaced.
        JobError: If the work fails after it has started, or the disk is full.
    """
    robustness_settings, other_overrides = extract_section(
        RobustnessSettings, "robustness", settings
    )
    textflint_settings, other_overrides = extract_section(
        TextFlintSettings, "textflint", other_overrides
    )
    environment = TextFlintEnvironment.from_settings(textflint_settings)
    min_scores = parse_threshold_values("fail_under", fail_under)
    max_drops = parse_threshold_values("max_drop", max_drop)
    output_directory = resolve_output_path(out)
    with Progress(quiet) as progress:
        models = _open_models(model, other_overrides, progress)
        first_model, resolved_settings = next(iter(models.values()))
        input_paths = [
            *list_input_paths(resolved_settings),
            *_list_test_inputs(robustness_settings),
        ]
        check_output_directory(
            output_directory,
            overwrite,
            [*input_paths, *(saved_model.directory for saved_model, _ in models.values())],
        )
        progress.start_phase("Reading")
        corpus = _open_test_corpus(first_model, data, resolved_settings, progress)
        plan = build_robustness_plan(
            corpus,
            first_model,
            robustness_settings,
            functions or {},
            environment,
            progress.log_info,
        )
        selection = plan.selection
        test_names = [*selection.published, *selection.textflint, *selection.functions]
        thresholds = [
            *resolve_thresholds("fail_under", min_scores, test_names, first_model.labels),
            *resolve_thresholds("max_drop", max_drops, test_names, first_model.labels),
        ]
        cache_directory = robustness_settings.cache or get_user_cache_directory() / "robustness"
        disk_cache = DiskCache(
            Path(cache_directory).expanduser(), robustness_settings.cache_gb * 1e9
        )

        with open_staged_directory(
            output_directory, overwrite, list_corpus_files([corpus])
        ) as staging_directory:
            with ExitStack() as stack:

                @cache
                def ensure_ray_started() -> None:
                    """Start Ray on the first call, so that a fully cached run never starts it."""
                    from raysuite.api.sessions import use_ray_cluster
                    from raysuite.cluster.resources import check_local_capacity

                    check_local_capacity(resolved_settings.cluster)
                    shared_paths = [
                        file
                        for saved_model, _ in models.values()
                        for file in saved_model.list_shared_files()
                    ]
                    stack.enter_context(
                        use_ray_cluster(
                            resolved_settings.cluster,
                            staging_directory / LOG_FILENAME,
                            progress,
                            shared_paths,
                        )
                    )

                suite = build_suite(
                    plan, disk_cache, resolved_settings.cluster, ensure_ray_started, progress
                )
                predictions = {
                    name: predict_suite(
                        suite,
                        *model_and_settings,
                        robustness_settings,
                        disk_cache,
                        ensure_ray_started,
                        progress,
                    )
                    for name, model_and_settings in models.items()
                }
            model_metrics = [
                {
                    "name": name,
                    "method": model_settings.audit.method,
                    "trust": saved_model.get_baseline_check(model_settings.audit.method),
                }
                | compute_robustness_metrics(suite, predictions[name])
                for name, (saved_model, model_settings) in models.items()
            ]
            summary = {
                "format_version": FORMAT_VERSION,
                "task": corpus.task,
                "source": corpus.location,
                "rows": len(suite.sources),
                "rows_in_data": corpus.stats.row_count,
                "skipped": dict(corpus.stats.skip_counts),
                **{key: value for key, value in model_metrics[0].items() if key != "name"},
                "models": model_metrics,
                "meanings": {name: test.description for name, test in suite.tests.items()},
                "not_run": suite.skipped_tests,
                "thresholds": list(map(asdict, thresholds)),
                **apply_gate(thresholds, model_metrics, robustness_settings.min_rows),
            }
            write_result_tables(staging_directory, suite, predictions)
            write_json(staging_directory / "summary.json", summary)
            failures = {
                name: model_predictions.failures for name, model_predictions in predictions.items()
            }
            write_json(
                staging_directory / "examples.json",
                {"format_version": FORMAT_VERSION, "failures": failures},
            )
            write_text(
                staging_directory / REPORT_FILE,
                render_robustness_page(staging_directory, output_directory.name),
            )
    paths = {"out": str(output_directory), "report": str(output_directory / REPORT_FILE)}
    return cast(RobustnessResult, summary | paths)


def _list_test_inputs(settings: RobustnessSettings) -> list[Location]:
    """Return the files of the user's test functions and of `robustness.phrases`."""
    paths = [
        parse_location(test.rpartition(":")[0]) for test in settings.tests or () if ".py:" in test
    ]
    with suppress(UserError):  # only AddDiff reads the phrases, and it reports a wrong path
        paths += find_data_files(settings.phrases) if settings.phrases else []
    return paths


def _open_models(
    model_paths: PathLike | Sequence[PathLike], settings: Overrides, progress: Progress
) -> dict[str, tuple[SavedModel, InferenceSettings]]:
    """Open each model with its settings, by display name, and check that they are comparable."""
    locations = (
        [model_paths]
        if isinstance(model_paths, str) or not isinstance(model_paths, Iterable)
        else list(model_paths)
    )
    if not locations:
        raise UserError("No model was given. Name the --out directory of a finished run.")
    models = [
        open_model(location, settings, progress, len(locations) == 1) for location in locations
    ]
    if len({saved_model.directory.resolve() for saved_model, _ in models}) < len(models):
        raise UserError("The same model was given twice. Name each one once.")
    task_signatures = {
        (saved_model.settings.reads_aspects, frozenset(map(normalize_label, saved_model.labels)))
        for saved_model, _ in models
    }
    if len(task_signatures) > 1:
        raise UserError("Models that are compared must have the same task and the same labels.")
    for saved_model, model_settings in models:
        if saved_model.settings.reads_parses:
            load_parser(model_settings.data.parser)  # report a missing parser before perturbing
    return dict(zip(derive_corpus_names(locations), models, strict=True))


def _open_test_corpus(
    model: SavedModel, data: DataSource, settings: InferenceSettings, progress: Progress
) -> Corpus:
    """Open the labelled corpus to perturb, and check that `model` has all of its labels."""
    corpus = open_corpus_for_model(
        model, "data", data, settings, "required", progress
    ).require_rows()
    # Only the record keys of an ARTS file link each variant to its source row.
    if is_arts_corpus(corpus) and settings.data.id is None:
        settings_with_id = override_settings(settings, {"data.id": "id"})
        return _open_test_corpus(model, data, settings_with_id, progress)
    corpus.require_known_labels(model.labels, model.label_hint)
    return corpus
