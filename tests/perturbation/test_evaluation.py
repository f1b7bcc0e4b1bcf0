import numpy as np
import pytest
from sklearn.metrics import f1_score

from raysuite.config.command_settings import RobustnessSettings
from raysuite.config.schema import DataSettings
from raysuite.data.corpus import open_corpus
from raysuite.data.readers.columns import ColumnRequest
from raysuite.errors import UserError
from raysuite.perturbation.gate import apply_gate, parse_threshold_values, resolve_thresholds
from raysuite.perturbation.metrics import (
    GroupedBootstrap,
    compute_robustness_metrics,
    summarize_with_interval,
)
from raysuite.perturbation.planning import read_source_rows, resolve_polarities, split_arts_variants
from raysuite.perturbation.prediction import SuitePredictions
from raysuite.perturbation.types import RobustnessSuite, RobustnessTest, Variant
from raysuite.scoring.pairs import compute_explanation_overlap
from tests.perturbation.source_rows import POLARITIES, make_source_row

POSITIVE, NEGATIVE, LABELS = "positive", "negative", list(POLARITIES)


@pytest.fixture(scope="module")
def example_metrics():
    """Return the metrics of five positive rows. Only row 0 is correct on source and aspect tests.

    row  source  RevTgt   AddDiff  Typos
    0    right   right    right    wrong
    1    right   wrong    right    right
    2    wrong   right    right    wrong
    3    right   dropped  wrong    right
    4    right   none     none     right
    """
    sources = [
        make_source_row(f"The [lid] {row_index}", row_index=row_index) for row_index in range(5)
    ]
    same_label = Variant("x", POSITIVE)
    reversed_label = Variant("x", NEGATIVE)
    inapplicable = Variant(rejection_reason="no opinion words")
    tests = {
        "RevTgt": RobustnessTest(
            "", [reversed_label] * 3 + [Variant("x", rejection_reason="doubt"), inapplicable]
        ),
        "AddDiff": RobustnessTest("", [same_label] * 4 + [inapplicable]),
        "RevNon": RobustnessTest("", [inapplicable] * 5),
        "Typos": RobustnessTest("", [same_label] * 5),
    }
    variant_predictions = {
        "RevTgt": [NEGATIVE, POSITIVE, NEGATIVE],
        "AddDiff": [POSITIVE, POSITIVE, POSITIVE, NEGATIVE],
        "Typos": [NEGATIVE, POSITIVE, NEGATIVE, POSITIVE, POSITIVE],
    }
    overlaps = {
        name: [0.2, 0.6] + [None] * (len(predicted_labels) - 2)
        for name, predicted_labels in variant_predictions.items()
    }
    predictions = SuitePredictions(
        [POSITIVE, POSITIVE, NEGATIVE, POSITIVE, POSITIVE], variant_predictions, overlaps, []
    )
    return compute_robustness_metrics(
        RobustnessSuite(sources, LABELS, tests, {"part": [1, 2]}), predictions
    )


def test_robustness_metrics_match_hand_computed_values(example_metrics):
    assert (example_metrics["ars"], example_metrics["ars_rows"], example_metrics["accuracy"]) == (
        1 / 4,
        4,
        4 / 5,
    )
    # Macro-F1 excludes the labels that have no rows in the test.
    assert example_metrics["tests"]["RevTgt"]["macro_f1"] == 0.8
    keys = ("rows", "accuracy_before", "accuracy", "accuracy_change", "flip_rate", "ars", "overlap")
    assert [example_metrics["tests"]["RevTgt"][key] for key in keys] == pytest.approx(
        [3, 2 / 3, 2 / 3, 0, 1 / 3, 1 / 3, 0.4]
    )
    assert [example_metrics["tests"]["Typos"][key] for key in keys] == pytest.approx(
        [5, 0.8, 0.6, -0.2, 0.2, 0.6, 0.4]
    )
    assert example_metrics["tests"]["RevTgt"]["dropped"] == {"doubt": 1}
    assert example_metrics["tests"]["RevNon"]["not_applicable"] == {"no opinion words": 5}
    assert (
        example_metrics["tests"]["RevNon"]["accuracy"],
        example_metrics["slices"]["part"]["accuracy"],
    ) == (None, 0.5)


