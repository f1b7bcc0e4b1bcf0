"""Atomic writes, and the private temporary directories that they use.

A new output inherits the permissions of the output that it replaces.

Each temporary directory contains a lock file that is named after it, and that its process holds.
The kernel releases the lock when the process dies, so an unlocked file proves that the directory is
stale, and a later command removes it.
"""

import fcntl
import json
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from raysuite.storage.filesystem import (
    Location,
    RemotePath,
    is_local,
    list_children,
    list_file_stats,
    remove_path,
    try_remove_directory,
)

_ACL_ATTRIBUTES = ("system.posix_acl_access", "system.posix_acl_default")
# This cannot match inside a JSON string, where a newline is escaped.
_INDENTED_INTEGER_LIST = re.compile(r"\[\n[0-9,\n ]+\]")

_TEMPORARY_DIRECTORY_PATTERN = re.compile(
    r"(?:raysuite|\..+\.)(?P<token>[0-9a-f]{8})(?:\.tmp)?", re.DOTALL
)

STAGING_SUFFIX = ".partial"


def copy_permissions(source: Path, target: Path) -> None:
    """Copy the owner, group, POSIX ACLs and mode of `source`, as far as this user may.

    A directory stays writable for its owner. If the group cannot be copied, the group of `target`
    gets no access.
    """
    source_stat = source.stat()
    mode = stat.S_IMODE(source_stat.st_mode) | (stat.S_IRWXU if target.is_dir() else 0)
    for owner_and_group in ((-1, source_stat.st_gid), (source_stat.st_uid, -1)):
        with suppress(OSError):
            os.chown(target, *owner_and_group)
    if target.stat().st_gid != source_stat.st_gid:
        mode &= ~stat.S_IRWXG
    if hasattr(os, "getxattr"):  # only Linux has it
        for attribute in _ACL_ATTRIBUTES:
            with suppress(OSError):
                os.removexattr(target, attribute)  # inherited from the parent directory
            with suppress(OSError):
                os.setxattr(target, attribute, os.getxattr(source, attribute))
    _set_mode(target, mode)


def copy_tree_permissions(source: Path, target: Path) -> None:
    """Apply `copy_permissions` to `target` and to each path in it that `source` also has."""
    if target.is_symlink() or not source.exists():
        return
    if source.is_dir() != target.is_dir():  # a table is a file or a directory, by its size
        if not source.stat().st_mode & stat.S_IROTH:
            make_private(target)
        return
    if target.is_dir():
        for child in target.iterdir():
            copy_tree_permissions(source / child.name, child)
    # This comes last, because it may give other users access to the children.
    copy_permissions(source, target)


def make_private(path: Path) -> None:
    """Remove all group and other permissions from `path`."""
    _set_mode(path, stat.S_IMODE(path.stat().st_mode) & ~(stat.S_IRWXG | stat.S_IRWXO))


def _set_mode(path: Path, mode: int) -> None:
    """Change the mode of `path`, and ignore file systems that do not support it."""
    with suppress(OSError):  # some mounts, such as FAT and SMB, have one mode for all files
        path.chmod(mode)


@contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a directory of mode 0700 in `parent`, by default the system's temporary directory."""
    parent = parent or Path(tempfile.gettempdir())
    remove_stale_directories(parent)
    with _create_locked_directory(parent / f"raysuite{secrets.token_hex(4)}") as directory:
        yield directory


@contextmanager
def create_temporary_sibling(target: Path) -> Iterator[Path]:
    """Yield an unused path in a hidden directory of mode 0700, for renaming to or from `target`."""
    with _create_locked_directory(target.with_name(build_temporary_name(target.name))) as directory:
        yield directory / target.name


def build_temporary_name(name: str) -> str:
    """Return a random hidden file name of the form `.NAME.XXXXXXXX.tmp`."""
    return f".{name}.{secrets.token_hex(4)}.tmp"


def is_temporary_name(name: str, target_name: str = "") -> bool:
    """Return whether `name` is a temporary name for `target_name`, or for any name if empty."""
    match = re.fullmatch(r"\.(.+)\.[0-9a-f]{8}\.tmp", name, re.DOTALL)
    return match is not None and target_name in ("", match[1])


def keep_temporary_directory(directory: Path) -> None:
    """Exempt a temporary directory from removal, by this process and by later ones."""
    _get_lock_path(directory).unlink()


