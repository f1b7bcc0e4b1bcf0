"""The public functions `doctor` and `setup`, which check and complete the installation."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from typing import Any, cast

import psutil
from packaging.requirements import Requirement

from raysuite.config.command_settings import TextFlintSettings
from raysuite.config.loader import Overrides, extract_section, load_settings
from raysuite.config.schema import ClusterSettings
from raysuite.data.dependency_parsing import find_missing_parser_dependency
from raysuite.devices import GPU_REQUIREMENTS
from raysuite.diagnostics import gpu_probe
from raysuite.models.hub import split_revision
from raysuite.perturbation.textflint_environment import TextFlintEnvironment, install_textflint
from raysuite.progress import Progress
from raysuite.results.environment import ComponentCheck, DoctorResult, SetupResult
from raysuite.storage.filesystem import parse_location

_MIN_FREE_GB = 2


def doctor(settings: Overrides | None = None) -> DoctorResult:
    """Check the packages, GPUs, disk space, encoder, parser and TextFlint on this machine.

    Args:
        settings: Setting overrides that select what to check, such as `model.encoder`,
            `cluster.device` and `textflint.home`.

    Returns:
        A dictionary with `ok`, which is False if a required component is missing or faulty, and the
        list of `checks`. Each check has a `name`, `ok`, a description under `found`, and a `fix` or
        None.

    Raises:
        UserError: If a setting is invalid.
    """
    textflint_settings, other_overrides = extract_section(TextFlintSettings, "textflint", settings)
    resolved_settings = load_settings(other_overrides)
    memory_gb = psutil.virtual_memory().total / 1e9
    checks = [
        _build_check_result("python", True, platform.python_version()),
        *_check_packages(),
        *_check_imports_and_gpus(resolved_settings.cluster),
        _build_check_result(
            "machine", True, f"{os.cpu_count()} cores, {memory_gb:.0f} GB of memory"
        ),
        _check_ray_disk_space(),
        _check_word_vectors(vectors_path)
        if (vectors_path := resolved_settings.model.vectors)
        else _check_encoder(resolved_settings.model.encoder),
        _check_parser(
            resolved_settings.data.parser, is_required=resolved_settings.model.reads_parses
        ),
        _check_textflint(TextFlintEnvironment.from_settings(textflint_settings)),
    ]
    return {"ok": all(check["ok"] for check in checks), "checks": checks}


def _build_check_result(
    name: str, is_ok: bool, detail: str, fix: str | None = None
) -> ComponentCheck:
    """Return one entry of the `checks` of `doctor`. `fix` is kept only if the check failed."""
    return {"name": name, "ok": is_ok, "found": detail, "fix": None if is_ok else fix}


def _check_packages() -> Iterator[ComponentCheck]:
    """Yield a check of the installed version of each unconditional dependency."""
    for requirement in map(Requirement, metadata.requires("raysuite") or []):
        if requirement.marker is None:
            fix = f"pip install '{requirement}'"
            try:
                version = metadata.version(requirement.name)
            except metadata.PackageNotFoundError:
                yield _build_check_result(requirement.name, False, "not installed", fix)
            else:
                is_compatible = requirement.specifier.contains(version, prereleases=True)
                yield _build_check_result(requirement.name, is_compatible, version, fix)


def _check_imports_and_gpus(cluster: ClusterSettings) -> Iterator[ComponentCheck]:
    """Yield the checks of library imports and GPUs, probed in a subprocess that may crash."""
    # With -P, a file in the working directory cannot shadow a library.
    command = [sys.executable, "-P", "-m", gpu_probe.__name__]
    probe = subprocess.run(command, capture_output=True, text=True)
    cause = (probe.stderr.strip().splitlines() or [f"exit code {probe.returncode}"])[-1]
    if gpu_probe.IMPORTS_MARKER not in probe.stdout:
        yield _build_check_result("imports", False, cause, "Reinstall the package that this names.")
        return
    yield _build_check_result("imports", True, "torch, DeepSpeed, Ray and transformers load")
    if output := probe.stdout.partition(gpu_probe.RESULT_MARKER)[2]:
        result = json.loads(output.splitlines()[0])
    else:
        crash_message = f"the process exited with code {probe.returncode} ({cause})"
        result = {
            "problem": None,
            "has_driver": True,
            "gpus": [{"name": "GPU", "error": crash_message}],
        }
    yield _check_gpus(cluster, **result)


def _check_gpus(
    cluster: ClusterSettings, problem: str | None, has_driver: bool, gpus: list[dict[str, Any]]
) -> ComponentCheck:
    """Return the GPU check, which states on which device work would run under `cluster`.

    `problem`, `has_driver` and `gpus` are the result of `gpu_probe.probe_gpus`.
    """
    descriptions = [
        gpu["name"] + (f" failed a test kernel: {gpu['error']}" if gpu["error"] else "")
        for gpu in gpus
    ]
    detail = f"none usable: {problem}" if problem else ", ".join(descriptions)
    if cluster.resolved_address:
        return _build_check_result(
            "GPUs", True, f"{detail}; work runs on the cluster: see `raysuite check`"
        )
    if cluster.device == "cpu":
        return _build_check_result(
            "GPUs", True, f"{detail}; work runs on the CPU, since cluster.device=cpu"
        )
    if problem and cluster.device == "gpu":
        return _build_check_result(
            "GPUs", False, f"{detail}; cluster.device=gpu is refused", GPU_REQUIREMENTS
        )
    if problem:
        fix = GPU_REQUIREMENTS if has_driver else None
        return _build_check_result("GPUs", True, f"{detail}; work runs on the CPU") | {"fix": fix}
    if any(gpu["error"] for gpu in gpus):
        fix = f"Leave a faulty GPU out of CUDA_VISIBLE_DEVICES. {GPU_REQUIREMENTS}"
        return _build_check_result("GPUs", False, f"{detail}; work would start there and fail", fix)
    return _build_check_result(
        "GPUs", True, f"{detail}; work runs on the GPU{'s' * (len(gpus) > 1)}"
    )


def _check_ray_disk_space() -> ComponentCheck:
    """Check that Ray's temporary directory is writable and has `_MIN_FREE_GB` free."""
    directory = os.environ.get("RAY_TMPDIR", "/tmp")
    free_gb = shutil.disk_usage(directory).free / 1e9 if os.access(directory, os.W_OK) else 0
    fix = "Free some space, or set RAY_TMPDIR to a short path with free space."
    return _build_check_result(
        "Ray's folder", free_gb >= _MIN_FREE_GB, f"{free_gb:.0f} GB free in {directory}", fix
    )


