"""Pack the project, its missing Python 3.12 packages and the scripts for an offline GPU machine.

    python scripts/gpu_bundle/pack.py OUTPUT_DIRECTORY

It needs git, tar, xz and a Python with pip. The packages are cached between builds.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
PROJECT_DIRECTORY = SCRIPT_DIRECTORY.parents[1]
MAX_BUNDLE_MIB = 64
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 32))]
EXCLUDED_PATHS = ["bin", "ray/jars", "ray/rllib", "ray/serve", "ray/llm", "ray/dashboard/client"]
# The dictionary spans Ray's three binaries, which share most of their code.
XZ_OPTIONS = "--threads=1 --x86 --lzma2=preset=4,dict=128MiB"


def build_package_archive() -> Path:
    """Return the cached archive of bundled-requirements.txt, and build it if it is missing."""
    requirements = SCRIPT_DIRECTORY / "bundled-requirements.txt"
    constraints = PROJECT_DIRECTORY / "requirements.lock"
    inputs = (requirements.read_text(), constraints.read_text(), PLATFORMS, EXCLUDED_PATHS)
    cache_key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    cache_root = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    archive = cache_root / "raysuite-gpu-bundle" / f"packages-{cache_key}.tar.xz"
    if archive.exists():
        return archive
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=archive.parent) as directory:
        target, temporary_path = Path(directory, "packages"), Path(directory, archive.name)
        pip_command = [sys.executable, "-m", "pip", "install"]
        pip_command += ["--quiet", "--no-deps", "--no-compile"]
        pip_command += ["--python-version=3.12", *(f"--platform={name}" for name in PLATFORMS)]
        pip_command += ["--target", target]
        pip_command += ["--requirement", requirements, "--constraint", constraints]
        subprocess.run(pip_command, check=True)
        tar_command = ["tar", "-cJf", temporary_path, "-C", target, "--sort=name"]
        tar_command += [*(f"--exclude=./{path}" for path in EXCLUDED_PATHS), "."]
        subprocess.run(tar_command, check=True, env=os.environ | {"XZ_OPT": XZ_OPTIONS})
        temporary_path.replace(archive)
    return archive


def write_project_archive(archive: Path) -> None:
    """Pack the working tree, including uncommitted changes and without ignored files."""
    git_command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    paths = subprocess.check_output(git_command, cwd=PROJECT_DIRECTORY, text=True).split("\0")
    existing_paths = "\0".join(path for path in paths if (PROJECT_DIRECTORY / path).is_file())
    tar_command = ["tar", "-czf", archive, "-C", PROJECT_DIRECTORY, "--null", "--files-from=-"]
    subprocess.run(tar_command, input=existing_paths, text=True, check=True)


def format_metadata() -> str:
    """Return the package metadata that `importlib.metadata` reads. pip would refuse Python 3.12."""
    project = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())["project"]
    lines = ["Metadata-Version: 2.1", f"Name: {project['name']}", f"Version: {project['version']}"]
    lines += [f"Requires-Dist: {requirement}" for requirement in project["dependencies"]]
    return "\n".join(lines) + "\n"


def main() -> None:
    """Write the bundle to the directory in `sys.argv`, and fail if it exceeds the size limit."""
    (output_directory,) = map(Path, sys.argv[1:])
    output_directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(build_package_archive(), output_directory / "packages.tar.xz")
    write_project_archive(output_directory.resolve() / "project.tar.gz")
    (output_directory / "METADATA").write_text(format_metadata())
    for name in ("activate.sh", "run.sh"):
        shutil.copy(SCRIPT_DIRECTORY / name, output_directory)
    size_mib = sum(path.stat().st_size for path in output_directory.iterdir()) / 2**20
    if size_mib >= MAX_BUNDLE_MIB:
        sys.exit(f"{output_directory} has {size_mib:.1f} MiB. The limit is {MAX_BUNDLE_MIB} MiB.")
    print(f"{output_directory}: {size_mib:.1f} MiB")


if __name__ == "__main__":
    main()
