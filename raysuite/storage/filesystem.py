"""Parsing, listing, copying and removing local paths and remote URIs.

A `Location` is a `pathlib.Path` or a `RemotePath` with the same methods. The operations that these
methods do not cover are functions here, and no other module tests the class of a location.
"""

import io
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote

from raysuite.errors import UserError

if TYPE_CHECKING:
    from typing import TypeIs

_BUFFER_BYTES = 4 * 2**20  # each buffer refill is one network request
_OBJECT_STORE_TYPES = ("s3", "gcs", "abfs")
_RETRYABLE_STATUS_PATTERN = r"(408|429|5\d\d)"
# pyarrow raises OSError for all of these, so only the message identifies them.
_TRANSIENT_ERROR_PATTERN = re.compile(
    "AWS Error (NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT"
    "|THROTTLING)"
    # The response to a HEAD request has no body, and so no error name.
    rf"|AWS Error \w+ \(HTTP status {_RETRYABLE_STATUS_PATTERN}\)"
    r"|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|INTERNAL):"
    rf"|Azure Error: \[\w*\] {_RETRYABLE_STATUS_PATTERN} "
    r"|Azure Error: \[\] (Fail to get a new connection|Error while |Connection |Timeout )"
)

_URI_PATTERN = re.compile(
    r"(?P<authority>[a-zA-Z][\w+.-]*://[^/?]*)(?P<key>[^?]*)(?P<query>\?.*)?", re.S
)
# This matches a password before the host, or a query parameter with a secret. A secret key may
# contain a slash.
_CREDENTIALS_PATTERN = re.compile(
    r"(?:s3|gs|gcs)://[^/:@\s]*:[^@\s]*@"  # a bucket has no port
    r"|\w://(?:[^/:@\s]*:(?!\d+/)[^@\s]*@"
    r"|[^?\s]*\?(?:\S*&)?[\w-]*(?:sig|secret|token|key|password)[\w-]*=)",
    re.IGNORECASE,
)

_COPY_CHUNK_BYTES = 16 * 2**20
_MAX_SERVER_SIDE_COPY_BYTES = 5 * 10**9  # S3's limit


@dataclass(frozen=True, order=True)
class RemotePath:
    """A path on a pyarrow file system, with the subset of `pathlib.Path` that raysuite uses.

    It holds no credentials: pyarrow finds them in the environment of each process.
    """

    authority: str  # s3://bucket
    key: PurePosixPath  # absolute, starting with /
    query: str = ""  # ?region=...

    def __str__(self) -> str:
        return f"{self.authority}{self.key}{self.query}"

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, key=self.key / name)

    def as_uri(self) -> str:
        """Return the URI with a percent-encoded key."""
        return f"{self.authority}{quote(str(self.key))}{self.query}"

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "RemotePath":
        return replace(self, key=self.key.parent)

    def with_name(self, name: str) -> "RemotePath":
        return replace(self, key=self.key.with_name(name))

    def resolve(self) -> "RemotePath":
        """Return this path unchanged, because remote paths are already absolute."""
        return self

    @property
    def filesystem(self) -> Any:
        """Return the pyarrow filesystem that serves this path."""
        return _connect_filesystem(self.authority, self.query)[0]

    @property
    def path(self) -> str:
        """The path in the form that `filesystem` expects, such as `bucket/key`."""
        _, root_path = _connect_filesystem(self.authority, self.query)
        return f"{root_path.rstrip('/')}{self.key}".rstrip("/")

    @property
    def has_directories(self) -> bool:
        """False for an object store, which has only keys and publishes each object atomically."""
        return self.filesystem.type_name not in _OBJECT_STORE_TYPES

    def get_file_info(self) -> Any:
        """Return pyarrow's `FileInfo`. Raise `UserError` if the storage is unreachable."""
        try:
            return self.filesystem.get_file_info(self.path)
        except OSError as error:
            raise _create_unreachable_error(self, error) from None

    def exists(self) -> bool:
        return self.get_file_info().type.name != "NotFound"

    def is_file(self) -> bool:
        return self.get_file_info().is_file

    def is_dir(self) -> bool:
        return self.get_file_info().type.name == "Directory"

    def is_mount(self) -> bool:
        return False

    def list_entries(self, recursive: bool) -> dict[str, Any]:
        """Return each entry's `FileInfo` by relative path. It is empty for a non-directory."""
        from pyarrow.fs import FileSelector

        if not self.is_dir():
            return {}
        entries = self.filesystem.get_file_info(FileSelector(self.path, True, recursive))
        return {entry.path.removeprefix(self.path).strip("/"): entry for entry in entries}

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Create the directory and its parents, if the storage has directories."""
        if self.has_directories:
            self.filesystem.create_dir(self.path)

    def open(self, mode: str = "r", encoding: str = "utf-8", newline: str | None = None) -> Any:
        """Return a file object. Mode "rb" is seekable, and writing creates the parent directory."""
        if mode == "rb":
            return self.filesystem.open_input_file(self.path)
        if mode == "r":
            stream = self.filesystem.open_input_stream(self.path, None, _BUFFER_BYTES)
        else:
            self.parent.mkdir()
            stream = self.filesystem.open_output_stream(self.path, None)
        return stream if "b" in mode else io.TextIOWrapper(stream, encoding, newline=newline)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)


@cache
def _connect_filesystem(authority: str, query: str) -> tuple[Any, str]:
    """Return the cached pyarrow file system for a URI's authority and query, and its root path."""
    from pyarrow.fs import FileSystem

    try:
        return FileSystem.from_uri(f"{authority}/{query}")
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        raise _create_unreachable_error(authority, error) from None


