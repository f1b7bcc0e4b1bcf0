"""Construction of a robustness suite from the cache, TextFlint and custom transforms."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from raysuite.config.schema import ClusterSettings
from raysuite.errors import JobError
from raysuite.perturbation.planning import RobustnessPlan, apply_custom_transform
from raysuite.perturbation.types import (
    ASPECT_TESTS,
    SLICE_FEATURES_TEST,
    TEXTFLINT_FAILURE_REASON,
    TRANSFORMATIONS,
    RobustnessSuite,
    RobustnessTest,
    Variant,
)
from raysuite.progress import Progress
from raysuite.storage.cache import DiskCache
from raysuite.storage.fingerprints import hash_files, hash_repr

_MIN_ATTEMPTED_ROWS = 5
_LENGTH_SLICE_FRACTION = 0.2  # the fraction that TextFlint uses for its length slices


@functools.cache
def compute_code_fingerprint() -> str:
    """Hash raysuite's source files for cache keys, since any change may alter cached results."""
    return hash_files(Path(__file__).parents[1].rglob("*.py"))


def build_suite(
    plan: RobustnessPlan,
    cache: DiskCache,
    cluster: ClusterSettings,
    ensure_ray: Callable[[], None],
    progress: Progress,
) -> RobustnessSuite:
    """Return the plan's suite with the variants of every selected test, and the slices.

    `ensure_ray` is called only if a TextFlint test is not in `cache`.
    """
    suite, selection = plan.suite, plan.selection
    custom_tests = {
        test_name: apply_custom_transform(test_name, function, suite.sources, plan.context)
        for test_name, function in selection.functions.items()
    }
    if not selection.textflint:
        return replace(suite, tests=suite.tests | custom_tests)
    cache_keys = _build_cache_keys(plan)
    results = {test_name: cache.get_json(key) for test_name, key in cache_keys.items()}
    if uncached_tests := [
        test_name for test_name, cached_result in results.items() if cached_result is None
    ]:
        ensure_ray()
        from raysuite.perturbation.generation import generate_variants

        results |= generate_variants(
            uncached_tests, suite.sources, plan.context, plan.environment, cluster, progress
        )
        for test_name in uncached_tests:
            _raise_if_all_rows_failed(test_name, results[test_name])
            cache.store_json(cache_keys[test_name], results[test_name])
    else:
        progress.log_info("Reusing the perturbations of an earlier run")
    textflint_tests = {
        test_name: RobustnessTest(
            TRANSFORMATIONS[test_name].description,
            [Variant(**variant_fields) for variant_fields in results[test_name]],
        )
        for test_name in selection.textflint
    }
    return replace(
        suite,
        tests=suite.tests | textflint_tests | custom_tests,
        slices=_build_slices(results[SLICE_FEATURES_TEST]),
    )


def _raise_if_all_rows_failed(test_name: str, results: list[dict[str, Any]]) -> None:
    """Raise `JobError` if TextFlint failed on every row of at least `_MIN_ATTEMPTED_ROWS`.

    Such a test would otherwise look like a test that found no errors.
    """
    attempted_results = [result for result in results if result.get("text") is not None]
    if len(attempted_results) >= _MIN_ATTEMPTED_ROWS and all(
        result["rejection_reason"] == TEXTFLINT_FAILURE_REASON for result in attempted_results
    ):
        raise JobError(
            f"TextFlint's {test_name} failed on every row: {attempted_results[0]['text']}"
        )


def _build_cache_keys(plan: RobustnessPlan) -> dict[str, str]:
    """Return the cache key of each TextFlint test and of the slice features, by test name.

    Only the keys of the aspect tests depend on the lexicon and the phrase sources.
    """
    context = plan.context
    tool_fingerprints = (compute_code_fingerprint(), plan.environment.compute_fingerprint())
    common_hash = hash_repr((tool_fingerprints, plan.suite.sources, context.seed))
    context_hash = hash_repr(context)
    return {
        test_name: hash_repr((test_name, common_hash, test_name in ASPECT_TESTS and context_hash))
        for test_name in (*plan.selection.textflint, SLICE_FEATURES_TEST)
    }


def _build_slices(slice_features: list[dict[str, Any]]) -> dict[str, list[int]]:
    """Return the source row indices of each nonempty length, negation and question slice."""
    indices_by_length = np.argsort(
        [features["length"] for features in slice_features], kind="stable"
    ).tolist()
    slice_row_count = int(_LENGTH_SLICE_FRACTION * len(indices_by_length))
    slices = {
        "shortest fifth": indices_by_length[:slice_row_count],
        "longest fifth": indices_by_length[len(indices_by_length) - slice_row_count :],
    }
    for name in ("negation", "question"):
        slices[f"with a {name} word"] = [
            source_index for source_index, features in enumerate(slice_features) if features[name]
        ]
    return {name: source_indices for name, source_indices in slices.items() if source_indices}
