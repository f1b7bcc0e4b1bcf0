"""Word vector files, and the encoders that are built from them."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

from raysuite import UserError
from raysuite.config.loader import load_settings
from raysuite.data.readers.word_files import read_word_vectors
from raysuite.data.splits import open_splits
from raysuite.explanations.attribution import compute_embedding_gradients
from raysuite.models.weights import save_encoder
from raysuite.models.word_vectors import build_word_vector_encoder
from tests.tiny_models import create_untrained_classifier
from tests.training.helpers import prepare_test_job

VALID_CONTENT = "the 0.5 -1 2e-1\n8 1 2 3\nn't 0 0 1\ndoes 0 1 0\nNA 4 5 6\n\" 7 8 9\ncafé 1 1 1\n"


def write_vectors_file(directory, content):
    (directory / "vectors.txt").write_bytes(content.encode())
    return directory / "vectors.txt"


@pytest.mark.parametrize(
    "content",
    [
        VALID_CONTENT,
        "\ufeff" + VALID_CONTENT.replace("\n", " \r\n\r\n"),
        VALID_CONTENT.replace(" ", "\t").rstrip(),
        VALID_CONTENT.replace(" ", "  "),
        "7 3\n" + VALID_CONTENT,
        VALID_CONTENT + "the 9 9 9\n\u00a0 1 2 3\n",
    ],
)
def test_read_vectors_accepts_format_variants(tmp_path, content):
    words, vectors = read_word_vectors(write_vectors_file(tmp_path, content))
    assert words == ["the", "8", "n't", "does", "NA", '"', "café"]
    assert vectors[:2] == pytest.approx(np.array([[0.5, -1, 0.2], [1, 2, 3]]))
    assert vectors.shape == (7, 3)


def test_read_vectors_accepts_words_with_spaces(tmp_path):
    assert read_word_vectors(write_vectors_file(tmp_path, "a 1 2\n. . . 3 4\n"))[0] == [
        "a",
        ". . .",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "is empty"),
        ("text,label\nfine,1\n", "line 1: there are no numbers"),
        (VALID_CONTENT + "cut 1", "line 8: expected 3 numbers"),
        (VALID_CONTENT + "cut 1 2", "line 8: expected 3 numbers"),
        (VALID_CONTENT + "wide 1 2 3 4", "line 8: expected 3 numbers"),
        (VALID_CONTENT + "wide\t1\t2\t3\t4", "line 8: expected 3 numbers"),
        (VALID_CONTENT + "odd 1 nan 3", "line 8: expected 3 numbers"),
    ],
)
def test_read_vectors_reports_malformed_line_number(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_word_vectors(write_vectors_file(tmp_path, content))


def test_read_vectors_accepts_gzip_and_rejects_zip(tmp_path):
    for name in ("vectors.gz", "vectors.zip"):
        (tmp_path / name).write_bytes(gzip.compress(VALID_CONTENT.encode()))
    actual, expected = map(
        read_word_vectors, (tmp_path / "vectors.gz", write_vectors_file(tmp_path, VALID_CONTENT))
    )
    assert repr(actual) == repr(expected)
    with pytest.raises(UserError, match="Unpack"):
        read_word_vectors(tmp_path / "vectors.zip")


def test_word_vectors_reject_low_coverage_and_bfloat16(tmp_path, reviews):
    overrides = {
        "data.train": reviews,
        "model.vectors": write_vectors_file(tmp_path, "0.1 0.2 0.3\n"),
    }
    splits = open_splits(load_settings(overrides).data, needs_test=False)
    with pytest.raises(UserError, match=r"100% of its text becomes unknown tokens"):
        prepare_test_job(load_settings(overrides), splits, tmp_path)
    with pytest.raises(UserError, match="runs in float32, and not in bfloat16"):
        load_settings(overrides, {"deepspeed.precision": "bfloat16"})


def save_word_vector_encoder(directory, use_lstm, content=VALID_CONTENT):
    encoder, tokenizer = build_word_vector_encoder(
        write_vectors_file(directory, content), use_lstm, seed=0
    )
    save_encoder(encoder, directory)
    tokenizer.save_pretrained(directory)
    return directory


def test_word_vector_tokenizer_follows_file_splitting_and_casing(tmp_path):
    def embed_text(content, text):
        classifier, tokenizer = create_untrained_classifier(
            save_word_vector_encoder(tmp_path, False, content), "cnn"
        )
        (document,) = tokenizer(pa.table({"text": [text]}))
        states = classifier.compute_hidden_states(classifier.collate([document.tokens], "cpu"))
        return document.words, states[1:-1].tolist()

    words, actual = embed_text(VALID_CONTENT, "Doesn’t [unk token] 8")
    assert words == ["doesn't", "[", "unk", "token", "]", "8"]
    assert actual == [[0, 1, 0], [0, 0, 1], *[[0, 0, 0]] * 4, [1, 2, 3]]
    assert embed_text("Apple 1 1\napple 2 2\n", "Apple apple")[1] == [[1, 1], [2, 2]]


def test_lstm_encoder_matches_torch_bidirectional_lstm(tmp_path):
    classifier, tokenizer = create_untrained_classifier(
        save_word_vector_encoder(tmp_path, use_lstm=True), "aan"
    )
    encoder = classifier.encoder
    reference_lstm = torch.nn.LSTM(3, 300, num_layers=2, bidirectional=True)
    for layers, suffix in [(encoder.onwards, ""), (encoder.backwards, "_reverse")]:
        for layer_index, layer in enumerate(layers):
            for name, weights in layer.named_parameters():
                getattr(reference_lstm, f"{name[:-1]}{layer_index}{suffix}").data = weights.data
    texts = pa.table({"text": ["the 8 does the café 8", "8", "does the"]})
    documents = [document.tokens for document in tokenizer(texts)]
    batch = classifier.collate(documents, "cpu")
    expected = [
        reference_lstm(encoder.embed_tokens(torch.tensor(document.ids)))[0]
        for document in documents
    ]
    assert_close(classifier.compute_hidden_states(batch), torch.cat(expected))

    # IEGA differentiates the saliency, so it needs the gradient's graph.
    input_gradients = compute_embedding_gradients(classifier, batch, create_graph=True)
    input_gradients.compute_saliency("gradient_x_input", batch)[0, 1].backward()
    assert encoder.onwards[0].weight_ih_l0.grad.any()
    assert encoder.embed_tokens.weight.grad is None
