"""Every use of Ray's private modules and attributes, and every patch of Ray.

Review this module when upgrading Ray. Ray Data and Ray Train are slow to import, so the functions
that need them import them.
"""

import logging
import pickle
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray._private import ray_constants, services
from ray._private.accelerators import get_accelerator_manager_for_resource
from ray._private.node import Node
from ray._private.utils import get_num_cpus
from ray._private.worker import global_worker
from ray._raylet import AuthenticationTokenLoader, Config

from raysuite.imports import import_without_gc

_UNREACHABLE_UTILIZATION = 1e9  # Ray refuses infinity
_POLL_INTERVAL_SECONDS = 5.0

# Called with an operator's name and the CPU and GPU counts of one of its tasks or actors.
OperatorCheck = Callable[[str, float, float], None]

# Ray Core


@contextmanager
def disable_cluster_mode() -> Iterator[None]:
    """Make Ray use the loopback address within the context.

    Ray reads the equivalent environment variable on import, which may have happened in user code.
    """
    with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


@contextmanager
def patch_node_startup(ray_directory: Path) -> Iterator[dict[str, Any]]:
    """Make `ray.init` start no dashboard or autoscaler process within the context.

    Yield the `ray.init` options that put the session in `ray_directory`.
    """
    # Even with the dashboard disabled, its process starts and probes three cloud metadata
    # addresses. Ray has no option to prevent that, and raysuite does not need the process.
    with (
        patch.object(Node, "start_api_server"),
        patch.object(Node, "start_monitor"),
        # A signal to the command's process group would end Ray first, and a driver that is
        # calling it would hang or exit without its clean-up. Ray still dies with the driver.
        patch.object(services, "ConsolePopen", partial(subprocess.Popen, process_group=0)),
    ):
        yield {"_temp_dir": str(ray_directory)}


def reload_authentication() -> None:
    """Make Ray read its authentication variables again."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def get_session_directory() -> Path:
    """Return the directory of the logs and sockets of the Ray that this process is connected to."""
    return Path(global_worker.node.get_session_dir_path())


def detect_cpu_count() -> int:
    """Return the CPU count that `ray.init` would detect on this machine."""
    return int(get_num_cpus())


def detect_gpu_count() -> int:
    """Return the GPU count that `ray.init` would accept on this machine."""
    manager = get_accelerator_manager_for_resource("GPU")
    if manager is None:
        return 0
    gpu_count = manager.get_current_node_num_accelerators()
    # Ray refuses more GPUs than CUDA_VISIBLE_DEVICES lists.
    if (visible_ids := manager.get_current_process_visible_accelerator_ids()) is not None:
        gpu_count = min(gpu_count, len(visible_ids))
    return gpu_count


def list_causes(error: BaseException) -> list[BaseException]:
    """Unwrap Ray's task and per-worker error wrappers, and return the underlying exceptions."""
    if failures := getattr(error, "worker_failures", None):
        return [cause for failure in failures.values() for cause in list_causes(failure)]
    for attribute in ("cause", "_base_exc", "controller_failure"):
        if isinstance(inner_error := getattr(error, attribute, None), BaseException):
            return list_causes(inner_error)
    # Ray Data chains an empty SystemException to any error that is not from user code.
    is_placeholder = type(error.__cause__).__name__ == "SystemException"
    if type(error).__module__.startswith("ray.") and error.__cause__ and not is_placeholder:
        return list_causes(error.__cause__)
    return [error]


def silence_upload_logs() -> None:
    """Hide the messages that Ray's Jobs client logs for each package that it uploads."""
    for name in ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging"):
        logging.getLogger(name).setLevel(logging.WARNING)


# Ray Data


def stop_data_executors() -> None:
    """Stop the threads that execute datasets in this process."""
    for thread in threading.enumerate():
        if type(thread).__name__ == "StreamingExecutor":
            thread.shutdown(force=True)  # type: ignore[attr-defined]


