"""The public functions that train a model: `train`, `run` and `demo`."""

from typing import Any, cast

import pyarrow.parquet as pq

from raysuite.api.model_inputs import (
    list_corpus_files,
    list_input_paths,
    list_required_words,
    warn_if_aspects_ignored,
)
from raysuite.api.workspace import open_workspace
from raysuite.config.loader import (
    DataSource,
    Overrides,
    PathLike,
    apply_deepspeed_json,
    flatten_overrides,
    load_settings,
    read_config,
    split_section,
)
from raysuite.config.resolved import has_explicit_method
from raysuite.config.schema import TINY_ENCODER, Settings
from raysuite.data.corpus import Corpus
from raysuite.data.splits import open_splits
from raysuite.data.synthetic import SHORTCUT_WORD, generate_reviews
from raysuite.data.workspace import Workspace
from raysuite.errors import UserError
from raysuite.inference.summaries import validate_keep_columns
from raysuite.progress import Progress
from raysuite.report.rendering import REPORT_FILE
from raysuite.results.training import DemoResult, RunResult, TrainResult
from raysuite.storage.atomic import write_atomically
from raysuite.storage.filesystem import Location
from raysuite.storage.output_directory import (
    check_output_directory,
    get_staging_directory,
    resolve_output_path,
)
from raysuite.storage.resume import open_with_stored_defaults
from raysuite.storage.staging import open_staged_directory
from raysuite.training.config_resolution import (
    get_aspect_use,
    resolve_data_defaults,
    resolve_repair_defaults,
)
from raysuite.training.job import RunDirectory
from raysuite.training.request import (
    RepairTarget,
    TrainingRequest,
    create_training_request,
    open_repair_target,
    read_stored_manifest,
)
from raysuite.training.rows import count_supervised_rows

_MAX_LISTED_VALUES = 20

_DEMO_ROW_COUNT = 800
_DEMO_OTHER_DAY_FRACTION = 0.3
_DEMO_SETTINGS = {"model.encoder": TINY_ENCODER, "train.epochs": 8}


def train(
    config: PathLike | Overrides | None = None,
    settings: Overrides | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    quiet: bool = False,
) -> TrainResult:
    """Train and evaluate a model on `data.train`, or repair the model at `repair.model`.

    Repeating an interrupted call resumes it from its last checkpoint.

    Args:
        config: The path of a YAML config file, or a mapping with the same content. Its `sweep`
            section is ignored.
        settings: Setting overrides, which take precedence over `config`.
        out: The output directory, as a local path or a storage URI.
        overwrite: Whether to replace an existing result at `out`, and to discard interrupted work
            that this call cannot resume.
        quiet: Whether to suppress progress messages.

    Returns:
        The content of `metrics.json`, plus the path `out`. The top-level metrics, such as
        `accuracy`, belong to the `split` named in the result: test if there is one, otherwise dev.
        `splits` has the metrics of every split, and `training` describes the training.

    Raises:
        UserError: If the config, a setting or the data is invalid, or `out` cannot be replaced or
            resumed.
        JobError: If the work fails after it has started, or the disk is full.
    """
    # Drop the `sweep` section, so that a sweep's config can train one of its configurations.
    _, base_config = split_section(read_config(config), "sweep")
    return _run_training(config, [base_config, settings], out, overwrite, quiet, should_audit=False)


