"""Validating `--out`, so that a command replaces neither inputs nor other files.

Nothing is overwritten without `--overwrite`. `staging` writes the output.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from raysuite.errors import UserError
from raysuite.storage.atomic import (
    STAGING_SUFFIX,
    read_json,
)
from raysuite.storage.filesystem import (
    Location,
    PathLike,
    has_entries,
    is_inside_directory,
    is_local,
    list_children,
    list_relative_files,
    parse_location,
)
from raysuite.storage.locks import LOCK_FILENAME

# The manifest lists the files that a command wrote, so that --overwrite never deletes any others.
MANIFEST_FILENAME = "_raysuite.json"
LOG_FILENAME = "ray.log"
_MAX_OUTPUT_DEPTH = 3  # of a file in a result, as in SWEEP/best/model/config.json

# These directories hold the resume state. They are deleted only after the result is published.
CHECKPOINTS_DIRECTORY, WORK_DIRECTORY, SCORING_CHECKPOINT_DIRECTORY = RESUME_DIRECTORIES = (
    "checkpoints",
    "work",
    "_parts",
)


def resolve_output_path(out: PathLike) -> Location:
    """Resolve `out` to a location. Raise `UserError` for a bucket root or unwritable path."""
    path = parse_location(out).resolve()
    if not is_local(path):
        if not path.name:
            raise UserError(
                f"{out} is a whole bucket. Use a directory in it, such as {path / 'run'}."
            )
        return path
    parent = next(parent for parent in (*path.parents, path) if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"Cannot write {path}: {parent} is not a writable directory.")
    return path


def get_staging_directory(output_path: Location) -> Location:
    """Return the sibling path `OUT.partial` of `output_path`."""
    return output_path.with_name(f"{output_path.name}{STAGING_SUFFIX}")


def check_output_file(
    output_file: Location, overwrite: bool, inputs: Iterable[Location] = ()
) -> None:
    """Raise `UserError` if `output_file` is a directory or an input, or needs `overwrite`."""
    _reject_overwriting_inputs(output_file, inputs)
    if output_file.is_dir():
        raise UserError(f"{output_file} is a directory. Choose another --out.")
    if output_file.exists() and not overwrite:
        raise UserError(f"{output_file} already exists. Choose another --out, or pass --overwrite.")


def check_output_directory(
    output_directory: Location, overwrite: bool, inputs: Iterable[Location] = ()
) -> None:
    """Raise `UserError` unless a result can safely replace `output_directory`.

    It must be absent or empty, or hold only the files of an earlier result. Replacing a finished
    result requires `overwrite`.
    """
    _reject_overwriting_inputs(output_directory, inputs)
    if output_directory.is_file():
        raise UserError(f"{output_directory} is a file. Choose another --out.")
    if output_directory.is_mount() or output_directory == Path.cwd():
        raise UserError(
            f"{output_directory} is a mount point or the current directory, so the result cannot "
            f"replace it. Use a directory inside it, such as {output_directory / 'run'}."
        )
    if not has_entries(output_directory):
        return
    if not (manifest := read_manifest(output_directory)):
        raise UserError(
            f"{output_directory} holds files that raysuite did not write. Choose another --out."
        )
    if not overwrite and not manifest.get("unfinished"):
        raise UserError(
            f"{output_directory} already exists. Choose another --out, or pass --overwrite."
        )
    unlisted_files = list_relative_files(output_directory).difference(
        manifest["files"], [MANIFEST_FILENAME, LOCK_FILENAME]
    )
    if user_files := sorted(name for name in unlisted_files if Path(name).name != ".DS_Store"):
        raise UserError(
            f"{output_directory} also holds {user_files[0]}, which --overwrite would delete. "
            "Move it, or choose another --out."
        )


def read_manifest(directory: Location) -> dict[str, Any]:
    """Return the content of `_raysuite.json` in `directory`, or an empty dict if it is missing."""
    return (
        read_json(directory / MANIFEST_FILENAME)
        if (directory / MANIFEST_FILENAME).is_file()
        else {}
    )


def _reject_overwriting_inputs(output_path: Location, inputs: Iterable[Location]) -> None:
    """Raise `UserError` if writing `output_path` or its staging directory would replace an input.

    An input that is part of a result, such as a run's model, protects all files of that result.
    """
    if not output_path.name:
        return  # the root directory, which the caller refuses
    targets = [
        target for target in (output_path, get_staging_directory(output_path)) if target.exists()
    ]
    inputs = list(inputs)
    for path in (*inputs, *_list_related_files(inputs)) if targets else ():
        if any(is_inside_directory(path, target) for target in targets) and path.exists():
            raise UserError(
                f"Writing {output_path} would replace the input {path}. Choose another --out."
            )


def _list_related_files(inputs: list[Location]) -> set[Location]:
    """Return the files of the results that contain `inputs`, and of the directories among them."""
    related_files: set[Location] = set()
    result_directories: set[Location] = set()
    list_contents = cache(_list_result_contents)
    for path in {path.resolve() for path in inputs}:
        with suppress(OSError, ValueError):  # a setting may name a path that is no longer readable
            candidates = [path] if (is_directory := path.is_dir()) else []
            ancestor = path
            candidates += [ancestor := ancestor.parent for _ in range(_MAX_OUTPUT_DEPTH)]
            if containing_results := [
                directory for directory in candidates if path in list_contents(directory)
            ]:
                result_directories.update(containing_results)
            elif is_directory:
                related_files.update(child for child in list_children(path) if child.is_file())
    return related_files.union(*map(list_contents, result_directories))


def _list_result_contents(directory: Location) -> set[Location]:
    """Return the files that the manifest of `directory` lists, and their directories."""
    with suppress(OSError, ValueError):
        if names := read_manifest(directory).get("files"):
            paths = [PurePosixPath(name) for name in (MANIFEST_FILENAME, *names)]
            return {directory / str(part) for path in paths for part in (path, *path.parents)}
    return set()
