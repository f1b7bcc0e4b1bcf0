"""The public function `inspect`, which reports how data is parsed."""

from typing import Any

from raysuite.config.loader import DataSource, Overrides, load_settings
from raysuite.data.corpus import filter_usable_rows
from raysuite.data.examples import add_row_indices, read_examples
from raysuite.data.ingestion import drop_inferred_labels, require_single_task
from raysuite.data.labels import MAX_LABELS
from raysuite.data.readers.absa.tables import SpanTable
from raysuite.data.readers.columns import ColumnRequest, MissingColumnError, MissingLabelsError
from raysuite.data.readers.detection import DataFile, open_data_files
from raysuite.data.readers.discovery import find_data_files
from raysuite.data.schema import Span
from raysuite.data.statistics import CorpusStats
from raysuite.errors import UserError
from raysuite.results.datasets import ExampleRow, InspectResult
from raysuite.storage.dataframes import materialize_data_source
from raysuite.storage.filesystem import PathLike

_EXAMPLE_COUNT = 3
_MAX_EXAMPLE_CHARACTERS = 200


def inspect(data: DataSource, settings: Overrides | None = None) -> InspectResult:
    """Read data as training would, and report its format, columns, labels and first rows.

    Data without a label column is read as unlabelled. This function imports neither Ray nor torch.

    Args:
        data: A file, directory, glob, dataset name or data frame.
        settings: Setting overrides, of which only the `data` section has an effect.

    Returns:
        A dictionary that includes the `task`, the `format`, the counts of `files` and usable
        `rows`, the row counts of the `labels`, the `skipped` row counts by reason, the `columns` by
        role, and up to three `examples`. For unlabelled data, `without_labels` explains how to
        supply labels.

    Raises:
        UserError: If no file matches `data`, a file cannot be parsed, or a setting is invalid.
    """
    data_settings = load_settings(settings).data
    files = find_data_files(data := materialize_data_source(data))
    request = ColumnRequest(data_settings, "required", aspect_mode="optional")
    missing_labels_hint = None
    try:
        next(open_data_files(data, request))
    except MissingColumnError as error:
        request = ColumnRequest(data_settings, "optional", aspect_mode="optional")
        is_fixed_format = isinstance(error, MissingLabelsError)
        missing_labels_hint = str(error) if is_fixed_format else "To train, pass data.label=NAME."
    readers, stats, first_rows = _scan_files(data, request)
    first_file, columns = readers[0], readers[0].columns
    return {
        "task": "aspect" if "aspect" in columns else "document",
        "format": ", ".join(dict.fromkeys(reader.format for reader in readers)),
        "rows": stats.row_count,
        "labels": stats.label_counts,
        "without_labels": missing_labels_hint,
        "skipped": dict(stats.skip_counts),
        "annotated": stats.annotated_row_count,
        "unplaced_opinions": stats.unmatched_opinion_count,
        "parsed": stats.row_count - stats.unparsed_row_count,
        "files": len(files),
        "columns": {role: columns.get(role) for role in ("text", "label", "id")}
        | {role: columns[role] for role in ("aspect", "start", "opinions") if role in columns},
        "unread_columns": first_file.ignored_columns if isinstance(first_file, SpanTable) else {},
        "mean_characters": round(stats.character_count / max(stats.row_count, 1), 1),
        "examples": list(map(_format_example, first_rows)),
    }


def _scan_files(
    location: PathLike, request: ColumnRequest
) -> tuple[list[DataFile], CorpusStats, list[dict[str, Any]]]:
    """Return the readers with rows, their statistics and the first usable rows.

    Unlike `open_corpus`, this stores no converted copy, and so needs no disk space.
    """
    files: list[DataFile] = []
    stats, first_rows = CorpusStats(), list[dict[str, Any]]()
    for file in open_data_files(location, request):
        first_row = stats.total_row_count
        for examples in read_examples(file, request):
            stats.add_examples(add_row_indices(examples, stats.total_row_count))
            if missing_count := _EXAMPLE_COUNT - len(first_rows):
                first_rows += filter_usable_rows(examples)[:missing_count].to_pylist()
            if len(stats.raw_label_counts) > MAX_LABELS and len(stats.label_counts) > MAX_LABELS:
                return _scan_files(location, drop_inferred_labels(request, file))
        if stats.total_row_count > first_row:
            files.append(file)
    if not files:
        raise UserError(f"{location} has no rows.")
    require_single_task(files)
    return files, stats, first_rows


def _format_example(row: dict[str, Any]) -> ExampleRow:
    """Return the label of `row` with its text, aspect and opinions as truncated strings."""

    def get_span_text(span: Span) -> str:
        """Return the text of `span`, truncated to `_MAX_EXAMPLE_CHARACTERS`."""
        return row["text"][span["start"] : span["end"]][:_MAX_EXAMPLE_CHARACTERS]

    return {
        "text": row["text"][:_MAX_EXAMPLE_CHARACTERS],
        "label": row["label"],
        "aspect": row["aspect"] and get_span_text(row["aspect"]),
        "opinions": list(map(get_span_text, row["opinions"] or [])),
    }
