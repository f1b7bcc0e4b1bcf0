"""The phases of a sweep that need Ray: run the trials, select on dev, and export the best."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from raysuite.api.sessions import use_ray_cluster
from raysuite.cluster.node_pool import list_alive_nodes
from raysuite.cluster.resources import (
    LogFunction,
    WorkerGroupSpec,
    acquire_trial_workers,
    add_offload_cpus,
    clip_workers_to_batch_size,
)
from raysuite.cluster.retry import RetryPolicy
from raysuite.errors import JobError
from raysuite.imports import import_without_gc
from raysuite.progress import Progress
from raysuite.storage.filesystem import Location
from raysuite.storage.output_directory import LOG_FILENAME
from raysuite.sweeps.inputs import InputResolver
from raysuite.sweeps.plan import SweepPlan
from raysuite.sweeps.results import describe_best_trial, summarize_sweep, write_sweep_tables
from raysuite.sweeps.search import rank_points
from raysuite.sweeps.trial_store import SweepDirectory, TrialStore


def run_sweep_pipeline(
    plan: SweepPlan,
    inputs: InputResolver,
    data_paths: Iterable[Location],
    trial_store: TrialStore,
    sweep_directory: SweepDirectory,
    progress: Progress,
) -> dict[str, Any]:
    """Run the trials, export each dataset's best run, write the tables and return the summary."""
    sweep_settings, is_ray_external = plan.sweep, ray.is_initialized()
    with ThreadPoolExecutor(1) as executor:
        # Importing torch and transformers takes as long as starting Ray, so the two overlap.
        import_future = executor.submit(import_without_gc, "raysuite.sweeps.preparation")
        with use_ray_cluster(
            plan.cluster,
            sweep_directory.root / LOG_FILENAME,
            progress,
            [sweep_directory.request_path, *data_paths],
        ):
            import_future.result()
            from raysuite.sweeps.controller import SweepController, export_best_trial
            from raysuite.sweeps.preparation import TrialSpecBuilder
            from raysuite.sweeps.tune_adapter import run_trials

            def run_attempt() -> tuple[SweepController, TrialSpecBuilder]:
                """Plan workers for the alive nodes, and run the remaining trials on them."""
                workers, max_concurrent_trials = _plan_trial_workers(
                    plan, inputs, progress.log_info
                )
                spec_builder = TrialSpecBuilder(
                    plan, inputs, sweep_directory, workers, progress.log_info
                )
                controller = SweepController(
                    plan, trial_store, sweep_directory, spec_builder, progress
                )
                progress.start_phase(
                    f"Running trials, {max_concurrent_trials} at a time, each on {workers}"
                )
                run_trials(
                    controller,
                    workers,
                    max_concurrent_trials,
                    sweep_directory.scratch_directory,
                    is_ray_external,
                )
                return controller, spec_builder

            retry_policy = RetryPolicy(
                plan.cluster.retries,
                progress.log_info,
                lambda: [trial.steps for trial in trial_store.trials],
            )
            controller, spec_builder = retry_policy.run(run_attempt)
            spec_builder.feature_cache.clear()

            rankings = (
                rank_points(trial_store.get_points(name), sweep_settings) for name in plan.datasets
            )
            best_points = [points[0] for points in rankings if points and points[0].finished_trials]
            if not best_points:
                cause = next(trial.error for trial in trial_store.trials if trial.error)
                raise controller.first_user_error or JobError(f"Every trial failed: {cause}")
            choices = []
            for dataset_number, point in enumerate(best_points, start=1):
                trial = controller.select_retained_trial(point)
                name = "best" if dataset_number == 1 else f"best-{dataset_number}"
                resolved_inputs = inputs.resolve_point(trial.dataset, trial.values, trial.seed)
                trial_spec = spec_builder.build_spec(trial)
                test_corpus = resolved_inputs.splits.get("test")
                metrics = export_best_trial(
                    trial_spec, test_corpus, sweep_directory.root / name, progress
                )
                choices.append(describe_best_trial(plan, trial, name, metrics))
    write_sweep_tables(
        sweep_directory.root, plan, trial_store, [choice["trial"] for choice in choices]
    )
    return summarize_sweep(plan, trial_store, choices, resolved_inputs.settings)


def _plan_trial_workers(
    plan: SweepPlan, inputs: InputResolver, log_info: LogFunction
) -> tuple[WorkerGroupSpec, int]:
    """Return one trial's workers and the number of concurrent trials. All points share them."""
    sweep_settings, point_settings = plan.sweep, inputs.validated_settings
    workers, max_concurrent_trials = acquire_trial_workers(
        plan.cluster,
        sweep_settings.trials_per_gpu,
        sweep_settings.concurrency,
        plan.max_trial_count,
        log_info,
    )
    min_batch_settings = min(point_settings, key=lambda settings: settings.train.batch_size)
    workers = clip_workers_to_batch_size(workers, min_batch_settings, log_info)
    if any(settings.deepspeed.offload_optimizer for settings in point_settings):
        workers = add_offload_cpus(workers, list_alive_nodes())
    return workers, max_concurrent_trials
