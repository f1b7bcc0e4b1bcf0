"""Measure the peak memory and time that one row of 9.9 million characters adds to a command.

    python benchmarks/long_rows.py RUN [--cases prose,cjk] [--command audit] [key=value...]

Each case is a separate process that reads 200 short rows and the long one. The baseline has only
the short rows. For an aspect model, the aspect is at the end of each text. Use an idle machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from raysuite.data.synthetic import generate_reviews

LONG_ROW_CHARACTER_COUNT = 9_900_000
SHORT_ROW_COUNT = 200
TEXT_SUFFIX = " The zipper is awful."
# The long row is one pattern, repeated and followed by TEXT_SUFFIX.
PATTERNS = {
    "prose": "I bought this for my daughter, and she doesn't like the smell. ",
    "no_whitespace": "abcdefghij",
    "cjk": "这个产品非常好用我很喜欢",
    "html": "<p>I <b>bought</b> this &amp; <i>like</i> it.</p>",
    "leading_whitespace": " \n",
    "leading_tags": "<b></b>",
    "leading_breaks": "<br /> ",
    "leading_tags_and_spaces": "<b> </b>",
}


def write_corpus(path: Path, pattern: str | None, has_aspects: bool) -> None:
    texts = generate_reviews(SHORT_ROW_COUNT)["text"].to_pylist()
    texts = [text + TEXT_SUFFIX * has_aspects for text in texts]
    if pattern:
        escaped_length = len(json.dumps(pattern, ensure_ascii=False)) - 2  # the limit is per line
        repeat_count = (LONG_ROW_CHARACTER_COUNT - len(TEXT_SUFFIX)) // escaped_length
        texts.insert(0, pattern * repeat_count + TEXT_SUFFIX)
    aspect = {"aspect": "zipper"} if has_aspects else {}
    with path.open("w", encoding="utf-8") as file:
        for text in texts:
            print(json.dumps({"text": text} | aspect, ensure_ascii=False), file=file)


def measure_command(arguments: list[str | Path]) -> dict[str, float]:
    """Run a command, and return the peak RSS of its largest process and its wall and CPU time."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "raysuite", *arguments, "--quiet"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(status):
        raise subprocess.CalledProcessError(exit_code, command)
    return {
        "peak_mb": usage.ru_maxrss / 1024,
        "wall_seconds": time.perf_counter() - start_time,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--cases", default=",".join(PATTERNS))
    parser.add_argument("--command", default="audit", choices=["audit", "predict"])
    arguments = parser.parse_intermixed_args()
    model = json.loads((arguments.run / "model/raysuite.json").read_text())["model"]
    has_aspects = model["head"] not in ("aan", "san", "cnn")

    baseline = {}
    for case in ["baseline", *arguments.cases.split(",")]:
        with tempfile.TemporaryDirectory() as directory:
            corpus, output_directory = Path(directory, "corpus.jsonl"), Path(directory, "out")
            write_corpus(corpus, None if case == "baseline" else PATTERNS[case], has_aspects)
            inputs = [arguments.command, arguments.run, corpus, *arguments.settings]
            usage = measure_command([*inputs, "--out", output_directory])
            usage["output_mb"] = (
                sum(file.stat().st_size for file in output_directory.iterdir()) / 2**20
            )
        values = [f"{name} {value - baseline.get(name, 0):+.1f}" for name, value in usage.items()]
        print(f"{case:24}", *values, sep="  ", flush=True)
        baseline = baseline or usage


if __name__ == "__main__":
    main()
