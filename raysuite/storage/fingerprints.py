"""Content hashes, and detection of inputs that change while a command runs."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from raysuite.errors import UserError
from raysuite.storage.filesystem import FileStat, Location, list_children, list_file_stats

_CHANGE_ERROR_MARKER = "changed while this command was using it"


def hash_repr(value: Any) -> str:
    """Return a 16-digit hexadecimal hash of `repr(value)`."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def hash_files(paths: Iterable[Location]) -> str:
    """Return one hash of the contents of all `paths`, read in sorted order."""
    file_digests = []
    for path in sorted(paths, key=str):
        with path.open("rb") as file:
            file_digests.append(hashlib.file_digest(file, "sha256").digest())
    return hash_repr(file_digests)


@dataclass(frozen=True)
class WeightsSnapshot:
    """The sizes and modification times of a model's weights, which a command loads repeatedly.

    Only the process that took it may verify it: another node may have its own copy of the files.
    """

    directory: Location
    file_stats: dict[str, dict[str, FileStat]]

    @classmethod
    def from_directory(cls, directory: Location) -> "WeightsSnapshot":
        """Record the size and modification time of each safetensors file in `directory`."""
        weight_files = [path for path in list_children(directory) if path.suffix == ".safetensors"]
        return cls(directory, {path.name: list_file_stats(path) for path in weight_files})

    def verify_unchanged(self) -> None:
        """Raise `UserError` if the weight files differ from this snapshot."""
        if self.from_directory(self.directory) != self:
            raise create_input_changed_error(f"The model in {self.directory}")


def create_input_changed_error(subject: str, cause: Exception | None = None) -> UserError:
    """Return the error for an input, described by `subject`, that changed during the command."""
    detail = f" Reading it again failed: {cause}" if cause else ""
    return UserError(
        f"{subject} {_CHANGE_ERROR_MARKER}. Repeat the command when nothing writes to it, or give "
        f"the command a copy.{detail}"
    )


def is_input_changed_error(message: str) -> bool:
    """Return whether `message` comes from `create_input_changed_error`.

    A worker's error reaches the driver of a sweep only as text.
    """
    return _CHANGE_ERROR_MARKER in message
