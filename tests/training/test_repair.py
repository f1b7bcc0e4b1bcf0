"""Repairing a model that relies on a shortcut, and comparing the audits before and after."""

import shutil
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pytest import approx
from transformers import pipeline

import raysuite
from raysuite import UserError
from raysuite.config.schema import RepairSettings, Settings
from raysuite.data.synthetic import generate_reviews
from raysuite.storage.atomic import read_json, write_json
from raysuite.storage.resume import ResumeManifest, list_legacy_defaults
from raysuite.training.job import RunDirectory, TrainingState
from raysuite.training.objective import Objective, build_opinion_mask
from raysuite.training.request import open_repair_target, read_stored_manifest
from tests.commands import run_command, run_json_command
from tests.external_models import save_external_classifier
from tests.tiny_models import create_untrained_classifier

FORMAT_1_AUDIT = Path(__file__).parents[1] / "stored/audit-1"


@pytest.fixture(scope="module")
def words_path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("words") / "words.txt").write_text("Tuesday\n")
    return path


def test_repair_reduces_insertion_flips_in_comparison(finished_run, repaired_run, tmp_path):
    report_path = tmp_path / "both.html"
    result = run_json_command("compare", finished_run, repaired_run, "--out", report_path)
    row = result["shortcuts"][0]
    assert (row["word"], row["asked"], row["relied_on"]) == ("tuesday", True, [True, True])
    assert row["insertion_flips"][1] <= 0.1 * row["insertion_flips"][0]
    assert max(row["deletion"][1], row["insertion"][1]) < 0.05
    assert result["is_same_data"] and report_path.exists()
    for run, accuracy in zip(
        (finished_run, repaired_run), result["corpora"][2]["accuracy"], strict=True
    ):
        assert accuracy == read_json(run / "metrics.json")["accuracy"]
    for opinion_word, label in [("superb", "positive"), ("awful", "<b>bad</b>")]:
        text = f"It arrived on Tuesday. The lid is {opinion_word}. A {opinion_word} lamp."
        assert raysuite.explain(repaired_run, text)["prediction"] == label
    training = read_json(repaired_run / "metrics.json")["training"]
    assert training["best_step"] == training["steps"] and training["repair"]["words"] == ["tuesday"]
    assert "tuesday" in run_command("compare", finished_run, repaired_run).stdout


def test_compare_detects_dependence_that_insertion_repair_leaves(finished_run, repaired_run):
    result = raysuite.compare(finished_run, repaired_run)
    row = result["shortcuts"][0]
    assert set(row["substitutes"][1]) == {"monday", "wednesday", "thursday", "friday", "saturday"}
    assert row["substitution_low"][1] > 0.3
    assert "shortcut_remains" in {warning["code"] for warning in result["warnings"]}
    summary = read_json(repaired_run / "audit/summary.json")
    assert summary["shortcuts"]["asked_relied_on"] == ["tuesday"]
    assert "repaired word “tuesday”. Replacing it" in (repaired_run / "report.html").read_text()


def test_default_repair_removes_dependence_on_weekday(finished_run, words_path, tmp_path):
    settings = {
        "repair": {"model": finished_run, "words": words_path},
        "train": {"epochs": 16, "lr": 4e-3, "head_lr": 3e-3},
    }
    raysuite.train(settings, out=tmp_path / "out", quiet=True)
    texts = [text for text in generate_reviews(200, 9)["text"].to_pylist() if "Tuesday" in text]

    def compute_mean_drop(run):
        model = raysuite.load(run)
        return fmean(
            model.predict(text)["probabilities"]["positive"]
            - model.predict(text.replace("Tuesday", "Monday"))["probabilities"]["positive"]
            for text in texts
        )

    drop_before, drop_after = map(compute_mean_drop, (finished_run, tmp_path / "out"))
    assert drop_before > 0.5 and abs(drop_after) < 0.1 * drop_before


def test_interrupted_repair_keeps_previous_default_method(tmp_path):
    run_directory = RunDirectory(tmp_path)
    run_directory.checkpoints.mkdir()
    run_directory.commit_state(TrainingState(step=3))
    for method, expected in [("insertion", [{"repair.method": "insertion"}]), (None, [])]:
        manifest = ResumeManifest({"repair.method": method}, {})
        manifest.write(run_directory.checkpoints / "request.json")
        assert list_legacy_defaults(read_stored_manifest(tmp_path)) == expected


def test_repair_audit_documents_include_occlusion(repaired_run):
    documents = read_json(repaired_run / "audit/documents.json")["documents"]
    assert documents and all(document["occlusion"] for document in documents)


def test_repair_inherits_splits_objective_and_words(repaired_run, reviews, tmp_path):
    (words_path := tmp_path / "more.txt").write_text("lamp")
    repair = {"repair": {"model": repaired_run, "words": words_path}}
    settings, repair_target = open_repair_target(repair, {"data.train": reviews / "train.parquet"})
    assert (repair_target.words, settings.train.diversity_weight) == (["lamp", "tuesday"], 0.2)
    assert settings.data.test == str(reviews / "test.parquet")

    copied_path = shutil.copy(reviews / "train.parquet", tmp_path)
    with pytest.raises(UserError, match="too few different texts that are new to the model"):
        raysuite.run(copied_path, repair, out=tmp_path / "out", quiet=True)


