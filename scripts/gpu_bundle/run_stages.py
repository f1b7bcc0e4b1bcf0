"""Run the GPU tests and benchmarks within a time limit, and write one log. See docs/gpu-bundle.md.

Without a GPU, it runs a small version of each stage.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import psutil

from raysuite.devices import LOGICAL_GPUS_VARIABLE

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
PROJECT_DIRECTORY = SCRIPT_DIRECTORY.parents[1]
END_TO_END_TESTS = Path("tests/training/test_on_gpu.py")
STAGE_NAMES = ("parity", "whole-runs", "utilization", "speed")
GPU_TIMEOUT_SECONDS = 450  # unpacking takes the rest of 8 minutes
STEP_TIMEOUT_SECONDS = 150
CPU_TIMEOUT_FACTOR = 8
INTERRUPT_GRACE_SECONDS = 5
# speed.py needs this time for its imports and its summary, which its --timeout does not cover.
SPEED_MARGIN_SECONDS = 25
REMAINING_SECONDS_PLACEHOLDER = "{remaining_seconds}"
DESCRIBE_MACHINE_SCRIPT = """
import os, sys, torch, transformers
from importlib.metadata import version
print("Python", sys.version.split()[0], "on", os.cpu_count(), "cores")
for name in "raysuite torch transformers ray deepspeed pyarrow pandas numpy".split():
    print(name, version(name))
print("GPU:", torch.cuda.get_device_name() if torch.cuda.is_available() else None)
"""


@dataclass(frozen=True)
class Step:
    """One Python command of a stage, which runs in a child process."""

    stage: str
    name: str
    arguments: list[str]  # the arguments of the Python interpreter
    timeout_seconds: float = STEP_TIMEOUT_SECONDS
    is_timed: bool = False  # a timed step runs alone
    environment: dict[str, str] = field(default_factory=dict)


class Log:
    """A thread-safe writer to both the log file and standard output."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._lock = file, threading.Lock()

    def write(self, text: str) -> None:
        with self._lock:
            for stream in (self._file, sys.stdout):
                print(text, file=stream, flush=True)


def find_parity_files() -> list[str]:
    """Return the test files that may use the `needs_gpu` mark, so that pytest imports no others."""
    paths = sorted(PROJECT_DIRECTORY.glob("tests/**/test_*.py"))
    paths = [p.relative_to(PROJECT_DIRECTORY) for p in paths if "tests.devices" in p.read_text()]
    return [str(path) for path in paths if path != END_TO_END_TESTS]


def list_steps(has_gpu: bool, timeout_factor: float, work_directory: Path) -> list[Step]:
    """Return the steps of all stages. Without a GPU, they use smaller workloads."""

    def build_pytest_arguments(name: str, worker_count: int) -> list[str]:
        # With --verbose, the results so far are in the log even after a timeout.
        options = ["--verbose", "--tb=short", "--durations=5", "-p", "no:cacheprovider"]
        options += ["-p", "xdist.plugin", "-p", "pytest_timeout", f"--numprocesses={worker_count}"]
        # On a GPU, a hung test prints its stack before the stage's timeout. 0 is no timeout.
        test_timeout = timeout_factor * STEP_TIMEOUT_SECONDS - 15 if has_gpu else 0
        options.append(f"--timeout={test_timeout:.0f}")
        return ["-m", "pytest", *options, f"--basetemp={work_directory / name}"]

    # The machine's other pytest plugins would import their libraries in every worker.
    test_environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    plugin_path = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{SCRIPT_DIRECTORY}"}
    parity_arguments = build_pytest_arguments("parity", 6 if has_gpu else 1)
    parity_arguments += ["--dist=worksteal", "-p", "select_gpu_tests", *find_parity_files()]
    end_to_end_arguments = [
        *build_pytest_arguments("whole-runs", 5 if has_gpu else 1),
        str(END_TO_END_TESTS),
    ]
    utilization_arguments = [
        "benchmarks/gpu_utilization.py",
        f"--directory={work_directory / 'audit'}",
    ]
    speed_arguments = ["benchmarks/speed.py", f"--timeout={REMAINING_SECONDS_PLACEHOLDER}"]
    end_to_end_environment = test_environment
    if not has_gpu:
        end_to_end_arguments += ["-k", "zero_2 or iega"]
        end_to_end_environment = test_environment | {LOGICAL_GPUS_VARIABLE: "1"}
        # A corpus this small goes through Ray only if a cluster setting is given.
        utilization_arguments += ["--tokens=10000", "cluster.workers=1", "audit.edits=20"]
        speed_arguments += ["--only", "iega-10"]
    return [
        Step("parity", "parity", parity_arguments, environment=test_environment | plugin_path),
        Step("whole-runs", "whole-runs", end_to_end_arguments, environment=end_to_end_environment),
        Step("utilization", "utilization-inputs", [*utilization_arguments, "--prepare-only"]),
        Step("utilization", "utilization", utilization_arguments, is_timed=True),
        Step("speed", "speed", speed_arguments, timeout_seconds=math.inf, is_timed=True),
    ]


