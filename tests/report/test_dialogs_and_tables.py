"""The report's dialogs and tables, in a browser that enforces the content security policy."""

import json
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite.data.readers.word_files import read_word_list
from raysuite.report.pages import render_audit_page
from raysuite.storage.atomic import read_json, write_json
from tests.audits.helpers import read_table_rows
from tests.markup import MARKUP_LABEL, SCRIPT_MARKUP


@pytest.fixture
def page(browser, finished_run):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((finished_run / "report.html").as_uri())
    yield page
    page.close()
    assert not errors


def read_dialog_cards(page, button):
    button.click()
    cards = page.locator("dialog .card").evaluate_all(
        """cards => cards.map(card => ({
            title: card.querySelector("h4").textContent,
            text: card.querySelector(".heat").textContent,
            marked: [...card.querySelectorAll(".found")].map(span => span.textContent),
            tooltips: [...card.querySelectorAll(".heat span")].map(span => span.title),
        }))"""
    )
    page.keyboard.press("Escape")
    return cards


def test_report_opens_with_findings(page, finished_run):
    first_finding, *other_findings = page.locator("#findings li").all_inner_texts()
    assert (
        f"right on {read_json(finished_run / 'metrics.json')['accuracy']:.1%} of the 52"
        in first_finding
    )
    assert any("“positive”" in finding and "tuesday" in finding for finding in other_findings)
    assert page.locator("#findings").bounding_box()["y"] < 200


def test_every_first_corpus_word_opens_matching_documents(page):
    missing = page.locator(":is(#keywords, #shortcuts, #concepts) button.word").evaluate_all(
        """buttons => buttons.filter(button => {
            button.click();
            const dialog = document.querySelector("dialog"), mark = dialog.querySelector(".found");
            dialog.close();
            return !mark || !button.textContent.startsWith(mark.textContent.toLowerCase());
        }).map(button => button.textContent)"""
    )
    assert missing == []


def test_keyword_dialog_heat_maps_match_explain(page, finished_run, reviews):
    cards = read_dialog_cards(page, page.locator("#keywords button", has_text="tuesday").first)
    assert len(cards) >= 3 and {tuple(card["marked"]) for card in cards} == {("Tuesday",)}
    corpus, row_id = re.search(r"· (\w+), id (\d+)", cards[0]["title"]).groups()
    text = pq.read_table(reviews / f"{corpus}.parquet")["text"][int(row_id)].as_py()
    explained_words = raysuite.explain(finished_run, text)["words"]
    documents = read_json(finished_run / "audit/documents.json")["documents"]
    stored_document = next(
        entry for entry in documents if (entry["corpus"], entry["id"]) == (corpus, row_id)
    )
    assert cards[0]["text"] == text and set(cards[0]["tooltips"]) != {"Not measured"}
    for tooltip, explained_word, word in zip(
        cards[0]["tooltips"], explained_words, stored_document["words"], strict=True
    ):
        assert (tooltip == "Not measured") == (word["effect"] is None)
        if word["effect"] is not None:
            effect = (
                explained_word["effect"] if word["joint_effect"] is None else word["joint_effect"]
            )
            assert float(tooltip.split()[2]) == pytest.approx(-100 * effect, abs=0.07)
    assert not page.locator("dialog").is_visible()


def test_concept_dialog_shows_concept_attention(page, finished_run):
    button = page.locator(".concept h4 button").first
    cards, concept_id = read_dialog_cards(page, button), int(button.inner_text().split()[-1])
    assert len(cards) == 3 and all(card["title"].startswith(MARKUP_LABEL) for card in cards)
    concepts = raysuite.explain(finished_run, cards[0]["text"])["concepts"]
    (expected_concept,) = [concept for concept in concepts if concept["concept"] == concept_id]
    assert max(map(float, cards[0]["tooltips"])) == pytest.approx(
        expected_concept["words"][0]["weight"], abs=1e-3
    )


def test_dialog_escapes_markup_and_preserves_non_bmp_characters(open_page, finished_run, tmp_path):
    audit_directory = shutil.copytree(finished_run / "audit", tmp_path / "audit")
    text = f"😀𝒜 </script>{SCRIPT_MARKUP}<!-- <img src=x> awful"
    content = read_json(audit_directory / "documents.json")
    content["documents"][0] |= raysuite.explain(finished_run, text)
    write_json(audit_directory / "documents.json", content)
    (path := tmp_path / "page.html").write_text(render_audit_page(audit_directory, "title"))
    page = open_page(path)
    page.locator("#review button[data-rank='1']").click()
    assert page.locator("dialog .heat").inner_text() == text
    assert page.locator("dialog .heat span").last.inner_text() == "awful"
    assert page.locator("img").count() == 0 and page.title() != "ran"


