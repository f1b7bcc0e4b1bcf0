"""Staging a command's results in `OUT.partial`, and publishing them when they are complete.

Files in the staging directory are recognized as raysuite's by name patterns, and all others belong
to the user. A record of the written files would be incomplete: workers on other nodes write there,
and a command can be killed at any time.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from raysuite.errors import UserError
from raysuite.storage.atomic import (
    STAGING_SUFFIX,
    copy_permissions,
    is_temporary_name,
    make_private,
    remove_stale_directories,
    remove_temporary_files,
    replace_path,
    write_json,
)
from raysuite.storage.filesystem import (
    Location,
    copy_file,
    is_local,
    list_children,
    list_relative_files,
    remove_path,
    try_remove_directory,
)
from raysuite.storage.locks import LOCK_FILENAME, lock_directory
from raysuite.storage.output_directory import (
    LOG_FILENAME,
    MANIFEST_FILENAME,
    RESUME_DIRECTORIES,
    check_output_directory,
    check_output_file,
    get_staging_directory,
    read_manifest,
)

_CONCURRENT_COPIES = 8
# Regular expressions for paths relative to the staging directory.
_MODEL_PATTERN = (
    r"((raysuite|config|generation_config|special_tokens_map|added_tokens)\.json"
    r"|(model|head)(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(keywords|training_\w+)\.parquet|repaired_words\.txt"
    # Each tokenizer class has its own file names.
    r"|\w*tokenizer(_config)?\.json|\w*vocab[\w-]*\.(txt|json)|(merges|dict)\.txt|emoji\.json"
    r"|[\w.]+\.(model|spm|codes|tokenizer|jinja))"
)
_AUDIT_PATTERN = (
    r"((concept_masks|concepts|duplicates|keywords|predictions|review|shortcuts|slices)\.parquet"
    r"|(duplicates|keywords|predictions)\.parquet/part-\d+\.parquet"
    r"|(documents|examples|summary)\.json|review\.csv|report\.html)"
)
_SCORING_CHECKPOINT_PATTERN = (
    r"_parts/((fallback/)?(\d+(-\d+){3}(\.words)?\.parquet|\d+\.zip|request\.json)"
    r"|reduce/[0-9a-f]{8}-\d+\.parquet)"
)
_RUN_PATTERN = rf"(config\.yaml|metrics\.json|model/{_MODEL_PATTERN})"
_TENSORBOARD_PATTERN = r"tensorboard/(trial-\d+/)?events\.out\.tfevents\.[^/]+"
_CHECKPOINTS_PATTERN = (
    r"checkpoints/((state|request|progress)\.json|step-\d+\.safetensors"
    rf"|best-\d+/{_MODEL_PATTERN}|ray/.+)"
)
_SUMMARY_PATTERN = r"summary\.json|report\.html"
# The keys are values of `resume_type`. None is for `robustness`, `check` and `newsroom`.
_LAYOUT_PATTERNS: dict[str | None, tuple[str, ...]] = {
    "run": (
        _RUN_PATTERN,
        f"audit/{_AUDIT_PATTERN}",
        r"report\.html",
        _TENSORBOARD_PATTERN,
        _CHECKPOINTS_PATTERN,
        _SCORING_CHECKPOINT_PATTERN,
    ),
    "audit": (_AUDIT_PATTERN, _SCORING_CHECKPOINT_PATTERN),
    "prediction": (r"part-\d+\.parquet", _SCORING_CHECKPOINT_PATTERN),
    "sweep": (
        _SUMMARY_PATTERN,
        r"config\.yaml|_request\.json|(trials|points)\.parquet",
        rf"best(-\d+)?/{_RUN_PATTERN}",
        _TENSORBOARD_PATTERN,
        r"work/(ledger|tokens|states|ray|trials|encoders)/.+",
    ),
    "reproduction": (_SUMMARY_PATTERN, r"work/request\.json"),
    None: (
        _SUMMARY_PATTERN,
        r"examples\.json|(dropped|pairs|train|perturbed/[^/]+)\.parquet",
        r"work/((train|dev)\.parquet|(job|one|all|ray)/.+)",
    ),
}
_REPLACED_DIRECTORY_PATTERN = re.compile(
    r"model|audit|perturbed|checkpoints|work|_parts|best(-\d+)?"
)
# NFS renames a deleted file that is still open, and safetensors writes through a temporary file.
_COMMON_PATTERNS = (
    *map(re.escape, (LOCK_FILENAME, MANIFEST_FILENAME)),
    r"ray\.log",
    r"(.+/)?\.(nfs[0-9a-f]+|tmp\w{6})",
)


def list_user_files(staging_directory: Location) -> set[str]:
    """Return the relative paths of the files in `staging_directory` that raysuite did not write."""
    manifest = read_manifest(staging_directory)
    output_type = manifest.get("layout", manifest.get("resumable"))
    pattern = _compile_layout(output_type)
    names = {
        name
        for name in list_relative_files(staging_directory)
        if not pattern.fullmatch(name) and not any(map(is_temporary_name, name.split("/")))
    }
    return (
        names - _list_nested_outputs(staging_directory, names)
        if output_type == "reproduction"
        else names
    )


def is_reserved_name(name: str, output_type: str | None) -> bool:
    """Return whether a command of `output_type` may write or delete the relative path `name`."""
    *directories, _ = name.split("/")
    if output_type == "reproduction" and directories:
        return False  # each nested command checks its own directory
    is_reserved = (
        bool(directories) and _REPLACED_DIRECTORY_PATTERN.fullmatch(directories[0]) is not None
    )
    return is_reserved or _compile_layout(output_type).fullmatch(name) is not None


def _compile_layout(output_type: str | None) -> re.Pattern[str]:
    """Return a regular expression for the relative paths that `output_type` commands write."""
    return re.compile(
        "|".join((*_COMMON_PATTERNS, *_LAYOUT_PATTERNS.get(output_type, ()))), re.DOTALL
    )


def _list_nested_outputs(staging_directory: Location, names: set[str]) -> set[str]:
    """Return the files of the commands that `reproduce` has run, each with its own manifest."""
    output_files = set()
    for path in map(PurePosixPath, names):
        if path.name in (MANIFEST_FILENAME, LOCK_FILENAME):
            directory = staging_directory / str(path.parent)
            if directory.name.endswith(STAGING_SUFFIX):
                nested_files = list_relative_files(directory) - list_user_files(directory)
            else:
                nested_files = {
                    MANIFEST_FILENAME,
                    LOCK_FILENAME,
                    *read_manifest(directory).get("files", ()),
                }
            output_files |= {str(path.parent / name) for name in nested_files}
    return output_files


@contextmanager
def open_staged_directory(
    output_directory: Location,
    overwrite: bool,
    inputs: Iterable[Location] = (),
    resume_type: str | None = None,
) -> Iterator[Location]:
    """Yield a locked staging directory, and publish it as `output_directory` on success.

    After a failure the staging directory remains, with its log and completed work. The next attempt
    clears it, unless it has the same `resume_type`, in which case the caller decides what to reuse.

    A user's files in the staging directory move to a local `output_directory`, but are not listed
    in its manifest.
    """
    check_output_directory(output_directory, overwrite, inputs)
    with _acquire_staging_directory(output_directory, overwrite, resume_type) as staging_directory:
        yield staging_directory
        _remove_nested_temporary_files(staging_directory)
        # The output directory may have changed while the command ran.
        check_output_directory(output_directory, overwrite)
        user_files = list_user_files(staging_directory)
        written_files = (
            list_relative_files(staging_directory) - user_files - {MANIFEST_FILENAME, LOCK_FILENAME}
        )
        result_files = sorted(
            name for name in written_files if name.split("/")[0] not in RESUME_DIRECTORIES
        )
        if is_local(staging_directory) and is_local(output_directory):
            write_json(
                staging_directory / MANIFEST_FILENAME,
                {"files": sorted(written_files), "resumable": resume_type},
            )
            replace_path(staging_directory, output_directory)
            for name in RESUME_DIRECTORIES:
                _remove_except(output_directory / name, user_files, name, try_remove_directory)
            write_json(output_directory / MANIFEST_FILENAME, {"files": result_files})
        else:
            _copy_results_to_output(staging_directory, output_directory, result_files)
            _discard_resume_state(staging_directory)
    if is_local(staging_directory):
        remove_path(output_directory / LOCK_FILENAME)
    elif not user_files:
        remove_path(staging_directory)


@contextmanager
def open_file_staging_directory(
    output_file: Location, overwrite: bool, inputs: Iterable[Location], resume_type: str
) -> Iterator[Location]:
    """Yield a locked directory for the resume state of a command that writes `output_file`.

    The caller writes `output_file` itself. The resume state is deleted on success.
    """
    check_output_file(output_file, overwrite, inputs)
    with _acquire_staging_directory(output_file, overwrite, resume_type) as staging_directory:
        remove_temporary_files(output_file.parent, output_file.name)
        yield staging_directory
        _discard_resume_state(staging_directory)
    if not list_user_files(staging_directory):
        try_remove_directory(staging_directory)


def clear_staging_directory(
    staging_directory: Location, excluded_names: Iterable[str] = ()
) -> None:
    """Delete raysuite's files except the entries in `excluded_names`, and keep a user's files."""
    # A directory without a lock file is nested in another command's work, and has no user files.
    user_files = (
        list_user_files(staging_directory)
        if (staging_directory / LOCK_FILENAME).exists()
        else set()
    )
    for entry in list_children(staging_directory):
        if entry.name not in (LOCK_FILENAME, MANIFEST_FILENAME, *excluded_names):
            _remove_except(entry, user_files, entry.name, remove_path)


def _remove_except(
    path: Location, excluded_names: set[str], name: str, remove_function: Callable[[Location], None]
) -> None:
    """Remove `path` recursively, except for the files in `excluded_names`.

    `name` is the relative name of `path`, and `excluded_names` are relative to the same root.
    """
    if any(excluded_name.startswith(f"{name}/") for excluded_name in excluded_names):
        for child in list_children(path):
            _remove_except(child, excluded_names, f"{name}/{child.name}", remove_path)
    elif name not in excluded_names:
        remove_function(path)


@contextmanager
def _acquire_staging_directory(
    output_path: Location, overwrite: bool, resume_type: str | None
) -> Iterator[Location]:
    """Lock and yield `OUT.partial`, cleared unless it holds interrupted work of `resume_type`.

    After a `UserError`, delete it if it holds neither resumable work nor a user's files.
    """
    staging_directory = get_staging_directory(output_path)
    is_raysuite_directory = (staging_directory / LOCK_FILENAME).exists() or (
        staging_directory / MANIFEST_FILENAME
    ).exists()
    if not is_raysuite_directory and (
        staging_directory.is_file() or list_relative_files(staging_directory)
    ):
        raise UserError(
            f"{staging_directory} already exists, and raysuite did not write it. Move it."
        )
    if is_local(output_path):
        remove_stale_directories(output_path.parent)
    should_keep = True
    try:
        with lock_directory(staging_directory):
            if is_local(staging_directory) and is_local(output_path) and output_path.exists():
                _set_staging_permissions(staging_directory, output_path)
            user_files = list_user_files(staging_directory)
            has_work = bool(
                list_relative_files(staging_directory)
                - user_files
                - {LOCK_FILENAME, MANIFEST_FILENAME, LOG_FILENAME}
            )
            previous_type = read_manifest(staging_directory).get("resumable") if has_work else None
            if previous_type not in (None, resume_type) and not overwrite:
                raise UserError(
                    f"{staging_directory} holds an interrupted {previous_type}. Choose another "
                    "--out, or pass --overwrite."
                )
            _reject_reserved_user_files(staging_directory, user_files, resume_type)
            if previous_type is None or previous_type != resume_type:
                clear_staging_directory(staging_directory)
            write_json(
                staging_directory / MANIFEST_FILENAME, {"files": [], "resumable": resume_type}
            )
            try:
                yield staging_directory
            except UserError:
                has_work = any(
                    entry.is_dir() and list_relative_files(entry)
                    for entry in list_children(staging_directory)
                )
                should_keep = has_work or bool(list_user_files(staging_directory))
                raise
    finally:
        if not should_keep:
            remove_path(staging_directory)


def _set_staging_permissions(staging_directory: Path, output_path: Path) -> None:
    """Restrict `staging_directory` to at most the permissions of `output_path` and its files."""
    if output_path.is_dir():
        copy_permissions(output_path, staging_directory)
    if not output_path.is_dir() or any(output_path.iterdir()):
        make_private(staging_directory)


def _reject_reserved_user_files(
    staging_directory: Location, user_files: set[str], output_type: str | None
) -> None:
    """Raise `UserError` if a user's file has a path that the command would replace or delete.

    A command replaces its own files and subdirectories entirely, even when it resumes.
    """
    for name in sorted(user_files):
        if is_reserved_name(name, output_type) and Path(name).name != ".DS_Store":
            raise UserError(
                f"{staging_directory} holds {name}, which raysuite did not write and would delete. "
                "Move it, and repeat the command."
            )


def _remove_nested_temporary_files(staging_directory: Location) -> None:
    """Remove the temporary files of interrupted writes at any depth in `staging_directory`."""
    remove_temporary_files(staging_directory)
    for name in list_relative_files(staging_directory):
        parts = name.split("/")
        for index in (index for index, part in enumerate(parts) if is_temporary_name(part)):
            remove_temporary_files(staging_directory / "/".join(parts[:index]))


def _copy_results_to_output(
    staging_directory: Location, output_directory: Location, result_files: list[str]
) -> None:
    """Copy `result_files` to a remote `output_directory` and delete its obsolete files.

    Remote storage has no atomic rename, so the manifest first marks the output as unfinished.
    """
    previous_files = list_relative_files(output_directory) - {MANIFEST_FILENAME}
    write_json(
        output_directory / MANIFEST_FILENAME,
        {"files": sorted({*previous_files, *result_files}), "unfinished": True},
    )
    for name in previous_files.difference(result_files):
        remove_path(output_directory / name)
    # A table that was a directory may now be a file.
    for name in {name.rpartition("/")[0] for name in previous_files}.intersection(result_files):
        remove_path(output_directory / name)
    with ThreadPoolExecutor(_CONCURRENT_COPIES) as pool:
        sources = [staging_directory / name for name in result_files]
        list(pool.map(copy_file, sources, [output_directory / name for name in result_files]))
    write_json(output_directory / MANIFEST_FILENAME, {"files": result_files})


def _discard_resume_state(staging_directory: Location) -> None:
    """Mark `staging_directory` as not resumable, and then delete raysuite's files in it.

    In this order, a kill during the deletion leaves no partial state that could be resumed.
    """
    write_json(
        staging_directory / MANIFEST_FILENAME,
        {"files": [], "layout": read_manifest(staging_directory).get("resumable")},
    )
    clear_staging_directory(staging_directory)
