"""What the driver derives from the training data and the encoder before a run starts."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from raysuite import UserError
from raysuite.config.loader import load_settings
from raysuite.config.schema import ModelSettings
from raysuite.data.corpus import count_read_characters
from raysuite.data.splits import open_splits
from raysuite.data.synthetic import generate_reviews
from raysuite.inference.execution import should_use_ray
from raysuite.models.encoders import fetch_encoder
from raysuite.training.config_resolution import MULTILINGUAL_ENCODER, resolve_lengths
from raysuite.training.preparation import resolve_encoder_defaults
from tests.tiny_models import MAX_POSITIONS, save_tiny_encoder
from tests.training.helpers import prepare_test_job

ENGLISH_TEXTS = generate_reviews(200)["text"].to_pylist()


def prepare_job_for_texts(directory, encoder, texts, overrides=None):
    """Return the job and the splits of a run on `texts`."""
    (directory / "run").mkdir(parents=True)
    for name, split_texts in (("train", texts), ("dev", ["one", "two"])):
        labels = ["ab"[index % 2] for index in range(len(split_texts))]
        pq.write_table(pa.table({"text": split_texts, "label": labels}), directory / f"{name}.pq")
    data = {"train": directory / "train.pq", "dev": directory / "dev.pq"}
    settings = load_settings({"data": data, "model.encoder": encoder}, overrides)
    splits = open_splits(settings.data, needs_test=False)
    return prepare_test_job(settings, splits, directory / "run"), splits


@pytest.mark.parametrize(
    ("overrides", "max_length", "expected_count"),
    [
        ({"head": "aan"}, 512, 8),
        ({"head": "cnn", "vectors": "glove.txt"}, 512, 8),
        ({"head": "aan"}, 4096, 1),  # a Longformer
        ({"head": "spc"}, 512, 1),
        ({"head": "aan", "max_length": 128}, 128, 1),
        ({"head": "aan", "max_length": 128, "windows": 3}, 128, 3),
        ({"head": "aan", "windows": 1}, 512, 1),
    ],
)
def test_resolve_lengths_sets_default_window_count(overrides, max_length, expected_count):
    assert resolve_lengths(ModelSettings(**overrides), max_length).windows == expected_count


def test_default_tokenizer_does_not_truncate_long_document(tmp_path, encoder):
    job, _ = prepare_job_for_texts(tmp_path, encoder, ENGLISH_TEXTS)
    (document,) = job.load_tokenizer()(
        pa.table({"text": [" ".join(ENGLISH_TEXTS[:30]) + " zebra"]})
    )
    assert len(document.tokens) > 5 * MAX_POSITIONS
    assert (document.is_truncated, document.words[-1]) == (False, "zebra")


def test_truncated_text_affects_neither_epochs_nor_ray_use(tmp_path, encoder):
    job, splits = prepare_job_for_texts(tmp_path, encoder, [*ENGLISH_TEXTS, "good lamp " * 140_000])
    assert job.settings.train.epochs == 10
    character_count = count_read_characters(splits.values(), job.settings.model)
    assert not should_use_ray(character_count, job.settings, "audit")


@pytest.mark.parametrize("text", ["😀😡 🎉", "ይህ ምርት በጣም ጥሩ ነው.", "สินค้านี้ดีมากชอบมาก, 5/5!"])
def test_vocabulary_check_rejects_mostly_unknown_text_after_known_rows(tmp_path, encoder, text):
    with pytest.raises(UserError, match=f"unknown tokens.*model.encoder={MULTILINGUAL_ENCODER}"):
        prepare_job_for_texts(tmp_path, encoder, ["a good lamp"] * 4200 + [text] * 12_000)
    assert not list((tmp_path / "run").iterdir())


def test_vocabulary_check_accepts_unknown_text_in_first_rows_only(tmp_path, encoder):
    job, _ = prepare_job_for_texts(tmp_path, encoder, ["😀😡"] * 4200 + ["a good lamp 😀"] * 12_000)
    assert job.row_count == 16_200


def test_saved_tokenizer_neither_truncates_nor_pads(tmp_path):
    encoder = save_tiny_encoder(tmp_path / "encoder")
    source = Tokenizer.from_file(str(encoder / "tokenizer.json"))
    expected = [source.encode(text).ids for text in ("a", ENGLISH_TEXTS[0])]
    source.enable_truncation(8)
    source.enable_padding(length=8)
    source.save(str(encoder / "tokenizer.json"))

    job, _ = prepare_job_for_texts(tmp_path, encoder, ENGLISH_TEXTS)
    saved = Tokenizer.from_file(str(job.directory.model / "tokenizer.json"))
    assert [saved.encode(text).ids for text in ("a", ENGLISH_TEXTS[0])] == expected
    assert (
        AutoTokenizer.from_pretrained(job.directory.model)(["a", ENGLISH_TEXTS[0]]).input_ids
        == expected
    )


def test_resolve_encoder_defaults_keeps_epochs_of_legacy_sweep(tmp_path, encoder):
    job, splits = prepare_job_for_texts(
        tmp_path, encoder, [*ENGLISH_TEXTS * 4, "good lamp " * 140_000]
    )
    settings = load_settings(
        job.settings.to_flat_dict(), {"train.epochs": None, "train.head_steps": None}
    )
    arguments = settings, splits["train"], *fetch_encoder(str(encoder))
    assert resolve_encoder_defaults(*arguments).train.epochs == 10
    assert resolve_encoder_defaults(*arguments, counts_unread_text=True).train.epochs == 2
