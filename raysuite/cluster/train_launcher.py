"""Run a function on Ray Train workers that form a torch process group.

Ray Train's controller process imports this module before it starts any worker. Importing torch
here, or using `TorchTrainer`, would delay every run by about 3 s.
"""

import logging
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import psutil
import ray.data
import ray.train
import ray.util
from ray.exceptions import GetTimeoutError
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig, RunConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raysuite.cluster import ray_internals
from raysuite.cluster.ray_data import install_autoscaler_factory
from raysuite.cluster.ray_runtime import is_embedded, restore_signal_handlers_on_exit
from raysuite.cluster.resources import LogFunction, WorkerGroupSpec
from raysuite.cluster.retry import wait_for_capacity
from raysuite.cluster.worker import WORKER_ENVIRONMENT, configure_worker, select_backend
from raysuite.devices import select_device
from raysuite.storage.filesystem import Location, to_ray_storage_path, try_remove_directory

if TYPE_CHECKING:
    import torch

# `RetryPolicy` handles retries, with a limit and a new worker plan. By default, Ray Train would
# wait indefinitely for a dead node, and restart preempted workers without limit.
FAILURE_CONFIG = FailureConfig(controller_failure_limit=1, max_preemption_failures=0)
_SHUTDOWN_TIMEOUT_SECONDS = 30
_LOGGER = logging.getLogger(__name__)


def create_init_method() -> str:
    """Return the torch rendezvous URL: a new file on an embedded Ray, and otherwise `env://`.

    Torch's TCP store listens on every address, so an embedded Ray must not use it.
    """
    if not is_embedded():
        return "env://"
    return (ray_internals.get_session_directory() / uuid.uuid4().hex).as_uri()


def join_process_group(use_gpu: bool, init_method: str) -> "torch.device":
    """Select this worker's device, then initialize the process group with a matching backend."""
    context = ray.train.get_context()
    device = select_device(use_gpu, context.get_local_rank())
    if device.index is not None:
        os.environ["LOCAL_RANK"] = str(device.index)
    # By default gloo binds the address of the host name, which is 127.0.1.1 on Debian and Ubuntu.
    if interface := find_network_interface(ray.util.get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    rank, world_size = context.get_world_rank(), context.get_world_size()
    ray_internals.init_process_group(select_backend(device), rank, world_size, init_method)
    return device


def find_network_interface(ip_address: str) -> str | None:
    """Return the name of the network interface that has `ip_address`."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address_info.address.partition("%")[0] == ip_address for address_info in addresses):
            return name
    return None


class _RendezvousBackend(Backend):
    """Sets the rendezvous variables only. Each worker then calls `join_process_group`.

    Ray's torch backend joins before a worker has checked its GPU, and reports errors as lost
    workers.
    """

    share_cuda_visible_devices = True  # NCCL needs to see all of a node's reserved GPUs

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """Set each worker's rank variables and, for `env://`, the address of rank 0."""
        worker_group.execute(ray_internals.set_rank_variables)
        if backend_config.init_method == "env://":
            address, port = worker_group.execute_single(0, ray_internals.find_rendezvous_address)
            worker_group.execute(
                lambda: os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
            )

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        """Run `shut_down_torch` on every worker, for up to `_SHUTDOWN_TIMEOUT_SECONDS`.

        Ray Train logs a worker's error as a warning, and keeps the run's own result or error.
        """
        futures = worker_group.execute_async(ray_internals.shut_down_torch, len(worker_group) > 1)
        try:
            ray.get(futures, timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        except GetTimeoutError:
            _LOGGER.warning(
                "The process group did not shut down within %d s.", _SHUTDOWN_TIMEOUT_SECONDS
            )


@dataclass
class _RendezvousConfig(BackendConfig):
    """Selects `_RendezvousBackend`, and holds the rendezvous URL."""

    init_method: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _RendezvousBackend


def run_on_workers[Result](
    worker_function: Callable[..., Result],
    datasets: dict[str, Any],
    workers: WorkerGroupSpec,
    scratch_directory: Location,
    log_info: LogFunction = print,
) -> Result:
    """Call `worker_function` on each Ray Train worker, and return rank 0's result.

    Its keyword arguments are `device` and, for each name in `datasets`, an iterator over that
    entire dataset. `scratch_directory` must be accessible to all workers, and is deleted at the
    end.
    """

    def run_worker() -> Result:
        """Join the process group, configure this worker and call `worker_function`."""
        device = join_process_group(workers.use_gpu, init_method)
        configure_worker(workers, device)
        install_autoscaler_factory()  # each worker executes the datasets itself
        streams = {name: ray.train.get_dataset_shard(name) for name in dataset_names}
        return worker_function(device=device, **streams)

    dataset_names, init_method = list(datasets), create_init_method()
    execution_options = ray.train.DataConfig.default_ingest_options()
    execution_options.preserve_order = True
    trainer = DataParallelTrainer(
        run_worker,
        backend_config=_RendezvousConfig(init_method),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers.count,
            use_gpu=workers.use_gpu,
            resources_per_worker={"CPU": workers.cpus_per_worker},
        ),
        run_config=RunConfig(
            storage_path=to_ray_storage_path(scratch_directory),
            worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},
            failure_config=FAILURE_CONFIG,
        ),
        datasets=datasets,
        dataset_config=ray.train.DataConfig(
            datasets_to_split=[], execution_options=execution_options
        ),
    )
    if is_embedded():
        # The cleaner asks the dashboard whether the run has died. An embedded Ray has no
        # dashboard and dies with the run, so it would only cost a process and log an error.
        ray_internals.remove_placement_group_cleaner(trainer)
    wait_for_capacity(workers, log_info)
    try:
        with restore_signal_handlers_on_exit():
            return trainer.fit().return_value
    except SystemExit:  # Ray Train raises this on Ctrl-C
        raise KeyboardInterrupt from None
    finally:
        # The directory holds only Ray Train's run metadata, which nothing reads.
        try_remove_directory(scratch_directory)
