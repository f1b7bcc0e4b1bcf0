"""Make a command's input files available to a cluster.

An input is read in place if all nodes can access it. Otherwise it is copied to the job's working
directory, or uploaded next to the output.
"""

import glob
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from raysuite.audits.comparison import SUMMARY_FILE, StoredAudit
from raysuite.data.readers.discovery import derive_corpus_names, find_data_files, find_split_files
from raysuite.errors import JobError, UserError
from raysuite.models.external_model import is_hub_name, open_any_model
from raysuite.storage.atomic import write_text
from raysuite.storage.dataframes import materialize_data_source
from raysuite.storage.filesystem import (
    Location,
    copy_file,
    is_local,
    is_uri,
    list_file_stats,
    parse_location,
)
from raysuite.storage.fingerprints import hash_files, hash_repr
from raysuite.storage.output_directory import resolve_output_path
from raysuite.storage.tables import list_table_files
from raysuite.submission.client import JobClient
from raysuite.submission.command import CONFIG_FILENAME, CommandLine, InputType
from raysuite.submission.path_probe import compute_path_fingerprint


def upload_inputs(
    inputs: dict[str, InputType], output_path: Location, log_info: Callable[[str], None]
) -> dict[str, str]:
    """Upload `inputs` next to `output_path`, and return the URI for each input path.

    A URI depends on a hash of the content, so that a repeated command resumes.
    """
    uris = {}
    for input_path, input_type in inputs.items():
        base = path = Path(input_path)
        while glob.has_magic(str(base)) and not base.exists():
            base = base.parent
        # Corpus and model names include enough parent directories to be unique, so keep those.
        unique_names = derive_corpus_names(
            [other_path for other_path in inputs if inputs[other_path] == input_type]
        )
        root = base.parents[min(unique_names[0].count("/"), len(base.parents) - 1)]
        files = {
            os.path.relpath(str(file), root): file
            for file in _list_required_files(path, input_type)
        }
        content_hash = hash_repr((list(files), hash_files(files.values())))
        target = output_path.with_name(f"{output_path.name}.inputs") / content_hash
        if not (completion_marker := target / "_uploaded").exists():
            log_info(f"Uploading {path} to {target}")
            for name, file in files.items():
                copy_file(file, target / name)
            write_text(completion_marker, "")
        # A "?" would start the URI's query string. "*" is equivalent here, because only the files
        # that the original pattern matched were uploaded.
        uris[input_path] = str(target / str(path.relative_to(root)).replace("?", "*"))
    return uris


def _list_required_files(path: Path, input_type: InputType) -> list[Location]:
    """Return the files at `path` that a job reads for `input_type`. No others are uploaded."""
    if input_type == "data":
        return find_data_files(path)
    if input_type == "dataset":
        return [
            file for split in find_split_files(path).values() for file in find_data_files(split)
        ]
    if input_type == "model":
        candidate_files = [*open_any_model(path).list_shared_files(), path / CONFIG_FILENAME]
    elif input_type == "audit":
        audit_directory = StoredAudit.open(path).directory
        candidate_files = [
            file
            for name in (SUMMARY_FILE, "keywords.parquet", "shortcuts.parquet")
            for file in list_table_files(audit_directory / name)
        ]
    else:
        candidate_files = [path / name for name in list_file_stats(path) if "/" not in name]
    return [
        file for file in candidate_files if file.is_file() and (file == path or file.name[0] != ".")
    ]


def prepare_job_inputs(
    command: CommandLine,
    job_client: JobClient,
    working_directory: Path,
    log_info: Callable[[str], None],
) -> CommandLine:
    """Make the inputs of `command` available to the cluster, and return it with rewritten paths.

    The config and other small files are written to `working_directory`, which Ray copies to the
    cluster. Other inputs that the nodes cannot access are uploaded if `--out` is a URI, and raise
    `UserError` otherwise.
    """
    input_types: dict[str, InputType] = {}

    def register_input(path: str, input_type: InputType) -> str:
        """Copy a small file, or record a local path for probing. Return the job's path for it."""
        if input_type in ("setting", "function"):
            return _copy_to_working_directory(path, input_type, working_directory)
        path = str(materialize_data_source(path))
        if not is_local(location := parse_location(path)):
            return path
        path = str(location) if is_uri(path) or compute_path_fingerprint(path) else path
        if os.path.isabs(os.path.expanduser(path)):
            input_types[path] = input_type
        elif input_type != "encoder" and not (input_type == "model" and is_hub_name(path)):
            raise UserError(f"No file or directory matches {path}.")
        return path

    command, output_path = command.map_paths(register_input), command.get_option("--out")
    remote_output = (
        resolve_output_path(output_path)
        if output_path and not is_local(parse_location(output_path))
        else None
    )
    probe_result, output_path = _run_path_probe(
        job_client, list(input_types), None if remote_output else output_path
    )
    local_only_inputs = {
        path: input_type
        for path, input_type in input_types.items()
        if not _is_visible_to_cluster(path, probe_result, bool(remote_output))
    }
    if probe_result and probe_result["awaits_nodes"] and not remote_output:
        log_info(
            "No worker is up, so it is not known whether the workers will see this job's paths."
        )
    if local_only_inputs and not remote_output:
        raise UserError(
            f"The cluster cannot see {next(iter(local_only_inputs))}. Put it in a directory that "
            "every node shares or under a URI. If --out is a URI, it is uploaded automatically."
        )
    if (
        command.name == "robustness"
        and command.paths
        and "robustness.phrases" not in command.settings
    ):
        _reject_uploading_aspect_model(command.paths[0], local_only_inputs)
    uploaded_uris = (
        upload_inputs(local_only_inputs, remote_output, log_info) if remote_output else {}
    )
    command = command.map_paths(lambda path, _: uploaded_uris.get(path, path))
    if command.config is not None:
        write_text(
            working_directory / CONFIG_FILENAME,
            yaml.safe_dump(dict(command.config), sort_keys=False),
        )
    return command.with_option("--out", output_path) if output_path else command


