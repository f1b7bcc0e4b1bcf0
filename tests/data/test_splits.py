import pytest

from raysuite import UserError
from raysuite.config.schema import DataSettings
from raysuite.data.splits import open_splits
from tests.data.helpers import (
    IMBALANCED_ROWS,
    count_aspects,
    get_texts_by_split,
    open_test_splits,
    write_rows,
)

ASPECT_HEADER = ("text", "aspect", "label", "why")
# Sentences with one to three aspects, whose labels differ.
ASPECT_ROWS = [
    (
        f"Nice tea, buns and jam {index}",
        aspect,
        "abc"[(index + aspect_index) % 7 % 3],
        "nice" * (index % 2),
    )
    for index in range(500)
    for aspect_index, aspect in enumerate(["tea", "buns", "jam"][: 1 + index % 3])
]


def test_split_is_stratified_seeded_and_independent_of_row_order(tmp_path):
    path = write_rows(tmp_path / "a.csv", IMBALANCED_ROWS)
    splits = open_test_splits(path)
    assert {name: corpus.stats.label_counts for name, corpus in splits.items()} == {
        "train": {"common": 720, "rare": 80},
        "dev": {"common": 90, "rare": 10},
        "test": {"common": 90, "rare": 10},
    }
    texts = get_texts_by_split(splits)
    assert sorted(text for split_texts in texts.values() for text in split_texts) == sorted(
        text for text, _ in IMBALANCED_ROWS
    )
    assert (
        get_texts_by_split(open_test_splits(write_rows(tmp_path / "b.csv", IMBALANCED_ROWS[::-1])))
        == texts
    )
    assert get_texts_by_split(open_test_splits(path, split_seed=1)) != texts


def test_split_keeps_duplicates_together_across_case_and_label(tmp_path):
    copies = [(f"  TEXT {index}!", "common") for index in range(0, 1000, 2)]
    texts_by_split = get_texts_by_split(
        open_test_splits(
            write_rows(tmp_path / "a.csv", IMBALANCED_ROWS + copies + [("same", "rare")] * 300)
        )
    )
    keys = [
        {text.strip(" !").lower() for text in split_texts}
        for split_texts in texts_by_split.values()
    ]
    assert sum(map(len, keys)) == len(set.union(*keys)) == 1001
    assert texts_by_split["train"].count("same") == 300


def test_split_keeps_single_text_class_in_train(tmp_path):
    splits = open_test_splits(
        write_rows(tmp_path / "a.csv", [*IMBALANCED_ROWS, ("only", "single")])
    )
    assert splits["train"].stats.label_counts["single"] == 1


def test_open_splits_creates_only_missing_splits(tmp_path):
    path = write_rows(tmp_path / "a.csv", IMBALANCED_ROWS)
    other_path = write_rows(tmp_path / "b.csv", [("x", "rare")])

    def count_split_rows(**settings):
        return {
            name: corpus.stats.row_count
            for name, corpus in open_test_splits(path, **settings).items()
        }

    assert count_split_rows(test=other_path) == {"train": 900, "dev": 100, "test": 1}
    assert count_split_rows(dev=other_path) == {"train": 900, "dev": 1, "test": 100}
    assert count_split_rows(dev=other_path, needs_test=False) == {"train": 1000, "dev": 1}


def test_open_splits_rejects_invalid_data(tmp_path):
    path = write_rows(tmp_path / "a.csv", IMBALANCED_ROWS)
    with pytest.raises(UserError, match="at least two classes"):
        open_test_splits(write_rows(tmp_path / "one.csv", IMBALANCED_ROWS[:100]))
    with pytest.raises(UserError, match="too few different texts"):
        open_test_splits(write_rows(tmp_path / "few.csv", [("x", "a"), ("y", "b")]))
    with pytest.raises(UserError, match="neutral"):
        open_test_splits(path, test=write_rows(tmp_path / "new.csv", [("x", "neutral")]))
    with pytest.raises(UserError, match=r"both data\.train and data\.test"):
        open_test_splits(path, test=path)


def test_split_groups_aspect_rows_by_sentence(tmp_path):
    splits = open_test_splits(
        write_rows(tmp_path / "a.csv", ASPECT_ROWS, ASPECT_HEADER), opinions="why"
    )
    sentences = [set(split_texts) for split_texts in get_texts_by_split(splits).values()]
    assert sum(map(len, sentences)) == len(set.union(*sentences)) == 500
    for name in ("dev", "test"):
        assert count_aspects(splits[name]) / len(ASPECT_ROWS) == pytest.approx(0.1, abs=0.01)
        assert splits[name].task == "aspect"
    annotated = sorted(row for corpus in splits.values() for row in corpus.find_annotated_rows())
    assert annotated == [index for index, row in enumerate(ASPECT_ROWS) if row[3]]


def test_held_out_files_need_training_task_but_no_opinions(tmp_path):
    aspects = write_rows(tmp_path / "a.csv", ASPECT_ROWS, ASPECT_HEADER)
    documents = write_rows(
        tmp_path / "b.csv", [(f"text {index}", "abc"[index % 3]) for index in range(60)]
    )
    with pytest.raises(UserError, match=r"b\.csv has no column 'aspect'"):
        open_test_splits(aspects, test=documents)
    with pytest.raises(UserError, match=r"a\.csv has aspects and the training data has none"):
        open_test_splits(documents, dev=aspects)
    document_splits = open_splits(DataSettings(train=documents, dev=aspects), False, "ignored")
    assert document_splits["dev"].task == "document"

    dev = write_rows(tmp_path / "c.csv", [("Nice tea", "tea", "a", "nice")], ASPECT_HEADER)
    test = write_rows(tmp_path / "d.csv", [("Hot tea", "tea", "a")], ASPECT_HEADER[:3])
    splits = open_test_splits(aspects, dev=dev, test=test, opinions="why")
    assert (splits["dev"].stats.annotated_row_count, splits["test"].stats.annotated_row_count) == (
        1,
        0,
    )


@pytest.mark.parametrize(("name", "row_count"), [("lap14", 1577), ("res15", 1065)])
def test_split_holds_out_tenth_of_published_dataset_as_dev(real_data, name, row_count):
    directory = real_data / "absa" / name
    splits = open_test_splits(str(directory / "train.jsonl"), test=str(directory / "test.jsonl"))
    assert splits["dev"].stats.row_count / row_count == pytest.approx(0.1, abs=0.01)
    texts = get_texts_by_split(splits)
    assert not set(texts["train"]) & set(texts["dev"])
