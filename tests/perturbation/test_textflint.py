"""Tests that run the real TextFlint in its separate environment."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite.errors import UserError
from raysuite.perturbation.types import TRANSFORMATIONS
from raysuite.perturbation.validation import validate_variant
from raysuite.storage.atomic import read_json
from tests.commands import extend_python_path, run_command
from tests.perturbation.source_rows import LEXICON, get_span_texts, make_source_row
from tests.process_monitor import NETWORK_GUARD_SOURCE
from tests.result_schemas import assert_matches_schema

DEFECT_CASES = {
    "own opinion": (
        "RevNon",
        make_source_row("The [lid] and the <strap> are {great} .", has_shared_opinion=True),
    ),
    "marker": ("RevTgt", make_source_row("The [lid] is {not good} .", "negative")),
    "span": ("RevTgt", make_source_row("It is {great} - [lid] .")),
    "repeated": ("AddDiff", make_source_row("The [strap] is {great} .")),
    "letter": ("AddDiff", make_source_row("A {great} [lid]")),
}
SPEEDUP_CASES = [
    (test_name, make_source_row(markup, has_shared_opinion=True))
    for test_name, spec in TRANSFORMATIONS.items()
    for markup in (
        "The [lid] and the <strap> are {great} . I don't love it, and it is 20 years old!",
        "We do not mind the <price> , and the [handle] is {good} . It's good for 3 people .",
    )
    if spec.is_default
]
TEXTFLINT_SCRIPT = """
import numpy, os, pickle, random, sys
from raysuite.errors import UserError
from raysuite.perturbation import textflint_adapter as adapter

(cases, speedup_cases), home = pickle.load(sys.stdin.buffer), os.environ["HF_HOME"]
phrases = {"negative": [("strap", ["the strap is poor"])] * 3}

def transform_speedup_cases():
    random.seed(0)
    numpy.random.seed(0)
    return [adapter.transform_row(test, row, phrases) for test, row in speedup_cases]

apply_speedups, adapter.apply_speedups = adapter.apply_speedups, lambda processor: None
unpatched_outputs = transform_speedup_cases()
apply_speedups(adapter._load_processor())
outputs = {name: adapter.transform_row(test, row, phrases) for name, (test, row) in cases.items()}
outputs |= {"unpatched": unpatched_outputs, "patched": transform_speedup_cases()}
outputs["spelling"] = adapter.transform_row("SpellingError", cases["letter"][1], None)
try:
    adapter.load_transformation("Tense")
except UserError as error:
    outputs["refusal"] = str(error)
