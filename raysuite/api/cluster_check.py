"""The public function `check`, which tests and benchmarks a machine or a cluster."""

import math
from typing import Any, cast

from raysuite.api.model_inputs import list_input_paths
from raysuite.api.sessions import use_ray_cluster
from raysuite.cluster.node_pool import require_shared_storage
from raysuite.cluster.resources import (
    WorkerGroupSpec,
    check_local_capacity,
    plan_cluster_wide_workers,
)
from raysuite.cluster.retry import wait_for_capacity
from raysuite.config.loader import Overrides, PathLike, load_settings, override_settings
from raysuite.config.schema import Settings
from raysuite.data.splits import open_splits
from raysuite.data.synthetic import add_opinions_column, generate_reviews
from raysuite.diagnostics.audit_check import BLOCKS_PER_WORKER, check_audit
from raysuite.diagnostics.summary import build_summary, describe_nodes
from raysuite.progress import Progress
from raysuite.results.environment import CheckResult
from raysuite.storage.atomic import write_json
from raysuite.storage.filesystem import Location
from raysuite.storage.output_directory import (
    LOG_FILENAME,
    MANIFEST_FILENAME,
    WORK_DIRECTORY,
    resolve_output_path,
)
from raysuite.storage.staging import open_staged_directory
from raysuite.storage.tables import write_tables
from raysuite.training.config_resolution import resolve_data_defaults
from raysuite.training.request import create_training_request, require_encoder

_STEPS_PER_EPOCH = 4
_BATCH_SIZE_PER_WORKER = {"gpu": 128, "cpu": 32}  # rows per optimizer step
# The fraction of steps before the checkpoint. It is large enough for `train.head_steps` to have
# ended, so that the checkpoint includes encoder updates.
_CHECKPOINT_FRACTION = 2 / 3
# The transformers baseline does not support multiple windows.
_FIXED_SETTINGS = {"model.freeze_encoder": False, "model.windows": 1}
_DEFAULT_SETTINGS = {"train.epochs": 3, "iega.fraction": 0.5, "audit.edits": 256}


def check(
    settings: Overrides | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    quiet: bool = False,
) -> CheckResult:
    """Check that a machine or cluster trains, resumes and audits correctly, and measure its speed.

    The check trains with IEGA on synthetic reviews, resumes from a checkpoint and audits the model.
    With several workers, it also compares the trained weights with those of a single worker.

    Args:
        settings: Setting overrides, such as `cluster.workers` and `cluster.address`. The check
            ignores `model.freeze_encoder`, `model.windows`, `data.train`, `data.dev` and
            `train.eval_steps`, which it sets itself.
        out: The output directory, as a local path or a storage URI.
        overwrite: Whether to replace an existing result at `out`.
        quiet: Whether to suppress progress messages.

    Returns:
        The content of `summary.json`, including `passed`, `failures`, `nodes`, `training`, `audit`
        and `throughput`, plus the path `out`. A failed comparison sets `passed` to False and raises
        nothing.

    Raises:
        UserError: If a setting is invalid, the workers cannot be placed, or `out` cannot be
            replaced or is not on shared storage.
        JobError: If the work fails after it has started, or the disk is full.
    """
    requested_settings = load_settings(_DEFAULT_SETTINGS, settings, _FIXED_SETTINGS)
    output_directory = resolve_output_path(out)
    check_local_capacity(requested_settings.cluster)
    if not requested_settings.model.vectors:
        # Reject an invalid encoder before the autoscaler starts any node.
        require_encoder(requested_settings.model.encoder)
    input_paths = list_input_paths(requested_settings)
    with (
        Progress(quiet) as progress,
        open_staged_directory(output_directory, overwrite, input_paths) as staging_directory,
    ):
        with use_ray_cluster(
            requested_settings.cluster,
            staging_directory / LOG_FILENAME,
            progress,
            [staging_directory / MANIFEST_FILENAME],
        ):
            workers = plan_cluster_wide_workers(requested_settings.cluster, progress.log_info)
            # Without this wait, tokenization would run on the head node or start CPU nodes.
            wait_for_capacity(workers, progress.log_info)
            # Check again, to include the nodes that joined during the wait.
            require_shared_storage([staging_directory / MANIFEST_FILENAME])
            resolved_settings = _generate_data(
                settings, workers, staging_directory / WORK_DIRECTORY
            )
            results = _run_checks(
                resolved_settings, workers, staging_directory / WORK_DIRECTORY, progress
            )
        summary = build_summary(results, workers.count, resolved_settings.train.batch_size)
        write_json(staging_directory / "summary.json", summary)
    return cast(CheckResult, summary | {"out": str(output_directory)})


def _generate_data(
    overrides: Overrides | None, workers: WorkerGroupSpec, directory: Location
) -> Settings:
    """Write synthetic splits sized for `workers`, and return the settings that train on them."""
    rows_per_worker = _BATCH_SIZE_PER_WORKER["gpu" if workers.use_gpu else "cpu"]
    batch_overrides = {"train.batch_size": rows_per_worker * workers.count}
    data_paths = {f"data.{split}": directory / f"{split}.parquet" for split in ("train", "dev")}
    settings = load_settings(
        _DEFAULT_SETTINGS, batch_overrides, overrides, _FIXED_SETTINGS, data_paths
    )
    batch_size = settings.train.batch_size
    row_counts = _STEPS_PER_EPOCH * batch_size, max(batch_size, BLOCKS_PER_WORKER * workers.count)
    directory.mkdir()
    for seed, (path, row_count) in enumerate(zip(data_paths.values(), row_counts, strict=True)):
        write_tables([add_opinions_column(generate_reviews(row_count, seed))], path)
    step_count = _STEPS_PER_EPOCH * (settings.train.epochs or 1)
    checkpoint_step = math.ceil(_CHECKPOINT_FRACTION * step_count)
    return override_settings(settings, {"train.eval_steps": checkpoint_step})


def _run_checks(
    settings: Settings, workers: WorkerGroupSpec, directory: Location, progress: Progress
) -> dict[str, Any]:
    """Run the training and audit checks, and return their results with the node descriptions."""
    splits = open_splits(settings.data, needs_test=False)
    request = create_training_request(
        resolve_data_defaults(settings, splits), {}, splits, directory / "job", True
    )
    progress.start_phase("Reading the nodes' versions")
    nodes = describe_nodes()
    progress.start_phase("Loading the encoder")
    # These modules import torch, which takes seconds, so the settings are validated first.
    from raysuite.diagnostics.training_check import check_training
    from raysuite.training.preparation import install_best_weights, prepare_training_job

    job = prepare_training_job(request, progress.log_info)
    results = check_training(job, splits, workers, directory, progress)
    install_best_weights(job.directory)
    return results | {"nodes": nodes, "audit": check_audit(job, splits, workers.count, progress)}
