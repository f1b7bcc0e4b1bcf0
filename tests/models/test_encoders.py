import shutil

import pytest
import sentencepiece
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification

import raysuite
from raysuite import UserError
from raysuite.data.synthetic import generate_reviews
from raysuite.models.encoders import fetch_encoder, load_encoder, resolve_max_length
from tests.tiny_models import MAX_POSITIONS, TINY_DIMENSIONS, save_tiny_encoder


@pytest.mark.parametrize(("family", "offset"), [("bert", 0), ("roberta", -2)])
def test_resolve_max_length_respects_encoder_limit(tmp_path, family, offset):
    encoder_and_tokenizer = fetch_encoder(str(save_tiny_encoder(tmp_path, family)))
    limit = MAX_POSITIONS + offset
    assert resolve_max_length(*encoder_and_tokenizer, None) == limit
    assert resolve_max_length(*encoder_and_tokenizer, 10) == 10
    with pytest.raises(UserError, match=f"limit of {limit} tokens"):
        resolve_max_length(*encoder_and_tokenizer, limit + 1)


def test_load_encoder_overrides_every_dropout_probability(encoder):
    def get_probabilities(dropout):
        return {
            module.p for module in load_encoder(encoder, dropout).modules() if hasattr(module, "p")
        }

    assert (get_probabilities(None), get_probabilities(0.0)) == ({0.1}, {0.0})


def test_fetch_encoder_rejects_missing_weights(encoder, tmp_path):
    shutil.copytree(encoder, tmp_path, dirs_exist_ok=True)
    weights = load_file(encoder / "model.safetensors")
    del weights["embeddings.word_embeddings.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="word_embeddings"):
        fetch_encoder(str(tmp_path))


def test_fetch_encoder_rejects_directory_without_model_or_tokenizer(encoder, tmp_path):
    with pytest.raises(UserError, match=r"Cannot load model\.encoder"):
        fetch_encoder(str(tmp_path))
    for name in ("config.json", "model.safetensors"):
        shutil.copy(encoder / name, tmp_path)
    with pytest.raises(UserError, match="tokenizer"):
        fetch_encoder(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "file_name"),
    [
        ("xlm-roberta", "sentencepiece.bpe.model"),
        ("deberta-v2", "spm.model"),
        ("albert", "spiece.model"),
    ],
)
def test_fetch_encoder_loads_sentencepiece_only_tokenizer(tmp_path, family, file_name):
    with (tmp_path / file_name).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text.lower() for text in generate_reviews(200)["text"].to_pylist()),
            model_writer=file,
            vocab_size=100,
            control_symbols=["[CLS]", "[SEP]", "[MASK]"],
            minloglevel=2,
        )
    config = AutoConfig.for_model(
        family, vocab_size=110, intermediate_size=32, pooler_hidden_size=16, **TINY_DIMENSIONS
    )
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    text = "the lid is sturdy"
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / file_name)).encode_as_pieces(
        text
    )
    assert fetch_encoder(str(tmp_path))[1].tokenize(text) == expected
    assert [word["word"] for word in raysuite.explain(tmp_path, text)["words"]] == text.split()