def run(
    data: DataSource = None,
    settings: Overrides | None = None,
    *,
    out: PathLike,
    config: PathLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> RunResult:
    """Train a model, evaluate it, audit every split and write a report.

    Repeating an interrupted call resumes it from its last checkpoint.

    Args:
        data: The labelled training data: a file, directory, glob, dataset name or data frame. If
            None, `data.train` is used, which for a repair defaults to the repaired run's data.
        settings: Setting overrides, which take precedence over `config`.
        out: The output directory, as a local path or a storage URI.
        config: The path of a YAML config file. Its `sweep` section is ignored.
        overwrite: Whether to replace an existing result at `out`, and to discard interrupted work
            that this call cannot resume.
        quiet: Whether to suppress progress messages.

    Returns:
        The dictionary that `train` returns, plus the path of the HTML `report`.

    Raises:
        UserError: If the training data is missing, invalid or given both as `data` and in
            `settings`, the config or a setting is invalid, or `out` cannot be replaced or resumed.
        JobError: If the work fails after it has started, or the disk is full.
    """
    if data is not None and "data.train" in flatten_overrides(settings or {}):
        raise UserError("The training data was given twice. Leave data.train out.")
    _, base_config = split_section(read_config(config), "sweep")
    override_layers = [base_config, settings, None if data is None else {"data.train": data}]
    report_path = resolve_output_path(out) / REPORT_FILE
    metrics = _run_training(config, override_layers, out, overwrite, quiet, should_audit=True)
    return {**metrics, "report": str(report_path)}


def _run_training(
    config: PathLike | Overrides | None,
    override_layers: list[Overrides | None],
    out: PathLike,
    overwrite: bool,
    quiet: bool,
    should_audit: bool,
) -> TrainResult:
    """Validate the inputs, train, audit if `should_audit`, and return the metrics and `out`.

    Later entries of `override_layers` take precedence. `config` is only used to keep `out` from
    replacing the config file.
    """
    output_directory = resolve_output_path(out)
    settings, _, repair_target = _load_run_settings(*override_layers)
    if should_audit and settings.data.train is None:
        raise UserError("DATA is missing. Name the training data: a file, directory or glob.")
    input_paths = list_input_paths(settings, config)
    check_output_directory(
        output_directory,
        overwrite,
        [*input_paths, *([repair_target.model.directory] if repair_target else [])],
    )
    required_words = list_required_words(settings, repair_target.words if repair_target else [])
    with (
        Progress(quiet) as progress,
        open_workspace(settings.cluster, output_directory, progress) as workspace,
    ):
        progress.start_phase("Reading")
        allow_fallback = settings.audit.method is None
        # Only an explicit method disables occlusion, not one that a repair inherits in `settings`.
        use_occlusion = not has_explicit_method(*override_layers)
        request = _open_request(
            override_layers,
            get_staging_directory(output_directory),
            overwrite,
            should_audit,
            workspace,
        )
        settings, splits, repair_target = request.settings, request.splits, request.repair_target
        labels = (
            repair_target.model.labels
            if repair_target
            else list(splits["train"].stats.label_counts)
        )
        if repair_target:
            progress.log_info(_describe_repair(settings, repair_target, splits["train"]))
        validate_keep_columns(settings.data.keep, labels, is_audit=True)
        progress.log_info(_describe_training_data(splits["train"]))
        warn_if_aspects_ignored(settings, splits["train"], progress)
        if annotated_row_count := splits["train"].stats.annotated_row_count:
            progress.log_info(_describe_iega(settings.iega.fraction, annotated_row_count))
        if settings.data.extra:
            progress.log_info(
                f"data.extra adds {splits['train'].stats.extra_row_count:,} rows, and leaves out "
                f"{splits['train'].stats.withheld_row_count:,} that stem from dev or test texts"
            )
        for split, corpus in splits.items():
            for reason, row_count in corpus.stats.skip_counts.items():
                progress.log_info(f"Left out of {split}: {row_count:,} with {reason}")

        # Ray and torch take seconds to import, so the checks that need neither come first.
        from raysuite.cluster.resources import check_local_capacity

        check_local_capacity(settings.cluster)
        with open_staged_directory(
            output_directory, overwrite, list_corpus_files(splits.values()), resume_type="run"
        ) as staging_directory:
            request = create_training_request(
                settings,
                request.deepspeed_json,
                splits,
                staging_directory,
                overwrite,
                repair_target,
            )
            from raysuite.api.training_pipeline import run_training_pipeline

            metrics = run_training_pipeline(
                request,
                output_directory.name,
                progress,
                should_audit=should_audit,
                required_words=required_words,
                allow_fallback=allow_fallback,
                use_occlusion=use_occlusion,
            )
    return cast(TrainResult, metrics | {"out": str(output_directory)})


def _load_run_settings(
    *layers: Overrides | None,
) -> tuple[Settings, dict[str, Any], RepairTarget | None]:
    """Return the settings from `layers`, the DeepSpeed JSON, and the target of a repair or None."""
    settings, repair_target = load_settings(*layers), None
    if settings.repair.is_requested:
        settings, repair_target = open_repair_target(*layers)
    return *apply_deepspeed_json(settings), repair_target


def _open_data(
    settings: Settings,
    repair_target: RepairTarget | None,
    should_audit: bool,
    workspace: Workspace | None = None,
) -> tuple[Settings, dict[str, Corpus]]:
    """Return `settings` with the defaults that depend on the data, and the splits."""
    is_external_model = repair_target and repair_target.model.is_external
    aspects = "ignored" if is_external_model else get_aspect_use(settings.model)
    splits = open_splits(
        settings.data,
        should_audit,
        aspects,
        repair_target.load_training_text_hashes() if repair_target else None,
        workspace,
    )
    if repair_target:
        return resolve_repair_defaults(settings, splits, repair_target.model), splits
    return resolve_data_defaults(settings, splits), splits


def _open_request(
    override_layers: list[Overrides | None],
    staging_directory: Location,
    overwrite: bool,
    should_audit: bool,
    workspace: Workspace | None = None,
) -> TrainingRequest:
    """Open the data, under the defaults of the interrupted run that this run resumes, if any."""

    def open_inputs(defaults: dict[str, Any]) -> TrainingRequest:
        settings, deepspeed_json, repair_target = _load_run_settings(defaults, *override_layers)
        settings, splits = _open_data(settings, repair_target, should_audit, workspace)
        directory = RunDirectory(staging_directory)
        return TrainingRequest(settings, deepspeed_json, splits, directory, False, repair_target)

    stored = read_stored_manifest(staging_directory)
    return open_with_stored_defaults(
        stored, open_inputs, TrainingRequest.build_resume_manifest, can_restart=overwrite
    )


def _describe_training_data(corpus: Corpus) -> str:
    """Return a message with the columns and label counts of the training data.

    It is logged before training, so that the user notices a wrong column or a label such as NA.
    """
    columns = corpus.columns
    label_counts = [
        f"{label!r} {row_count:,}" for label, row_count in corpus.stats.label_counts.items()
    ]
    label_summary = ", ".join(
        label_counts
        if len(label_counts) <= _MAX_LISTED_VALUES
        else [*label_counts[:_MAX_LISTED_VALUES], "..."]
    )
    aspect_clause = f" and the aspects in {columns['aspect']!r}" if "aspect" in columns else ""
    return (
        f"Training on {columns['text']!r}{aspect_clause}, "
        f"with labels from {columns['label']!r}: {label_summary}"
    )


def _describe_repair(settings: Settings, repair_target: RepairTarget, train_corpus: Corpus) -> str:
    """Return a message with the repair's model and method, and the words absent from the data."""
    words, absent_words = repair_target.words, repair_target.find_absent_words(train_corpus)
    absent_clause = (
        f" Not in the training data: {absent_words[:_MAX_LISTED_VALUES]}" if absent_words else ""
    )
    return (
        f"Repairing {settings.repair.model} for {len(words):,} word(s), "
        f"by {settings.repair.method}.{absent_clause}"
    )


def _describe_iega(fraction: float | None, annotated_row_count: int) -> str:
    """Return a message with the number of annotated rows that IEGA supervises."""
    if not fraction:
        return (
            "IEGA is off (iega.fraction=0), "
            f"although {annotated_row_count:,} rows have opinion words"
        )
    selected_count = count_supervised_rows(annotated_row_count, fraction)
    return (
        f"IEGA uses the opinion words of {selected_count:,} "
        f"of {annotated_row_count:,} annotated rows"
    )


def demo(
    settings: Overrides | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    quiet: bool = False,
) -> DemoResult:
    """Call `run` on synthetic reviews that contain one planted shortcut word.

    The reviews are saved next to `out`, in a file whose name ends in `-synthetic-reviews.parquet`.

    Args:
        settings: Setting overrides. The defaults are a tiny encoder and 8 epochs.
        out: The output directory, as a local path or a storage URI.
        overwrite: Whether to replace an existing result at `out`, and to discard interrupted work
            that this call cannot resume.
        quiet: Whether to suppress progress messages.

    Returns:
        The dictionary that `run` returns, plus the path of the reviews under `data` and the
        `planted_word`.

    Raises:
        UserError: If a setting is invalid, or `out` cannot be replaced or resumed.
        JobError: If the work fails after it has started, or the disk is full.
    """
    output_directory = resolve_output_path(out)
    check_output_directory(output_directory, overwrite)
    data_path = output_directory.with_name(f"{output_directory.name}-synthetic-reviews.parquet")
    with write_atomically(data_path) as temporary_path:
        pq.write_table(
            generate_reviews(_DEMO_ROW_COUNT, other_day_fraction=_DEMO_OTHER_DAY_FRACTION),
            temporary_path,
        )
    metrics = run(
        data_path,
        _DEMO_SETTINGS | flatten_overrides(settings or {}),
        out=out,
        overwrite=overwrite,
        quiet=quiet,
    )
    return {**metrics, "data": str(data_path), "planted_word": SHORTCUT_WORD}
