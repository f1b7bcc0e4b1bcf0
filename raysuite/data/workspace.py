"""Where a command runs the tasks that read its data, and where it stores converted shards."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from raysuite.storage.atomic import create_temporary_directory
from raysuite.storage.filesystem import Location


class ShardDirectory(NamedTuple):
    """A private directory for converted shards."""

    path: Location
    is_shared: bool  # whether all workers of the command can read it


class Workspace:
    """Runs tasks in this process, and stores shards in the system's temporary directory.

    The shards are removed by `close`, or else when the workspace is garbage collected. `data` may
    not import Ray, so `api/workspace.py` extends this class with workers.
    """

    def __init__(self) -> None:
        self._exit_stack = ExitStack()
        self._local_directory: Location | None = None
        self.close = weakref.finalize(self, self._exit_stack.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as an empty local workspace, since only the driver owns the directories."""
        return Workspace, ()

    def ensure_local_directory(self) -> ShardDirectory:
        """Return the directory for the shards that this process writes."""
        if self._local_directory is None:
            self._local_directory = self._exit_stack.enter_context(create_temporary_directory())
        return ShardDirectory(self._local_directory, is_shared=False)

    def start_workers(self, input_paths: Sequence[Location]) -> ShardDirectory | None:
        """Prepare workers that read `input_paths`, and return the directory for their shards.

        Return None if this process must convert the input itself.
        """
        return None

    def run_tasks[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        on_result: Callable[[Result], None],
    ) -> None:
        """Pass `function(item)` to `on_result` for each of `items`, in order."""
        for item in items:
            on_result(function(item))


def group_by_size[Item](
    items: Iterable[Item], get_size: Callable[[Item], int], max_size: int
) -> Iterator[list[Item]]:
    """Yield lists of consecutive `items` within `max_size`. A larger item is alone in its list."""
    group: list[Item] = []
    group_size = 0
    for item in items:
        if group and group_size + get_size(item) > max_size:
            yield group
            group, group_size = [], 0
        group.append(item)
        group_size += get_size(item)
    if group:
        yield group
