"""The statements in a comparison of two audits."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite.report.findings import describe_inputs, describe_word_changes
from raysuite.storage.atomic import read_json, write_json

SUBSTITUTION_KEYS = ("substitution", "substitution_flips", "substitution_trials", "substitutes")


def make_shortcut_row(**values):
    return {
        "word": "boston",
        "label": "spam",
        "asked": True,
        "reliance": [0.2, 0.1],
        "deletion": [0.3, 0.15],
        "insertion": [0.1, 0.05],
        "insertion_flips": [0.0, 0.0],
        **{key: [None, None] for key in SUBSTITUTION_KEYS},
    } | values


def test_describe_word_changes_reports_effect_sizes_without_flips():
    assert describe_word_changes(
        [make_shortcut_row(), make_shortcut_row(word="other", asked=False)]
    ) == [
        "Effect of “boston” on the probability of “spam”, in percentage points: the drop when it "
        "is deleted is 30.0 in A and 15.0 in B; the gain when it is inserted is 10.0 in A and "
        "5.0 in B."
    ]


def test_describe_word_changes_prefers_label_tested_in_both_audits():
    values = dict.fromkeys(("reliance", "deletion", "insertion", "insertion_flips"), (None, 0.4))
    tested_once = make_shortcut_row(label="ham", **values)
    (sentence,) = describe_word_changes([tested_once, make_shortcut_row()])
    assert "“spam”" in sentence
    (sentence,) = describe_word_changes([tested_once])
    assert "not tested in A and 40.0 in B" in sentence and "audit.words" in sentence


def write_audit(directory, rows):
    """Write the files that `compare` reads, for a model with the labels "ham" and "spam"."""
    directory.mkdir()
    summary = {
        "format_version": 2,
        "labels": ["ham", "spam"],
        "model": {"encoder": "tiny", "identity": directory.name},
        "settings": {"method": "attention"},
        "corpora": {"data": {"predicted": {"ham": 5, "spam": 5}}},
        "shortcuts": {"asked": ["boston"]},
    }
    write_json(directory / "summary.json", summary)
    table = pa.Table.from_pylist(
        [{"corpus": "data", "label": "spam", "rank": 1} | row for row in rows]
    )
    for name in ("shortcuts", "keywords"):
        pq.write_table(table, directory / f"{name}.parquet")
    return directory


def test_compare_warns_of_remaining_and_new_reliance(tmp_path):
    substitution = {"substitution": 0.7, "substitution_low": 0.5, "substitution_high": 0.9}
    substitution |= {"substitution_flips": 0.75, "substitution_trials": 12, "substitutes": ["rome"]}
    # The first audit has no substitution columns, like those of earlier versions.
    before = write_audit(
        tmp_path / "before",
        [
            {"word": "boston", "relied_on": True, "reliance": 0.5},
            {"word": "from", "relied_on": False, "reliance": 0.0},
        ],
    )
    rows = [
        {"word": "boston", "relied_on": True, "reliance": 0.0} | substitution,
        {"word": "from", "relied_on": True, "reliance": 0.4},
    ]
    result = raysuite.compare(
        before, write_audit(tmp_path / "after", rows), out=tmp_path / "a.html"
    )
    messages = {warning["code"]: warning["message"] for warning in result["warnings"]}
    assert messages.keys() == {"shortcut_remains", "new_reliance"}
    assert "“boston”" in messages["shortcut_remains"] and "“from”" in messages["new_reliance"]
    page = (tmp_path / "a.html").read_text()
    assert "the drop when it is replaced is not tested in A and 70.0 in B" in page
    assert "In B, replacing it by “rome” changes 9 of 12 predictions." in page

    repaired = write_audit(tmp_path / "repaired", [row | {"relied_on": False} for row in rows])
    assert raysuite.compare(before, repaired)["warnings"] == []


@pytest.mark.parametrize("is_same_model", [True, False, None])
def test_describe_inputs_reports_different_models_only_when_known(is_same_model):
    sentences = describe_inputs(is_same_model, is_same_data=False)
    assert ("different models" in sentences) == (is_same_model is False)
    assert ("can come from the model" in sentences) == (is_same_model is False)
    assert ("same model" in sentences) == (is_same_model is True)


def test_compare_detects_same_model(finished_run, repaired_run, reviews, tmp_path):
    audit_directory = tmp_path / "audit"
    raysuite.audit(
        finished_run, reviews / "dev.parquet", {"audit.edits": 0}, out=audit_directory, quiet=True
    )
    result = raysuite.compare(finished_run, audit_directory, out=tmp_path / "page.html")
    assert (result["is_same_model"], result["is_same_data"]) == (True, False)
    assert "A and B audit the same model." in (tmp_path / "page.html").read_text()
    assert raysuite.compare(repaired_run, audit_directory)["is_same_model"] is False

    older_audit = shutil.copytree(audit_directory, tmp_path / "older")
    summary = read_json(older_audit / "summary.json")
    del summary["model"]["identity"]
    write_json(older_audit / "summary.json", summary)
    assert raysuite.compare(older_audit, audit_directory)["is_same_model"] is None


def test_compare_omits_keywords_of_model_not_above_baseline(finished_run, tmp_path):
    failed_audit = shutil.copytree(finished_run / "audit", tmp_path / "failed")
    summary = read_json(failed_audit / "summary.json")
    summary["assessment"]["above_baseline"] = False
    summary["warnings"] = [{"code": "not_above_baseline", "message": "Not better."}]
    write_json(failed_audit / "summary.json", summary)
    result = raysuite.compare(finished_run, failed_audit, out=tmp_path / "page.html")
    assert {tuple(map(bool, entry["words"])) for entry in result["keywords"]} == {(True, False)}
    assert "In audit B: Not better." in (tmp_path / "page.html").read_text()
