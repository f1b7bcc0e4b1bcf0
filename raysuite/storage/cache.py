"""Disk caches with eviction, and the user's cache directory, which only its owner can read.

Remote models are downloaded there for libraries that read only local files.
"""

import json
import math
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from raysuite.storage.atomic import create_temporary_directory, read_json, write_atomically
from raysuite.storage.filesystem import (
    Location,
    copy_file,
    copy_path,
    is_local,
    list_file_stats,
    try_remove_directory,
)
from raysuite.storage.fingerprints import hash_repr

# A cached copy expires this long after its last use, and the next download deletes it.
_DOWNLOAD_TTL_SECONDS = 3600


def get_user_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/raysuite`, by default `~/.cache/raysuite`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raysuite"


def ensure_tables_directory() -> Path:
    """Create and return the cache directory for input data that was not passed as a file."""
    (directory := get_user_cache_directory() / "tables").mkdir(
        mode=0o700, parents=True, exist_ok=True
    )
    return directory


def count_bytes(path: Path) -> int:
    """Return the size of the file `path`, or of all files under it. A missing path has size 0."""
    byte_count = 0
    for file in path.rglob("*") if path.is_dir() else [path]:
        with suppress(FileNotFoundError):  # another process has just evicted it
            if stat.S_ISREG((stat_result := file.stat()).st_mode):
                byte_count += stat_result.st_size
    return byte_count


@dataclass(frozen=True)
class DiskCache:
    """A directory with one file or subdirectory per key, evicted least recently used first.

    Only names that end in `suffix` are entries. The default protects the other files of a directory
    that the user chose. `max_bytes=0` disables `get_json` and `store_json`.
    """

    directory: Path
    max_bytes: float = math.inf
    max_idle_count: float = math.inf  # of entries that are not pinned
    max_idle_seconds: float = math.inf
    suffix: str = ".raysuite-cache.json"

    def get_path(self, key: str) -> Path:
        """Return the path of the entry for `key`, which may not exist."""
        return self.directory / f"{key}{self.suffix}"

    def create_directory(self) -> None:
        """Create `directory` with mode 0700, because entries may contain corpus text."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def get_json(self, key: str) -> Any:
        """Return the value for `key` and mark it as recently used, or return None on a miss."""
        with suppress(OSError, ValueError):
            if self.max_bytes:
                content = read_json(path := self.get_path(key))
                path.touch()
                return content
        return None

    def store_json(self, key: str, content: Any) -> None:
        """Store `content` under `key` and evict the entries that exceed the limits.

        Write errors are ignored, because a missing entry only costs time.
        """
        if not self.max_bytes:
            return
        with suppress(OSError):
            self.create_directory()
            with write_atomically(self.get_path(key)) as temporary_path:
                temporary_path.touch(mode=0o600)
                temporary_path.write_text(json.dumps(content))
            self.evict_entries()

    def evict_entries(
        self,
        pinned_keys: Collection[str] = (),
        last_use: Mapping[str, int] | None = None,
        reserved_bytes: Mapping[str, float] | None = None,
    ) -> None:
        """Delete the least recently used entries until the others are within all limits.

        Args:
            pinned_keys: Entries in use. They are never deleted, but count towards `max_bytes`.
            last_use: A logical time by key, which takes precedence over modification times.
            reserved_bytes: The expected final size of pinned entries that are still being written.
        """
        last_use, reserved_bytes = last_use or {}, reserved_bytes or {}
        idle_entries = []
        for path in self.directory.glob(f"*{self.suffix}"):
            if (key := path.name.removesuffix(self.suffix)) not in pinned_keys:
                with suppress(FileNotFoundError):  # another process has just evicted it
                    idle_entries.append((last_use.get(key, -1), path.stat().st_mtime_ns, path))
        used_bytes = sum(
            reserved_bytes.get(key) or self._count_entry_bytes(self.get_path(key))
            for key in pinned_keys
        )
        for idle_count, (_, mtime_ns, path) in enumerate(sorted(idle_entries, reverse=True), 1):
            used_bytes += self._count_entry_bytes(path)
            is_expired = time.time() - mtime_ns / 1e9 > self.max_idle_seconds
            if used_bytes > self.max_bytes or idle_count > self.max_idle_count or is_expired:
                if path.is_dir():
                    try_remove_directory(path)
                else:
                    path.unlink(missing_ok=True)

    def _count_entry_bytes(self, path: Path) -> int:
        """Return the size of an entry, or 0 without reading the disk if there is no size limit."""
        return count_bytes(path) if self.max_bytes < math.inf else 0


@contextmanager
def download_temporarily(location: Location) -> Iterator[Path]:
    """Yield a local path for `location`. A remote one is downloaded, and deleted on exit."""
    if is_local(location):
        yield location
        return
    with create_temporary_directory() as temporary_directory:
        copy_path(location, path := Path(temporary_directory, location.name))
        yield path


def download_to_cache(
    location: Location, should_download: Callable[[str], bool] = lambda name: True
) -> Path:
    """Return a local path for `location`, downloading a remote file or directory to the cache.

    `should_download` filters files by relative path. One process per machine downloads, and the
    others wait for it.
    """
    if is_local(location):
        return location
    file_stats = {
        name: file_stat
        for name, file_stat in list_file_stats(location).items()
        if should_download(name)
    }
    if not file_stats:
        raise FileNotFoundError(f"There is nothing at {location}.")
    cache = DiskCache(
        get_user_cache_directory() / "copies", max_idle_seconds=_DOWNLOAD_TTL_SECONDS, suffix=""
    )
    cache.create_directory()
    cached_path = cache.get_path(hash_repr((str(location), file_stats)))
    with FileLock(cache.directory.with_suffix(".lock")):
        if not cached_path.exists():
            cache.evict_entries()
            with write_atomically(cached_path) as temporary_path:
                for name in file_stats:
                    copy_file(location / name, temporary_path / name)
        cached_path.touch()
    return cached_path