def test_tables_sort_and_filter(page, finished_run):
    def read_column(column_position):
        return page.locator(
            f"#shortcuts tbody tr:visible td:nth-child({column_position})"
        ).all_inner_texts()

    header = page.locator("#shortcuts th", has_text="z-score")
    expected = sorted(map(float, read_column(9)))
    for order in (expected[::-1], expected):
        header.click()
        assert list(map(float, read_column(9))) == order
    assert header.get_attribute("aria-sort") == "ascending"
    page.locator("#shortcuts input[type=search]").fill("TUES")
    assert "tuesday" in read_column(1) and all("tuesday" in word for word in read_column(1))
    first_row_cells = page.locator("#review tbody tr").first.locator("td").all_inner_texts()
    assert (
        first_row_cells[1] == f"{read_table_rows(finished_run / 'audit', 'review')[0]['doubt']:.1%}"
    )


def test_selected_words_download_from_page_and_notebook(page, finished_run, tmp_path):
    (notebook := tmp_path / "notebook.html").write_text(raysuite.show(finished_run)._repr_html_())
    for is_in_iframe in (False, True):
        if is_in_iframe:
            page.goto(notebook.as_uri())
        root = page.frame_locator("iframe") if is_in_iframe else page
        root.locator("nav a", has_text="Keywords").click()
        assert not root.locator("#list").is_visible()
        for word in ("tuesday", "awful", "awful"):
            root.locator(f"#keywords input[value={word}]").first.click()
        root.locator("#shortcuts input[value=friday]").check()
        with page.expect_download() as download:
            root.get_by_text("Save as words.txt").click()
        assert set(read_word_list(download.value.path())) == {"tuesday", "friday"}


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_report_has_sufficient_contrast_in_light_and_dark_mode(page, scheme):
    def read_color(selector, css_property):
        style = page.locator(selector).first.evaluate(
            f"element => getComputedStyle(element).{css_property}"
        )
        return np.array([*map(float, re.findall(r"[\d.]+", style)), 1][:4])

    def compute_luminance(rgba):
        return ((rgba[:3] / 255 + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    page.emulate_media(color_scheme=scheme)
    card_color = read_color(".card", "backgroundColor")
    top_word_selector = '.heat span[style*="1.00"]'
    assert (compute_luminance(card_color) < 0.1) == (scheme == "dark")
    highlight_color = read_color(top_word_selector, "backgroundColor")
    backgrounds = dict.fromkeys(("#findings li", ".soft", "nav a", ".link", ".heat"), card_color)
    alpha = highlight_color[3]
    backgrounds[top_word_selector] = highlight_color * alpha + card_color * (1 - alpha)
    for selector, background in backgrounds.items():
        low, high = sorted(map(compute_luminance, (read_color(selector, "color"), background)))
        assert high / low > 4.3, selector
    assert "-4px" in page.locator(top_word_selector).first.evaluate(
        "element => getComputedStyle(element).boxShadow"
    )


def test_report_with_long_documents_stays_under_five_megabytes(finished_run, tmp_path):
    audit_directory = shutil.copytree(finished_run / "audit", tmp_path / "audit")
    attribution = dict.fromkeys(("weight", "evidence", "effect", "joint_effect"), 0.1)
    words = [
        {"word": f"語<{word_index}", "start": 4 * word_index, "end": 4 * word_index + 3}
        | attribution
        for word_index in range(2000)
    ]
    long_fields = {"text": "語<& " * 2000, "words": words, "shaded": []}
    for name in ("documents", "examples"):
        (first_entry, *_) = read_json(audit_directory / f"{name}.json")[name]
        (audit_directory / f"{name}.json").write_text(
            json.dumps({name: [first_entry | long_fields] * 100})
        )
    assert 2e6 < len(render_audit_page(audit_directory, "title").encode()) < 4e6


def test_comparison_page_shows_both_audits(open_page, finished_run, repaired_run, tmp_path):
    result = raysuite.compare(finished_run, repaired_run, out=tmp_path / "both.html")
    page = open_page(tmp_path / "both.html")
    cells = page.locator("#shortcuts tbody tr").first.locator("td").all_inner_texts()
    assert cells[:4] == ["tuesday", "positive", "● yes", "● yes"]
    assert "the repair is incomplete" in page.locator("#findings").inner_text()
    flip_rate_before, flip_rate_after = result["shortcuts"][0]["insertion_flips"]
    assert page.locator("#findings li").first.inner_text().startswith("Warning: In audit A:")
    sentence = page.locator("#findings li:not(.warning)").first.inner_text()
    assert sentence.startswith("Effect of “tuesday”")
    assert re.search(
        f"flips {flip_rate_before:.1%} .* in A and {flip_rate_after:.1%} in B", sentence
    )
