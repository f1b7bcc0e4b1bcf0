"""Running the installed `raysuite` command in a subprocess."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXECUTABLE_PATH = str(Path(sys.executable).with_name("raysuite"))
# The tests run more processes than there are cores. By default, OpenMP threads spin while they
# wait, and Ray lowers its workers' priority, so that any other test would starve them.
CPU_SHARING_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE", "RAY_worker_niceness": "0"}


def extend_python_path(directory):
    """Return `PYTHONPATH` with `directory` first. `conftest.py` has added this checkout to it."""
    return f"{directory}{os.pathsep}{os.environ['PYTHONPATH']}"


def run_command(*arguments, **options):
    return subprocess.run(
        [EXECUTABLE_PATH, *map(str, arguments)], capture_output=True, text=True, **options
    )


def run_json_command(*arguments, **options):
    """Run the command with `--json`, assert that it succeeds, and return the parsed output."""
    result = run_command(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
