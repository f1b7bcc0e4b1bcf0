"""Tests of the signed attention formula and of its independence from the token cache state."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from pytest import approx

from raysuite import UserError
from raysuite.config.loader import load_settings
from raysuite.config.schema import AuditSettings
from raysuite.data.schema import NO_WORD, TokenizedDocument
from tests.scoring.helpers import (
    TEXTS,
    build_untrained_scorer,
    calibrate_output_bias,
    tokenize_table,
)
from tests.tiny_models import FAMILIES

SIGNED_SETTINGS = AuditSettings(method="signed_attention")
EXAMPLES = pa.table({"text": TEXTS})
CLS, SEP = 0, 2


@pytest.mark.parametrize("head", ["aan", "san", "cnn"])
@pytest.mark.parametrize("family", FAMILIES)
def test_signed_attention_scales_attention_by_single_token_support(tmp_path, family, head):
    calibrate_output_bias(
        scorer := build_untrained_scorer(tmp_path, family, head, SIGNED_SETTINGS), EXAMPLES
    )
    supports = []
    for document in tokenize_table(scorer, EXAMPLES)[-8:]:
        unsigned = scorer.score_documents([document], "attention")
        single_tokens = [
            TokenizedDocument(np.array([CLS, token_id, SEP]), np.array([NO_WORD, 0, NO_WORD]))
            for token_id in document.ids
        ]
        logits = np.log(scorer.predict_probabilities(single_tokens))
        predicted = unsigned.probabilities.argmax()
        support = logits[:, predicted] - np.delete(logits, predicted, axis=1).max(axis=1)
        is_word = document.word_index != NO_WORD
        attention = unsigned.token_weights[:, 0].numpy() + is_word / is_word.sum()
        expected = attention * (support.clip(min=0) ** 2 + 1e-4)
        signed = scorer.score_documents([document], "signed_attention")
        assert signed.token_weights[:, 0].numpy() == approx(expected / expected.sum(), abs=1e-4)
        assert (signed.probabilities == unsigned.probabilities).all()
        assert signed.token_weights[:, 1:].equal(unsigned.token_weights[:, 1:])  # concept weights
        supports += list(support)
    assert min(supports) < 0 < max(supports)


def test_signed_attention_is_independent_of_token_cache_order(tmp_path):
    cold_scorer, warm_scorer = (
        build_untrained_scorer(tmp_path, audit=SIGNED_SETTINGS) for _ in range(2)
    )
    documents = tokenize_table(cold_scorer, EXAMPLES)
    for document in reversed(documents):
        warm_scorer.score_documents([document], "signed_attention")
    expected, actual = (
        scorer.score_documents(documents, "signed_attention").token_weights
        for scorer in (cold_scorer, warm_scorer)
    )
    torch.testing.assert_close(expected, actual, atol=1e-6, rtol=0)


def test_token_logit_cache_scores_each_token_once(tmp_path):
    scorer = build_untrained_scorer(tmp_path, audit=SIGNED_SETTINGS)
    documents = tokenize_table(scorer, EXAMPLES)
    scorer.score_documents(documents, "signed_attention")
    initial_count = scorer.processed_token_count
    scorer.score_documents(documents, "signed_attention")
    assert scorer.processed_token_count - initial_count == sum(map(len, documents)) < initial_count


def test_signed_attention_is_zero_for_text_without_tokens(tmp_path):
    words = build_untrained_scorer(tmp_path, audit=SIGNED_SETTINGS).explain_text("\u0301")["words"]
    assert sum(word["weight"] for word in words) == 0


@pytest.mark.parametrize("key", ["audit.method", "audit.compare"])
def test_settings_reject_signed_attention_for_aspect_model(key):
    with pytest.raises(UserError, match=r"model\.head=spc needs an aspect"):
        load_settings({"model.head": "spc", key: "signed_attention"})
