"""Context managers that keep a Ray connection open for one command or for several."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import ray

from raysuite.cluster.node_pool import require_shared_storage
from raysuite.cluster.resources import check_cluster_capacity
from raysuite.cluster.session import capture_output_to_log, connect_to_ray
from raysuite.config.loader import Overrides, load_settings
from raysuite.config.schema import ClusterSettings
from raysuite.devices import describe_cpu_fallback
from raysuite.errors import JobError, translate_disk_errors
from raysuite.progress import Progress
from raysuite.storage.atomic import create_temporary_directory, keep_temporary_directory
from raysuite.storage.filesystem import Location
from raysuite.storage.output_directory import LOG_FILENAME


@contextmanager
def session(settings: Overrides | None = None) -> Iterator[None]:
    """Keep one Ray instance for all calls in a `with` block, instead of starting one per call.

    If the process is already connected to Ray, that connection is used and stays open afterwards.

    Args:
        settings: Setting overrides, of which only the `cluster` section has an effect. Without
            `cluster.address`, an embedded Ray starts on this machine.

    Yields:
        None.

    Raises:
        UserError: If a setting is invalid, or connecting to `cluster.address` fails.
        JobError: If the disk is full while Ray starts.
    """
    with ExitStack() as stack:
        with translate_disk_errors():  # covers Ray's startup, not the caller's `with` block
            stack.enter_context(connect_to_ray(load_settings(settings).cluster))
        yield


@contextmanager
def use_ray_cluster(
    settings: ClusterSettings,
    log_path: Location,
    progress: Progress,
    shared_paths: Iterable[Location] = (),
) -> Iterator[None]:
    """Connect to Ray for the duration of the context, and capture its output in `log_path`.

    On entry, check the cluster's capacity, and that every node can read `shared_paths`.
    """
    with capture_output_to_log(log_path), connect_to_cluster(settings, progress, shared_paths):
        yield


@contextmanager
def use_ray_with_temporary_log(
    settings: ClusterSettings, progress: Progress, shared_paths: Iterable[Location] = ()
) -> Iterator[None]:
    """Connect like `use_ray_cluster`, with a temporary log that is kept only after a `JobError`."""
    with capture_output_to_temporary_log(), connect_to_cluster(settings, progress, shared_paths):
        yield


@contextmanager
def connect_to_cluster(
    settings: ClusterSettings, progress: Progress, shared_paths: Iterable[Location]
) -> Iterator[None]:
    """Connect like `use_ray_cluster`. The caller captures Ray's output."""
    if not ray.is_initialized():
        progress.start_phase("Connecting to Ray" if settings.resolved_address else "Starting Ray")
        is_device_auto = settings.device == "auto" and not settings.resolved_address
        if is_device_auto and (notice := describe_cpu_fallback()):
            progress.log_info(notice)
    with connect_to_ray(settings):
        check_cluster_capacity(settings)
        require_shared_storage(shared_paths)
        yield


@contextmanager
def capture_output_to_temporary_log() -> Iterator[None]:
    """Apply `capture_output_to_log` with a temporary log that is kept only after a `JobError`."""
    with create_temporary_directory() as directory:
        try:
            with capture_output_to_log(directory / LOG_FILENAME):
                yield
        except JobError:
            keep_temporary_directory(directory)  # the error message names the log
            raise
