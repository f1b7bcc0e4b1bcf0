"""The lock that keeps a second command out of a local or remote directory."""

import _thread
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from raysuite.errors import JobError, UserError
from raysuite.storage.atomic import write_text
from raysuite.storage.filesystem import Location, RemotePath, is_local, remove_path

LOCK_FILENAME = ".raysuite.lock"
_HEARTBEAT_INTERVAL_SECONDS = 2.0
_MAX_MISSED_HEARTBEATS = 6


@contextmanager
def lock_directory(directory: Location) -> Iterator[None]:
    """Create and lock `directory`. Raise `UserError` if another command holds the lock."""
    directory.mkdir(parents=True, exist_ok=True)
    lock_path = directory / LOCK_FILENAME
    try:
        lock = (
            FileLock(lock_path, blocking=False).acquire()
            if is_local(lock_path)
            else _RemoteLease(lock_path)
        )
    except Timeout:
        raise UserError(f"Another raysuite command is writing {directory} right now.") from None
    with lock:
        yield


class _RemoteLease:
    """A lock on an object store, held by periodically rewriting a lease file.

    A file that has stopped changing belongs to a dead command. No clocks are compared.
    """

    def __init__(self, file: RemotePath) -> None:
        self._file, self._owner_id = file, uuid.uuid4().hex
        self._release_event, self._is_lost = threading.Event(), False
        if initial_content := self._read_lease():
            for _ in range(_MAX_MISSED_HEARTBEATS):
                time.sleep(_HEARTBEAT_INTERVAL_SECONDS)
                if self._read_lease() not in (initial_content, ""):
                    raise Timeout(str(file))
        self._renew_lease()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def __enter__(self) -> None:
        self._heartbeat_thread.start()

    def __exit__(self, *_: object) -> None:
        self._release_event.set()
        self._heartbeat_thread.join()
        if self._is_lost:
            raise JobError(f"Another raysuite command has taken {self._file.parent} over.")
        with suppress(OSError, UserError):
            if self._read_lease().startswith(self._owner_id):
                remove_path(self._file)

    def _send_heartbeats(self) -> None:
        """Renew the lease until release. Interrupt the main thread if another owner takes it."""
        while not self._release_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            # A persistent storage error will also fail the command's own reads and writes.
            with suppress(OSError, UserError):
                if (content := self._read_lease()) and not content.startswith(self._owner_id):
                    self._is_lost = True
                    return _thread.interrupt_main()
                self._renew_lease()

    def _read_lease(self) -> str:
        """Return the content of the lease file, or "" if it does not exist."""
        return self._file.read_text() if self._file.exists() else ""

    def _renew_lease(self) -> None:
        """Write this owner's id and a new random value to the lease file."""
        # The length is constant because a reader requests the size and the content separately.
        write_text(self._file, f"{self._owner_id} {uuid.uuid4().hex}")
