"""Compare raysuite with stock and tuned transformers, in non-padding tokens per second.

    python benchmarks/speed.py [key=value...] [--data DIRECTORY] [--only NAME...] [--timeout S]

It runs on the GPU with encoders of BERT-base's size, or else on the CPU with MiniLM-L6's. Each
implementation runs in a separate process. It needs DeepSpeed, but no Ray, download or data: texts
are generated, unless DIRECTORY holds docs/imdb and absa/lap14. Settings such as
`speed.cuda_graphs=false` apply to raysuite only; `model.encoder_dropout` (default 0 here) applies
to every implementation. Use an idle machine.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers
from speed_steps import raysuite_steps
from speed_steps.transformers_steps import BaselineConfig, create_transformers_step
from speed_steps.workloads import Workload, WorkloadSpec, build_workload

from raysuite.config.loader import split_paths_and_overrides

WORKLOAD_SPECS = {
    "bert-training": WorkloadSpec("reviews", "bert", 32, is_training=True),
    "longformer-training": WorkloadSpec("news", "longformer", 8, is_training=True),
    "longformer-audit": WorkloadSpec("news", "longformer", 16, is_training=False),
    "bert-audit": WorkloadSpec("reviews", "bert", 128, is_training=False),
    "iega-10": WorkloadSpec("aspects", "bert", 32, is_training=True, annotated_fraction=0.1),
    "iega-100": WorkloadSpec("aspects", "bert", 32, is_training=True, annotated_fraction=1.0),
}
PRIORITY_WORKLOADS = ("bert-training", "longformer-training", "iega-10")

# The workload name, the variant name, and the baseline configuration (None for raysuite).
Measurement = tuple[str, str, BaselineConfig | None]


def list_baseline_configs(spec: WorkloadSpec, device: str) -> dict[str, BaselineConfig | None]:
    """Return the configurations to measure for `spec`, by variant name. None means raysuite."""
    configs: dict[str, BaselineConfig | None] = {"raysuite": None}
    # A padded batch for Longformer would take more than 20 GB on a CPU.
    fits_in_memory = device == "cuda" or spec.encoder_type != "longformer"
    micro_batch_tokens = {"cpu": 2048 if spec.is_training else 1024, "cuda": 32_768}[device]
    use_micro_batches = not spec.annotated_fraction and (device == "cpu" or not spec.is_training)
    if fits_in_memory:
        configs["stock"] = BaselineConfig(use_huge_pages=False)
        if device == "cpu":
            configs["stock, huge pages"] = BaselineConfig()
        configs["tuned"] = BaselineConfig(use_bfloat16=True, is_tuned=True)
    if device == "cuda" and not spec.is_training:
        configs["padded bfloat16"] = BaselineConfig(use_bfloat16=True)
    if use_micro_batches:
        configs["tuned, small passes"] = BaselineConfig(True, True, micro_batch_tokens)
    if 0 < spec.annotated_fraction < 1:
        configs["tuned, annotated rows apart"] = BaselineConfig(
            True, True, should_split_annotated=True
        )
    if not spec.annotated_fraction:  # compiled code has no second derivative
        configs["tuned, compiled"] = BaselineConfig(
            True, True, micro_batch_tokens if use_micro_batches else None, True
        )
    return configs


def select_batches(workload: Workload, config: BaselineConfig | None) -> list:
    """Return representative batches of an epoch, or for scoring, the rows of the audit blocks."""
    use_gpu, is_slow = workload.device == "cuda", config is not None and not config.is_tuned
    if workload.spec.is_training:
        cpu_batch_count = 16 if workload.spec.annotated_fraction else 2 if is_slow else 6
        batch_count = (8 if is_slow else 24) if use_gpu else cpu_batch_count
        return workload.sample_batches(batch_count, group_by_length=not is_slow)
    blocks = raysuite_steps.select_audit_blocks(workload, 1 if is_slow else 3)
    if config is None:
        return blocks
    rows = workload.rows.take(np.concatenate([block.row_indices for block in blocks]))
    order = np.argsort(-rows.lengths) if config.is_tuned else np.arange(len(rows))
    batch_size = (
        len(rows) if config.micro_batch_tokens else workload.spec.batch_size if use_gpu else 32
    )
    return [
        rows.take(indices) for indices in np.split(order, range(batch_size, len(order), batch_size))
    ]


def measure_throughput(workload: Workload, config: BaselineConfig | None) -> dict[str, float]:
    """Warm up, then return tokens/s, FLOP/s, peak memory in bytes and the warm-up seconds."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    use_gpu, batches = workload.device == "cuda", select_batches(workload, config)
    # A GPU warms up on all batches; raysuite repeats them until each CUDA graph is captured.
    longest_batch = max(batches, key=lambda batch: batch.lengths.max())
    small_batches = [
        longest_batch.take(np.argsort(-longest_batch.lengths)[indices])
        for indices in ([0], [1, -1], [-2, -1])
    ]
    warm_up_batches = (1 if config else 3) * batches if use_gpu else small_batches

    def measure_seconds(timed_batches: list) -> float:
        start_time = time.perf_counter()
        for batch in timed_batches:
            step(batch)
        if use_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start_time

    if config:
        step = create_transformers_step(workload, config)
    else:
        step = (
            raysuite_steps.create_training_step(workload)
            if workload.spec.is_training
            else raysuite_steps.create_audit_step(workload, batches + small_batches)
        )
    warm_up_seconds = measure_seconds(warm_up_batches)
    seconds = statistics.median(measure_seconds(batches) for _ in range(3 if use_gpu else 1))
    peak_resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "throughput": sum(batch.lengths.sum() for batch in batches) / seconds,
        "flops": sum(map(workload.count_flops, batches)) / seconds,
        "memory": torch.cuda.max_memory_reserved() if use_gpu else peak_resident_bytes,
        "warm_up": warm_up_seconds,
    }


