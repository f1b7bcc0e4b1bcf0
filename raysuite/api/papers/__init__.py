"""The public functions `reproduce` and `newsroom`, for the AAN and IEGA papers."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from raysuite.api.model_inputs import list_corpus_files, list_input_paths
from raysuite.api.papers.aan import build_aan_tables
from raysuite.api.papers.iega import build_iega_tables
from raysuite.api.papers.reproduction import PaperReproduction
from raysuite.config.loader import Overrides, PathLike, load_settings
from raysuite.data.corpus import open_corpus
from raysuite.data.newsroom import TOPICS, sample_by_topic
from raysuite.data.readers.columns import ColumnRequest
from raysuite.errors import UserError
from raysuite.progress import Progress
from raysuite.report.pages import render_paper_page
from raysuite.report.rendering import REPORT_FILE
from raysuite.results.datasets import NewsroomResult, ReproduceResult
from raysuite.storage.atomic import write_json, write_text
from raysuite.storage.output_directory import (
    check_output_directory,
    get_staging_directory,
    resolve_output_path,
)
from raysuite.storage.staging import open_staged_directory
from raysuite.storage.tables import write_tables

FORMAT_VERSION = 1
_TABLE_BUILDERS = {"aan": build_aan_tables, "iega": build_iega_tables}


def reproduce(
    paper: str,
    datasets: Sequence[PathLike],
    settings: Overrides | None = None,
    *,
    out: PathLike,
    twin: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> ReproduceResult:
    """Reproduce the tables and figures of the AAN or the IEGA paper on the given datasets.

    Repeating an interrupted call resumes it.

    Args:
        paper: "aan" or "iega", in any letter case.
        datasets: One directory per dataset, with split files such as `train.csv`. For "iega", each
            needs a test file, and opinion annotations in its train and test files.
        settings: Setting overrides for every training. They must not set the data splits,
            `sweep.space`, or a setting that the paper's tables vary, such as `model.head`.
        out: The output directory, as a local path or a storage URI.
        twin: Whether to run a small-scale reproduction that fits two CPU cores.
        overwrite: Whether to replace an existing result at `out`, and to discard interrupted work
            that this call cannot resume.
        quiet: Whether to suppress progress messages.

    Returns:
        The content of `summary.json`, plus the paths `out` and `report`. `exhibits` has the tables
        and figures, and `notes` lists the differences from the paper.

    Raises:
        UserError: If `paper`, a dataset or a setting is invalid, "iega" is requested before
            `setup`, or `out` cannot be replaced or resumed.
        JobError: If the work fails after it has started, or the disk is full.
    """
    if (paper := paper.lower()) not in _TABLE_BUILDERS:
        raise UserError(f"The papers are aan and iega, and not {paper!r}.")
    check_output_directory(output_directory := resolve_output_path(out), overwrite)
    reproduction = PaperReproduction.open(
        paper, datasets, settings, twin, quiet, get_staging_directory(output_directory)
    )
    input_paths = [
        *reproduction.list_data_files(),
        *list_input_paths(load_settings(reproduction.settings)),
    ]
    with open_staged_directory(
        output_directory, overwrite, input_paths, resume_type="reproduction"
    ) as staging_directory:
        with reproduction.use_staging_directory(staging_directory, overwrite):
            tables = _TABLE_BUILDERS[paper](reproduction)
        summary = {"format_version": FORMAT_VERSION, "paper": paper, "twin": twin}
        summary |= {"notes": reproduction.notes, "exhibits": tables}
        write_json(staging_directory / "summary.json", summary)
        write_text(staging_directory / REPORT_FILE, render_paper_page(summary))
    paths = {"out": str(output_directory), "report": str(output_directory / REPORT_FILE)}
    return cast(ReproduceResult, summary | paths)


def newsroom(
    data: PathLike,
    settings: Overrides | None = None,
    *,
    out: PathLike,
    articles: int = 10_000,
    overwrite: bool = False,
    quiet: bool = False,
) -> NewsroomResult:
    """Build a topic classification dataset for `reproduce` from a copy of the Newsroom corpus.

    The topic of each article is inferred from its URL. The result is `train.parquet` in `out`.

    Args:
        data: A file, directory or glob of Newsroom articles, with a `url` column.
        settings: Setting overrides, of which only the `data` section has an effect.
        out: The output directory, as a local path or a storage URI.
        articles: The maximum number of articles per topic.
        overwrite: Whether to replace an existing result at `out`.
        quiet: Whether to suppress progress messages.

    Returns:
        A dictionary with the path `out`, the count of `rows`, the row counts of the `labels`, and
        the `skipped` row counts by reason.

    Raises:
        UserError: If `articles` is below 1, `data` is invalid or covers fewer than two topics, or
            `out` cannot be replaced.
    """
    if articles < 1:
        raise UserError("--articles must be at least 1.")
    check_output_directory(output_directory := resolve_output_path(out), overwrite)
    data_settings = load_settings(settings, {"data.keep": ["url"]}).data
    with Progress(quiet) as progress:
        progress.start_phase("Reading")
        corpus = open_corpus("data", data, ColumnRequest(data_settings, "ignored"))
        table, skipped = sample_by_topic(corpus.iter_examples(), articles)
    if len(topic_counts := Counter(table["label"].to_pylist())) < 2:
        raise UserError(f"The URLs in {data} name fewer than two of the topics {TOPICS}.")
    with open_staged_directory(
        output_directory, overwrite, list_corpus_files([corpus])
    ) as staging_directory:
        write_tables([table], staging_directory / "train.parquet")
    label_counts = {topic: topic_counts[topic] for topic in TOPICS}
    return {
        "out": str(output_directory),
        "rows": len(table),
        "labels": label_counts,
        "skipped": dict(skipped),
    }
