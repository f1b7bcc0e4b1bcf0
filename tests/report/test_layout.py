"""Layout and wording of every kind of page, on a phone and in dark mode."""

import itertools
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite.report.pages import render_audit_page, render_paper_page
from raysuite.storage.atomic import read_json

PHONE_WIDTH = 390
# The texts of the cells that are beyond the right edge in a table that has no scroll hint.
FIND_CLIPPED_CELLS = """() => [...document.querySelectorAll("table")].flatMap(table => {
    const hint = table.closest(".card").querySelector(".scroll-hint");
    if (table.matches(".matrix, .confusion, .bars") && !hint.hidden) return [];
    const right = Math.min(innerWidth, table.closest(".card").getBoundingClientRect().right);
    return [...table.querySelectorAll("td")]
        .filter(cell => cell.checkVisibility() && cell.getBoundingClientRect().right > right + 1)
        .map(cell => cell.textContent);
})"""


@pytest.fixture
def explanation_directory(finished_run, tmp_path):
    raysuite.explain(finished_run, "A superb lamp, but an awful lid.", out=tmp_path / "report.html")
    return tmp_path


@pytest.fixture
def comparison_directory(finished_run, repaired_run, tmp_path):
    raysuite.compare(finished_run, repaired_run, out=tmp_path / "report.html")
    return tmp_path


@pytest.fixture
def paper_directory(tmp_path):
    columns = ["Model", *(f"dataset{index} accuracy" for index in range(8))]
    exhibit = {"title": "Table 2", "columns": columns, "rows": [["BERT-SPC", *[0.8] * 8]]}
    summary = {"paper": "iega", "twin": True, "notes": [], "exhibits": [exhibit]}
    (tmp_path / "report.html").write_text(render_paper_page(summary))
    return tmp_path


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize(
    "fixture_name",
    [
        *("finished_run", "beauty_run", "aspect_run"),
        *("explanation_directory", "comparison_directory"),
        *("frozen_sweep", "aspect_sweep", "aspect_robustness", "paper_directory"),
    ],
)
def test_page_is_readable_on_phone_in_dark_mode(load_page, request, shared_ray, fixture_name):
    path = request.getfixturevalue(fixture_name) / "report.html"
    page = load_page(path, width=PHONE_WIDTH, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    assert page.evaluate(FIND_CLIPPED_CELLS) == []
    # A larger value is darker in light mode and lighter in dark mode, so neither word is true.
    prose = " ".join(page.locator("p:not(.edit, .evidence), dd").all_text_contents())
    assert prose and not re.search(r"\b(darke|lighte|brighte)(r|st)\b", prose, re.IGNORECASE)


def test_stacked_cell_shows_titles_of_all_header_rows(load_page, aspect_sweep):
    page = load_page(aspect_sweep / "report.html", width=260)
    cells = page.locator("#tables .card", has_text="opinion words").locator(".stacked-rows td")
    titles = cells.evaluate_all("cells => cells.map(c => getComputedStyle(c, '::before').content)")
    assert titles[:3] == ['"Model"', '"train: MRR"', '"train: hit rate at 5"']


def test_overflowing_table_shows_scroll_hint(load_page, comparison_directory):
    page = load_page(comparison_directory / "report.html", width=720)
    assert page.locator("#shortcuts .scroll-hint").is_visible()
    page.set_viewport_size({"width": 1280, "height": 720})
    page.locator("#shortcuts .scroll-hint").wait_for(state="hidden")


def test_long_keyword_is_truncated_with_visible_prefix(load_page, finished_run, tmp_path):
    directory = shutil.copytree(finished_run / "audit", tmp_path / "audit")
    table, long_word = pq.read_table(directory / "keywords.parquet"), "ha" * 100
    rows = [row | {"word": long_word} if row["rank"] == 1 else row for row in table.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), directory / "keywords.parquet")
    (path := tmp_path / "page.html").write_text(render_audit_page(directory, "title"))
    for viewport_width in (PHONE_WIDTH, 1280):
        button = load_page(path, width=viewport_width).locator("#keywords button.word").first
        assert button.get_attribute("title") == long_word
        # A cell that clips its button replaces the whole button with an ellipsis.
        assert button.evaluate("b => b.parentElement.scrollWidth <= b.parentElement.clientWidth")
        assert 100 < button.bounding_box()["width"] <= 200


def test_sweep_page_lists_data_and_defines_metrics(load_page, frozen_sweep):
    page = load_page(frozen_sweep / "report.html")
    assert page.locator("#data").inner_text().strip() == (
        "Data: 400 train rows from train.parquet, 36 dev rows from dev.parquet, "
        "52 test rows from test.parquet."
    )
    settings = read_json(frozen_sweep / "summary.json")["space"]
    columns = set(page.locator("#points th").all_inner_texts()) - {"rank", *settings}
    assert {"coherence", "concept overlap"} <= columns
    assert set(page.locator("#metrics dt").all_inner_texts()) == columns


def test_report_with_77_labels_collapses_label_sections(load_page, shared_ray, encoder, tmp_path):
    words = ["lamp", "tent", "chair", "lid", "strap", "cable", "frame", "box", "son", "aunt"]
    words += ["awful", "great", "poor", "home", "spare", "weeks", "use", "held"]
    pairs = list(itertools.product(words[:9], words[9:]))[:77]
    rows = [
        {"text": f"{first_word} {second_word} {row_index}", "label": f"{first_word}_{second_word}"}
        for first_word, second_word in pairs
        for row_index in range(20)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "intents.parquet")
    settings = {
        "model.encoder": encoder,
        "train": {"epochs": 6, "lr": 1e-2, "head_lr": 1e-2, "head_steps": 0},
        "audit.edits": 0,
    }
    raysuite.run(path, settings, out=tmp_path / "run", quiet=True)
    page = load_page(tmp_path / "run/report.html")
    assert page.evaluate("document.documentElement.scrollHeight") < 12_000
    for section in ("keywords", "concepts", "corpora"):
        label_sections = page.locator(f"#{section} .panel")
        assert (
            label_sections.count() == 24 and page.locator(f"#{section} .word:visible").count() == 0
        )
        label_sections.first.locator("summary").click()
        assert label_sections.first.locator(".word").first.is_visible()