def test_apply_gate_checks_accuracy_and_ars_thresholds(example_metrics):
    def list_failures(arguments):
        values = parse_threshold_values("fail_under", arguments)
        thresholds = resolve_thresholds("fail_under", values, example_metrics["tests"], LABELS)
        result = apply_gate(thresholds, [example_metrics | {"name": ""}], min_rows=1)
        return [failure["test"] for failure in result["shortfalls"]]

    assert list_failures(None) == list_failures("accuracy=0.6") == []
    assert list_failures(["accuracy=0.7", "RevTgt:accuracy=0.5", "Typos:accuracy=0"]) == []
    assert list_failures("accuracy=0.7") == ["RevTgt", "Typos"]
    assert list_failures({"ars": 0.26, "RevNon": 0}) == ["ars", "RevNon"]


def test_bootstrap_matches_binomial_interval_and_groups_duplicate_texts():
    rng = np.random.default_rng(1)
    gold_labels, predicted_labels = rng.integers(3, size=(2, 900))
    bootstrap = GroupedBootstrap(list(map(str, range(900))))
    assert bootstrap.compute_macro_f1(gold_labels, predicted_labels)[0] == pytest.approx(
        f1_score(gold_labels, predicted_labels, average="macro")
    )
    low, high = summarize_with_interval(
        "a", bootstrap.compute_mean(gold_labels == predicted_labels)
    )["a_interval"]
    assert high - low == pytest.approx(2 * 1.96 * (2 / 9 / 900) ** 0.5, rel=0.1)
    duplicated_scores = GroupedBootstrap(list(map(str, range(900))) * 4).compute_mean(
        np.tile(gold_labels == predicted_labels, 4)
    )
    assert summarize_with_interval("a", duplicated_scores)["a_interval"] == pytest.approx(
        [low, high]
    )


def test_explanation_overlap_aligns_shifted_words():
    def make_explanation(text, top_words):
        starts = np.cumsum([0, *(len(word) + 1 for word in text.split())])
        words = [
            {"start": start, "end": start + len(word), "weight": word in top_words.split()}
            for word, start in zip(text.split(), starts, strict=False)
        ]
        return {"text": text, "words": words}

    before = make_explanation("a b c d e f g", "c d e f g")
    assert (
        compute_explanation_overlap(before, make_explanation("new a b c dd e f g", "c dd e f g"))
        == 1
    )
    assert (
        compute_explanation_overlap(before, make_explanation("a b c d e f g h", "a b h f g")) == 0.4
    )


@pytest.mark.parametrize(
    ("domain", "expected_counts"),
    [("laptop", [638, 466, 135, 638]), ("rest", [1120, 846, 444, 1120])],
)
def test_split_arts_variants_groups_variants_by_source(domain, expected_counts, real_data):
    request = ColumnRequest(DataSettings(id="id"), "required", aspect_mode="required")
    corpus = open_corpus("", real_data / f"robustness/arts/{domain}_test_enriched.json", request)
    sources, tests, orphan_count = split_arts_variants(
        read_source_rows(corpus, LABELS, POLARITIES, 10**6, 0)
    )
    assert [
        len(sources),
        *(len(test.accepted_indices) for test in tests.values()),
    ] == expected_counts
    assert (list(tests), orphan_count) == (["RevTgt", "RevNon", "AddDiff"], 0)


def test_resolve_polarities_requires_unambiguous_labels():
    default_settings = RobustnessSettings()
    explicit_settings = RobustnessSettings(positive="2", negative="0")
    assert resolve_polarities(["-1", "0", "1"], default_settings) == {
        "-1": NEGATIVE,
        "0": "neutral",
        "1": POSITIVE,
    }
    assert (
        resolve_polarities(["0", "1"], default_settings)
        == resolve_polarities(["0", "1", "2"], default_settings)
        == {}
    )
    assert resolve_polarities(["0", "1", "2"], explicit_settings) == {
        "0": NEGATIVE,
        "1": "neutral",
        "2": POSITIVE,
    }
    with pytest.raises(UserError, match="must name two"):
        resolve_polarities(["0", "1"], explicit_settings)
