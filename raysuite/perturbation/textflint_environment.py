"""The separate virtual environment for TextFlint: its layout and its installation.

TextFlint is GPL-licensed and pins libraries that raysuite cannot use, so only processes of this
environment import it. raysuite's site-packages come after the environment's own on `sys.path`, so
both use the same Ray.
"""

import importlib.util
import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from raysuite.config.command_settings import TextFlintSettings
from raysuite.errors import JobError, UserError
from raysuite.perturbation.types import TRANSFORMATIONS
from raysuite.storage.atomic import read_json, remove_path, write_atomically, write_json
from raysuite.storage.cache import get_user_cache_directory
from raysuite.storage.fingerprints import hash_files, hash_repr
from raysuite.storage.locks import LOCK_FILENAME

TEXTFLINT_DEPENDENCIES = (
    "nltk==3.6.3",
    "flashtext",
    "spacy>=3.8,<4",
    "pandas",
    "requests",
    "six",
    "tqdm",
)
TEXTFLINT_REQUIREMENT = "textflint==0.1.0"

_DEFAULT_SPACY_PIPELINE = "en_core_web_sm"
_SYSTEM_WORDNET_DIRECTORY = Path("/usr/share/wordnet")
_LEXICOGRAPHER_FILE_COUNT = 45
_PROBE_SCRIPT = (
    "from raysuite.perturbation.textflint_adapter import verify_and_report_versions; "
    "print(verify_and_report_versions())"
)


@dataclass(frozen=True)
class TextFlintEnvironment:
    """The paths of a TextFlint installation under the directory `home`."""

    home: Path

    @classmethod
    def from_settings(cls, settings: TextFlintSettings) -> "TextFlintEnvironment":
        """Return the environment at `textflint.home`, or a default specific to `sys.prefix`."""
        default_home = (
            get_user_cache_directory() / f"textflint-{hash_repr(os.path.realpath(sys.prefix))}"
        )
        return cls(Path(settings.home).expanduser().absolute() if settings.home else default_home)

    @property
    def python_executable(self) -> Path:
        return self.home / "env/bin/python"

    @property
    def resources_directory(self) -> Path:
        """TextFlint's cache directory. TextFlint fixes the spaCy and WordNet paths inside it."""
        return self.home / "resources"

    @property
    def spacy_directory(self) -> Path:
        return self.resources_directory / "SPACY_MODEL/en_core_web_lg/en_core_web_lg-3.0.0"

    @property
    def wordnet_directory(self) -> Path:
        return self.resources_directory / "NLTK_DATA/wordnet"

    @property
    def install_record_path(self) -> Path:
        """The file of versions and resource hashes. It is written last, to mark completion."""
        return self.home / "installed.json"

    def get_environment_variables(self) -> dict[str, str]:
        """Return the environment variables that every TextFlint process needs."""
        # TextFlint samples from sets of strings, whose order depends on the hash seed.
        return {"TR_CACHE_DIR": str(self.resources_directory), "PYTHONHASHSEED": "0"}

    def find_missing_component(self) -> str | None:
        """Return the display name of the first component that is not installed, or None."""
        required_paths = {
            "TextFlint": (self.python_executable, self.install_record_path),
            "TextFlint's spaCy pipeline": (self.spacy_directory / "config.cfg",),
            "TextFlint's WordNet": (
                self.wordnet_directory / "data.adj",
                self.wordnet_directory / "lexnames",
            ),
        }
        return next(
            (name for name, paths in required_paths.items() if not all(map(Path.exists, paths))),
            None,
        )

    def find_missing_file(self, test_name: str) -> str | None:
        """Return the first missing resource file that `test_name` requires, or None."""
        files = TRANSFORMATIONS[test_name].required_files
        return next(
            (name for name in files if not (self.resources_directory / name).exists()), None
        )

    def compute_fingerprint(self) -> str:
        """Hash the install record, which covers everything that determines TextFlint's output."""
        return hash_repr(read_json(self.install_record_path))