def _copy_to_working_directory(
    reference: str, input_type: InputType, working_directory: Path
) -> str:
    """Copy a local file to `working_directory` under its hash, and return the new reference.

    A "function" reference has the form `FILE:NAME`. A reference that names no local file is
    returned unchanged.
    """
    path, colon, function_name = (
        reference.rpartition(":") if input_type == "function" else (reference, "", "")
    )
    if is_uri(path) or not (path and (file := parse_location(path)).is_file()):
        return reference
    copy_file(file, working_directory / (file_name := f"{hash_files([file])}{file.suffix}"))
    return f"{file_name}{colon}{function_name}"


def _run_path_probe(
    job_client: JobClient, paths: list[str], output_path: str | None
) -> tuple[dict[str, Any], str | None]:
    """Run a job that probes `paths` on all nodes. Return its result and the resolved output path.

    Raise `UserError` if `output_path` is not in a writable directory that the nodes share.
    """
    if not paths and not output_path:
        return {}, None
    with ExitStack() as stack:
        # A relative `output_path` refers to this machine, so the nodes must see the current
        # directory. A temporary marker file tests that.
        is_relative = (
            output_path
            and not is_uri(output_path)
            and not os.path.isabs(os.path.expanduser(output_path))
        )
        marker_path = (
            stack.enter_context(tempfile.NamedTemporaryFile(dir=Path.cwd())).name
            if is_relative
            else None
        )
        if output_path and (is_relative or is_uri(output_path)):
            output_path = f"{parse_location(output_path)}{'/' * output_path.endswith('/')}"
        probed_paths = [*paths, *([marker_path] if marker_path else [])]
        job_id = job_client.submit_module(
            "raysuite.submission.path_probe",
            [json.dumps([probed_paths, output_path])],
            is_listed=False,
        )
        finished_job = job_client.follow_job(job_id, lambda _: None)
        if finished_job["result"] is None:
            raise JobError(
                f"The cluster cannot run raysuite: {finished_job['message']} Every node needs "
                "raysuite's dependencies, for the `python` on its PATH."
            )
    node_fingerprints = finished_job["result"]["paths"]
    if output_path and (
        not finished_job["result"]["is_shared"]
        or (marker_path and None in node_fingerprints[marker_path])
    ):
        raise UserError(
            f"--out {output_path} is not in a directory that the cluster's nodes share and may "
            "write to. Use one that is, or a URI such as s3://BUCKET/NAME."
        )
    return finished_job["result"], output_path


def _is_visible_to_cluster(path: str, probe_result: dict[str, Any], can_upload: bool) -> bool:
    """Return whether all nodes see the same files at `path` as this machine, if it has any.

    Prefer an upload if no worker node is alive yet. Raise `UserError` if `path` is missing both
    locally and on some node.
    """
    local_fingerprint = compute_path_fingerprint(path)
    node_fingerprints = probe_result["paths"][path]
    if local_fingerprint:
        return node_fingerprints == [local_fingerprint] and not (
            probe_result["awaits_nodes"] and can_upload
        )
    if None in node_fingerprints:
        raise UserError(
            f"No file or directory matches {path}, on this machine or on all cluster nodes."
        )
    return True


def _reject_uploading_aspect_model(
    model_path: str, local_only_inputs: dict[str, InputType]
) -> None:
    """Raise `UserError` if `model_path` is an aspect model that would have to be uploaded.

    Its training data is not uploaded, and the aspect tests would differ without that data.
    """
    if (
        local_only_inputs.get(model_path) == "model"
        and open_any_model(model_path).settings.reads_aspects
    ):
        raise UserError(
            f"The aspect tests draw on the training data of {model_path}, which is not "
            "uploaded with it. Name annotated data with robustness.phrases=FILE."
        )
