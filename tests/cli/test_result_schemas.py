"""Validates real results against the schemas in `raysuite.results`.

The results of `demo`, `setup`, `check`, `reproduce`, `newsroom` and the job functions are validated
in the tests that already produce them.
"""

import json

import pytest
from pydantic import ValidationError

import raysuite
from tests.aspect_reviews import generate_aspect_records, write_records
from tests.result_schemas import assert_matches_schema


def read_result(path, keys=("out", "report")):
    """Return the result of the call that wrote the JSON file `path`, with its path `keys`."""
    return json.loads(path.read_text()) | dict.fromkeys(keys, str(path.parent))


def test_inspect_result_matches_schema(reviews, tmp_path):
    (unlabeled_path := tmp_path / "unlabeled.csv").write_text("text\nA superb tent\n")
    aspect_path = write_records(tmp_path / "aspects.jsonl", generate_aspect_records(10))
    for path in (reviews / "dev.parquet", unlabeled_path, aspect_path):
        assert_matches_schema(raysuite.inspect, raysuite.inspect(path))


def test_validation_rejects_undeclared_missing_and_mistyped_keys(reviews):
    result = raysuite.inspect(reviews / "dev.parquet")
    for invalid_result in (
        result | {"examples": [result["examples"][0] | {"undeclared": 1}]},
        {key: value for key, value in result.items() if key != "rows"},
        result | {"rows": "36"},
    ):
        with pytest.raises(ValidationError):
            assert_matches_schema(raysuite.inspect, invalid_result)


def test_run_and_audit_results_match_schemas(finished_run, repaired_run, aspect_run):
    for directory in (finished_run, repaired_run, aspect_run):
        assert_matches_schema(raysuite.run, read_result(directory / "metrics.json"))
        audit_result = read_result(directory / "audit/summary.json", ["report"])
        assert_matches_schema(raysuite.audit, audit_result)


def test_compare_result_matches_schema(finished_run, repaired_run, tmp_path):
    result = raysuite.compare(finished_run, repaired_run, out=tmp_path / "page.html")
    assert_matches_schema(raysuite.compare, result)


def test_sweep_and_train_results_match_schemas(frozen_sweep, aspect_sweep):
    for directory in (frozen_sweep, aspect_sweep):
        assert_matches_schema(raysuite.sweep, read_result(directory / "summary.json"))
        assert_matches_schema(raysuite.train, read_result(directory / "best/metrics.json", ["out"]))


def test_robustness_result_matches_schema(aspect_robustness):
    assert_matches_schema(raysuite.robustness, read_result(aspect_robustness / "summary.json"))


def test_evaluate_and_predict_results_match_schemas(aspect_run, tmp_path):
    data_path = aspect_run.parent / "test.jsonl"
    assert_matches_schema(raysuite.evaluate, raysuite.evaluate(aspect_run, data_path, quiet=True))
    result = raysuite.predict(aspect_run, data_path, out=tmp_path / "out.csv", quiet=True)
    assert_matches_schema(raysuite.predict, result)


def test_explain_and_loaded_model_results_match_schemas(finished_run, aspect_run):
    text = "The lid is great and the strap is poor ."
    for directory, settings, aspect in (
        (finished_run, {}, None),
        (finished_run, {"audit.method": "attention"}, None),
        (aspect_run, {}, "strap"),
    ):
        model = raysuite.load(directory, settings, quiet=True)
        assert_matches_schema(raysuite.explain, model.explain(text, aspect))
        assert_matches_schema(model.predict, model.predict(text, aspect))
        assert_matches_schema(model.predict, model.predict([text], aspect))
