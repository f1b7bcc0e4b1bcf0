"""The public function `sweep`, which runs a hyperparameter search."""

import yaml

from raysuite.api.model_inputs import list_corpus_files, list_input_paths
from raysuite.api.workspace import open_workspace
from raysuite.config.loader import (
    DUPLICATES_KEY,
    Overrides,
    PathLike,
    read_config,
)
from raysuite.progress import Progress
from raysuite.report.pages import render_sweep_page
from raysuite.report.rendering import REPORT_FILE
from raysuite.results.training import SweepResult
from raysuite.storage.atomic import read_json, write_json, write_text
from raysuite.storage.output_directory import (
    check_output_directory,
    get_staging_directory,
    resolve_output_path,
)
from raysuite.storage.staging import open_staged_directory
from raysuite.sweeps.inputs import open_sweep_inputs, resume_or_start_sweep
from raysuite.sweeps.plan import build_sweep_plan
from raysuite.sweeps.trial_store import COMPLETED_STATUSES, TrialStore


def sweep(
    config: PathLike | Overrides | None = None,
    settings: Overrides | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    quiet: bool = False,
) -> SweepResult:
    """Search `sweep.space`, select the best configuration on dev data, and write a report.

    Repeating an interrupted call resumes it, without repeating finished trials.

    Args:
        config: The path of a YAML config file, or a mapping with the same content.
        settings: Setting overrides, which take precedence over `config` and may include the `sweep`
            section.
        out: The output directory, as a local path or a storage URI.
        overwrite: Whether to replace an existing result at `out`, and to discard interrupted work
            that this call cannot resume.
        quiet: Whether to suppress progress messages.

    Returns:
        The content of `summary.json`, plus the paths `out` and `report`. It includes the `trials`
        counts by status, the selected trial of each dataset under `choices`, and the first of those
        under `best`.

    Raises:
        UserError: If the config, the search space or the data is invalid, or `out` cannot be
            replaced or resumed.
        JobError: If every trial fails, other work fails after it has started, or the disk is full.
    """
    plan = build_sweep_plan(read_config(config), settings)
    output_directory = resolve_output_path(out)
    check_output_directory(output_directory, overwrite)
    with (
        Progress(quiet) as progress,
        open_workspace(plan.cluster, output_directory, progress) as workspace,
    ):
        progress.start_phase("Reading")
        inputs, resolved_points = open_sweep_inputs(
            plan, get_staging_directory(output_directory), overwrite, progress.log_info, workspace
        )
        plan = inputs.plan
        distinct_splits = {id(point.splits): point.splits for point in resolved_points}.values()
        input_paths = {
            path for point in resolved_points for path in list_input_paths(point.settings, config)
        }
        data_paths = {
            file
            for point_splits in distinct_splits
            for file in list_corpus_files(point_splits.values())
        }

        # Ray and torch take seconds to import, so the checks that need neither come first.
        from raysuite.cluster.resources import check_local_capacity

        check_local_capacity(plan.cluster)
        with open_staged_directory(
            output_directory, overwrite, input_paths | data_paths, resume_type="sweep"
        ) as staging_directory:
            sweep_directory = resume_or_start_sweep(
                staging_directory, plan, resolved_points, overwrite
            )
            if not sweep_directory.summary_path.exists():
                # `read_config` migrates a saved config without this key to exact duplicates.
                saved_config = {DUPLICATES_KEY: "near"} | plan.to_config()
                config_text = yaml.safe_dump(saved_config, sort_keys=False, allow_unicode=True)
                write_text(staging_directory / "config.yaml", config_text)
                trial_store = TrialStore(sweep_directory.trial_store_directory)
                if completed_trial_count := sum(
                    trial.status in COMPLETED_STATUSES for trial in trial_store.trials
                ):
                    progress.log_info(f"Resuming after {completed_trial_count:,} trials")
                from raysuite.api.sweep_pipeline import run_sweep_pipeline

                write_json(
                    sweep_directory.summary_path,
                    run_sweep_pipeline(
                        plan, inputs, data_paths, trial_store, sweep_directory, progress
                    ),
                )
            summary = read_json(sweep_directory.summary_path)
            write_text(
                staging_directory / REPORT_FILE,
                render_sweep_page(staging_directory, output_directory.name),
            )
    return summary | {"out": str(output_directory), "report": str(output_directory / REPORT_FILE)}
