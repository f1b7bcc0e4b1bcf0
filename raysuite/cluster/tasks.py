"""Run a function over items as Ray tasks, in order and with retries."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysuite.cluster.node_pool import run_on_every_node
from raysuite.cluster.ray_runtime import is_embedded
from raysuite.cluster.resources import LogFunction
from raysuite.cluster.retry import RetryPolicy
from raysuite.config.schema import ClusterSettings
from raysuite.errors import UserError
from raysuite.storage.atomic import build_temporary_name, write_bytes
from raysuite.storage.filesystem import Location, remove_path


def map_tasks[Item, Result](
    settings: ClusterSettings,
    log_info: LogFunction,
    function: Callable[[Item], Result],
    items: Sequence[Item],
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, with one task per CPU at a time.

    `function` is serialized once, so it may hold large arguments. After a worker failure the
    unconsumed items run again, so it must be idempotent.
    """
    function_ref, completed_count = ray.put(function), 0

    def run_pending_items() -> Iterator[Result]:
        """Yield the results from `completed_count` on, and cancel the running tasks on exit."""
        nonlocal completed_count
        node_ids, result_refs = _list_cpu_node_ids(), deque[Any]()
        try:
            while completed_count < len(items):
                window_stop = min(completed_count + len(node_ids), len(items))
                for index in range(completed_count + len(result_refs), window_stop):
                    node = NodeAffinitySchedulingStrategy(node_ids[index % len(node_ids)], True)
                    task = _call_function.options(scheduling_strategy=node)
                    result_refs.append(task.remote(function_ref, items[index]))
                result = ray.get(result_refs[0])
                result_refs.popleft()
                completed_count += 1
                yield result
        finally:
            for result_ref in result_refs if ray.is_initialized() else ():
                ray.cancel(result_ref)

    return RetryPolicy(settings.retries, log_info).iterate(run_pending_items)


# A task reserves no CPU, because idle scoring actors may hold all of them.
@ray.remote(num_cpus=0, max_retries=0)
def _call_function(function: Any, item: Any) -> Any:
    return function(item)


def _list_cpu_node_ids() -> list[str]:
    """Return each alive node's id once per CPU, interleaved. Without CPUs, return all nodes."""
    cpu_counts = {
        node["NodeID"]: int(node["Resources"].get("CPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    }
    return [
        node_id
        for cpu_index in range(max(cpu_counts.values()))
        for node_id, cpu_count in cpu_counts.items()
        if cpu_index < cpu_count
    ] or list(cpu_counts)


def can_every_node_write(directory: Location) -> bool:
    """Return whether every alive node sees the driver's `directory` and may write to it."""
    if is_embedded():
        return True
    marker_path = directory / build_temporary_name("marker")
    write_bytes(marker_path, b"")
    try:
        return all(run_on_every_node(partial(_try_overwrite, marker_path)).values())
    finally:
        remove_path(marker_path)


def _try_overwrite(path: Location) -> bool:
    """Replace the file at `path` if this process can see it, and return whether it succeeded."""
    with suppress(OSError, UserError):
        if path.is_file():
            write_bytes(path, b"")
            return True
    return False