outputs["moved"] = os.environ["HF_HOME"] != home
pickle.dump(outputs, sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def raw_outputs(textflint, tmp_path_factory):
    """Return TextFlint's unvalidated outputs from a subprocess under the network guard.

    The subprocess has one user-supplied resource file, for SpellingError.
    """
    directory = tmp_path_factory.mktemp("raw")
    (directory / "sitecustomize.py").write_text(NETWORK_GUARD_SOURCE)
    (directory / "UT_DATA").mkdir()
    (directory / "UT_DATA/spelling_en.txt").write_text("great graet\n")
    for name in ("SPACY_MODEL", "NLTK_DATA"):
        (directory / name).symlink_to(textflint.resources_directory / name)
    environment_variables = {
        "TR_CACHE_DIR": directory,
        "HF_HOME": "kept",
        "TRIPWIRE": directory / "tripwire",
    }
    process = subprocess.run(
        [textflint.python_executable, "-c", TEXTFLINT_SCRIPT],
        input=pickle.dumps((DEFECT_CASES, SPEEDUP_CASES)),
        stdout=subprocess.PIPE,
        env=os.environ | environment_variables | {"PYTHONPATH": extend_python_path(directory)},
        check=True,
    )
    return pickle.loads(process.stdout) | {"contacts": (directory / "tripwire").read_text()}


def test_textflint_opens_no_connection_and_reads_user_resources(raw_outputs):
    assert (raw_outputs["contacts"], raw_outputs["moved"]) == ("", False)
    assert (
        "verb_tenses.json" in raw_outputs["refusal"] and "textflint.files" in raw_outputs["refusal"]
    )
    assert raw_outputs["spelling"].text == "A graet lid"


def test_speedups_do_not_change_textflint_outputs(raw_outputs):
    assert all(raw_outputs["unpatched"])
    assert raw_outputs["patched"] == raw_outputs["unpatched"]


def test_validate_variant_handles_real_textflint_defects(raw_outputs):
    variants = {
        name: validate_variant(*case, raw_outputs[name], LEXICON)
        for name, case in DEFECT_CASES.items()
    }
    assert variants["own opinion"].rejection_reason == "the target's own opinion was changed"
    assert variants["repeated"].rejection_reason == "the added clause names the target"
    assert "DELETE" in raw_outputs["marker"].text and variants["marker"].text == "The lid is good."
    assert raw_outputs["letter"].text.startswith("A great li,")
    assert variants["letter"].text.startswith("A great lid,")
    assert get_span_texts(raw_outputs["span"].text, raw_outputs["span"].aspect) != ["lid"]
    assert get_span_texts(variants["span"].text, variants["span"].aspect) == ["lid"]


def test_robustness_counts_every_row_and_matches_evaluate_metrics(aspect_robustness, aspect_run):
    summary = read_json(aspect_robustness / "summary.json")
    assert not any(name.split(".")[0] == "textflint" for name in sys.modules)
    assert summary["accuracy"] == read_json(aspect_run / "metrics.json")["accuracy"]
    assert (
        0 <= summary["ars"] <= summary["accuracy"]
        and summary["slices"]["longest fifth"]["rows"] == 12
    )
    for name, test_metrics in summary["tests"].items():
        rejected_count = sum(test_metrics["dropped"].values()) + sum(
            test_metrics["not_applicable"].values()
        )
        assert (
            test_metrics["rows"] + rejected_count == 60
            and "TextFlint failed" not in test_metrics["dropped"]
        ), name
    for name in ("RevTgt", "RevNon", "AddDiff", "Typos", "Detokenise"):
        test_metrics, path = summary["tests"][name], aspect_robustness / f"perturbed/{name}.parquet"
        expected_metrics = raysuite.evaluate(aspect_run, path, {"audit.compare": []}, quiet=True)
        for key in ("rows", "accuracy"):
            assert expected_metrics[key] == pytest.approx(test_metrics[key])
        assert 0 < test_metrics["overlap"] <= 1


def test_variants_are_independent_of_row_order_and_worker_count(
    aspect_robustness, aspect_run, tmp_path
):
    # Reversed and repeated nine times, the rows fill several blocks for two workers.
    lines = (aspect_run.parent / "test.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "more.jsonl").write_text("".join(lines[::-1] * 9))
    settings = {
        "robustness": {"tests": "AddDiff,typos,SwapSynWordNet", "cache_gb": 0, "explained": 0}
    }
    raysuite.robustness(
        aspect_run, tmp_path / "more.jsonl", settings, out=tmp_path / "out", quiet=True
    )
    for name in ("AddDiff", "Typos", "SwapSynWordNet"):
        original_texts, repeated_texts = (
            pq.read_table(directory / f"perturbed/{name}.parquet")["text"].to_pylist()
            for directory in (aspect_robustness, tmp_path / "out")
        )
        assert repeated_texts == original_texts[::-1] * 9


def test_cached_robustness_run_skips_ray_and_applies_gate(aspect_robustness, aspect_run, tmp_path):
    directory = aspect_run.parent
    arguments = [
        aspect_run,
        directory / "test.jsonl",
        f"robustness.cache={directory / 'cache'}",
        "--json",
    ]
    failed_process = run_command(
        "robustness", *arguments, "--fail-under", "1", "--out", tmp_path / "out"
    )
    assert (
        failed_process.returncode == 1
        and "Ray" not in failed_process.stderr
        and "Scoring" not in failed_process.stderr
    )
    result = json.loads(failed_process.stdout)
    assert result["tests"] == read_json(aspect_robustness / "summary.json")["tests"]
    assert not result["passed"] and Path(result["report"]).exists()
    passed_process = run_command(
        "robustness", *arguments, "--fail-under", "ars=0", "--out", tmp_path / "two"
    )
    assert passed_process.returncode == 0


def test_robustness_runs_only_general_tests_for_document_model(
    textflint, finished_run, reviews, tmp_path
):
    summary = raysuite.robustness(
        finished_run,
        reviews / "test.parquet",
        {"robustness.cache_gb": 0},
        out=tmp_path / "out",
        quiet=True,
    )
    assert (summary["rows"], summary["skipped"], summary["ars"]) == (52, {"empty text": 1}, None)
    assert "RevTgt" not in summary["tests"] and summary["tests"]["WordCase"]["flip_rate"] == 0
    typos = pq.read_table(tmp_path / "out/perturbed/Typos.parquet")
    assert len(typos) > 45 and not any("br" in text.split() for text in typos["text"].to_pylist())


def test_setup_rejects_invalid_directories(tmp_path):
    (tmp_path / "notes.txt").touch()
    for key, message in [
        ("spacy", "no config.cfg"),
        ("wordnet", "no data.adj"),
        ("files", "UT_DATA"),
        ("home", "did not write"),
    ]:
        with pytest.raises(UserError, match=message):
            raysuite.setup({"textflint.home": tmp_path / "new", f"textflint.{key}": tmp_path})
    assert [entry.name for entry in tmp_path.iterdir()] == ["notes.txt"]


def test_setup_installs_on_every_node(textflint, shared_ray):
    result = raysuite.setup({"cluster.address": "auto"}, quiet=True)
    assert_matches_schema(raysuite.setup, result)
    assert (result["textflint"], len(result["nodes"])) == ("0.1.0", 1)
