"""Run the baseline of sweeps.py: Tune's documented pattern of one TorchTrainer.fit() per trial.

    python benchmarks/independent_trials.py CONFIG.yaml OUT

Trials share no state, but each uses raysuite's training loop, packed encoder and in-memory cache of
frozen hidden states, and reports the same metrics. A trial scores in its training worker, and its
Tune driver reserves no CPU, so every core trains. The script writes OUT/results.json and OUT/best.
"""

import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import ray
from ray import tune

import raysuite
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.config.loader import read_config
from raysuite.storage.atomic import read_json, write_json
from raysuite.sweeps.inputs import InputResolver
from raysuite.sweeps.plan import build_sweep_plan
from raysuite.sweeps.trial_store import SweepDirectory, TrialRecord

WORKER_SPEC = WorkerGroupSpec(1, 1, use_gpu=False)


def train_in_worker(plan, values, output_directory: Path, device) -> None:
    """Train and evaluate the configuration `values`, and write the metrics to result.json."""
    from raysuite.imports import import_without_gc

    runner = import_without_gc("raysuite.sweeps.runner")
    from raysuite.sweeps.preparation import TrialSpecBuilder

    def measure_with_timing(*arguments, measure=runner.evaluate_trial):
        start_time = time.perf_counter()
        return measure(*arguments) | {"scoring_seconds": time.perf_counter() - start_time}

    runner.evaluate_trial = measure_with_timing
    spec_builder = TrialSpecBuilder(
        plan, InputResolver(plan), SweepDirectory(output_directory), WORKER_SPEC, print
    )
    trial_spec = replace(
        spec_builder.prepare_trial(TrialRecord(0, 0, "", values, plan.seeds[0])), states_key=None
    )
    run_step = runner.TrialRunner(device)
    result = run_step(trial_spec.save())
    while not result.get("done"):
        result = run_step(None)
    write_json(output_directory / "result.json", result)


def run_trial(config, plan, output_directory: Path) -> None:
    from raysuite.cluster.train_launcher import run_on_workers

    (trial_directory := output_directory / str(config["point"])).mkdir(parents=True)
    worker_function = partial(
        train_in_worker, plan, list(plan.iter_grid_points())[config["point"]], trial_directory
    )
    run_on_workers(worker_function, {}, WORKER_SPEC, trial_directory / "train")
    tune.report(read_json(trial_directory / "result.json"))


def main() -> None:
    plan = build_sweep_plan(read_config(sys.argv[1]), None)
    output_directory = Path(sys.argv[2]).absolute()
    points = list(plan.iter_grid_points())
    with raysuite.session():
        cpu_count = int(ray.cluster_resources()["CPU"])
        tune.Tuner(
            tune.with_resources(
                tune.with_parameters(run_trial, plan=plan, output_directory=output_directory),
                tune.PlacementGroupFactory([{"memory": 2**20}]),
            ),
            param_space={"point": tune.grid_search(list(range(len(points))))},
            tune_config=tune.TuneConfig(max_concurrent_trials=cpu_count),
            run_config=tune.RunConfig(storage_path=str(output_directory / "tune"), verbose=0),
        ).fit()
        from raysuite.progress import Progress
        from raysuite.sweeps.controller import export_best_trial
        from raysuite.sweeps.preparation import TrialSpecBuilder

        results = [
            read_json(output_directory / f"{point_index}/result.json")
            for point_index in range(len(points))
        ]
        best_index = max(
            range(len(points)), key=lambda point_index: results[point_index]["macro_f1"]
        )
        resolved_inputs = InputResolver(plan).resolve_point("", points[best_index], plan.seeds[0])
        test_corpus = resolved_inputs.splits.get("test")
        spec_builder = TrialSpecBuilder(
            plan,
            InputResolver(plan),
            SweepDirectory(output_directory / str(best_index)),
            WORKER_SPEC,
            print,
        )
        trial_spec = spec_builder.build_spec(
            TrialRecord(0, 0, "", points[best_index], plan.seeds[0])
        )
        export_best_trial(trial_spec, test_corpus, output_directory / "best", Progress(quiet=True))
    write_json(
        output_directory / "results.json", {"max_concurrent_trials": cpu_count, "trials": results}
    )


if __name__ == "__main__":
    main()
