import csv
import json
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from pytest import approx
from typer.testing import CliRunner

import raysuite
from raysuite.cli.main import app
from tests.commands import run_command, run_json_command
from tests.markup import MARKUP_LABEL


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.slow
def test_inspect_loads_neither_ray_nor_torch(reviews):
    program = "import sys, raysuite; raysuite.inspect(sys.argv[1]); print(*sys.modules)"
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", program, reviews], text=True
    ).split()
    assert "pyarrow" in loaded_modules
    assert not {"ray", "torch", "transformers"} & set(loaded_modules)


@pytest.mark.slow
def test_inspect_prints_text_and_json(reviews):
    actual = run_json_command("inspect", reviews / "dev.parquet")
    assert (actual["rows"], actual["labels"]) == (36, {MARKUP_LABEL: 19, "positive": 17})
    assert "Left out: 1 with empty text" in run_cli("inspect", reviews / "dev.parquet").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "No file or directory matches"),
        (["two.csv", "data.text=body"], "no column 'body'"),
        (["one.csv"], "at least two classes"),
        (["two.csv", "cluster.workers=999"], "can never be placed"),
        (["two.csv", "model.concept=5"], "Did you mean model.concepts?"),
        (["two.csv", "model.encoder=."], "Cannot load model.encoder"),
        (["two.csv", "model.encoder=lstm"], "model.vectors=FILE"),
        (["two.csv", "model.vectors=glove.txt"], "is not a file"),
        (["two.csv", "speed.cuda_graphs=true", "deepspeed.zero_stage=3"], "cannot run with"),
        (["two.csv", "one.csv"], "Unexpected argument"),
        ([], "DATA is missing"),
    ],
)
def test_run_exits_2_on_user_error_before_ray_starts(tmp_path, arguments, message):
    (tmp_path / "one.csv").write_text("text,label\nx,a\ny,a\n")
    (tmp_path / "two.csv").write_text(
        "text,label\n" + "".join(f"x{index},{index % 2}\n" for index in range(40))
    )
    process = run_command("run", *arguments, "--out", "out", "--json", cwd=tmp_path)
    assert process.returncode == 2
    assert message in json.loads(process.stdout)["error"]
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert "Starting Ray" not in process.stderr
    assert {entry.name for entry in tmp_path.iterdir()} == {"one.csv", "two.csv"}


def test_run_refuses_to_overwrite_finished_run(finished_run, reviews):
    result = run_cli("run", reviews / "train.parquet", "--out", finished_run)
    assert result.exit_code == 2
    assert "--overwrite" in result.stderr


def test_predict_with_moved_model_matches_audit(finished_run, reviews, tmp_path):
    shutil.copytree(finished_run / "model", tmp_path / "moved")
    output_path = tmp_path / "out.parquet"
    result = run_json_command(
        "predict", tmp_path / "moved", reviews / "test.parquet", "--out", output_path
    )
    assert (result["rows"], result["scored"]) == (53, 52)
    expected_rows = pq.read_table(finished_run / "audit/predictions.parquet").to_pylist()[-53:]
    actual_rows = pq.read_table(output_path).to_pylist()
    assert {actual["prediction"] for actual in actual_rows} == {MARKUP_LABEL, "positive", None}
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        for column in ("id", "prediction", "reason", "top_words"):
            assert actual[column] == expected[column]
        assert actual["probability_positive"] == approx(expected["probability_positive"], abs=1e-5)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "parts"])
def test_predict_writes_one_row_per_unlabeled_row(finished_run, tmp_path, name):
    (tmp_path / "in.csv").write_text("key;Text;shop\n007;A superb tent;x\n008;;y\n009;Awful;z\n")
    output_path = tmp_path / name
    arguments = ["predict", finished_run, tmp_path / "in.csv", "data.id=key", "data.keep=shop"]
    assert "Wrote 3 rows" in run_cli(*arguments, "--out", output_path).stdout
    if name == "parts":
        rows = pq.read_table(output_path).to_pylist()
    else:
        lines = output_path.read_text().splitlines()
        rows = list(csv.DictReader(lines) if name.endswith("csv") else map(json.loads, lines))
    assert [(row["id"], row["shop"]) for row in rows] == [("007", "x"), ("008", "y"), ("009", "z")]
    assert [row["reason"] or None for row in rows] == [None, "empty text", None]
    assert [bool(row["prediction"]) for row in rows] == [True, False, True]
    assert run_cli(*arguments, "--out", output_path).exit_code == 2
    assert run_cli(*arguments, "--out", output_path, "--overwrite").exit_code == 0


def test_explain_escapes_markup_and_control_characters(finished_run):
    text = "[bold]It doesn't work[/bold] \x1b[2J awful"
    result = run_cli("explain", finished_run, "--text", text)
    assert "[bold]It doesn't work[/bold]" in result.stdout
    assert "\x1b[2J" not in result.stdout
    explanation = json.loads(run_cli("explain", finished_run, "--text", text, "--json").stdout)
    assert explanation == raysuite.explain(finished_run, text)
    assert sum(concept["weight"] for concept in explanation["concepts"]) == approx(1)
    assert "doesn't" in [text[word["start"] : word["end"]] for word in explanation["words"]]


def test_evaluate_prints_accuracy(finished_run, reviews):
    accuracy = json.loads((finished_run / "metrics.json").read_text())["accuracy"]
    assert f"{accuracy:.3f}" in run_cli("evaluate", finished_run, reviews / "test.parquet").stdout


def test_explain_raises_user_error_for_unusable_model(finished_run, tmp_path):
    with pytest.raises(raysuite.UserError, match="holds no raysuite model"):
        raysuite.explain(tmp_path, "text")
    with pytest.raises(raysuite.UserError, match="fixed at 3"):
        raysuite.explain(finished_run, "text", {"model.concepts": 5})
    shutil.copytree(finished_run / "model", tmp_path / "model")
    (tmp_path / "model/raysuite.json").write_text('{"format_version": 99}')
    with pytest.raises(raysuite.UserError, match="Upgrade raysuite"):
        raysuite.explain(tmp_path, "text")
