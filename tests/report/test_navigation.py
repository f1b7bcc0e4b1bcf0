"""The audit report's dialog, word selection and filter, with a mouse, a keyboard and history."""

import pytest
from playwright.sync_api import expect

from raysuite.data.readers.word_files import read_word_list

# Whether the element is what the user sees at its own top and bottom edges.
IS_UNOBSCURED = """element => {
    const box = element.getClientRects()[0];
    return [box.top + 2, box.bottom - 2].every(
        y => element.contains(document.elementFromPoint(box.left + box.width / 2, y)));
}"""


def download_selected_words(page):
    with page.expect_download() as download:
        page.get_by_text("Save as words.txt").click()
    return set(read_word_list(download.value.path()))


def test_concept_dialog_marks_top_word_and_scrolls_to_it(load_page, report_path):
    page = load_page(report_path, width=390)
    # Short enough that most documents need scrolling.
    page.evaluate("document.styleSheets[0].insertRule('.heat { max-height: 4em !important }')")
    documents = page.locator(".concept").evaluate_all(
        """concepts => concepts.flatMap(concept => {
            concept.querySelector("h4 button").click();
            const words = [...concept.querySelectorAll(".word")].map(word => word.textContent);
            return [...document.querySelectorAll("dialog .heat")].map(heatMap => {
                const marks = [...heatMap.querySelectorAll(".found")];
                const { top, bottom } = heatMap.getBoundingClientRect();
                const boxes = marks.map(mark => mark.getBoundingClientRect());
                return {
                    words,
                    marked: marks.map(mark => mark.textContent.toLowerCase().replace("’", "'")),
                    isVisible: boxes.some(box => top <= box.top && box.top < bottom - 10),
                    scrollTop: heatMap.scrollTop,
                };
            });
        })"""
    )
    assert len(documents) >= page.locator(".concept").count() > 0
    assert any(document["scrollTop"] for document in documents)
    for document in documents:
        assert document["isVisible"] and set(document["marked"]) <= set(document["words"])


def test_selection_survives_sorting_history_and_reload(load_page, report_path, tmp_path):
    (other_page := tmp_path / "other.html").write_text("<title>Other</title>")
    page = load_page(report_path)
    page.locator("#shortcuts th", has_text="Documents").click()
    checkboxes = page.locator("#shortcuts input[type=checkbox]").all()[:3]
    expected = {checkbox.input_value() for checkbox in checkboxes}
    for checkbox in checkboxes:
        checkbox.check()
    page.goto(other_page.as_uri())
    for navigate in (page.go_back, page.reload):
        navigate()
        checked = page.locator("input:checked").evaluate_all("boxes => boxes.map(b => b.value)")
        assert set(checked) == download_selected_words(page) == expected


def test_history_back_closes_dialog_and_forward_reopens_it(load_page, report_path):
    page = load_page(report_path)
    dialog, keyword = page.locator("dialog"), page.locator("#keywords button.word").first
    keyword.click()
    scroll_position = page.evaluate("scrollY")
    page.go_back()
    expect(dialog).to_be_hidden()
    assert (page.url, page.evaluate("scrollY")) == (report_path.as_uri(), scroll_position)
    page.go_forward()
    expect(dialog.locator("h3")).to_have_text(f"“{keyword.inner_text()}”")
    expect(dialog).to_be_visible()

    # Closing removes the dialog's history entry, so one Back leaves the report.
    dialog.get_by_text("Close", exact=True).click()
    page.wait_for_function("() => history.state === null")
    page.go_back()
    assert page.url == "about:blank"


def test_dialog_title_and_close_button_stay_visible(load_page, report_path):
    page = load_page(report_path, width=390)
    page.locator("#keywords button.word").first.click()
    assert page.locator("dialog").evaluate("dialog => (dialog.scrollTop = 1e6, dialog.scrollTop)")
    for selector in ("dialog h3", "dialog header button"):
        assert page.locator(selector).evaluate(IS_UNOBSCURED)


@pytest.mark.parametrize("section", ["shortcuts", "keywords"])
def test_save_button_is_one_tab_stop_from_selected_word(load_page, report_path, section):
    page = load_page(report_path)
    checkbox = page.locator(f"#{section} input[type=checkbox]").first
    checkbox.press("Space")
    page.keyboard.press("Tab")
    assert page.locator(":focus").evaluate(IS_UNOBSCURED)
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert read_word_list(download.value.path()) == [checkbox.input_value()]


@pytest.mark.parametrize("section", ["shortcuts", "keywords"])
def test_focused_control_is_never_obscured(load_page, report_path, section):
    page = load_page(report_path)
    page.locator(f"#{section} input[type=checkbox]").first.press("Space")
    for key in ["Tab"] * 36 + ["Shift+Tab"] * 36:
        page.keyboard.press(key)
        assert page.evaluate(f"({IS_UNOBSCURED})(document.activeElement)")


def test_table_filter_searches_one_column_and_reports_no_match(load_page, report_path):
    section = load_page(report_path).locator("#shortcuts")
    search, status = section.get_by_role("searchbox"), section.get_by_role("status")
    words = section.locator("tbody tr:visible td:first-child")
    all_words = words.all_inner_texts()
    # "not" and "yes" also occur in the test result column, and "positive" in the label column.
    for query in ("not", "yes", "positive", all_words[0]):
        search.fill(query)
        assert words.all_inner_texts() == [word for word in all_words if query in word]

    search.fill("qqq")
    expect(status).to_have_text(
        f"None of these {len(all_words)} rows has “qqq” in the column Word."
    )
    search.fill("positive")
    section.get_by_role("combobox").select_option(label="Label")
    labels = section.locator("tbody tr:visible td:nth-child(2)").all_inner_texts()
    assert set(labels) == {"positive"}
    expect(status).to_have_text(f"{len(labels)} of {len(all_words)} rows")
