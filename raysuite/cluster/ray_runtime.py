"""Start and stop Ray in this process.

An embedded Ray is private to one command: it listens on loopback only, requires an authentication
token, and makes no outbound connections.
"""

import os
import secrets
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from raysuite.cluster import ray_internals
from raysuite.storage.atomic import create_temporary_directory

_EXIT_GRACE_SECONDS = 3
_RAY_DIRECTORY_VARIABLE = "RAYSUITE_EMBEDDED_RAY"
# Ray's token can change only while no Ray thread runs, so each process uses a single token.
_AUTH_TOKEN = secrets.token_hex(32)


def initialize_ray(**options: Any) -> None:
    """Call `ray.init(**options)`, then restore the SIGTERM handler that Ray replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(**options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def restore_signal_handlers_on_exit() -> Iterator[None]:
    """Restore the SIGINT and SIGUSR1 handlers on exit, which Ray Train and Tune fail to do."""
    handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in (signal.SIGINT, signal.SIGUSR1)
    }
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for signal_number, handler in handlers.items():
                signal.signal(signal_number, handler)


def shut_down_ray() -> None:
    """Stop Ray Data's executor threads, then shut Ray down.

    The threads keep running after an interrupt. Their next call to Ray after its shutdown would
    terminate the process immediately, before any cleanup.
    """
    try:
        ray_internals.stop_data_executors()
    finally:
        ray.shutdown()


def _build_embedded_environment() -> dict[str, str | None]:
    """Return the environment variables for an embedded Ray. None means to unset the variable."""
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any OS, 0 makes Ray bind 127.0.0.1
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray's libraries would otherwise query the cluster at these addresses for its state.
        "RAY_ADDRESS": None,
        "RAY_API_SERVER_ADDRESS": None,
        "RAY_REDIS_ADDRESS": None,
        # Each of these saves starting a process that has nothing to do on a single machine.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    }


@contextmanager
def start_embedded_ray(cpu_count: int | None, gpu_count: int) -> Iterator[None]:
    """Run a private, loopback-only Ray within the context. `cpu_count=None` uses all CPUs."""
    # The system's temporary directory is not used: its path can be too long for a Unix socket.
    parent_directory = Path(os.environ.get("RAY_TMPDIR", "/tmp")).absolute()
    with ExitStack() as stack:
        # Ray sets the mode of its directory to 0777, so it gets one inside the private directory.
        ray_directory = stack.enter_context(create_temporary_directory(parent_directory)) / "r"
        stack.enter_context(
            override_environment(
                _build_embedded_environment() | {_RAY_DIRECTORY_VARIABLE: str(ray_directory)}
            )
        )
        stack.enter_context(ray_internals.disable_cluster_mode())
        ray_internals.reload_authentication()
        stack.callback(_stop_embedded_ray, ray_directory)
        with ray_internals.patch_node_startup(ray_directory) as directory_options:
            initialize_ray(
                address="local",
                num_cpus=cpu_count,
                num_gpus=gpu_count,
                resources={"TPU": 0},  # prevents a query to the TPU metadata server
                include_dashboard=False,
                **directory_options,
            )
        yield


def is_embedded() -> bool:
    """Return whether this driver or worker process is connected to an embedded Ray."""
    ray_directory = ray_internals.get_session_directory().parent
    return str(ray_directory) == os.environ.get(_RAY_DIRECTORY_VARIABLE)


def _stop_embedded_ray(ray_directory: Path) -> None:
    """Stop Ray, and wait until its processes and their workers are gone."""
    ray_processes = _find_ray_processes(ray_directory)
    try:
        shut_down_ray()
    finally:
        ray_processes |= _find_ray_processes(ray_directory)  # workers that were started meanwhile
        for process in ray_processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(ray_processes, timeout=_EXIT_GRACE_SECONDS)


def _find_ray_processes(ray_directory: Path) -> set[psutil.Process]:
    """Return the processes started with a session in `ray_directory`, and their descendants."""
    processes = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # Match an option, not a bare path, which would also match a user's `tail` of a log.
            if any(f"={ray_directory}/session_" in argument for argument in process.cmdline()):
                processes |= {process, *process.children(recursive=True)}
    return processes


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Apply `variables` to the environment within the context. None unsets a variable."""
    original_values = {name: os.environ.get(name) for name in variables}
    try:
        _set_environment(variables)
        yield
    finally:
        _set_environment(original_values)


def _set_environment(variables: Mapping[str, str | None]) -> None:
    """Write `variables` to `os.environ`. None unsets a variable."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
