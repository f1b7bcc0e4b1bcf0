"""Order-preserving Ray Data datasets that run on the alive nodes and never scale the cluster up.

By default, Ray Data requests more resources from 50% utilization, even for an actor pool of fixed
size. Its thresholds are environment variables that are read on import and apply to a whole process,
so the replacement autoscaler is selected per dataset and does not affect the user's datasets.
"""

import math
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import ray.data
from ray.data import DataContext
from ray.data.block import BlockMetadata

from raysuite.cluster.node_pool import InsufficientResourcesError, list_alive_nodes
from raysuite.cluster.ray_internals import install_fixed_size_autoscaler

_CONTEXT_KEY = "raysuite_disable_scale_up"
TableStream = Callable[[], Iterable[pa.Table]]
_WORKERS_PER_READER = 8
# Actor options. An actor whose node has died would otherwise wait indefinitely for resources to
# restart, and stall the blocks assigned to it.
NO_RESTARTS: dict[str, Any] = {"max_restarts": 0}


def disable_scale_up(context: DataContext) -> None:
    """Stop datasets created with `context`, and those derived from them, from requesting nodes."""
    context.set_config(_CONTEXT_KEY, True)
    install_autoscaler_factory()


def install_autoscaler_factory() -> None:
    """Patch Ray Data in this process so that it honors `disable_scale_up`.

    Call this in every process that executes a dataset that another process created.
    """
    install_fixed_size_autoscaler(_CONTEXT_KEY, _require_schedulable_operator)


def _require_schedulable_operator(name: str, cpu_count: float, gpu_count: float) -> None:
    """Raise `InsufficientResourcesError` if no alive node has the resources of operator `name`.

    This ends the execution. The retry then waits for replacement nodes, with a timeout.
    """
    nodes = list_alive_nodes()
    if not any(node.cpu_count >= cpu_count and node.gpu_count >= gpu_count for node in nodes):
        raise InsufficientResourcesError(f"No alive node can run {name}.")


class _StreamDatasource(ray.data.Datasource):
    """A Ray Data source with one read task for each table stream."""

    def __init__(self, streams: Sequence[TableStream]) -> None:
        super().__init__()
        self._streams = streams

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(
        self, parallelism: int, *args: Any, **kwargs: Any
    ) -> list[ray.data.ReadTask]:
        """Return one read task per stream, regardless of `parallelism`."""
        empty_metadata = BlockMetadata(
            num_rows=None, size_bytes=None, input_files=None, exec_stats=None
        )
        return [
            ray.data.ReadTask(_wrap_as_named_function(stream), empty_metadata)
            for stream in self._streams
        ]


def _wrap_as_named_function(stream: TableStream) -> TableStream:
    """Wrap `stream` in a function, because Ray needs a `__name__` and a `partial` has none."""

    def read_stream() -> Iterable[pa.Table]:
        return stream()

    return read_stream


def read_streams(
    streams: Sequence[TableStream], block_bytes: int, worker_count: int
) -> ray.data.Dataset:
    """Return an order-preserving dataset that reads each of `streams` in one task.

    Ray concatenates a stream's tables into blocks of about `block_bytes`. `worker_count` is the
    number of consumers, and determines how many tasks read concurrently.
    """
    with DataContext.current(_create_context(block_bytes, math.inf)):
        # Read tasks reserve no CPU, or workers that hold all CPUs would deadlock waiting for data.
        return ray.data.read_datasource(
            _StreamDatasource(streams),
            override_num_blocks=len(streams),
            num_cpus=0,
            compute=ray.data.TaskPoolStrategy(size=1 + worker_count // _WORKERS_PER_READER),
        )


def create_item_dataset(items: Iterable[Any], max_buffered_bytes: float) -> ray.data.Dataset:
    """Return an order-preserving dataset in which each of `items` is one serialized block.

    `max_buffered_bytes` limits the data buffered between operators, which otherwise fills half of
    the object store.
    """
    # A target block size of 1 byte keeps each item a separate block and task in later operators.
    with DataContext.current(_create_context(1, max_buffered_bytes)):
        return ray.data.from_blocks(list(map(serialize_block, items)))


def _create_context(block_bytes: int, max_buffered_bytes: float) -> DataContext:
    """Return the settings of raysuite's datasets."""
    context = DataContext.get_current().copy()
    context.execution_options.preserve_order = True
    limits = ray.data.ExecutionResources.for_limits(object_store_memory=max_buffered_bytes)
    context.execution_options.resource_limits = limits
    context.enable_progress_bars = False
    context.raise_original_map_exception = True
    context.target_max_block_size = block_bytes
    disable_scale_up(context)
    return context


def serialize_block(payload: Any) -> pa.Table:
    """Pickle `payload` into a one-row table, which Ray Data neither splits nor converts."""
    return pa.table({"payload": pa.array([pickle.dumps(payload)], pa.large_binary())})


def deserialize_blocks(serialized_blocks: pa.Table) -> Iterable[Any]:
    """Unpickle the payload in each row of a table of `serialize_block` results."""
    return (
        pickle.loads(serialized_block.as_buffer())
        for serialized_block in serialized_blocks["payload"]
    )
