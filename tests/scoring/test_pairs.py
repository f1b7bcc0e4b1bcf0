"""The scoring of documents together with their perturbed versions."""

import pyarrow as pa

from raysuite.data.synthetic import generate_reviews
from raysuite.scoring.interface import ScoringRequest
from raysuite.scoring.pairs import score_pairs
from tests.scoring.helpers import (
    ATTENTION,
    build_untrained_scorer,
    calibrate_output_bias,
    tokenize_table,
)


def test_score_pairs_scores_equal_model_inputs_once(tmp_path):
    scorer, reviews = build_untrained_scorer(tmp_path), generate_reviews(20, 0)
    calibrate_output_bias(scorer, reviews)
    texts = list(dict.fromkeys(reviews["text"].to_pylist()))
    documents = tokenize_table(scorer, pa.table({"text": texts}))
    label_ids = scorer.predict_probabilities(documents).argmax(axis=1)
    assert len(set(label_ids)) > 1
    common_fields = {"label": "a", "reason": None, "is_compared": False, "may_be_shown": False}
    rows = [
        {"text": text + suffix, "test": test_name, "source": 2 * index} | common_fields
        for index, text in enumerate(texts)
        for test_name, suffix in [(None, ""), ("Spacing", " ")]
    ]
    scorer.take_token_count()
    result = score_pairs(scorer, pa.Table.from_pylist(rows), ScoringRequest(ATTENTION))
    assert result["predictions"] == [scorer.labels[label_id] for label_id in label_ids.repeat(2)]
    assert scorer.take_token_count() == sum(map(len, documents))
