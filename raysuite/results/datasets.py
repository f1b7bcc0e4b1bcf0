"""The results of `inspect`, `newsroom` and `reproduce`."""

from typing import Any, NotRequired, TypedDict

from raysuite.results.scoring import Task


class ExampleRow(TypedDict):
    """One row of the data, with each string truncated to 200 characters."""

    text: str  #: The text.
    label: str | None  #: The label, or None for an unlabelled row.
    aspect: str | None  #: The aspect term, or None for a document.
    opinions: list[str]  #: The annotated opinion terms.


class InspectResult(TypedDict):
    """How the data is read."""

    task: Task  #: Whether the rows are documents or aspects.
    format: str  #: The detected file formats, separated by commas.
    files: int  #: The number of files.
    rows: int  #: The number of usable rows.
    labels: dict[str, int]  #: The number of rows, by label.
    without_labels: str | None  #: For unlabelled data: how to supply labels.
    skipped: dict[str, int]  #: The number of skipped rows, by reason.
    annotated: int  #: The number of rows with opinion words.
    unplaced_opinions: int  #: The number of opinion terms that are not in their text.
    parsed: int  #: The number of rows with a dependency parse.
    columns: dict[str, str | None]  #: The column of each role, such as `text` or `label`.
    unread_columns: dict[str, str]  #: Ignored columns whose values are not in the texts, by role.
    mean_characters: float  #: The mean length of a text.
    examples: list[ExampleRow]  #: Up to three of the first usable rows.


class NewsroomResult(TypedDict):
    """The row counts of the dataset that `newsroom` wrote."""

    out: str  #: The output directory.
    rows: int  #: The number of articles.
    labels: dict[str, int]  #: The number of articles, by topic.
    skipped: dict[str, int]  #: The number of skipped articles, by reason.


class PaperExhibit(TypedDict):
    """A table or figure of a paper, with exactly one of `rows`, `bars`, `lines` and `document`."""

    title: str  #: The caption.
    columns: NotRequired[list[str]]  #: The column titles of `rows` or `bars`.
    rows: NotRequired[list[list[str | float | None]]]  #: The cells of a table.
    bars: NotRequired[list[list[str | float]]]  #: A bar chart: each word and its scores.
    lines: NotRequired[dict[str, list[tuple[float, float]]]]  #: A line chart: points by name.
    document: NotRequired[dict[str, Any]]  #: A heat map: an entry of an audit's `examples.json`.


class ReproduceResult(TypedDict):
    """The content of a reproduction's `summary.json`, and its paths."""

    format_version: int  #: The format version of `summary.json`.
    paper: str  #: `aan` or `iega`.
    twin: bool  #: Whether this is the small-scale reproduction.
    notes: list[str]  #: The differences from the paper.
    exhibits: list[PaperExhibit]  #: The tables and figures.
    out: str  #: The output directory.
    report: str  #: The path of the HTML report.
