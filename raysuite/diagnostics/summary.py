"""The `summary.json` of `check`: node descriptions, results and pass conditions."""

import platform
from importlib import metadata
from typing import Any

import ray

from raysuite.cluster.node_pool import Node, run_on_every_node
from raysuite.devices import query_driver
from raysuite.imports import import_without_gc

FORMAT_VERSION = 1
# The tolerance for probabilities and token weights. It allows for half precision on mixed GPUs.
MAX_SCORE_DIFFERENCE = 0.03
_SKIPPED_COMPARISON = dict.fromkeys(
    (
        "comparison_passed",
        "largest_difference",
        "relative_difference",
        "tokens_per_second",
        "efficiency",
    )
)


def describe_nodes() -> list[dict[str, Any]]:
    """Return the name, resources, GPU models and software versions of every Ray node."""
    resources = {node["NodeID"]: Node.from_resources(node["Resources"]) for node in ray.nodes()}
    return [
        {"name": name, "cpus": node.cpu_count, "gpus": node.gpu_count} | description
        for name, description in sorted(run_on_every_node(_describe_local_node).items())
        if (node := resources.get(description["id"]))
    ]


def _describe_local_node() -> dict[str, Any]:
    """Return this node's Ray id, GPU models and software versions."""
    driver_version, gpu_models = query_driver()
    torch = import_without_gc("torch")
    return {
        "id": ray.get_runtime_context().get_node_id(),
        "gpu_models": gpu_models,
        "versions": {
            "python": platform.python_version(),
            "ray": ray.__version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "driver": driver_version,
            "transformers": _get_package_version("transformers"),
            "deepspeed": _get_package_version("deepspeed"),
        },
    }


def _get_package_version(name: str) -> str | None:
    """Return the installed version of the package `name`, or None if it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def build_summary(results: dict[str, Any], worker_count: int, batch_size: int) -> dict[str, Any]:
    """Return the content of `summary.json`, including whether the check passed.

    `results` has the keys `nodes`, `training`, `throughput`, `audit` and optionally `comparison`.
    """
    training = dict(results["training"])
    summary = {
        "workers": worker_count,
        "batch_size": batch_size,
        **{key: training.pop(key) for key in ("backend", "steps", "annotated_rows")},
        **results.get("comparison", _SKIPPED_COMPARISON),
        "training": training,
        **{key: results[key] for key in ("audit", "throughput", "nodes")},
    }
    failures = list_failures(summary)
    return {
        "format_version": FORMAT_VERSION,
        "passed": not failures,
        "failures": failures,
    } | summary


def list_failures(summary: dict[str, Any]) -> list[str]:
    """Return a message for each pass condition that `summary` violates."""
    audit, worker_count = summary["audit"], summary["workers"]
    failures = []
    if summary["comparison_passed"] is False:
        failures.append(f"{worker_count} workers do not learn the same weights as one worker.")
    if not summary["training"]["is_restored"]:
        failures.append(
            "The restored weights or optimizer state differ from a worker's before the checkpoint."
        )
    if len(audit["scorers"]) < worker_count:
        failures.append(f"Only {len(audit['scorers'])} of {worker_count} workers scored.")
    if audit["largest_difference"] > MAX_SCORE_DIFFERENCE:
        failures.append(
            f"Scores of the same documents are NaN, or differ by more than {MAX_SCORE_DIFFERENCE}."
        )
    return failures
