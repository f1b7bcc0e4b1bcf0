"""Measure the time to the first batch and the sustained throughput of a whole command.

    python benchmarks/command_throughput.py DIRECTORY [--model RUN] [--seconds N] [key=value...]

DIRECTORY holds train.parquet and dev.parquet. `raysuite train` runs on both, or with --model,
`raysuite audit` runs on train.parquet. The command is interrupted N seconds after its first batch,
unless it ends sooner. Throughput is tokens over wall time, so it includes all overhead; speed.py
measures the inner loops alone. Use an idle machine.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Runs the CLI, and prints each progress update as a JSON array with a timestamp.
INSTRUMENTED_PROGRAM = """
import json, os, time
from raysuite.cli.main import main
from raysuite.progress import Progress

stdout_descriptor = os.dup(1)
def print_update(self, completed_fraction, tokens_per_second, remaining_seconds):
    update = [time.time(), self._phase, completed_fraction, tokens_per_second, remaining_seconds]
    os.write(stdout_descriptor, (json.dumps(update, default=float) + "\\n").encode())
Progress.report_throughput = print_update
main()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--seconds", type=float, default=180)
    args = parser.parse_intermixed_args()
    train_path, dev_path = (args.directory / f"{name}.parquet" for name in ("train", "dev"))
    train_arguments = ["train", f"data.train={train_path}", f"data.dev={dev_path}"]
    arguments = ["audit", args.model, train_path] if args.model else train_arguments

    with tempfile.TemporaryDirectory() as temporary_directory:
        command = [sys.executable, "-c", INSTRUMENTED_PROGRAM, *arguments, *args.settings]
        launch_time, updates = time.time(), []
        with subprocess.Popen(
            [*command, "--out", f"{temporary_directory}/out"], stdout=subprocess.PIPE
        ) as process:
            for line in filter(lambda line: line.startswith(b"["), process.stdout):
                update = json.loads(line)
                timestamp, phase, completed_fraction, _, _ = update
                if updates and (phase != updates[0][1] or timestamp > updates[0][0] + args.seconds):
                    break
                if not updates or completed_fraction > updates[-1][2]:
                    updates.append(update)
            process.send_signal(signal.SIGINT)

    # remaining_seconds extrapolates the elapsed time linearly. Invert that to get the start time.
    first_update_time, _, completed_fraction, _, remaining_seconds = updates[0]
    elapsed_seconds = remaining_seconds * completed_fraction / (1 - completed_fraction)
    start_time = first_update_time - elapsed_seconds
    last_update_time, _, completed_fraction, tokens_per_second, remaining_seconds = updates[-1]
    results = {
        "seconds_to_first_batch": round(start_time - launch_time, 1),
        "measured_seconds": round(last_update_time - start_time),
        "completed_fraction": round(completed_fraction, 3),
        "tokens_per_second": round(tokens_per_second),
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
