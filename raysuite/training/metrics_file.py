"""The `metrics.json` of a finished run or sweep trial."""

from dataclasses import asdict
from typing import Any

from raysuite.scoring.assessment import METRICS_FILE_NAME, build_run_assessment
from raysuite.storage.atomic import write_json
from raysuite.storage.filesystem import Location
from raysuite.training.job import TrainingJob

_METRICS_FORMAT_VERSION = 1
_TOP_LEVEL_METRIC_KEYS = (
    *("rows", "accuracy", "macro_f1", "consistency", "truncated", "method", "mrr", "hit_rate"),
    *("aopc", "post_hoc_accuracy", "flip_rate", "comprehensiveness", "sufficiency", "compared"),
    *("trust", "majority_baseline"),
)


def write_metrics(
    run_directory: Location,
    labels: list[str],
    summaries: dict[str, Any],
    training_record: dict[str, Any],
) -> dict[str, Any]:
    """Write and return `metrics.json`. Its top-level metrics are those of test, or else of dev."""
    primary_split = "test" if "test" in summaries else "dev"
    metrics = {
        "format_version": _METRICS_FORMAT_VERSION,
        "split": primary_split,
        **{
            key: value
            for key, value in summaries[primary_split].items()
            if key in _TOP_LEVEL_METRIC_KEYS
        },
        **build_run_assessment(summaries),
        "labels": labels,
        "splits": summaries,
        "training": training_record,
    }
    write_json(run_directory / METRICS_FILE_NAME, metrics)
    return metrics


def build_training_record(job: TrainingJob) -> dict[str, Any]:
    """Return the `training` section of `metrics.json`, from the job's last committed state."""
    record = asdict(job.directory.load_state())
    del record["finished"], record["unlogged"]
    step_count, repair = record.pop("step"), job.settings.repair
    return {
        "steps": step_count,
        "steps_per_epoch": job.steps_per_epoch,
        "stopped_early": step_count < job.total_steps,
        "tokens_per_second": record["tokens"] / record["seconds"],
        **record,
        "repair": repair.model_dump() | {"words": list(job.repaired_words)}
        if repair.model
        else None,
    }
