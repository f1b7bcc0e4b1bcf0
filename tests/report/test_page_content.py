"""The content of each kind of page, read in a browser."""

import json

import pyarrow.parquet as pq
import pytest

import raysuite
from tests.markup import MARKUP_LABEL, MARKUP_NAME, SCRIPT_MARKUP
from tests.sweeps.helpers import read_trials

SIGNED_ATTENTION = {"audit.method": "signed_attention"}


def test_audit_report_shows_run_metrics(open_page, finished_run):
    page = open_page(finished_run / "report.html")
    metrics = json.loads((finished_run / "metrics.json").read_text())
    for key, title in (("accuracy", "accuracy"), ("macro_f1", "macro-F1")):
        tile = page.locator(".tiles .card", has_text=title).inner_text()
        assert f"{metrics[key]:.1%}" in tile and f"{metrics['majority_baseline'][key]:.1%}" in tile
    cells = page.locator(".confusion td[style]").all_inner_texts()
    assert cells == [str(count) for row in metrics["splits"]["test"]["confusion"] for count in row]
    assert page.locator("#training svg:visible").count() == 3
    assert page.locator(".concept:visible").count() == 2 * 3
    assert page.locator("#corpora th").all_inner_texts()[1:4] == ["train", "dev", "test"]

    keywords = pq.read_table(finished_run / "audit/keywords.parquet").to_pylist()
    top_keywords = [
        row for row in keywords if (row["corpus"], row["label"]) == ("train", "positive")
    ][:20]
    chart = page.locator("#keywords .panel", has=page.locator("summary b", has_text="positive"))
    assert chart.locator("td:first-child").all_inner_texts() == [
        row["word"] for row in top_keywords
    ]
    widths = [bar.bounding_box()["width"] for bar in chart.locator(".bar").all()]
    expected = [widths[0] * row["score"] / top_keywords[0]["score"] for row in top_keywords]
    assert widths == pytest.approx(expected, abs=1.5)


def test_every_report_shows_baseline_check(
    open_page, finished_run, aspect_run, frozen_sweep, aspect_robustness, tmp_path
):
    def read_baseline_checks(run_directory):
        metrics = json.loads((run_directory / "metrics.json").read_text())
        return {name: split.get("trust") for name, split in metrics["splits"].items()}

    raysuite.explain(finished_run, "A fine lamp", SIGNED_ATTENTION, out=tmp_path / "report.html")
    for directory, baseline_check in [
        (finished_run, read_baseline_checks(finished_run)["test"]),
        (tmp_path, read_baseline_checks(finished_run)["dev"]),
        (aspect_run, read_baseline_checks(aspect_run)["test"]),
        (aspect_robustness, read_baseline_checks(aspect_run)["dev"]),
        (frozen_sweep, read_baseline_checks(frozen_sweep / "best")["test"]),
    ]:
        displayed_text = (
            open_page(directory / "report.html").locator(".trust:visible").first.inner_text()
        )
        assert (
            f"changes {baseline_check['flip_rate']:.1%} of the predictions, "
            f"and deleting five random words changes {baseline_check['random_flip_rate']:.1%}."
        ) in displayed_text
        assert "consistency" not in displayed_text.lower()


def test_audit_report_escapes_documents_and_labels(open_page, finished_run):
    page = open_page(finished_run / "report.html")
    documents = page.locator(".heat").all_inner_texts()
    assert documents
    assert all(text.startswith(f"{SCRIPT_MARKUP}<br />") for text in documents)
    assert page.locator("#keywords summary").first.inner_text().startswith(MARKUP_LABEL)


def test_audit_report_fits_phone_viewport(open_page, finished_run):
    page = open_page(finished_run / "report.html")
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_explanation_page_escapes_text_and_highlights_top_word(open_page, finished_run, tmp_path):
    text = f'{SCRIPT_MARKUP} <img src=x onerror="alert(1)">\nawful {{{{ 7 * 7 }}}}'
    explanation = raysuite.explain(finished_run, text, SIGNED_ATTENTION, out=tmp_path / "page.html")
    page = open_page(tmp_path / "page.html")
    assert page.locator(".heat").inner_text() == text
    top_word = max(explanation["words"], key=lambda word: word["weight"])
    assert page.locator('.heat span[style*="1.00"]').first.inner_text().lower() == top_word["word"]
    assert page.locator("tr").count() == 1 + 3