def is_transient_error(error: BaseException) -> bool:
    """Return whether S3, GCS or Azure throttled a request, failed internally or was unreachable."""
    return _TRANSIENT_ERROR_PATTERN.search(str(error)) is not None


def _create_unreachable_error(location: RemotePath | str, cause: Exception) -> UserError:
    """Return the error for a failed request to `location`, with advice that depends on `cause`."""
    advice = (
        "The storage service is overloaded or unavailable. Check the endpoint, or repeat the "
        "command later."
        if is_transient_error(cause)
        else "Check the URI, and the credentials and endpoint that this machine has for it."
    )
    return UserError(f"Cannot reach {location}: {cause}. {advice}")


Location = Path | RemotePath
PathLike = str | os.PathLike[str] | RemotePath


class FileStat(NamedTuple):
    """The size in bytes and the modification time of a file."""

    size: int
    mtime_ns: int


def is_local(location: Location) -> "TypeIs[Path]":
    """Return whether `location` supports renaming, appending, `flock` and memory mapping."""
    return isinstance(location, Path)


def is_uri(path: PathLike) -> bool:
    return _URI_PATTERN.fullmatch(str(path)) is not None


def reject_credentials(text: str) -> None:
    """Raise `UserError` if `text` contains a URI with a password or key.

    URIs appear in messages, configs and reports. This error message omits the URI.
    """
    if _CREDENTIALS_PATTERN.search(text):
        raise UserError(
            "A URI holds a password or a key. Leave it out, and give credentials through the "
            "environment, as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY do for S3."
        )


def parse_location(path: PathLike) -> Location:
    """Return an absolute `Path` for a local path or file URI, and a `RemotePath` for other URIs."""
    if isinstance(path, RemotePath):
        return path
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"A {type(path).__name__} is no path. Data may also be a DataFrame.")
    if not (uri_match := _URI_PATTERN.fullmatch(os.fspath(path))):
        return Path(path).expanduser().absolute()
    reject_credentials(uri_match[0])
    if uri_match["authority"].lower() in ("file://", "file://localhost"):
        return Path(unquote(uri_match["key"]))
    key = PurePosixPath("/", uri_match["key"].lstrip("/"))
    return RemotePath(uri_match["authority"], key, uri_match["query"] or "")


