"""Variant generation on Ray Data actors that run in the TextFlint environment."""

import math
import shlex
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import ray.data

from raysuite.cluster.node_pool import run_on_every_node
from raysuite.cluster.ray_data import NO_RESTARTS, deserialize_blocks, read_streams, serialize_block
from raysuite.cluster.ray_runtime import is_embedded
from raysuite.cluster.resources import WorkerGroupSpec, plan_cpu_worker_count
from raysuite.cluster.retry import RetryPolicy, wait_for_single_worker_capacity
from raysuite.config.schema import ClusterSettings
from raysuite.errors import UserError
from raysuite.perturbation.textflint_actor import TextFlintActor
from raysuite.perturbation.textflint_environment import TextFlintEnvironment
from raysuite.perturbation.types import SourceRow
from raysuite.perturbation.validation import PerturbationContext
from raysuite.progress import Progress

_BLOCK_CHARACTERS = 10_000


def generate_variants(
    test_names: list[str],
    sources: list[SourceRow],
    context: PerturbationContext,
    environment: TextFlintEnvironment,
    cluster: ClusterSettings,
    progress: Progress,
) -> dict[str, list[dict[str, Any]]]:
    """Run the TextFlint tests on Ray, and return one result per source row, by test name.

    A result has the fields of a `Variant`, or the slice features for `SLICE_FEATURES_TEST`.
    """
    rows_per_block = max(
        _BLOCK_CHARACTERS * len(sources) // sum(len(source.text) for source in sources), 1
    )
    block_refs = [
        ray.put(sources[start : start + rows_per_block])
        for start in range(0, len(sources), rows_per_block)
    ]
    results: dict[str, list[dict[str, Any]]] = {test_name: [] for test_name in test_names}

    def perturb_remaining_blocks() -> Iterator[Any]:
        """Yield the results of the unfinished blocks. Each retry calls this function again."""
        if remaining_refs := block_refs[math.ceil(len(results[test_names[0]]) / rows_per_block) :]:
            worker_count = plan_cpu_worker_count(cluster, len(remaining_refs), progress.log_info)
            _require_environment_on_all_nodes(environment)  # including nodes that were just added
            wait_for_single_worker_capacity(
                WorkerGroupSpec(worker_count, 1, use_gpu=False), progress.log_info
            )
            progress.start_phase(
                f"Perturbing on {worker_count} CPU worker{'s' * (worker_count > 1)}"
            )
            yield from _perturb_blocks(
                remaining_refs, test_names, context, environment, worker_count
            )

    retry_policy = RetryPolicy(cluster.retries, progress.log_info)
    for block_results in retry_policy.iterate(perturb_remaining_blocks):
        for test_name in test_names:
            results[test_name] += block_results[test_name]
        completed_row_count = len(results[test_names[0]])
        progress.report_progress(
            completed_row_count / len(sources), f"{completed_row_count:,} of {len(sources):,} rows"
        )
    return results


def _perturb_blocks(
    block_refs: list[Any],
    test_names: list[str],
    context: PerturbationContext,
    environment: TextFlintEnvironment,
    worker_count: int,
) -> Iterator[Any]:
    """Yield the results of each block from a pool of `worker_count` `TextFlintActor` actors."""

    def iter_serialized_blocks() -> Iterator[pa.Table]:
        return (serialize_block(ray.get(block_ref)) for block_ref in block_refs)

    dataset = read_streams([iter_serialized_blocks], 1, worker_count).map_batches(
        TextFlintActor,
        fn_constructor_args=(test_names, context),
        batch_format="pyarrow",
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=worker_count, max_tasks_in_flight_per_actor=2),
        num_cpus=1,
        runtime_env={
            "py_executable": shlex.quote(str(environment.python_executable)),
            "env_vars": environment.get_environment_variables(),
        },
        **NO_RESTARTS,
    )
    for serialized_block in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
        yield from deserialize_blocks(serialized_block)


def _require_environment_on_all_nodes(environment: TextFlintEnvironment) -> None:
    """Raise `UserError` unless every node has the same TextFlint installation as the driver.

    Ray would restart an actor indefinitely if its interpreter were missing.
    """
    if is_embedded():
        return
    node_fingerprints = run_on_every_node(
        lambda: environment.find_missing_component() is None and environment.compute_fingerprint()
    )
    for node, fingerprint in node_fingerprints.items():
        if fingerprint != environment.compute_fingerprint():
            raise UserError(
                f"TextFlint is set up differently on the node {node}. Delete {environment.home} "
                "everywhere, and run `raysuite setup` with textflint.spacy and textflint.wordnet."
                if fingerprint
                else f"TextFlint is not set up on the node {node}. Run `raysuite setup` with the "
                "same cluster.address."
            )
