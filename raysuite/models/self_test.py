"""The self-test that a fast kernel must pass before it is used by default.

The comparisons run in a child process (`raysuite.training.kernel_probe`), because a kernel that
crashes or a graph capture that fails can leave a CUDA context unusable.
"""

import json
import logging
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from raysuite.config.schema import SpeedSettings
from raysuite.devices import query_driver
from raysuite.models.kernels import FAST_KERNELS, Kernels
from raysuite.storage.cache import DiskCache, get_user_cache_directory
from raysuite.storage.fingerprints import hash_files, hash_repr

PROBE_MODULE = "raysuite.training.kernel_probe"
# The prefixes of the lines with which the child process reports to the parent.
TESTING_PREFIX = "raysuite self-test: testing "
MISMATCH_PREFIX = "raysuite self-test: mismatch: "
# Per child process. One timeout per kernel stays within the 30 minutes that the other ranks wait.
_TIMEOUT_SECONDS = 300
# Long enough for the node's other workers to reuse a failure that may not recur.
_TRANSIENT_FAILURE_SECONDS = 600
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "ALLOC_FAILED")
_MAX_CACHE_BYTES = 10e6
# The setting that, when true, enables a kernel without the self-test.
_FORCING_SETTINGS = {
    "flash_attention": "flash_attention",
    "compiled": "compile",
    "cuda_graphs": "cuda_graphs",
    "optimizer_in_graph": "cuda_graphs",
}
# These keys do not affect the architecture, and would only cause cache misses.
_UNRELATED_CONFIG_KEYS = ("_name_or_path", "architectures", "dtype", "id2label", "label2id")
_LOGGER = logging.getLogger(__name__)


@dataclass(frozen=True)
class ObjectiveSpec:
    """The head and loss that the self-test runs on top of the encoder."""

    head: str | None = None  # a value of `model.head`, or None to test with a linear layer
    use_first_token_only: bool = False  # whether that layer reads only the first token's state
    second_order_settings: dict[str, str] = field(default_factory=dict)  # by dotted key


@dataclass(frozen=True)
class ProbeSpec:
    """The input of the self-test's child process, apart from the device."""

    encoder_config: dict[str, Any]
    precision: str
    uses_autocast: bool  # if False, the weights themselves are cast to `precision`
    objective: ObjectiveSpec
    enabled: list[str]  # kernels that are enabled from the start
    tested: list[str]  # kernels to enable and test one after the other


def find_kernel_failures(
    kernels: Kernels,
    settings: SpeedSettings,
    config: Any,
    device: torch.device,
    precision: str,
    objective: ObjectiveSpec | None = None,
) -> dict[str, str]:
    """Self-test the enabled `kernels` that `settings` do not force. Map failed ones to causes."""
    planned_kernels = [name for name in FAST_KERNELS if getattr(kernels, name)]
    forced_kernels = [
        name for name in planned_kernels if getattr(settings, _FORCING_SETTINGS.get(name, ""), None)
    ]
    if not (tested_kernels := [name for name in planned_kernels if name not in forced_kernels]):
        return {}
    architecture = {
        key: value
        for key, value in json.loads(config.to_json_string(use_diff=False)).items()
        if key not in _UNRELATED_CONFIG_KEYS and "dropout" not in key
    }
    spec = ProbeSpec(
        architecture,
        precision,
        bool(kernels.autocast),
        objective or ObjectiveSpec(),
        forced_kernels,
        tested_kernels,
    )
    failures = _load_or_probe(spec, device)
    for name, cause in failures.items():
        _LOGGER.warning("raysuite: %s failed its self-test and is disabled: %s", name, cause)
    return failures