def list_children(directory: Location) -> Sequence[Location]:
    """Return the sorted entries of `directory`, or an empty list if it does not exist."""
    if isinstance(directory, RemotePath):
        return [directory / name for name in sorted(directory.list_entries(recursive=False))]
    return sorted(directory.glob("*"))


def list_file_stats(location: Location) -> dict[str, FileStat]:
    """Return the `FileStat` of every file under `location`, by relative path.

    If `location` is itself a file, its key is the empty string.
    """
    if isinstance(location, RemotePath):
        file_infos = (
            {"": root_info}
            if (root_info := location.get_file_info()).is_file
            else location.list_entries(recursive=True)
        )
        return {
            name: FileStat(file_info.size, file_info.mtime_ns or 0)
            for name, file_info in sorted(file_infos.items())
            if file_info.is_file
        }
    files = [location] if location.is_file() else sorted(location.rglob("*"))
    return {
        "/".join(path.relative_to(location).parts): FileStat(
            stat_result.st_size, stat_result.st_mtime_ns
        )
        for path in files
        if path.is_file() and (stat_result := path.stat())
    }


def list_relative_files(directory: Location) -> set[str]:
    """Return the relative POSIX paths of all files under `directory`, recursively."""
    if isinstance(directory, RemotePath):
        return set(list_file_stats(directory))
    return {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if not path.is_dir()
    }


def has_entries(directory: Location) -> bool:
    """Return whether a local `directory` has any entry, or a remote one any file at any depth."""
    return any(directory.glob("*")) if is_local(directory) else bool(list_file_stats(directory))


def is_inside_directory(location: Location, directory: Location) -> bool:
    """Return whether `location` is `directory` or lies below it. `directory` must be resolved."""
    if isinstance(location, RemotePath) and isinstance(directory, RemotePath):
        return location.authority == directory.authority and location.key.is_relative_to(
            directory.key
        )
    if isinstance(location, Path) and isinstance(directory, Path):
        return location.resolve().is_relative_to(directory)
    return False


def to_ray_storage_path(location: Location) -> str:
    """Return `location` as the path or percent-encoded URI that Ray's `storage_path` expects."""
    return location.as_uri() if isinstance(location, RemotePath) else str(location)


def strip_uri_scheme(location: Location) -> str:
    """Return the absolute path of `location`, without the scheme, authority and query of a URI."""
    return str(location if is_local(location) else location.key)


def get_base_name(path: PathLike) -> str:
    """Return the last component of a local path or URI."""
    return parse_location(path).name


def copy_path(source: Location, target: Location) -> None:
    """Copy a file, or all files under a directory, from `source` to `target`."""
    for relative_path in list_file_stats(source):
        copy_file(source / relative_path, target / relative_path)


def copy_file(source: Location, target: Location) -> None:
    """Copy a file, within the storage service if possible, and otherwise through this process."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if (
        isinstance(source, RemotePath)
        and isinstance(target, RemotePath)
        and source.filesystem is target.filesystem
        and (source.get_file_info().size or 0) <= _MAX_SERVER_SIDE_COPY_BYTES
    ):
        source.filesystem.copy_file(source.path, target.path)
        return
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, _COPY_CHUNK_BYTES)


def move_file(source: Location, target: Location) -> None:
    """Rename a local file, or copy and then delete it if either location is remote."""
    if isinstance(source, Path) and isinstance(target, Path):
        source.replace(target)
    else:
        copy_file(source, target)
        remove_path(source)


def remove_path(location: Location) -> None:
    """Delete a file or a directory tree, if it exists."""
    if isinstance(location, RemotePath):
        if location.is_file():
            location.filesystem.delete_file(location.path)
        elif location.is_dir():
            location.filesystem.delete_dir(location.path)
    elif location.is_dir() and not location.is_symlink():
        shutil.rmtree(location)
    else:
        location.unlink(missing_ok=True)


def try_remove_directory(directory: Location) -> None:
    """Delete a directory tree and ignore errors. NFS keeps files that a process still has open."""
    if isinstance(directory, Path):
        shutil.rmtree(directory, ignore_errors=True)
    else:
        with suppress(OSError, UserError):
            remove_path(directory)
