"""Outputs and interrupted commands of released commits still open and resume.

tests/stored/generate.py wrote the archives. These tests use only the public API and the stored
files, so that no internal renaming changes them.
"""

import json
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysuite
from tests.forked_workers import fork_ray_workers

STORED_DIRECTORY = Path(__file__).with_name("stored")
ROOT_PLACEHOLDER = b"@ROOT@"
TEXT_SUFFIXES = {".json", ".jsonl", ".yaml", ".html", ".csv"}
ASPECT_HEADS = ("spc", "aen", "lcf", "rgat")
MODELS = [(1, "aan"), *((2, name) for name in ("aan", "san", "cnn", "vectors", *ASPECT_HEADS))]
INFERENCE_TOLERANCE = 1e-4
# Rounding differs between CPUs and thread counts, and accumulates over the training steps.
TRAINING_TOLERANCE = 5e-3
# Added to a checkpoint's training time. A result includes it only if that checkpoint was loaded.
MARKER_SECONDS = 1e6


def extract_archive(format_version, root):
    """Extract an archive into `root`, and make the absolute paths in its text files point there."""
    with tarfile.open(STORED_DIRECTORY / f"format-{format_version}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    for path in root.rglob("*"):
        if path.suffix in TEXT_SUFFIXES:
            path.write_bytes(path.read_bytes().replace(ROOT_PLACEHOLDER, bytes(root)))
    return root


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The extracted archives by format version. Tests must not modify them."""
    return {
        version: extract_archive(version, tmp_path_factory.mktemp(f"format-{version}"))
        for version in (1, 2)
    }


@pytest.fixture
def writable_root(tmp_path):
    return extract_archive(2, tmp_path)


@pytest.fixture(scope="module")
def ray_session():
    with fork_ray_workers(), raysuite.session({"cluster.cpus": 1}):
        yield


def read_json(path):
    return json.loads(path.read_text())


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_rows(path):
    return pq.read_table(path).to_pylist()


def assert_rows_match(actual_rows, expected_rows, columns, tolerance):
    assert len(actual_rows) == len(expected_rows) > 0
    for column in columns:
        actual, expected = ([row[column] for row in rows] for rows in (actual_rows, expected_rows))
        assert actual == pytest.approx(expected, abs=tolerance), column


def assert_predictions_match(actual_rows, expected_rows, tolerance=INFERENCE_TOLERANCE):
    probability_columns = [name for name in expected_rows[0] if name.startswith("probability_")]
    assert len(probability_columns) >= 2
    assert_rows_match(actual_rows, expected_rows, ["id", *probability_columns], tolerance)


def resume_command(root, name, **options):
    """Repeat the call that left `interrupted/NAME.partial`, and return its result."""
    arguments = read_json(root / f"interrupted/{name}.json")
    command = getattr(raysuite, name)
    return command(*arguments, out=root / "interrupted" / name, quiet=True, **options)


def mark_checkpoint(run_directory):
    """Add `MARKER_SECONDS` to an unfinished checkpoint, and return its state."""
    path = run_directory / "checkpoints/state.json"
    state = read_json(path)
    assert state["step"] > 0 and not state["finished"]
    path.write_text(json.dumps(state | {"seconds": state["seconds"] + MARKER_SECONDS}))
    return state


def mark_part(path):
    """Set the kept `source` column of a stored part to "stored", and return its row count."""
    with zipfile.ZipFile(path) as part:
        members = {name: part.read(name) for name in part.namelist()}
    table = pa.ipc.open_stream(members["predictions"]).read_all()
    [index] = [index for index, name in enumerate(table.column_names) if name.endswith("source")]
    field = table.field(index)
    table = table.set_column(index, field, pa.array(["stored"] * len(table), field.type))
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table)
    with zipfile.ZipFile(path, "w") as part:
        for name, content in (members | {"predictions": buffer.getvalue().to_pybytes()}).items():
            part.writestr(name, content)
    return len(table)


@pytest.mark.parametrize(("format_version", "name"), MODELS)
def test_stored_model_predicts_released_probabilities(roots, tmp_path, format_version, name):
    root, output_path = roots[format_version], tmp_path / "predictions.jsonl"
    data = root / "inputs" / ("aspect-texts.jsonl" if name in ASPECT_HEADS else "texts.parquet")
    raysuite.predict(root / "models" / name, data, out=output_path, quiet=True)
    actual, expected = map(read_json_lines, (output_path, root / f"expected/{name}.jsonl"))
    assert_predictions_match(actual, expected)
    assert [row["prediction"] for row in actual] == [row["prediction"] for row in expected]


@pytest.mark.parametrize("format_version", [1, 2])
def test_stored_audit_compares_with_new_audit_of_stored_model(roots, tmp_path, format_version):
    root, new_audit = roots[format_version], tmp_path / "new"
    stored_audit = root / "expected/audit"
    summary = read_json(stored_audit / "summary.json")
    assert summary["format_version"] == format_version
    settings = {"audit.method": summary["settings"]["method"]}
    corpus = root / "inputs/corpus.parquet"
    raysuite.audit(root / "models/aan", corpus, settings, out=new_audit, quiet=True)
    assert_predictions_match(
        read_rows(new_audit / "predictions.parquet"),
        read_rows(stored_audit / "predictions.parquet"),
    )

    comparison = raysuite.compare(stored_audit, new_audit, out=tmp_path / "comparison.html")
    [scores] = comparison["corpora"]
    assert scores["accuracy"] == pytest.approx([summary["corpora"]["corpus"]["accuracy"]] * 2)
    assert comparison["methods"] == [settings["audit.method"]] * 2
    assert "tuesday" in Path(comparison["report"]).read_text()


@pytest.mark.parametrize(
    ("format_version", "name"),
    [(1, "audit"), (2, "audit"), (2, "run"), (2, "sweep"), (2, "robustness")],
)
def test_show_embeds_stored_report(roots, format_version, name):
    frame = raysuite.show(roots[format_version] / "expected" / name)._repr_html_()
    assert "<iframe" in frame and "accuracy" in frame.lower()


def test_interrupted_audit_reuses_stored_parts(writable_root):
    parts = (writable_root / "interrupted/audit.partial/_parts").glob("*.zip")
    stored_row_count = sum(map(mark_part, parts))
    resume_command(writable_root, "audit")
    actual_audit, expected_audit = (
        writable_root / f"{n}/audit" for n in ("interrupted", "expected")
    )

    predictions = read_rows(actual_audit / "predictions.parquet")
    new_row_count = len(predictions) - stored_row_count
    assert stored_row_count > 0 and new_row_count > 0
    expected_sources = ["stored"] * stored_row_count + ["synthetic"] * new_row_count
    assert [row["source"] for row in predictions] == expected_sources
    assert_predictions_match(predictions, read_rows(expected_audit / "predictions.parquet"))

    actual_keywords, expected_keywords = (
        sorted(read_rows(audit / "keywords.parquet"), key=lambda row: (row["label"], row["word"]))
        for audit in (actual_audit, expected_audit)
    )
    columns = ["label", "word", "score"]
    assert_rows_match(actual_keywords, expected_keywords, columns, INFERENCE_TOLERANCE)


def test_interrupted_run_rejects_changed_setting(writable_root):
    data, settings = read_json(writable_root / "interrupted/run.json")
    output_directory = writable_root / "interrupted/run"
    with pytest.raises(raysuite.UserError, match=r"train\.lr"):
        raysuite.run(data, settings | {"train.lr": 1e-3}, out=output_directory, quiet=True)


@pytest.mark.parametrize(
    ("name", "overrides", "expected_message"),
    [
        ("run", {"data.duplicates": "near"}, "data.duplicates was exact and is now near"),
        ("sweep", {"train.lr": 1e-3}, "train.lr was 0.004 and is now 0.001"),
        ("audit", {"audit.steps": 8}, "audit.steps was 32 and is now 8"),
    ],
)
def test_interrupted_command_rejects_override(writable_root, name, overrides, expected_message):
    *paths, settings = read_json(arguments_path := writable_root / f"interrupted/{name}.json")
    arguments_path.write_text(json.dumps([*paths, settings | overrides]))
    with pytest.raises(raysuite.UserError, match=expected_message):
        resume_command(writable_root, name)


@pytest.mark.parametrize(
    ("name", "input_name"), [("run", "train"), ("sweep", "train"), ("audit", "corpus")]
)
def test_interrupted_command_rejects_changed_data(writable_root, name, input_name):
    path = writable_root / f"inputs/{input_name}.parquet"
    pq.write_table(pq.read_table(path).slice(20), path)
    with pytest.raises(raysuite.UserError, match="data has changed"):
        resume_command(writable_root, name)


@pytest.mark.usefixtures("ray_session")
def test_interrupted_run_resumes_from_checkpoint(writable_root):
    state = mark_checkpoint(writable_root / "interrupted/run.partial")
    actual = resume_command(writable_root, "run")["training"]
    expected = read_json(writable_root / "expected/run/metrics.json")["training"]

    assert actual["seconds"] > MARKER_SECONDS
    assert state["step"] < actual["steps"] == expected["steps"]
    assert actual["tokens"] == expected["tokens"]
    assert actual["best_step"] == expected["best_step"]
    assert_rows_match(
        actual["evaluations"], expected["evaluations"], ["step", "loss"], TRAINING_TOLERANCE
    )
    assert_predictions_match(
        read_rows(writable_root / "interrupted/run/audit/predictions.parquet"),
        read_rows(writable_root / "expected/run/audit/predictions.parquet"),
        TRAINING_TOLERANCE,
    )


@pytest.mark.usefixtures("ray_session")
def test_interrupted_sweep_keeps_finished_trial_and_resumes_running_trial(writable_root):
    work_directory = writable_root / "interrupted/sweep.partial/work"
    assert list(work_directory.glob("tokens/*/*.pickle"))
    finished_trial = read_json(work_directory / "ledger/0.json")
    assert finished_trial["status"] == "finished"
    mark_checkpoint(work_directory / "trials/1")
    resume_command(writable_root, "sweep")

    actual = read_rows(writable_root / "interrupted/sweep/trials.parquet")
    expected = read_rows(writable_root / "expected/sweep/trials.parquet")
    assert actual[0]["seconds"] == finished_trial["seconds"]
    assert [row["training_seconds"] > MARKER_SECONDS for row in actual] == [False, True, False]
    columns = ["trial", "train.head_lr", "status", "steps", "chosen", "accuracy", "macro_f1"]
    assert_rows_match(actual, expected, columns, TRAINING_TOLERANCE)
