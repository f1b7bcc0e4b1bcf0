"""A model's predictions for the source rows and variants of a robustness suite."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raysuite.config.command_settings import RobustnessSettings
from raysuite.config.resolved import InferenceSettings
from raysuite.data.schema import SPAN_COLUMNS
from raysuite.data.tokenization import estimate_max_characters, estimate_token_count
from raysuite.inference.execution import select_executor
from raysuite.inference.executor import ScoringWorkload
from raysuite.inference.part_tasks import compute_block_characters
from raysuite.models.saved_model import SavedModel
from raysuite.perturbation.planning import hash_to_unit_interval
from raysuite.perturbation.suite_builder import compute_code_fingerprint
from raysuite.perturbation.types import RobustnessSuite
from raysuite.progress import Progress
from raysuite.scoring.interface import ScoringRequest
from raysuite.scoring.pairs import score_pairs
from raysuite.storage.cache import DiskCache
from raysuite.storage.filesystem import list_children
from raysuite.storage.fingerprints import hash_files, hash_repr

_MAX_FAILURE_EXAMPLES = 3  # per test
# Only the first blocks supply failure examples, because each example needs a heat map.
_MAX_FAILURE_EXAMPLE_BLOCKS = 24
_SCORING_BLOCK_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", "test", "text", "label", "reason"), pa.string()),
        "source": pa.int64(),
        **dict.fromkeys(("is_compared", "may_be_shown"), pa.bool_()),
        # The source's parse is omitted, so that R-GAT parses source and variant with one parser.
        **{name: SPAN_COLUMNS.field(name).type for name in ("aspect", "opinions")},
    }
)


@dataclass(frozen=True)
class SuitePredictions:
    """One model's predicted labels for the source rows and accepted variants of a suite."""

    source_predictions: list[str]  # one per source row
    variant_predictions: dict[str, list[str]]  # by test, one per accepted variant
    # The overlap of the top words of source and variant, by test. None if it was not measured.
    overlaps: dict[str, list[float | None]]
    failures: list[dict[str, Any]]


def predict_suite(
    suite: RobustnessSuite,
    model: SavedModel,
    settings: InferenceSettings,
    robustness_settings: RobustnessSettings,
    cache: DiskCache,
    ensure_ray: Callable[[], None],
    progress: Progress,
) -> SuitePredictions:
    """Return the predictions of `model` for `suite`, from `cache` or by scoring.

    `ensure_ray` is called only if the rows are scored on Ray.
    """
    row_groups = list(_group_variants(suite, robustness_settings))
    scoring_settings = (
        settings.model,
        settings.audit,
        settings.score,
        settings.speed,
        settings.data.parser,
    )
    model_hash = hash_files(path for path in list_children(model.directory) if path.is_file())
    cache_key = hash_repr(
        (
            compute_code_fingerprint(),
            model_hash,
            scoring_settings,
            settings.cluster.device,
            list(suite.tests),
            row_groups,
        )
    )
    if cached_fields := cache.get_json(cache_key):
        progress.log_info("Reusing this model's scores of an earlier run")
        return SuitePredictions(**cached_fields)

    rows = [row for row_group in row_groups for row in row_group]
    max_text_length = estimate_max_characters(model.settings)
    character_count = sum(min(len(row["text"]), max_text_length) for row in rows)
    executor = select_executor(model, character_count, settings, progress)
    if executor.uses_ray:
        ensure_ray()
    characters_per_block = compute_block_characters(character_count, executor.uses_gpu_workers())
    blocks, scored_block_count = list(_build_scoring_blocks(row_groups, characters_per_block)), 0

    workload = ScoringWorkload(
        score_pairs,
        ScoringRequest(settings.audit),
        lambda: blocks[scored_block_count:],  # A retry repeats no finished block.
        estimate_token_count(character_count, len(rows), model.settings),
    )
    results: dict[str, list[Any]] = {"predictions": [], "overlaps": [], "failures": []}
    for block in executor.score_items(workload):
        scored_block_count += 1
        for name, values in block.items():
            results[name] += values
        completed_row_count = len(results["predictions"])
        progress.report_progress(
            completed_row_count / len(rows), f"{completed_row_count:,} of {len(rows):,} texts"
        )

    def select_test_results(result_key: str, test_name: str | None) -> list[Any]:
        """Return the `result_key` values of one test's variants, or of the sources for None."""
        return [
            value
            for value, row in zip(results[result_key], rows, strict=True)
            if row["test"] == test_name
        ]

    failures_by_test = [
        [failure for failure in results["failures"] if failure["test"] == test_name]
        for test_name in suite.tests
    ]
    predictions = SuitePredictions(
        source_predictions=select_test_results("predictions", None),
        variant_predictions={
            test_name: select_test_results("predictions", test_name) for test_name in suite.tests
        },
        overlaps={
            test_name: select_test_results("overlaps", test_name) for test_name in suite.tests
        },
        failures=[
            failure
            for test_failures in failures_by_test
            for failure in test_failures[:_MAX_FAILURE_EXAMPLES]
        ],
    )
    cache.store_json(cache_key, vars(predictions))
    return predictions


def _group_variants(
    suite: RobustnessSuite, settings: RobustnessSettings
) -> Iterator[list[dict[str, Any]]]:
    """Yield one list of scoring rows per source: the source, and then its accepted variants.

    `is_compared` marks up to `settings.explained` variants per test for the explanation overlap.
    All tests share one sampling order, so they compare the same rows where possible.
    """
    sampling_keys = hash_to_unit_interval(
        [source.text for source in suite.sources], settings.seed + 1
    )
    compared_indices = {
        name: set(
            sorted(test.accepted_indices, key=sampling_keys.__getitem__)[: settings.explained]
        )
        for name, test in suite.tests.items()
    }
    for source_index, source in enumerate(suite.sources):
        variants = {
            name: robustness_test.variants[source_index]
            for name, robustness_test in suite.tests.items()
            if not robustness_test.variants[source_index].rejection_reason
        }
        yield [
            {
                field_name: getattr(row, field_name)
                for field_name in ("text", "label", "aspect", "opinions")
            }
            | {
                "id": source.id,
                "test": test_name,
                "is_compared": test_name is not None
                and source_index in compared_indices[test_name],
            }
            for test_name, row in [(None, source), *variants.items()]
        ]


def _build_scoring_blocks(
    row_groups: list[list[dict[str, Any]]], characters_per_block: int
) -> Iterator[pa.Table]:
    """Pack whole row groups into tables of about `characters_per_block` characters.

    The `source` column is the index of each row's source row within its table.
    """
    cumulative_characters = np.cumsum(
        [sum(len(row["text"]) for row in row_group) for row_group in row_groups]
    )
    starts = np.unique(cumulative_characters // characters_per_block, return_index=True)[1].tolist()
    for block_index, (start, stop) in enumerate(zip(starts, [*starts[1:], None], strict=True)):
        rows: list[dict[str, Any]] = []
        for row_group in row_groups[start:stop]:
            group_fields = {
                "source": len(rows),
                "may_be_shown": block_index < _MAX_FAILURE_EXAMPLE_BLOCKS,
            }
            rows += [row | group_fields for row in row_group]
        yield pa.Table.from_pylist(rows, _SCORING_BLOCK_SCHEMA)