def install_textflint(
    environment: TextFlintEnvironment,
    settings: TextFlintSettings,
    log_info: Callable[[str], None] = print,
) -> dict[str, Any]:
    """Install and verify the missing parts of `environment`, and return its install record.

    An installed resource is replaced only if `settings` names a source directory for it.
    """
    spacy_source = settings.spacy and _find_directory_containing(
        settings.spacy, "config.cfg", "textflint.spacy"
    )
    wordnet_source = settings.wordnet and _find_directory_containing(
        settings.wordnet, "data.adj", "textflint.wordnet"
    )
    resource_directories = _find_resource_directories(settings.files) if settings.files else []
    home = environment.home
    if home.exists() and any(home.iterdir()) and not (home / LOCK_FILENAME).exists():
        raise UserError(f"{home} holds files that raysuite did not write. Change textflint.home.")
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / LOCK_FILENAME), tempfile.TemporaryDirectory() as temporary_directory:
        expected_build = {
            "requirements": [*TEXTFLINT_DEPENDENCIES, TEXTFLINT_REQUIREMENT],
            "beside": _list_site_packages(),
        }
        build_record_path = home / "env/built.json"
        is_built = (
            build_record_path.exists()
            and read_json(build_record_path) == expected_build
            and environment.python_executable.exists()
        )
        if is_built and not (
            environment.find_missing_component()
            or spacy_source
            or wordnet_source
            or resource_directories
        ):
            return read_json(environment.install_record_path)
        remove_path(environment.install_record_path)
        if not is_built:
            log_info("Installing TextFlint")
            _build_virtual_environment(environment)
            write_json(build_record_path, expected_build)
        new_directories = []
        if spacy_source or not (environment.spacy_directory / "config.cfg").exists():
            _copy_directory_atomically(
                spacy_source
                or _fetch_default_spacy_pipeline(environment, Path(temporary_directory)),
                environment.spacy_directory,
            )
            new_directories.append(environment.spacy_directory)
        if wordnet_source or not (environment.wordnet_directory / "data.adj").exists():
            _copy_directory_atomically(
                wordnet_source or _fetch_default_wordnet(environment, Path(temporary_directory)),
                environment.wordnet_directory,
            )
            new_directories.append(environment.wordnet_directory)
        _ensure_wordnet_lexnames(environment.wordnet_directory)
        for directory in resource_directories:
            shutil.copytree(
                directory, environment.resources_directory / directory.name, dirs_exist_ok=True
            )
        log_info("Verifying TextFlint")
        try:
            probe_output = _run_python(
                environment, ["-c", _PROBE_SCRIPT], "TextFlint does not work"
            )
        except JobError:
            for directory in new_directories:  # otherwise the next attempt would reuse them
                remove_path(directory)
            raise
        resource_files = (
            path
            for path in environment.resources_directory.rglob("*")
            if path.is_file() and path.suffix != ".lock"
        )
        versions = json.loads(probe_output.splitlines()[-1])
        record = versions | {"resources": hash_files(resource_files)}
        write_json(environment.install_record_path, record)
    return record


def _list_site_packages() -> list[str]:
    """Return the site-packages directories of the running interpreter."""
    user_site_packages = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [*user_site_packages, *site.getsitepackages()]


def _build_virtual_environment(environment: TextFlintEnvironment) -> None:
    """Create the venv, link it to raysuite's site-packages, and install TextFlint with pip."""
    venv_directory = environment.python_executable.parents[1]
    _run_python(
        environment,
        ["-m", "venv", "--clear", str(venv_directory)],
        "Cannot make a venv",
        sys.executable,
    )
    (site_packages,) = venv_directory.glob("lib/python*/site-packages")
    lines = (
        f"import site; site.addsitedir({site_directory!r})\n"
        for site_directory in _list_site_packages()
    )
    (site_packages / "raysuite.pth").write_text("".join(lines))
    pip_args = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    _run_python(environment, [*pip_args, *TEXTFLINT_DEPENDENCIES], "pip failed")
    # TextFlint's declared dependencies cannot be installed, and most are for unused tasks.
    _run_python(environment, [*pip_args, "--no-deps", TEXTFLINT_REQUIREMENT], "pip failed")