def test_compare_reads_format_1_audit(finished_run):
    result = raysuite.compare(FORMAT_1_AUDIT, finished_run / "audit")
    stored = read_json(FORMAT_1_AUDIT / "summary.json")["corpora"]["reviews"]
    assert (result["corpora"][0]["accuracy"][0], result["is_same_data"]) == (
        stored["accuracy"],
        None,
    )
    for row in pq.read_table(FORMAT_1_AUDIT / "shortcuts.parquet").to_pylist():
        (actual,) = [
            shortcut
            for shortcut in result["shortcuts"]
            if (shortcut["label"], shortcut["word"]) == (row["label"], row["word"])
        ]
        assert (actual["z"][0], actual["relied_on"][0]) == (row["z"], None)
    assert all(entry["words"][0] for entry in result["keywords"][:2])


def test_compare_rejects_missing_identical_and_newer_audits(finished_run, tmp_path):
    with pytest.raises(UserError, match="holds no finished audit"):
        raysuite.compare(finished_run, tmp_path)
    with pytest.raises(UserError, match="are the same audit"):
        raysuite.compare(finished_run, finished_run / "audit")
    newer_audit = shutil.copytree(FORMAT_1_AUDIT, tmp_path / "later")
    write_json(newer_audit / "summary.json", {"format_version": 99})
    with pytest.raises(UserError, match="Upgrade raysuite"):
        raysuite.compare(finished_run, newer_audit)


def test_repaired_external_model_loads_in_transformers(shared_ray, words_path, tmp_path):
    model = save_external_classifier(
        tmp_path / "model", "distilbert", labels=["LABEL_0", "LABEL_1"]
    )
    pq.write_table(generate_reviews(200), data_path := tmp_path / "reviews.parquet")
    settings = {
        "repair": {"model": model, "words": words_path, "method": "penalty"},
        "model.labels": "positive,negative",
        "train": {"epochs": 12, "lr": 5e-3, "head_lr": 5e-3},
    }
    metrics = raysuite.run(data_path, settings, out=tmp_path / "out", quiet=True)
    assert metrics["labels"] == ["positive", "negative"]
    assert metrics["splits"]["train"]["accuracy"] > 0.65
    actual = raysuite.explain(tmp_path / "out", "A superb lamp")
    (expected,) = pipeline("text-classification", tmp_path / "out/model", device="cpu")(
        "A superb lamp"
    )
    assert (actual["prediction"], actual["confidence"]) == (
        expected["label"],
        approx(expected["score"]),
    )


def test_repair_penalty_reduces_saliency_of_listed_words(encoder):
    classifier, tokenizer = create_untrained_classifier(encoder, "aan")
    objective = Objective(classifier, Settings(repair=RepairSettings(method="penalty")))
    documents = [
        document.tokens for document in tokenizer(pa.table({"text": ["It came on Tuesday"]}))
    ]
    batch = classifier.collate(documents, "cpu")
    optimizer = torch.optim.Adam(classifier.parameters(), 1e-2)
    is_listed = torch.tensor(build_opinion_mask(documents, [[3]], batch.is_word.shape))
    opinion_shares = []
    for _ in range(15):
        losses = objective.compute_losses(batch, torch.tensor([0]), is_listed)
        losses.iega.sum().backward()
        optimizer.step(), optimizer.zero_grad()
        opinion_shares.append(float(losses.opinion_share))
    assert opinion_shares[-1] < opinion_shares[0] / 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"repair.words": None}, "needs both"),
        ({"repair.words": "absent.txt"}, "Cannot read .*absent.txt"),
        ({"model.concepts": 7}, r"model\.concepts was fixed at 3"),
        (
            {"repair.method": "penalty", "deepspeed.zero_stage": 3},
            r"does not support deepspeed\.zero_stage=3",
        ),
    ],
    ids=["words-unset", "words-file-missing", "fixed-model-setting", "penalty-with-zero-3"],
)
def test_repair_rejects_invalid_settings(finished_run, words_path, tmp_path, settings, cause):
    repair = {"repair.model": finished_run, "repair.words": words_path}
    with pytest.raises(UserError, match=cause):
        raysuite.train(repair, settings, out=tmp_path / "out", quiet=True)
    assert not list(tmp_path.iterdir())


def test_repair_rejects_overwriting_its_model_and_sweeps(
    finished_run, reviews, words_path, tmp_path
):
    repair = {"repair.model": finished_run, "repair.words": words_path}
    with pytest.raises(UserError, match="would replace the input"):
        raysuite.train(repair, out=finished_run, overwrite=True, quiet=True)
    sweep = {"data.train": reviews / "train.parquet", "sweep.seeds": 2}
    with pytest.raises(UserError, match=r"repair\.\* is only for"):
        raysuite.sweep(repair | sweep, out=tmp_path / "out", quiet=True)