def _check_parser(name: str, is_required: bool) -> ComponentCheck:
    """Check for the spaCy pipeline `name`. Its absence is a failure only if `is_required`."""
    if (missing := find_missing_parser_dependency(name)) is None:
        return _build_check_result("parser", True, f"spaCy with {name}")
    detail, fix = missing
    detail += "; only R-GAT needs it, for text without a parse"
    return _build_check_result("parser", not is_required, detail) | {"fix": fix}


def _check_textflint(environment: TextFlintEnvironment) -> ComponentCheck:
    """Report whether TextFlint is installed. The check always passes, as TextFlint is optional."""
    if (missing_component := environment.find_missing_component()) is None:
        return _build_check_result("TextFlint", True, f"in {environment.home}")
    detail = f"{missing_component} is not set up; only robustness tests need it"
    return _build_check_result("TextFlint", True, detail) | {"fix": "raysuite setup"}


def _check_word_vectors(path: str) -> ComponentCheck:
    """Check that the word vector file at `path` exists."""
    return _build_check_result(
        "vectors", parse_location(path).is_file(), path, "Fix model.vectors."
    )


def _check_encoder(name: str) -> ComponentCheck:
    """Check that `name` is an encoder directory or a well-formed hub name, without downloading."""
    if parse_location(name).is_dir():
        has_config = (parse_location(name) / "config.json").is_file()
        return _build_check_result(
            "encoder", has_config, f"directory {name}", "Save a Hugging Face encoder in it."
        )
    from huggingface_hub import try_to_load_from_cache

    repository, revision = split_revision(name)
    try:
        config_path = try_to_load_from_cache(repository, "config.json", revision=revision)
    except ValueError:
        return _build_check_result(
            "encoder", False, f"{name} is not a directory or a model name", "Fix model.encoder."
        )
    status = "cached" if isinstance(config_path, str) else "downloaded on first use"
    return _build_check_result("encoder", True, f"{name}, {status}")


def setup(settings: Overrides | None = None, *, quiet: bool = False) -> SetupResult:
    """Install TextFlint, a spaCy pipeline and WordNet in a separate virtual environment.

    `robustness` needs this environment for its TextFlint tests. Components that are already
    installed are kept, unless `settings` names a source directory for them.

    Args:
        settings: Setting overrides for the `textflint` and `cluster` sections. With
            `cluster.address`, the environment is also installed on every node.
        quiet: Whether to suppress progress messages.

    Returns:
        A dictionary with the versions of `textflint`, `spacy` and `nltk`, a hash of the
        `resources`, the `home` directory, and the cluster `nodes` on which it installed.

    Raises:
        UserError: If a setting is invalid, a source directory lacks the expected files, or
            `textflint.home` contains files that raysuite did not write.
        JobError: If a download or installation fails, or the installed TextFlint does not work.
    """
    textflint_settings, other_overrides = extract_section(TextFlintSettings, "textflint", settings)
    cluster = load_settings(other_overrides).cluster
    environment, nodes = TextFlintEnvironment.from_settings(textflint_settings), []
    with Progress(quiet) as progress:
        install_record = install_textflint(environment, textflint_settings, progress.start_phase)
        if cluster.resolved_address:
            from raysuite.api.sessions import use_ray_with_temporary_log
            from raysuite.cluster.node_pool import run_on_every_node

            with use_ray_with_temporary_log(cluster, progress):
                progress.start_phase("Installing on the nodes")
                nodes = list(
                    run_on_every_node(partial(install_textflint, environment, textflint_settings))
                )
    return cast(SetupResult, install_record | {"home": str(environment.home), "nodes": nodes})