def _fetch_default_spacy_pipeline(environment: TextFlintEnvironment, directory: Path) -> Path:
    """Return the default spaCy pipeline's path, downloading it to `directory` if not installed."""
    if (module_spec := importlib.util.find_spec(_DEFAULT_SPACY_PIPELINE)) and module_spec.origin:
        directory = Path(module_spec.origin).parent
    else:
        download_args = [
            "-m",
            "spacy",
            "download",
            _DEFAULT_SPACY_PIPELINE,
            "--no-deps",
            "--target",
            str(directory),
        ]
        _run_python(
            environment,
            download_args,
            "Cannot download a pipeline; name one with textflint.spacy=DIR",
        )
    return _find_directory_containing(str(directory), "config.cfg", "textflint.spacy")


def _fetch_default_wordnet(environment: TextFlintEnvironment, download_directory: Path) -> Path:
    """Return the system's WordNet directory, or download WordNet and return its directory."""
    if (_SYSTEM_WORDNET_DIRECTORY / "data.adj").exists():
        return _SYSTEM_WORDNET_DIRECTORY
    download_script = (
        f"import nltk; nltk.download('wordnet', {str(download_directory)!r}, raise_on_error=True)"
    )
    _run_python(
        environment,
        ["-c", download_script],
        "Cannot download WordNet; name it with textflint.wordnet=DIR",
    )
    with zipfile.ZipFile(download_directory / "corpora/wordnet.zip") as archive:
        archive.extractall(download_directory / "unpacked")
    return _find_directory_containing(
        str(download_directory / "unpacked"), "data.adj", "textflint.wordnet"
    )


def _ensure_wordnet_lexnames(directory: Path) -> None:
    """Write a placeholder `lexnames` file if the WordNet in `directory` has none.

    Debian omits this file and NLTK requires it. TextFlint never reads the names in it.
    """
    if not (directory / "lexnames").exists():
        lines = (
            f"{file_index:02}\tfile.{file_index}\t0\n"
            for file_index in range(_LEXICOGRAPHER_FILE_COUNT)
        )
        (directory / "lexnames").write_text("".join(lines))


def _find_directory_containing(path: str, file_name: str, setting_key: str) -> Path:
    """Return the directory that contains `file_name`: `path`, or one up to two levels below.

    `setting_key` is the setting that the error message names.
    """
    directory = Path(path).expanduser().absolute()
    for depth in range(3):
        for matching_file in sorted(directory.glob("*/" * depth + file_name)):
            return matching_file.parent
    raise UserError(
        f"{setting_key}={path} contains no {file_name}. Name the unpacked directory that does."
    )


def _find_resource_directories(path: str) -> list[Path]:
    """Return the UT_DATA and SA_DATA subdirectories of `path`, or raise if neither exists."""
    directory = Path(path).expanduser()
    if resource_directories := [
        directory / name for name in ("UT_DATA", "SA_DATA") if (directory / name).is_dir()
    ]:
        return resource_directories
    raise UserError(f"textflint.files={path} contains no UT_DATA or SA_DATA directory.")


def _copy_directory_atomically(source: Path, target: Path) -> None:
    with write_atomically(target) as temporary_path:
        shutil.copytree(source, temporary_path)


def _run_python(
    environment: TextFlintEnvironment,
    args: list[str],
    error_message: str,
    python_executable: str = "",
) -> str:
    """Run Python with `args`, by default the environment's interpreter, and return its stdout.

    A nonzero exit code raises `JobError` with `error_message` and the last line of output.
    """
    process = subprocess.run(
        [python_executable or environment.python_executable, *args],
        capture_output=True,
        text=True,
        env=os.environ | environment.get_environment_variables(),
        stdin=subprocess.DEVNULL,
    )
    if process.returncode:
        last_lines = (process.stderr or process.stdout).strip().splitlines()[-1:]
        raise JobError(f"{error_message}. {''.join(last_lines)[:500]}")
    return process.stdout
