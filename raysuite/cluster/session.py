"""Connect a command to Ray, capture Ray's output in a log, and report a failure's root cause."""

import logging
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

import ray
from ray.exceptions import AuthenticationError

from raysuite.cluster.ray_internals import list_causes, reload_authentication
from raysuite.cluster.ray_runtime import initialize_ray, shut_down_ray, start_embedded_ray
from raysuite.cluster.resources import count_local_gpus
from raysuite.config.schema import ClusterSettings
from raysuite.errors import JobError, UserError, describe_full_disk, is_disk_full
from raysuite.storage.atomic import create_temporary_directory, write_bytes
from raysuite.storage.filesystem import Location, is_local

_CONNECT_TIMEOUT_SECONDS = 5
_STDERR_DESCRIPTOR = 2


def describe_root_cause(error: BaseException) -> str:
    """Return a short message for the root cause of `error`."""
    cause = find_root_cause(error)
    if is_disk_full(cause):
        return describe_full_disk(cause)
    return (str(cause) if isinstance(cause, UserError | JobError) else repr(cause))[:1000]


def is_user_facing_error(cause: BaseException) -> bool:
    """Return whether `cause` is a `UserError`, a `JobError` or a full disk."""
    return isinstance(cause, UserError | JobError) or is_disk_full(cause)


def find_root_cause(error: BaseException) -> BaseException:
    """Return the first user-facing cause of `error`, or else its first cause."""
    causes = list_causes(error)
    return next(filter(is_user_facing_error, causes), causes[0])


@contextmanager
def connect_to_ray(settings: ClusterSettings) -> Iterator[None]:
    """Connect to Ray within the context.

    Use this process's existing connection, else `cluster.address`, else an embedded Ray.
    """
    if ray.is_initialized():
        yield
    elif settings.resolved_address is None:
        with start_embedded_ray(settings.cpus, count_local_gpus(settings)):
            yield
    else:
        _attach_to_cluster(settings.resolved_address)
        try:
            yield
        finally:
            shut_down_ray()


def _attach_to_cluster(address: str) -> None:
    """Connect to the running cluster at `address`, or raise `UserError` with the reason."""
    if "://" in address or address == "local":
        raise UserError(
            f"cluster.address={address}: give the head node's HOST:PORT (usually port 6379) or "
            "auto, and run the command on a machine of that cluster."
        )
    try:
        if address != "auto":
            # Fail fast: Ray would retry an unreachable address for many minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection(
                (host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS
            ).close()
        if "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_MODE" in os.environ:
            reload_authentication()
        initialize_ray(address=address)
    except AuthenticationError:
        raise UserError(
            f"The cluster at {address} rejected the authentication token. "
            "Set RAY_AUTH_TOKEN to the cluster's token."
        ) from None
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"Cannot reach a Ray cluster at cluster.address={address} ({error}). Give the head "
            "node's HOST:PORT, or leave the setting out to run on this machine."
        ) from None


@contextmanager
def capture_output_to_log(log_path: Location) -> Iterator[None]:
    """Redirect stdout, stderr and Ray's logging to `log_path` within the context.

    Write an exception's traceback to the log, and raise its root cause as a `UserError` or a
    `JobError`.
    """
    with _open_log_for_append(log_path) as log_file:
        try:
            with _capture_output(log_file):
                yield
        except Exception as error:
            with suppress(OSError):
                traceback.print_exception(error, file=log_file)
            if isinstance(cause := find_root_cause(error), UserError):
                raise UserError(*cause.args) from None
            raise JobError(
                f"{describe_root_cause(error)}\nThe full trace is in {log_path}"
            ) from error


@contextmanager
def _open_log_for_append(log_path: Location) -> Iterator[TextIO]:
    """Open `log_path` for appending.

    Object stores cannot append, so upload a remote log on exit.
    """
    with create_temporary_directory() as temporary_directory:
        local_path = log_path if is_local(log_path) else Path(temporary_directory, log_path.name)
        log_file = local_path.open("a", encoding="utf-8", errors="replace", buffering=1)
        try:
            yield log_file
        finally:
            with suppress(OSError, UserError):  # a storage error has already been reported
                log_file.close()
                if local_path != log_path:
                    write_bytes(
                        log_path,
                        (log_path.read_bytes() if log_path.exists() else b"")
                        + local_path.read_bytes(),
                    )


@contextmanager
def _capture_output(log_file: TextIO) -> Iterator[None]:
    """Redirect `print`, Ray's loggers and its C++ core's stderr descriptor to `log_file`."""
    sys.stderr.flush()
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    os.dup2(log_file.fileno(), _STDERR_DESCRIPTOR)
    original_streams = {handler: handler.stream for handler in _find_ray_console_handlers()}
    for handler in original_streams:
        handler.stream = log_file  # `setStream` would flush a stream that may have been closed
    try:
        with redirect_stdout(log_file), redirect_stderr(log_file):
            yield
    finally:
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
        # A library imported meanwhile may have bound its logger to the file, which now closes.
        for _, handler in _iter_stream_handlers():
            if handler.stream is log_file:
                handler.stream = original_streams.get(handler) or sys.stderr


def _find_ray_console_handlers() -> set[logging.StreamHandler]:
    return {
        handler
        for name, handler in _iter_stream_handlers()
        if name.split(".")[0] == "ray" and not isinstance(handler, logging.FileHandler)
    }


def _iter_stream_handlers() -> Iterator[tuple[str, logging.StreamHandler]]:
    """Yield the logger name and the handler for each logging handler that owns a stream."""
    for name, logger in [("", logging.root), *list(logging.root.manager.loggerDict.items())]:
        for handler in getattr(logger, "handlers", []):
            if isinstance(handler, logging.StreamHandler) and "stream" in vars(handler):
                yield name, handler