def _load_or_probe(spec: ProbeSpec, device: torch.device) -> dict[str, str]:
    """Return the kernel failures for `spec` from the disk cache, or run and cache the self-test."""
    directory = get_user_cache_directory() / "kernels"
    key = hash_repr((describe_platform(device), spec))
    cache = DiskCache(directory, _MAX_CACHE_BYTES)
    with ExitStack() as stack:
        with suppress(OSError):  # a cache that cannot be written costs only time
            cache.create_directory()
            stack.enter_context(FileLock(directory / f"{key}.lock"))  # one probe for each node
        entry = cache.get_json(key)
        if entry is None or (entry["expiry_time"] or math.inf) < time.time():
            failures, is_conclusive = _probe_kernels(spec, device)
            expiry_time = None if is_conclusive else time.time() + _TRANSIENT_FAILURE_SECONDS
            cache.store_json(key, entry := {"failures": failures, "expiry_time": expiry_time})
    return entry["failures"]


def describe_platform(device: torch.device) -> dict[str, Any]:
    """Return the GPU model, library versions and source hash that key a cached self-test result."""
    package_directory = Path(__file__).parents[1]
    source_paths = [
        path for name in ("models", "training") for path in (package_directory / name).rglob("*.py")
    ]
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "driver": query_driver()[0],
        "torch": str(torch.__version__),
        "transformers": metadata.version("transformers"),
        "source": hash_files(source_paths),
    }


def _probe_kernels(spec: ProbeSpec, device: torch.device) -> tuple[dict[str, str], bool]:
    """Test `spec.tested`, and return the cause of each failure and whether the result is final.

    After a failure, a new child process tests the remaining kernels. The result is not final after
    a timeout, an out-of-memory error or a failure to start.
    """
    failures, is_conclusive = dict[str, str](), True
    while spec.tested:
        try:
            child = _run_probe(spec, device)
        except subprocess.TimeoutExpired as error:
            output, is_conclusive = (error.stdout or b"").decode(errors="replace"), False
            cause = f"the self-test did not finish within {_TIMEOUT_SECONDS} s"
        else:
            if child.returncode == 0:
                break
            output, cause = child.stdout, _describe_failure(child)
            # Another process may have held the GPU's or the host's memory.
            is_out_of_memory = any(message in child.stderr for message in _OUT_OF_MEMORY_MESSAGES)
            is_conclusive &= not is_out_of_memory and child.returncode != -signal.SIGKILL
        if not (started_kernels := _find_prefixed_lines(output, TESTING_PREFIX)):
            cause = f"the self-test could not start: {cause}"
            return failures | dict.fromkeys(spec.tested, cause), False
        *passed_kernels, failed_kernel = started_kernels
        failures[failed_kernel] = cause
        remaining_kernels = (
            spec.tested[len(started_kernels) :] if failed_kernel != "cuda_graphs" else []
        )
        spec = replace(spec, enabled=spec.enabled + passed_kernels, tested=remaining_kernels)
    return failures, is_conclusive


def _run_probe(spec: ProbeSpec, device: torch.device) -> subprocess.CompletedProcess[str]:
    """Run the self-test of `spec` in a child process, and capture its output."""
    return subprocess.run(
        [sys.executable, "-P", "-m", PROBE_MODULE, str(device)],
        input=json.dumps(asdict(spec)),
        # Ray puts a submitted job's raysuite on `sys.path`, which a child does not inherit.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_TIMEOUT_SECONDS,
    )


def _describe_failure(child: subprocess.CompletedProcess[str]) -> str:
    """Return a one-line cause of a failed child process: a mismatch, signal, error or exit code."""
    if mismatches := _find_prefixed_lines(child.stdout, MISMATCH_PREFIX):
        return mismatches[0]
    if child.returncode < 0:
        return f"the process was killed by signal {-child.returncode}"
    # CUDA errors end with advice on debugging, so the last line is seldom the cause.
    errors = [line for line in child.stderr.splitlines() if "Error" in line.partition(":")[0]]
    return errors[-1].strip()[:300] if errors else f"exit code {child.returncode}"


def _find_prefixed_lines(output: str, prefix: str) -> list[str]:
    """Return the lines of `output` that start with `prefix`, without the prefix."""
    return [line.removeprefix(prefix) for line in output.splitlines() if line.startswith(prefix)]
