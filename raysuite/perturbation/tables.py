"""The Parquet tables of a robustness result: variants, rejected variants and prediction pairs."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raysuite.data.schema import SPAN_COLUMNS
from raysuite.data.splits import SOURCE_TEXT_COLUMN
from raysuite.perturbation.prediction import SuitePredictions
from raysuite.perturbation.types import RobustnessSuite, RobustnessTest
from raysuite.storage.filesystem import Location
from raysuite.storage.tables import write_versioned_parquet

FORMAT_VERSION = 1
_RESULT_COLUMN_TYPES = {
    "aspect": SPAN_COLUMNS.field("aspect").type,
    "opinions": SPAN_COLUMNS.field("opinions").type,
    "repairs": pa.list_(pa.string()),
    "overlap": pa.float64(),
}


def write_result_tables(
    directory: Location, suite: RobustnessSuite, predictions: dict[str, SuitePredictions]
) -> None:
    """Write each test's accepted variants, the rejected variants and the prediction pairs."""
    (directory / "perturbed").mkdir()
    span_columns = ["aspect"] * bool(suite.sources[0].aspect)
    span_columns += ["opinions"] * any(source.opinions for source in suite.sources)
    for test_name, test in suite.tests.items():
        if rows := [
            _build_perturbed_row(suite, test, source_index)
            for source_index in test.accepted_indices
        ]:
            columns = ["id", "text", "label", *span_columns, SOURCE_TEXT_COLUMN, "repairs"]
            _write_result_table(directory / f"perturbed/{test_name}.parquet", rows, columns)
    dropped_rows = [
        {
            "test": test_name,
            "id": source.id,
            "reason": variant.rejection_reason,
            "text": variant.text,
            SOURCE_TEXT_COLUMN: source.text,
        }
        for test_name, test in suite.tests.items()
        for source, variant in zip(suite.sources, test.variants, strict=True)
        if variant.rejection_reason and variant.text is not None
    ]
    _write_result_table(
        directory / "dropped.parquet",
        dropped_rows,
        ["test", "id", "reason", "text", SOURCE_TEXT_COLUMN],
    )
    columns = ["model", "test", "id", "label_before", "prediction_before", "label", "prediction"]
    _write_result_table(
        directory / "pairs.parquet",
        list(_iter_prediction_pairs(suite, predictions)),
        [*columns, "overlap"],
    )


def _build_perturbed_row(
    suite: RobustnessSuite, test: RobustnessTest, source_index: int
) -> dict[str, Any]:
    """Return a variant's fields with the ID and text of its source row."""
    source, variant = suite.sources[source_index], test.variants[source_index]
    return vars(variant) | {"id": source.id, SOURCE_TEXT_COLUMN: source.text}


def _iter_prediction_pairs(
    suite: RobustnessSuite, predictions: dict[str, SuitePredictions]
) -> Iterator[dict[str, Any]]:
    """Yield the source and variant predictions for each model, test and accepted variant."""
    for model_name, model_predictions in predictions.items():
        for test_name, test in suite.tests.items():
            for source_index, predicted_label, overlap in zip(
                test.accepted_indices,
                model_predictions.variant_predictions[test_name],
                model_predictions.overlaps[test_name],
                strict=True,
            ):
                yield {
                    "model": model_name,
                    "test": test_name,
                    "id": suite.sources[source_index].id,
                    "label_before": suite.sources[source_index].label,
                    "prediction_before": model_predictions.source_predictions[source_index],
                    "label": test.variants[source_index].label,
                    "prediction": predicted_label,
                    "overlap": overlap,
                }


def _write_result_table(path: Location, rows: list[dict[str, Any]], columns: list[str]) -> None:
    """Write the `columns` of `rows` as a versioned Parquet file. The default type is string."""
    fields = {name: _RESULT_COLUMN_TYPES.get(name, pa.string()) for name in columns}
    write_versioned_parquet([pa.Table.from_pylist(rows, pa.schema(fields))], path, FORMAT_VERSION)