def stop_process_tree(process: subprocess.Popen) -> None:
    """Interrupt `process`, so that pytest prints its failures, then kill it and its descendants."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(INTERRUPT_GRACE_SECONDS)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.kill()
    process.wait()


def run_step(step: Step, timeout_seconds: float, log: Log) -> tuple[str, float]:
    """Run `step`, log its output when it ends, and return its status and duration in seconds."""
    if timeout_seconds <= 0:
        return "not run: --timeout expired", 0.0
    remaining_seconds = f"{max(timeout_seconds - SPEED_MARGIN_SECONDS, 1):.0f}"
    arguments = [
        argument.replace(REMAINING_SECONDS_PLACEHOLDER, remaining_seconds)
        for argument in step.arguments
    ]
    start_time = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=PROJECT_DIRECTORY,
            env=os.environ | step.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            exit_code = process.wait(timeout_seconds)
            status = f"failed with exit code {exit_code}" if exit_code else "passed"
        except subprocess.TimeoutExpired:
            stop_process_tree(process)
            status = "timed out"
        seconds = time.monotonic() - start_time
        output.seek(0)
        heading = f"\n##### {step.name}: {status} after {seconds:.0f} s"
        log.write(f"{heading}\n$ python {' '.join(arguments)}\n{output.read()}")
    return status, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log_path", type=Path)
    parser.add_argument("--stages", nargs="+", choices=STAGE_NAMES, default=STAGE_NAMES)
    parser.add_argument("--timeout", type=float, help="seconds for all stages together")
    arguments = parser.parse_args()
    start_time = time.monotonic()
    arguments.log_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        arguments.log_path.open("w") as file,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work_directory,
    ):
        log = Log(file)
        description = subprocess.run(
            [sys.executable, "-c", DESCRIBE_MACHINE_SCRIPT],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        log.write(description.stdout)
        if description.returncode:
            sys.exit("The machine lacks a package that machine-requirements.txt lists.")
        has_gpu = "GPU: None" not in description.stdout
        if not has_gpu:
            log.write("torch finds no GPU, so this is a rehearsal with small stages.")
            # Spinning OpenMP threads slow torch down severely when other processes share the cores.
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        default_timeout = GPU_TIMEOUT_SECONDS * (1 if has_gpu else CPU_TIMEOUT_FACTOR)
        total_timeout = arguments.timeout or default_timeout
        deadline = start_time + total_timeout
        timeout_factor = max(total_timeout / GPU_TIMEOUT_SECONDS, 1)

        def run_before_deadline(step: Step) -> tuple[str, float]:
            timeout = min(timeout_factor * step.timeout_seconds, deadline - time.monotonic())
            return run_step(step, timeout, log)

        steps = list_steps(has_gpu, timeout_factor, Path(work_directory))
        steps = [step for step in steps if step.stage in arguments.stages]
        with ThreadPoolExecutor(len(steps) if has_gpu else 1) as executor:
            results = list(executor.map(run_before_deadline, [s for s in steps if not s.is_timed]))
        results += [run_before_deadline(step) for step in steps if step.is_timed]

        log.write(f"\n##### Summary after {time.monotonic() - start_time:.0f} s")
        for step, (status, seconds) in zip(steps, results, strict=True):
            log.write(f"{step.name}: {status} ({seconds:.0f} s)")
    sys.exit(int(any(status != "passed" for status, _ in results)))


if __name__ == "__main__":
    main()
