"""The scoring executor that runs on Ray, and retries after worker failures."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

import ray

from raysuite.cluster.ray_runtime import is_embedded
from raysuite.cluster.resources import plan_scoring_workers, uses_gpus
from raysuite.cluster.retry import (
    RetryPolicy,
    require_capacity,
    wait_for_capacity,
    wait_for_single_worker_capacity,
)
from raysuite.cluster.tasks import can_every_node_write, map_tasks
from raysuite.inference.actors import ScoringActor, broadcast_model, score_on_actors
from raysuite.inference.executor import ScoringExecutor, ScoringWorkload
from raysuite.storage.filesystem import Location
from raysuite.storage.partitions import MapFunction

_MAX_POOL_WORKERS = 64
_POLL_INTERVAL_SECONDS = 5
# On one machine, the driver reduces this much sooner than Ray can start a task's process.
_MAX_DRIVER_REDUCE_BYTES = 32 * 2**20


@dataclass
class RayExecutor(ScoringExecutor):
    """Streams workloads through Ray Data, and runs scorer methods on persistent actors.

    Ray Data's actors end with their job, so repeated small calls would each load the model again.
    """

    uses_ray = True

    _actors: list[Any] = field(default_factory=list, init=False)

    def uses_gpu_workers(self) -> bool:
        return uses_gpus(self.settings.cluster)

    def can_workers_write(self, directory: Location) -> bool:
        return can_every_node_write(directory)

    def select_map_function(self, byte_count: int) -> MapFunction:
        if byte_count <= _MAX_DRIVER_REDUCE_BYTES and is_embedded():
            return map
        return partial(map_tasks, self.settings.cluster, self.progress.log_info)

    def start(self) -> None:
        """Start the actors if needed. They load the model in the background."""
        if not self._actors:
            log_info = self.progress.log_info
            self._workers = workers = plan_scoring_workers(
                self.settings.cluster, _MAX_POOL_WORKERS, log_info
            )
            wait_for_capacity(workers, log_info)
            actor_class = ray.remote(
                num_cpus=workers.cpus_per_worker, num_gpus=int(workers.use_gpu)
            )(ScoringActor)
            actor_args = broadcast_model(self.model), workers, self.settings, 0
            self._actors = [actor_class.remote(*actor_args) for _ in range(workers.count)]
            for actor in self._actors:
                actor.run_scorer_method.remote("predict_probabilities", [])

    def close(self) -> None:
        """Kill the actors. A later call starts new ones."""
        while self._actors:
            ray.kill(self._actors.pop())

    def _map_workload(self, workload: ScoringWorkload) -> Iterator[Any]:
        """Score the workload on Ray actors, and retry the pending items after a worker failure."""

        def score_pending_items() -> Iterator[Any]:
            """Score the pending items on new actors, and yield their results."""
            if items := workload.list_pending_items():
                workers = plan_scoring_workers(
                    self.settings.cluster, len(items), self.progress.log_info
                )
                wait_for_single_worker_capacity(workers, self.progress.log_info)
                self.progress.start_phase(f"Scoring on {workers}")
                yield from score_on_actors(self.model, items, workload, self.settings, workers)

        return RetryPolicy(self.settings.cluster.retries, self.progress.log_info).iterate(
            score_pending_items
        )

    def _map_method(self, method_name: str, blocks: list[Any]) -> list[Any]:
        """Return the scorer method's result for each block, retrying after worker failures."""
        results: dict[int, Any] = {}

        def run_attempt() -> None:
            """Add the missing blocks' results to `results`. Release the actors on an error."""
            try:
                if len(results) < len(blocks):
                    self._collect_pending_results(method_name, blocks, results)
            except Exception:
                self.close()  # a retry starts new actors
                raise

        max_retries = self.settings.cluster.retries
        RetryPolicy(max_retries, self.progress.log_info, results.__len__).run(run_attempt)
        return [results[block_index] for block_index in range(len(blocks))]

    def _collect_pending_results(
        self, method_name: str, blocks: list[Any], results: dict[int, Any]
    ) -> None:
        """Run on the actors each block whose index is not in `results`, and store its result."""
        self.start()
        pending_indices = [
            block_index for block_index in range(len(blocks)) if block_index not in results
        ]
        assignments = zip(pending_indices, cycle(self._actors))
        pending_tasks = {
            actor.run_scorer_method.remote(method_name, blocks[block_index]): block_index
            for block_index, actor in assignments
        }
        while pending_tasks:
            ready, _ = ray.wait(list(pending_tasks), timeout=_POLL_INTERVAL_SECONDS)
            if ready:
                results[pending_tasks.pop(ready[0])] = ray.get(ready[0])
                self.progress.report_progress(
                    len(results) / len(blocks), f"{len(pending_tasks)} tasks left"
                )
            else:
                require_capacity(self._workers)