def remove_stale_directories(parent: Path) -> None:
    """Remove the temporary directories in `parent` that this user's dead processes created."""
    with suppress(OSError):
        for directory in map(
            parent.joinpath, filter(_TEMPORARY_DIRECTORY_PATTERN.fullmatch, os.listdir(parent))
        ):
            with suppress(OSError):  # it has no lock file, or the lock is held
                if not directory.is_symlink() and directory.stat().st_uid == os.geteuid():
                    with _get_lock_path(directory).open("r+b") as lock_file:
                        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove_temporary_directory(directory)


@contextmanager
def _create_locked_directory(directory: Path) -> Iterator[Path]:
    """Create `directory` with mode 0700, hold its lock file, and remove it on exit unless kept."""
    directory.mkdir(mode=0o700)
    lock_path, is_ready = _get_lock_path(directory), False
    try:
        # The file gets its name after it is locked, so that no other process finds it unlocked.
        with (pending_lock_path := lock_path.with_suffix(".new")).open("wb") as lock_file:
            with suppress(OSError):  # on a file system without locks, nothing is ever stale
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            pending_lock_path.rename(lock_path)
            is_ready = True
            yield directory
    finally:
        if not is_ready or lock_path.exists():
            _remove_temporary_directory(directory)


def _remove_temporary_directory(directory: Path) -> None:
    """Delete `directory`, its lock file last, so that an interrupted removal can be retried."""
    with suppress(OSError):
        for entry in set(directory.iterdir()) - {_get_lock_path(directory)}:
            remove_path(entry)
        try_remove_directory(directory)


def _get_lock_path(directory: Path) -> Path:
    """Return the path of the lock file inside the temporary `directory`."""
    match = _TEMPORARY_DIRECTORY_PATTERN.fullmatch(directory.name)
    assert match is not None
    return directory / f".raysuite-{match['token']}.lock"


@contextmanager
def write_atomically(target: Location) -> Iterator[Path]:
    """Yield a temporary local path whose file or directory becomes `target` on success.

    A remote directory is uploaded file by file, so a later write must mark it as complete.
    """
    if not is_local(target):
        with create_temporary_directory() as temporary_directory:
            yield (local_path := Path(temporary_directory, target.name))
            for relative_path in list_file_stats(local_path):
                _upload_file(local_path / relative_path, target / relative_path)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    # A staging directory is cleaned once, and not for each of its thousands of files.
    if not any(parent.name.endswith(STAGING_SUFFIX) for parent in target.parents[:3]):
        remove_stale_directories(target.parent)
    with create_temporary_sibling(target) as temporary_path:
        yield temporary_path
        replace_path(temporary_path, target)


def replace_path(source: Path, target: Path) -> None:
    """Rename `source` to `target`, with the permissions of an existing `target`.

    An existing directory is deleted only after the rename has succeeded.
    """
    with suppress(FileNotFoundError):  # another process has just removed a file of `target`
        copy_tree_permissions(target, source)
    if not target.is_dir():
        source.replace(target)
        return
    with create_temporary_sibling(target) as backup_path:
        target.rename(backup_path)
        try:
            source.rename(target)
        except BaseException:
            backup_path.rename(target)
            raise


def remove_temporary_files(directory: Location, target_name: str = "") -> None:
    """Remove the temporary files of interrupted writes to `target_name`, or to any name.

    The caller must hold the lock for those targets.
    """
    for entry in list_children(directory):
        if is_temporary_name(entry.name, target_name):
            with suppress(OSError):  # a background thread may be writing a progress file
                remove_path(entry)


def write_bytes(path: Location, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Location, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode())


def write_json(path: Location, content: Any, indent: int | None = 2) -> None:
    """Write `content` to `path` atomically, as JSON. NaN and infinity raise `ValueError`."""
    text = json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False)
    # With a line per cell, the confusion matrix of 1,000 labels would take 13 MB instead of 2 MB.
    write_text(
        path, _INDENTED_INTEGER_LIST.sub(lambda match: "".join(match[0].split()), text) + "\n"
    )


def read_json(path: Location) -> Any:
    return json.loads(path.read_bytes())


def _upload_file(file: Path, target: RemotePath) -> None:
    """Upload `file` to `target` so that readers never see partial content.

    Closing a stream completes its upload even after an error, so the content is written in one
    call.
    """
    import pyarrow as pa

    upload_path = (
        target.with_name(build_temporary_name(target.name)) if target.has_directories else target
    )
    with pa.memory_map(str(file)) as source:
        content = source.read_buffer()
        with upload_path.open("wb") as stream:
            stream.write(content)
    if upload_path != target:
        target.filesystem.move(upload_path.path, target.path)
