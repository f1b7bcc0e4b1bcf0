"""The workspace of a command, which reads large inputs on Ray workers."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property

from raysuite.config.schema import ClusterSettings
from raysuite.data.workspace import ShardDirectory, Workspace
from raysuite.progress import Progress
from raysuite.storage.atomic import create_temporary_sibling, remove_stale_directories
from raysuite.storage.filesystem import Location, is_local, try_remove_directory
from raysuite.storage.locks import lock_directory


@contextmanager
def open_workspace(
    settings: ClusterSettings, output_path: Location | None, progress: Progress
) -> Iterator[Workspace]:
    """Yield the workspace of a command that writes `output_path`, and remove its shards on exit.

    Ray starts only for a large input, and then stays connected for the command's later stages.
    """
    with closing(workspace := _ClusterWorkspace(settings, output_path, progress)):
        workspace.remove_stale_remote_shards()
        yield workspace


class _ClusterWorkspace(Workspace):
    """A workspace whose workers write shards to a hidden sibling of the output.

    The staging directory is no option, because a command opens it only after it has validated its
    inputs, so that invalid data leaves interrupted work untouched.
    """

    def __init__(
        self, settings: ClusterSettings, output_path: Location | None, progress: Progress
    ) -> None:
        super().__init__()
        self._settings, self._output_path, self._progress = settings, output_path, progress
        self._has_workers = False
        # The stack exits in reverse order, so an embedded Ray stops before its shards are removed.
        self._directory_stack = self._exit_stack.enter_context(ExitStack())

    def ensure_local_directory(self) -> ShardDirectory:
        return super().ensure_local_directory()._replace(is_shared=self._is_embedded())

    def start_workers(self, input_paths: Sequence[Location]) -> ShardDirectory | None:
        # Importing Ray is slow, and a small input does not need it.
        from raysuite.api.sessions import capture_output_to_temporary_log, connect_to_cluster
        from raysuite.cluster.resources import check_local_capacity
        from raysuite.cluster.tasks import can_every_node_write

        if self._output_path is None and not self._is_embedded():
            return None
        check_local_capacity(self._settings)
        with capture_output_to_temporary_log():
            connection = connect_to_cluster(self._settings, self._progress, input_paths)
            self._exit_stack.enter_context(connection)
            self._progress.start_phase("Reading on workers")
            if self._is_embedded() and not (self._output_path and is_local(self._output_path)):
                directory = self.ensure_local_directory().path
            else:
                directory = self._output_sibling
            self._has_workers = can_every_node_write(directory)
        if not self._has_workers:
            self._progress.log_info(
                f"Not every node can write to {directory.parent}, so the driver reads all data."
            )
        return ShardDirectory(directory, is_shared=True) if self._has_workers else None

    def run_tasks[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        on_result: Callable[[Result], None],
    ) -> None:
        if not self._has_workers:
            return super().run_tasks(function, items, on_result)
        from raysuite.api.sessions import capture_output_to_temporary_log
        from raysuite.cluster.tasks import map_tasks

        with capture_output_to_temporary_log():
            for result in map_tasks(self._settings, self._progress.log_info, function, items):
                on_result(result)

    def remove_stale_remote_shards(self) -> None:
        """Remove the shards that a killed command has left beside a remote output."""
        if self._output_path and not is_local(self._output_path):
            directory = _get_remote_shard_directory(self._output_path)
            if directory.exists():
                with _create_remote_directory(directory):
                    pass

    @cached_property
    def _output_sibling(self) -> Location:
        assert self._output_path is not None
        return self._directory_stack.enter_context(_create_output_sibling(self._output_path))

    def _is_embedded(self) -> bool:
        """Return whether the command's workers, if any, run on an embedded Ray."""
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            from raysuite.cluster.ray_runtime import is_embedded

            return is_embedded()
        return self._settings.resolved_address is None


@contextmanager
def _create_output_sibling(output_path: Location) -> Iterator[Location]:
    """Yield a hidden directory beside `output_path`, which has the mode 0700 if it is local."""
    if not is_local(output_path):
        with _create_remote_directory(_get_remote_shard_directory(output_path)) as directory:
            yield directory
        return
    output_path.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_directories(output_path.parent)
    with create_temporary_sibling(output_path.with_name(f"{output_path.name}.shards")) as path:
        yield path.parent


def _get_remote_shard_directory(output_path: Location) -> Location:
    """Return a name without a random part, so that a later command finds stale shards."""
    return output_path.with_name(f".{output_path.name}.shards")


@contextmanager
def _create_remote_directory(directory: Location) -> Iterator[Location]:
    """Lock and yield the remote `directory`, and remove it on exit."""
    with ExitStack() as cleanup_stack, lock_directory(directory):
        # Only the holder of the lock removes it, and after the last heartbeat.
        cleanup_stack.callback(try_remove_directory, directory)
        yield directory
