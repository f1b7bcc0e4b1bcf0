"""The public functions `compare` and `show`, which read finished audits and reports."""

from collections.abc import Mapping
from typing import Any, cast

from raysuite.audits.comparison import StoredAudit, compare_audits
from raysuite.config.loader import Overrides, PathLike
from raysuite.data.readers.discovery import derive_corpus_names
from raysuite.errors import UserError
from raysuite.report.rendering import REPORT_FILE, NotebookPage, render_template
from raysuite.results.scoring import CompareResult
from raysuite.storage.atomic import write_text
from raysuite.storage.filesystem import parse_location
from raysuite.storage.output_directory import check_output_file, resolve_output_path


def compare(
    first: PathLike,
    second: PathLike,
    settings: Overrides | None = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> CompareResult:
    """Compare the metrics, shortcuts and keywords of two finished audits.

    Args:
        first: The output directory of an `audit` or a `run`.
        second: The output directory of another `audit` or `run`.
        settings: Must be empty. The command-line interface passes its overrides here.
        out: The path of an .html page to write, or None to write nothing.
        overwrite: Whether to replace an existing result at `out`.

    Returns:
        A dictionary that includes the names of the `audits`, the compared `corpora`, `shortcuts`
        and `keywords`, `is_same_model`, `is_same_data` and `warnings`. Each compared value is a
        list of two, with None where an audit has no value. With `out`, `report` is the path of the
        page.

    Raises:
        UserError: If `settings` is not empty, a path is not an audit, both paths are the same
            audit, or `out` does not end in .html or cannot be replaced.
    """
    if settings:
        raise UserError("compare shows finished audits, and takes no settings. Leave them out.")
    audits = StoredAudit.open(first), StoredAudit.open(second)
    if audits[0].directory.resolve() == audits[1].directory.resolve():
        raise UserError(f"{first} and {second} are the same audit. Name two.")
    names = derive_corpus_names([first, second])
    result = cast(CompareResult, {"audits": names} | compare_audits(*audits))
    if out is None:
        return result
    report_path = resolve_output_path(out)
    if report_path.suffix.lower() != ".html":
        raise UserError(f"--out {out}: end it in .html.")
    input_paths = [
        parse_location(first),
        parse_location(second),
        *(audit.directory for audit in audits),
    ]
    check_output_file(report_path, overwrite, input_paths)
    write_text(
        report_path,
        render_template("comparison.html", title=" and ".join(result["audits"]), **result),
    )
    return result | {"report": str(report_path)}


def show(report: PathLike | Mapping[str, Any]) -> NotebookPage:
    """Load an HTML report for display in a notebook.

    Args:
        report: The result of a function that writes a report, such as `run` or `audit`, its output
            directory, or the path of an HTML page.

    Returns:
        An object that a notebook renders as the page, in a sandboxed iframe.

    Raises:
        UserError: If the result or the path has no report.
    """
    if isinstance(report, Mapping):
        if "report" not in report:
            raise UserError("This result has no report. Show that of `run`, `audit` or the like.")
        report = str(report["report"])
    path = parse_location(report)
    if not (report_path := path if path.is_file() else path / REPORT_FILE).is_file():
        raise UserError(f"{report} holds no {REPORT_FILE}.")
    return NotebookPage(report_path.read_text(encoding="utf-8"))
