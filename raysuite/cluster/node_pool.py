"""List a cluster's nodes, request more from its autoscaler, and run functions on them."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import yaml
from ray.exceptions import NodeDiedError, TaskUnschedulableError
from ray.util import placement_group, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysuite.cluster.ray_runtime import is_embedded
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location, is_local

Bundles = list[dict[str, float]]

_POLL_INTERVAL_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 60
# Stays set until the command ends, so that later stages do not wait for the same nodes again.
scale_up_timed_out = threading.Event()
AUTOSCALING_VARIABLE = "RAYSUITE_AUTOSCALING"


@contextmanager
def request_resources(bundles: Bundles) -> Iterator[PlacementGroup]:
    """Hold a placement group for `bundles`. While it is pending, the autoscaler sees the demand."""
    group = placement_group(bundles)
    try:
        yield group
    finally:
        remove_placement_group(group)


def wait_for_scale_up(
    bundles: Bundles,
    is_ready: Callable[[], bool],
    timeout_seconds: float,
    log_waiting: Callable[[], None],
) -> bool:
    """Request `bundles` from the autoscaler and block until `is_ready()` is true.

    Call `log_waiting` once a minute. Return False if `timeout_seconds` elapse first.
    """
    next_log_time = time.monotonic()
    deadline = next_log_time + timeout_seconds
    with request_resources(bundles):
        while not is_ready():
            if (now := time.monotonic()) >= deadline:
                scale_up_timed_out.set()
                return False
            if now >= next_log_time:
                log_waiting()
                next_log_time = now + _LOG_INTERVAL_SECONDS
            time.sleep(min(_POLL_INTERVAL_SECONDS, deadline - now))
    return True


class InsufficientResourcesError(Exception):
    """The alive nodes can no longer schedule the planned workers."""


@dataclass(frozen=True)
class Node:
    """The total CPU and GPU counts of one cluster node."""

    cpu_count: int
    gpu_count: int

    @classmethod
    def from_resources(cls, resources: Any) -> "Node":
        """Create a `Node` from the CPU and GPU counts in a Ray resource dictionary."""
        return cls(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


def list_alive_nodes() -> list[Node]:
    return [Node.from_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def list_addable_nodes() -> list[Node]:
    """Return the nodes that the autoscaler may still add.

    Ray has no API for this, so read the autoscaler's configuration.
    """
    if is_embedded():
        return []
    config_path = Path("~/ray_bootstrap_config.yaml").expanduser()  # written by `ray up`
    config_text = os.environ.get(AUTOSCALING_VARIABLE) or (
        config_path.read_text() if config_path.exists() else ""
    )
    return compute_addable_nodes(yaml.safe_load(config_text) or {}, list_alive_nodes())


def compute_addable_nodes(config: dict[str, Any], alive_nodes: list[Node]) -> list[Node]:
    """Return the nodes that `config` (in `cluster.yaml` format) allows beyond `alive_nodes`."""
    max_workers, node_limits = config.get("max_workers"), Counter[Node]()
    for node_type in config.get("available_node_types", {}).values():
        max_count = min(
            limit
            for limit in (node_type.get("max_workers", max_workers) or 0, max_workers)
            if limit is not None
        )
        node_limits[Node.from_resources(node_type.get("resources", {}))] += max_count
    return list((node_limits - Counter(alive_nodes)).elements())


def run_on_every_node[Result](function: Callable[[], Result]) -> dict[str, Result]:
    """Call `function` once on each alive node, and return the results by node name.

    A node that dies during the call is omitted.
    """
    task = ray.remote(num_cpus=0)(lambda: function())
    result_refs = {
        f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})": task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in ray.nodes()
        if node["Alive"]
    }
    results = {}
    for node_name, result_ref in result_refs.items():
        with suppress(NodeDiedError, TaskUnschedulableError):
            results[node_name] = ray.get(result_ref)
    return results


def require_shared_storage(locations: Iterable[Location]) -> None:
    """Raise `UserError` unless each local path looks the same on all nodes.

    URIs are not checked.
    """
    paths = [location for location in locations if is_local(location)]
    if not paths or is_embedded():
        return
    get_sizes = partial(_get_path_sizes, paths)
    driver_sizes = get_sizes()
    for node_name, node_sizes in run_on_every_node(get_sizes).items():
        for path in (path for path in paths if driver_sizes[path] != node_sizes[path]):
            raise UserError(
                f"The node {node_name} cannot see {path}. Use a directory that every node "
                "shares, or a URI such as s3://BUCKET/NAME."
            )


def _get_path_sizes(paths: list[Any]) -> dict[Any, int | bool]:
    """Map each path to its size in bytes if it is a file, and otherwise to whether it exists."""
    return {path: path.stat().st_size if path.is_file() else path.exists() for path in paths}