def measure_matmul_rate(device: str) -> float:
    """Return the peak FLOP/s of a large matrix multiplication on `device`."""
    size, dtype = (8192, torch.bfloat16) if device == "cuda" else (2048, torch.float32)
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(10):
        start_time = time.perf_counter()
        [matrix @ matrix for _ in range(4)][-1][0, 0].item()
        seconds.append((time.perf_counter() - start_time) / 4)
    return 2 * size**3 / min(seconds)


def run_in_subprocess(
    function, *arguments, use_huge_pages: bool = True, timeout: float | None = None
):
    """Return `function(*arguments)`, computed in a new process.

    Kill the process and raise `TimeoutError` after `timeout` seconds.
    """
    os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(use_huge_pages))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        pid = executor.submit(os.getpid).result()
        future = executor.submit(function, *arguments)
        if not wait([future], timeout).done:
            process = psutil.Process(pid)
            for descendant in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            raise TimeoutError
        return future.result()


def list_measurements(arguments: argparse.Namespace, device: str) -> list[Measurement]:
    """Return the selected measurements. With --timeout, they are sorted by priority."""
    measurements = [
        (name, variant, config)
        for name in arguments.only
        for variant, config in list_baseline_configs(WORKLOAD_SPECS[name], device).items()
        if not arguments.sides or variant in arguments.sides
    ]

    def get_priority(measurement: Measurement) -> tuple[bool, bool, bool]:
        name, _, config = measurement
        is_untuned = config is not None and not config.is_tuned
        is_compiled = config is not None and config.is_compiled
        return name not in PRIORITY_WORKLOADS, is_untuned, is_compiled

    return sorted(measurements, key=get_priority) if arguments.timeout else measurements


def print_summary(names: list[str], device: str, throughputs: dict[tuple[str, str], float]) -> None:
    """Print each workload's ratio to its fastest tuned variant, and list variants not measured."""
    print()
    for name in names:
        configs = list_baseline_configs(WORKLOAD_SPECS[name], device)
        tuned_variants = [
            variant for variant, config in configs.items() if config and config.is_tuned
        ]
        tuned_throughputs = {
            variant: throughputs[name, variant]
            for variant in tuned_variants
            if (name, variant) in throughputs
        }
        if not tuned_throughputs or (name, "raysuite") not in throughputs:
            print(f"{name}: no ratio to tuned transformers was measured.")
            continue
        fastest = max(tuned_throughputs, key=tuned_throughputs.get)
        ratio = throughputs[name, "raysuite"] / tuned_throughputs[fastest]
        line = f"{name}: {ratio:.2f}x of {fastest!r}."
        if missing := [variant for variant in tuned_variants if variant not in tuned_throughputs]:
            line += f" This is an upper bound, because {missing} was not measured."
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", nargs="+", choices=WORKLOAD_SPECS, default=list(WORKLOAD_SPECS))
    parser.add_argument(
        "--sides", nargs="+", help="the variants to measure, such as raysuite or stock"
    )
    parser.add_argument("--timeout", type=float, help="seconds for all measurements together")
    arguments = parser.parse_args()
    deadline = arguments.timeout and time.monotonic() + arguments.timeout
    transformers.logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    peak_flops = run_in_subprocess(measure_matmul_rate, device)
    print(f"Matrix products reach {peak_flops / 1e9:,.0f} GFLOP/s on this {device} device.\n")
    print("| workload | variant | tokens/s | raysuite's ratio | peak GB | % of peak | warm-up s |")
    print("|---" * 7 + "|")
    overrides, throughputs, has_failed = split_paths_and_overrides(arguments.settings)[1], {}, False
    with tempfile.TemporaryDirectory() as temporary_directory:

        @cache
        def get_workload(name: str) -> Workload:
            (directory := Path(temporary_directory, name)).mkdir()
            return build_workload(
                WORKLOAD_SPECS[name], device, arguments.data, directory, overrides
            )

        for name, variant, config in list_measurements(arguments, device):
            use_huge_pages = config.use_huge_pages if config else WORKLOAD_SPECS[name].is_training
            try:
                if deadline and time.monotonic() > deadline:
                    raise TimeoutError
                result = run_in_subprocess(
                    measure_throughput,
                    get_workload(name),
                    config,
                    use_huge_pages=use_huge_pages,
                    timeout=deadline and deadline - time.monotonic(),
                )
            except TimeoutError:
                print(f"| {name} | {variant} | not measured: --timeout expired |", flush=True)
                continue
            except Exception as error:  # such as out of memory, or a compiler error
                traceback.print_exc()
                print(f"| {name} | {variant} | failed: {repr(error)[:80]} |", flush=True)
                has_failed |= config is None
                continue
            throughputs[name, variant] = throughput = result["throughput"]
            raysuite_throughput = config and throughputs.get((name, "raysuite"))
            ratio = f"{raysuite_throughput / throughput:.2f}x" if raysuite_throughput else ""
            print(
                f"| {name} | {variant} | {result['throughput']:,.0f} | {ratio} "
                f"| {result['memory'] / 1e9:.1f} | {result['flops'] / peak_flops:.0%} "
                f"| {result['warm_up']:.1f} |",
                flush=True,
            )
    print_summary(arguments.only, device, throughputs)
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
