"""Robustness tests that need no TextFlint: custom transforms, ARTS variants and user errors."""

import json
import random
import re
import time

import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite.config.schema import DataSettings
from raysuite.data.splits import open_splits
from raysuite.errors import UserError
from raysuite.storage.cache import DiskCache
from tests.aspect_reviews import generate_aspect_records, write_records
from tests.perturbation.source_rows import get_span_texts

NO_CACHE_SETTINGS = {"robustness.cache_gb": 0}
TRANSFORM_SCRIPT = """
import random

def greet(text):
    return random.choice(["Hello. ", "Well, ", "So "]) + text.replace("lid", "cover")
"""


@pytest.fixture
def robustness_runner(aspect_run, tmp_path):
    def run_robustness(
        settings, data=aspect_run.parent / "test.jsonl", model=aspect_run, **options
    ):
        overrides = NO_CACHE_SETTINGS | {"textflint.home": tmp_path / "absent"} | settings
        output_directory = tmp_path / "out"
        return raysuite.robustness(
            model, data, overrides, out=output_directory, overwrite=True, quiet=True, **options
        )

    return run_robustness


def test_custom_transform_is_seeded_and_aspect_spans_are_realigned(robustness_runner, tmp_path):
    (tmp_path / "mine.py").write_text(TRANSFORM_SCRIPT)
    random_state, texts = random.getstate(), []
    for seed in (0, 0, 1):
        summary = robustness_runner(
            {"robustness.tests": f"{tmp_path}/mine.py:greet", "robustness.seed": seed}
        )
        rows = pq.read_table(tmp_path / "out/perturbed/greet.parquet").to_pylist()
        texts.append([row["text"] for row in rows])
    assert texts[0] == texts[1] != texts[2] and random.getstate() == random_state
    records = generate_aspect_records(30, seed=1)
    terms = [record["tokens"][record["aspect"][0]] for record in records]
    assert summary["tests"]["greet"]["dropped"] == {"the aspect was changed": terms.count("lid")}
    assert all(
        get_span_texts(row["text"], row["aspect"]) == [terms[int(row["id"])]] for row in rows
    )


def test_robustness_scores_arts_variants_unmodified(robustness_runner, tmp_path):
    def make_entry(sentence, polarity):
        return {"sentence": sentence, "term": "lid", "polarity": polarity, "from": 4, "to": 7}

    entries = {
        "a_0": make_entry("The lid is great", "positive"),
        "a_0_adv1": make_entry("The lid is awful", "negative"),
        "b_0_adv3": make_entry("The lid is poor and the strap is great", "negative"),
        "b_0": make_entry("The lid is poor", "negative"),
    }
    (tmp_path / "arts.json").write_text(json.dumps(entries))
    summary = robustness_runner({}, tmp_path / "arts.json")
    assert (summary["rows"], list(summary["tests"])) == (2, ["RevTgt", "AddDiff"])
    pairs = pq.read_table(tmp_path / "out/pairs.parquet").to_pylist()
    assert [(pair["id"], pair["label"]) for pair in pairs] == [
        ("a_0", "negative"),
        ("b_0", "negative"),
    ]
    is_pair_correct = [
        (pair["prediction_before"], pair["prediction"]) == (pair["label_before"], pair["label"])
        for pair in pairs
    ]
    assert summary["ars"] == sum(is_pair_correct) / 2


def test_perturbed_rows_as_extra_data_do_not_leak_dev_or_test(
    robustness_runner, aspect_run, tmp_path
):
    train_path = write_records(tmp_path / "train.jsonl", generate_aspect_records(60, seed=5))
    robustness_runner(
        {"robustness.tests": []},
        train_path,
        functions={"polite": lambda text: f"Please note: {text}"},
    )
    # This file has no source text column.
    write_records(tmp_path / "out/perturbed/z.jsonl", generate_aspect_records(1, seed=9))
    data_options = {"train": str(train_path), "keep": ["label"]}
    base_splits = open_splits(DataSettings(**data_options), True)
    extended_splits = open_splits(
        DataSettings(**data_options, extra=str(tmp_path / "out/perturbed")), True
    )

    def read_column(corpus, name):
        return [value for table in corpus.iter_examples() for value in table[name].to_pylist()]

    texts = read_column(base_splits["train"], "text")
    assert read_column(extended_splits["train"], "text")[:-2] == texts + [
        f"Please note: {text}" for text in texts
    ]
    assert (
        len(set(read_column(extended_splits["train"], "row")))
        == extended_splits["train"].stats.annotated_row_count
        == 2 * len(texts) + 2
    )
    assert extended_splits["train"].stats.withheld_row_count == 120 - len(texts) > 0
    assert all(extended_splits[name].stats == base_splits[name].stats for name in ("dev", "test"))


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {}, "Run `raysuite setup`"),
        ({"robustness.tests": "Typo"}, {}, "Did you mean Typos"),
        ({"robustness.tests": "ReverseNeg"}, {}, "can change a text's label"),
        ({"robustness.tests": "Tense"}, {}, "UT_DATA/verb_tenses.json"),
        ({"robustness.tests": "nowhere.py:f"}, {}, "Cannot load the test"),
        ({"robustness.test": "Typos"}, {}, "Did you mean robustness.tests"),
        ({"robustness.tests": []}, {"functions": {"../up": str}}, "cannot name a test"),
        ({"robustness.tests": []}, {"functions": {"count": len}}, "must return a text or None"),
        ({"robustness.tests": []}, {"functions": {"number": int}}, "failed on row 0"),
        ({"robustness.tests": []}, {"functions": {"f": str}, "fail_under": "g=1"}, "names g"),
    ],
)
def test_robustness_rejects_invalid_arguments_with_cause(
    settings, options, message, robustness_runner, tmp_path
):
    with pytest.raises(UserError, match=re.escape(message)):
        robustness_runner(settings, **options)
    assert not list(tmp_path.iterdir())


def test_json_cache_is_private_and_evicts_oldest_entry(tmp_path):
    cache = DiskCache(tmp_path / "cache", max_bytes=250)
    for key in "abc":
        cache.store_json(key, key * 100)
        time.sleep(0.01)
    assert [cache.get_json(key) for key in "abc"] == [None, "b" * 100, "c" * 100]
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