@cache
def install_fixed_size_autoscaler(context_key: str, check_operator: OperatorCheck) -> None:
    """Stop the datasets whose `DataContext` sets `context_key` from requesting nodes.

    The patch applies to this process. While such a dataset executes, `check_operator` is called
    periodically for each unfinished operator, and an error that it raises ends the execution. When
    the execution ends, its actors are killed.
    """
    from ray.data._internal import cluster_autoscaler
    from ray.data._internal.cluster_autoscaler.resource_utilization_gauge import (
        ClusterUtil,
        RollingLogicalUtilizationGauge,
    )
    from ray.data._internal.execution import streaming_executor

    class FixedSizeAutoscaler(cluster_autoscaler.RateBasedClusterAutoscaler):
        """Requests only the resources of tasks and actors that have been submitted."""

        def __init__(
            self, operators: list[Any], resource_manager: Any, context: Any, execution_id: str
        ) -> None:
            super().__init__(
                operators,
                execution_id,
                utility_calculator=RollingLogicalUtilizationGauge(resource_manager),
                cluster_scaling_up_util_threshold=ClusterUtil(*[_UNREACHABLE_UTILIZATION] * 4),
                label_selector=context.execution_options.label_selector,
                get_node_resources=dict,  # with no view of the nodes, no shape counts as saturated
            )
            self._operators, self._last_poll_time = operators, time.monotonic()
            self._actors = _track_pool_actors(operators)

        def on_executor_shutdown(self) -> None:
            """Kill the dataset's actors.

            Ray only drops its references to them. After an error, the traceback still refers to
            the surviving actors, which would hold their CPUs and GPUs until a garbage collection.
            """
            super().on_executor_shutdown()
            while self._actors and ray.is_initialized():
                ray.kill(self._actors.pop())

        def try_trigger_scaling(self) -> Any:
            """Call `check_operator` on each unfinished operator, at most once per poll."""
            if time.monotonic() - self._last_poll_time >= _POLL_INTERVAL_SECONDS:
                self._last_poll_time = time.monotonic()
                for operator in self._operators:
                    if not operator.has_completed():
                        required = operator.min_scheduling_resources()
                        check_operator(operator.name, required.cpu, required.gpu)
            return super().try_trigger_scaling()

    def create_autoscaler(
        topology: Any, resource_manager: Any, data_context: Any, *, execution_id: str
    ) -> cluster_autoscaler.ClusterAutoscaler:
        """Return the fixed-size autoscaler if `data_context` sets the key, else the default."""
        if data_context.get_config(context_key):
            return FixedSizeAutoscaler(list(topology), resource_manager, data_context, execution_id)
        return cluster_autoscaler.create_cluster_autoscaler(
            topology, resource_manager, data_context, execution_id=execution_id
        )

    streaming_executor.create_cluster_autoscaler = create_autoscaler


def _track_pool_actors(operators: list[Any]) -> list[Any]:
    """Return a list of the actors of `operators`, to which their pools append any later ones."""
    actors: list[Any] = []

    def add_actor(add_to_pool: Callable[..., None], actor: Any, *args: Any) -> None:
        actors.append(actor)
        add_to_pool(actor, *args)

    for pool in (pool for operator in operators for pool in operator.get_autoscaling_actor_pools()):
        actors += [*pool._pending_actors.values(), *pool._running_actors]
        pool._add_pending_actor = partial(add_actor, pool._add_pending_actor)
    return actors


# Ray Train


def list_train_failure_types() -> list[type[Exception]]:
    """Return the errors with which Ray Train reports workers that died or did not start."""
    from ray.train.v2._internal import exceptions

    return [
        exceptions.WorkerHealthCheckFailedError,
        exceptions.WorkerHealthCheckTimeoutError,
        exceptions.WorkerGroupStartupFailedError,
        exceptions.WorkerGroupStartupTimeoutError,
    ]


def init_process_group(backend: str, rank: int, world_size: int, init_method: str) -> None:
    """Initialize this worker's torch process group as Ray Train's own backend would."""
    from ray.train.torch.config import _setup_torch_process_group

    _setup_torch_process_group(backend, rank, world_size, init_method)


def set_rank_variables() -> None:
    """Set `RANK`, `WORLD_SIZE` and torch's related environment variables on this worker."""
    import_without_gc("ray.train.torch.config")._set_torch_distributed_env_vars()


def find_rendezvous_address() -> tuple[str, int]:
    """Return the IP address of this worker's node and a free port on it."""
    from ray.train._internal.utils import get_address_and_port

    return get_address_and_port()


def shut_down_torch(destroy_process_group: bool) -> None:
    """Release this worker's cached GPU memory, and optionally destroy its process group."""
    from ray.train.torch.config import _shutdown_torch

    _shutdown_torch(destroy_process_group)


def remove_placement_group_cleaner(trainer: Any) -> None:
    """Make Ray Train's `trainer` run without the actor that cleans up after a dead run."""
    from ray.train.v2._internal.callbacks.placement_group_callback import (
        PlacementGroupCleanerCallback,
    )

    callbacks = [
        callback
        for callback in trainer._create_default_callbacks()
        if not isinstance(callback, PlacementGroupCleanerCallback)
    ]
    trainer._create_default_callbacks = lambda: callbacks


# Ray Tune


def get_trial_actor_id(trial: Any) -> Any:
    """Return the id of the actor that runs the Tune `trial`."""
    return trial.temporary_state.ray_actor._actor_id


def read_trial_error(trial: Any) -> BaseException | str:
    """Return the exception that the Tune `trial` raised, or Tune's message if its actor died."""
    if trial.pickled_error_file:
        return pickle.loads(Path(trial.pickled_error_file).read_bytes())
    return Path(trial.error_file).read_text().strip().splitlines()[-1]
