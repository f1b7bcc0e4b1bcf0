"""Helpers that write small input files and read them as corpora."""

import csv
import random

import pyarrow as pa

from raysuite.config.schema import DataSettings
from raysuite.data.corpus import open_corpus
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.splits import open_splits

SUFFIXES = ["", " thanks", " (copy 2)", " #3", " really"]
IMBALANCED_ROWS = [(f"text {index}", "rare" if index < 100 else "common") for index in range(1000)]
ROWS = [("NA", "a"), ("007", "b"), ('Says "hi", twice;\nthen\tgoes', "a"), ("café 😀", "b")]


def read_table(location, label_mode="required", **settings):
    corpus = open_corpus("data", location, ColumnRequest(DataSettings(**settings), label_mode))
    return pa.concat_tables(corpus.iter_examples())


def read_text_label_pairs(location, **settings):
    return [(row["text"], row["label"]) for row in read_table(location, **settings).to_pylist()]


def write_csv(path, rows=ROWS, header=("text", "label"), preamble="", encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(preamble)
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


def write_file(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return path


def write_rows(path, rows, header=("text", "label")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


def get_texts_by_split(splits):
    return {
        name: sorted(pa.concat_tables(corpus.iter_examples())["text"].to_pylist())
        for name, corpus in splits.items()
    }


def open_test_splits(path, needs_test=True, **settings):
    return open_splits(DataSettings(train=path, **settings), needs_test)


def generate_texts(count, word_count=8, seed=0):
    rng = random.Random(seed)
    return [" ".join(f"w{rng.randrange(2000)}" for _ in range(word_count)) for _ in range(count)]


def generate_copies(word_count=8):
    """Return rows of 120 texts with random labels, in five copies that differ by a suffix."""
    rng = random.Random(1)
    labeled_texts = [(text, rng.choice("ab")) for text in generate_texts(120, word_count)]
    return [(text + suffix, label) for text, label in labeled_texts for suffix in SUFFIXES]


def open_test_corpus(
    location, label_mode="required", aspect_mode="optional", training_columns=(), **settings
):
    request = ColumnRequest(
        DataSettings(**settings), label_mode, dict(training_columns), aspect_mode
    )
    return open_corpus("data", location, request)


def list_rows(corpus):
    return pa.concat_tables(corpus.iter_examples()).to_pylist()


def count_aspects(corpus):
    return sum(row["aspect"] is not None for row in list_rows(corpus) if not row["reason"])


def format_annotated_rows(corpus):
    """Return each row's text marked with [aspect] and <opinions>, and its skip reason or label."""
    formatted_rows = []
    for row in list_rows(corpus):
        characters = list(row["text"])
        spans = [("<>", span) for span in row["opinions"] or []] + [("[]", row["aspect"])]
        for (before, after), span in (
            bracketed_span for bracketed_span in spans if bracketed_span[1]
        ):
            characters[span["start"]] = before + characters[span["start"]]
            characters[span["end"] - 1] += after
        formatted_rows.append(("".join(characters), row["reason"] or row["label"]))
    return formatted_rows