def test_aspect_report_shows_ranking_metrics_and_opinion_words(open_page, aspect_run):
    page = open_page(aspect_run / "report.html")
    metrics = json.loads((aspect_run / "metrics.json").read_text())
    row = page.locator("#explanations tr", has_text="MRR").locator("td").all_inner_texts()
    rankings = [metrics, metrics["compared"]["attention"], metrics["compared"]["random"]]
    assert row[2:] == [f"{ranking['mrr']:.3f}" for ranking in rankings]
    assert page.locator("#training h4", has_text="opinion words").count() == 1
    examples = page.locator("#examples .heat").all()
    assert examples
    for example in examples:
        marked_texts = (
            example.locator(selector).inner_text() for selector in (".aspect", ".opinion")
        )
        assert " is ".join(marked_texts) in example.inner_text()


def test_sweep_report_shows_trials_in_heat_map_and_table(open_page, frozen_sweep):
    page = open_page(frozen_sweep / "report.html")
    trials = [row for row in read_trials(frozen_sweep) if row["model.max_length"] == 64]
    san_accuracy, *aan_accuracies = [f"{100 * row['accuracy']:.1f}" for row in trials]
    assert page.locator("#heat h3").first.inner_text() == "model.max_length=64"
    heat_map = page.locator("#heat .card", has_text="accuracy").first
    assert heat_map.locator("td[style]").all_inner_texts() == aan_accuracies
    table = page.locator("#tables .card", has_text="accuracy")
    for name, expected in [("SAN", san_accuracy), ("AAN + C(3) + Drop(0)", aan_accuracies[2])]:
        row = table.locator("tr", has_text=f"{name}, model.max_length=64")
        assert row.locator("td").last.inner_text() == expected
    pareto_chart = page.locator("#fronts .card", has_text="coherence")
    assert (pareto_chart.locator(".dot").count(), pareto_chart.locator(".marked").count()) == (9, 1)
    assert page.locator("#failed td", has_text="exceeds the encoder's limit").count() == 5
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_fraction_sweep_report_shows_bands_and_gains(open_page, aspect_sweep):
    page = open_page(aspect_sweep / "report.html")
    assert page.locator("#fractions h3").all_inner_texts() == ["train", MARKUP_NAME]
    band = page.locator("#fractions .card", has_text="MRR").first.locator("polygon")
    assert len(band.get_attribute("points").split()) == 4
    baseline_mrr, half_annotated_mrr, *_ = (
        pq.read_table(aspect_sweep / "points.parquet").sort_by("point")["mrr"].to_numpy()
    )
    row = page.locator("#tables .card", has_text="opinion words").locator("tr", has_text="(50%)")
    expected = [
        "BERT-SPC (50%)",
        f"{100 * half_annotated_mrr:.1f} ({100 * (half_annotated_mrr - baseline_mrr):+.1f})",
    ]
    assert row.locator("td").all_inner_texts()[:2] == expected


def test_robustness_report_compares_models_and_marks_diffs(open_page, aspect_robustness):
    page = open_page(aspect_robustness / "report.html")
    models = json.loads((aspect_robustness / "summary.json").read_text())["models"]
    for model, row in zip(models, page.locator("#models tr").all()[2:], strict=True):
        cells = row.locator("td").all_inner_texts()
        scores = model["accuracy"], model["tests"]["RevTgt"]["accuracy"], model["ars"]
        assert [cells[0], cells[1], cells[3], cells[-1]] == [
            model["name"],
            *(f"{100 * score:.1f}" for score in scores),
        ]
    pair = page.locator(".pair", has_text="RevTgt").first
    original_text, perturbed_text = pair.locator(".heat").all_inner_texts()
    inserted_words = pair.locator("ins").all_inner_texts()
    assert (
        inserted_words
        and all(word in perturbed_text for word in inserted_words)
        and original_text != perturbed_text
    )
    assert pair.locator(".aspect").count() == 2
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
