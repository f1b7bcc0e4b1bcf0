"""Ray Train workers that persist across calls, so that they import and load only once.

Multi-worker sweep trials use them, because a new `run_on_workers` call for each trial would start
the processes, import torch and DeepSpeed, and load the encoder again.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import ray.util
import torch
import torch.distributed as dist
from ray.util.placement_group import PlacementGroup
from ray.util.queue import Empty, Queue

from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.cluster.train_launcher import run_on_workers
from raysuite.storage.filesystem import Location

_SHUTDOWN_TIMEOUT_SECONDS = 8


class PersistentWorkerGroup:
    """A group of workers that each keep a `create_handler(device)` and call it in lockstep.

    The workers shut down after `idle_timeout_seconds` without a call, because another group may be
    waiting for their resources: other jobs and node failures reduce the planned capacity.
    """

    def __init__(
        self,
        create_handler: Callable[[torch.device], Callable[..., Any]],
        workers: WorkerGroupSpec,
        scratch_directory: Location,
        idle_timeout_seconds: float = 45,
    ) -> None:
        self._world_size = workers.count
        self._idle_timeout_seconds = idle_timeout_seconds
        self._is_shut_down = False
        self._call_queue, self._result_queue = (
            Queue(actor_options={"num_cpus": 0}) for _ in range(2)
        )
        serve = partial(_serve_calls, create_handler, self._call_queue, self._result_queue)
        self._run_future = ThreadPoolExecutor(1).submit(
            run_on_workers, serve, {}, workers, scratch_directory
        )
        # If the process that owns this object is killed, Ray keeps the placement group reserved
        # until another process removes it.
        self.placement_group: PlacementGroup = self._wait_for_result()
        self._start_idle_timer()

    def try_acquire(self) -> bool:
        """Cancel the idle timer before a call.

        Return False if the workers have already shut down.
        """
        self._idle_timer.cancel()
        self._idle_timer.join()
        return not self._is_shut_down

    def __call__(self, *arguments: Any) -> Any:
        """Call every worker's handler and return rank 0's result. Call `try_acquire` first."""
        self._call_queue.put_nowait_batch([arguments] * self._world_size)
        result = self._wait_for_result()
        self._start_idle_timer()
        return result

    def close(self) -> None:
        """Shut the workers down if they are still running."""
        if self.try_acquire():
            self._shut_down_workers()

    def _start_idle_timer(self) -> None:
        """Schedule the workers' shutdown for when the idle timeout expires."""
        self._idle_timer = threading.Timer(self._idle_timeout_seconds, self._shut_down_workers)
        self._idle_timer.daemon = True
        self._idle_timer.start()

    def _shut_down_workers(self) -> None:
        """Send each worker the stop sentinel, and wait up to `_SHUTDOWN_TIMEOUT_SECONDS`."""
        self._is_shut_down = True
        self._call_queue.put_nowait_batch([None] * self._world_size)
        wait([self._run_future], _SHUTDOWN_TIMEOUT_SECONDS)

    def _wait_for_result(self) -> Any:
        """Block until rank 0 sends a result, or raise the error that ended the workers."""
        while not self._run_future.done():
            with suppress(Empty):
                return self._result_queue.get(timeout=1)
        raise self._run_future.exception() or RuntimeError("The workers exited without a result.")


def _serve_calls(
    create_handler: Callable[..., Any], call_queue: Queue, result_queue: Queue, device: torch.device
) -> None:
    """Call this worker's handler with each item of `call_queue`, until an item is None.

    Rank 0 puts its placement group, and then each result, on `result_queue`.
    """
    is_rank_zero = dist.get_rank() == 0
    if is_rank_zero:
        result_queue.put(ray.util.get_current_placement_group())
    handler = create_handler(device)
    while (arguments := call_queue.get()) is not None:
        dist.barrier()  # otherwise a fast worker could dequeue another rank's copy of this call
        result = handler(*arguments)
        if is_rank_zero:
            result_queue.put(result)
