"""Retry work after a worker, node or storage failure, and wait for cluster capacity."""

import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ray import exceptions
from ray.train.v2.api.exceptions import PreemptionError

from raysuite.cluster.node_pool import (
    InsufficientResourcesError,
    list_alive_nodes,
    request_resources,
    run_on_every_node,
)
from raysuite.cluster.ray_internals import list_causes, list_train_failure_types
from raysuite.cluster.resources import LogFunction, WorkerGroupSpec
from raysuite.cluster.session import describe_root_cause, is_user_facing_error
from raysuite.errors import JobError
from raysuite.storage.filesystem import is_transient_error

_POLL_INTERVAL_SECONDS = 5
_POLLS_PER_LOG_MESSAGE = 12
# A surviving worker can report a connection error before Ray reports that its peer has died.
_LOST_PEER_PATTERN = re.compile("Connection (closed|reset) by peer|Broken pipe|ncclRemoteError")
_WORKER_FAILURE_TYPES = (
    InsufficientResourcesError,
    PreemptionError,
    exceptions.RayActorError,
    exceptions.WorkerCrashedError,
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    *list_train_failure_types(),
)


def is_retryable_error(error: BaseException) -> bool:
    """Return whether a process died or storage was unavailable. Any other error would recur."""
    causes = list_causes(error)
    if any(map(is_transient_error, causes)):
        return True
    has_worker_failure = any(
        isinstance(cause, _WORKER_FAILURE_TYPES) or _LOST_PEER_PATTERN.search(str(cause))
        for cause in causes
    )
    return has_worker_failure and not any(map(is_user_facing_error, causes))


class RetryPolicy:
    """Allows up to `max_retries` retries after consecutive failures without progress.

    `get_progress` returns a value that changes when work is committed, such as a checkpoint. A
    change resets the consecutive failure count.
    """

    def __init__(
        self,
        max_retries: int,
        log_info: LogFunction,
        get_progress: Callable[[], Any] = lambda: None,
    ) -> None:
        self._max_retries, self._log_info, self._get_progress = max_retries, log_info, get_progress
        self._consecutive_failure_count, self._last_progress = 0, None

    def run[Result](self, run_attempt: Callable[[], Result]) -> Result:
        """Return `run_attempt()`, and call it again after each retryable error.

        Raise `JobError` once the retries are exhausted.
        """
        (result,) = self.iterate(lambda: [run_attempt()])
        return result

    def iterate[Item](self, run_attempt: Callable[[], Iterable[Item]]) -> Iterator[Item]:
        """Like `run`, but yield the items of each attempt. Each item counts as progress.

        An attempt must produce only the items that earlier attempts have not.
        """
        while True:
            try:
                for item in run_attempt():
                    self._consecutive_failure_count = 0
                    yield item
                return
            except Exception as error:
                if not is_retryable_error(error):
                    raise
                traceback.print_exception(error)
                if not self.record_failure():
                    raise JobError(
                        f"Workers were lost more often than cluster.retries={self._max_retries} "
                        "allows. Repeat the command to resume. "
                        f"The last cause: {describe_root_cause(error)}"
                    ) from error
            self._log_info("A worker, a node or the storage was lost. Retrying on the alive nodes.")
            run_on_every_node(int)  # blocks until Ray has marked any failed node as dead

    def record_failure(self) -> bool:
        """Count one failure, and return whether a retry is allowed.

        Call this directly where a scheduler, such as Ray Tune, starts the attempts.
        """
        if (progress := self._read_progress()) != self._last_progress:
            self._consecutive_failure_count, self._last_progress = 0, progress
        self._consecutive_failure_count += 1
        return self._consecutive_failure_count <= self._max_retries

    def _read_progress(self) -> Any:
        """Return `get_progress()`, or the previous value if its storage is still unavailable."""
        try:
            return self._get_progress()
        except Exception as error:
            if not is_transient_error(error):
                raise
            return self._last_progress


def wait_for_single_worker_capacity(workers: WorkerGroupSpec, log_info: LogFunction) -> None:
    """Wait until one of `workers` can start, which suffices for a Ray Data actor pool.

    Ray Data itself would wait without a message, and fail after 30 minutes.
    """
    wait_for_capacity(replace(workers, count=1), log_info)


def require_capacity(workers: WorkerGroupSpec) -> None:
    """Raise `InsufficientResourcesError` if `workers` no longer fit on the alive nodes.

    The retry waits for replacement nodes when it plans its workers.
    """
    if not workers.can_fit_on(list_alive_nodes()):
        raise InsufficientResourcesError(f"The cluster no longer has capacity for {workers}.")


def wait_for_capacity(workers: WorkerGroupSpec, log_info: LogFunction) -> None:
    """Wait, without a timeout, for capacity that other jobs hold on the nodes that are up."""
    with request_resources(workers.bundles) as group:
        poll_count = 0
        while not group.wait(_POLL_INTERVAL_SECONDS):
            require_capacity(workers)
            if poll_count % _POLLS_PER_LOG_MESSAGE == 0:
                log_info(f"Waiting for capacity for {workers}. `ray status` shows what is in use.")
            poll_count += 1
