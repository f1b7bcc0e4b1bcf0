"""The automatic split of near-duplicates and of `data.group` values."""

import json
import zlib

import numpy as np
import pyarrow as pa
import pytest

from raysuite import UserError
from raysuite.config.schema import DataSettings
from raysuite.data.duplicates import (
    compute_signatures,
    detect_near_duplicates,
    estimate_similarity,
    group_near_duplicates,
)
from raysuite.data.hashing import hash_texts
from raysuite.data.splits import open_splits
from raysuite.data.synthetic import generate_reviews
from tests.data.helpers import (
    IMBALANCED_ROWS,
    SUFFIXES,
    generate_copies,
    generate_texts,
    get_texts_by_split,
    open_test_splits,
    write_rows,
)

HEADER = ("text", "label", "author")


def count_leaked_keys(splits, get_key):
    keys = [set(map(get_key, texts)) for texts in get_texts_by_split(splits).values()]
    return sum(map(len, keys)) - len(set.union(*keys))


def get_prefix(text):
    return tuple(text.split()[:4])


def count_rows(splits):
    return [corpus.stats.row_count for corpus in splits.values()]


@pytest.mark.parametrize("word_count", [4, 8, 200])
def test_split_keeps_near_duplicates_together(tmp_path, word_count):
    rows = generate_copies(word_count)
    splits = open_test_splits(path := write_rows(tmp_path / "a.csv", rows))
    assert count_leaked_keys(splits, get_prefix) == 0
    assert count_rows(splits) == pytest.approx([480, 60, 60], abs=10)
    assert get_texts_by_split(
        open_test_splits(write_rows(tmp_path / "b.csv", rows[::-1]))
    ) == get_texts_by_split(splits)
    assert count_leaked_keys(open_test_splits(path, duplicates="exact"), get_prefix) > 50


def test_compute_signatures_matches_stored_checksum():
    signatures = compute_signatures(["The lamp is bright and sturdy.", "灯很亮", "?!", "ok"])
    assert zlib.crc32(signatures.tobytes()) == 2256340056


def test_estimate_similarity_approximates_jaccard_in_any_script():
    words = generate_texts(1, 120)[0].split()
    chinese = "".join(map(chr, range(0x4E00, 0x4E14)))
    left = compute_signatures([" ".join(words[:90]), chinese, "?!"])
    right = compute_signatures([" ".join(words[30:]), chinese + "了", "..."])
    assert estimate_similarity(left, right) == pytest.approx([0.5, 0.95, 0], abs=0.12)


def test_compute_signatures_reads_only_prefix_of_huge_text():
    prefix = generate_texts(1, 20_000)[0]
    expected, actual = compute_signatures([prefix, prefix + generate_texts(1, 20_000, seed=1)[0]])
    assert (expected == actual).all()


def test_detect_near_duplicates_finds_reference_matches():
    texts = generate_texts(400)
    queries = compute_signatures(text + " thanks" for text in texts)
    is_duplicate = detect_near_duplicates(queries, compute_signatures(texts[:200]))
    assert is_duplicate.tolist() == [True] * 200 + [False] * 200


@pytest.mark.parametrize(
    "texts",
    [
        generate_reviews(2000)["text"].to_pylist(),
        [f"Your order number {index} has been shipped to you today" for index in range(2000)],
        [f"{'The same long header. ' * 50} {index}" for index in range(2000)],
    ],
    ids=["reviews", "one template", "shared header"],
)
def test_split_reaches_target_sizes_with_templated_texts(tmp_path, texts):
    rows = [(text, "ab"[index % 2]) for index, text in enumerate(texts)]
    row_counts = count_rows(open_test_splits(write_rows(tmp_path / "a.csv", rows)))
    assert row_counts == pytest.approx([1600, 200, 200], rel=0.15)


def test_split_falls_back_to_exact_duplicates_for_few_templated_texts(tmp_path):
    rows = [(f"Your order has been shipped today, {index}", "ab"[index % 2]) for index in range(8)]
    assert count_rows(open_test_splits(write_rows(tmp_path / "a.csv", rows))) == [4, 2, 2]


def test_group_near_duplicates_divides_similarity_chain():
    words = generate_texts(1, 2000)[0].split()
    chain = [" ".join(words[start : start + 20]) for start in range(0, 1000, 5)]
    texts = chain + generate_texts(800, seed=1)
    groups = group_near_duplicates(
        hash_texts(texts), compute_signatures(texts), np.zeros(1000, int)
    )
    assert np.bincount(groups).max() <= 10


def test_split_keeps_large_duplicate_group_in_train(tmp_path):
    spam = [(f"Click here to claim your free prize now {index}", "a") for index in range(150)]
    texts_by_split = get_texts_by_split(
        open_test_splits(write_rows(tmp_path / "a.csv", generate_copies() + spam))
    )
    assert sum(text.startswith("Click") for text in texts_by_split["train"]) == 150


def test_split_spreads_rare_label_with_three_groups(tmp_path):
    rare = [(text + suffix, "tiny") for text in generate_texts(3) for suffix in SUFFIXES]
    splits = open_test_splits(write_rows(tmp_path / "a.csv", IMBALANCED_ROWS + rare))
    assert [corpus.stats.label_counts["tiny"] for corpus in splits.values()] == [5, 5, 5]


def test_split_excludes_near_duplicates_of_seen_texts_from_held_out(tmp_path):
    rows = generate_copies()
    seen_texts = [text for text, _ in rows[:300:5]]
    settings = DataSettings(train=write_rows(tmp_path / "a.csv", rows))
    texts_by_split = get_texts_by_split(
        open_splits(settings, True, seen_hashes=np.sort(hash_texts(seen_texts)))
    )
    assert not set(map(get_prefix, texts_by_split["dev"] + texts_by_split["test"])) & set(
        map(get_prefix, seen_texts)
    )


def test_extra_rows_similar_to_held_out_texts_are_withheld(tmp_path):
    rows = generate_copies()[::5]
    extra = write_rows(tmp_path / "extra.csv", [(f"{text} again", label) for text, label in rows])
    splits = open_test_splits(write_rows(tmp_path / "a.csv", rows), extra=extra)
    assert count_leaked_keys(splits, get_prefix) == 0
    assert splits["train"].stats.extra_row_count == 120 - sum(count_rows(splits)[1:])


def generate_authored_rows(author_count):
    texts = enumerate(generate_texts(600))
    return [(text, "ab"[index % 7 % 2], f"u{index % author_count}") for index, text in texts]


def list_authors(splits):
    tables = (pa.concat_tables(corpus.iter_examples()) for corpus in splits.values())
    return [table["keep:author"].to_pylist() for table in tables]


@pytest.mark.parametrize("author_count", [3, 5, 60])
def test_split_keeps_group_column_values_together(tmp_path, author_count):
    rows = generate_authored_rows(author_count)
    rows += [("Thanks!", "a", f"u{index}") for index in range(author_count)]
    splits = open_test_splits(
        write_rows(tmp_path / "a.csv", rows, HEADER), group="author", keep="author"
    )
    assert sum(len(set(authors)) for authors in list_authors(splits)) == author_count
    reversed_rows = write_rows(tmp_path / "b.csv", rows[::-1], HEADER)
    assert get_texts_by_split(
        open_test_splits(reversed_rows, group="author")
    ) == get_texts_by_split(splits)


def test_group_split_is_stable_with_seen_text_in_many_groups(tmp_path):
    rows = generate_authored_rows(60) + [("Thanks!", "a", f"u{index}") for index in range(60)]
    settings = DataSettings(train=write_rows(tmp_path / "a.csv", rows, HEADER), group="author")
    expected = get_texts_by_split(open_splits(settings, True))
    seen_hashes = np.sort(hash_texts(list(expected["train"])))
    assert get_texts_by_split(open_splits(settings, True, seen_hashes=seen_hashes)) == expected


@pytest.mark.parametrize("seed", range(4))
def test_held_out_split_is_not_single_small_group(tmp_path, seed):
    rows = [
        (text, "ab"[index // 8 % 2], f"u{index % 8}")
        for index, text in enumerate(generate_texts(400))
    ]
    rows += [("first rare text", "a", "rare"), ("another one entirely", "b", "rare")]
    splits = open_test_splits(
        write_rows(tmp_path / "a.csv", rows, HEADER), group="author", split_seed=seed
    )
    assert min(count_rows(splits)) >= 50


def test_split_keeps_near_duplicates_together_across_groups(tmp_path):
    rows = [(*row, index // 2) for index, row in enumerate(generate_copies())]
    splits = open_test_splits(
        write_rows(tmp_path / "a.csv", rows, HEADER), group="author", keep="author"
    )
    assert count_leaked_keys(splits, get_prefix) == 0
    assert sum(len(set(authors)) for authors in list_authors(splits)) == 300


def test_split_does_not_group_rows_with_missing_group_value(tmp_path):
    rows = [
        (text, label, author if index < 100 else [None, "", " "][index % 3])
        for index, (text, label, author) in enumerate(generate_authored_rows(50))
    ]
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(json.dumps(dict(zip(HEADER, row, strict=True))) for row in rows))
    splits = open_test_splits(str(path), group="author")
    assert count_rows(splits) == pytest.approx([480, 60, 60], abs=4)


def test_train_split_contains_every_label(tmp_path):
    rows = generate_authored_rows(10)
    rows += [(f"only {index}", f"label {index}", f"u{index // 2}") for index in range(8)]
    rows += [(f"rarest {index}", "0", f"u{index}") for index in range(4)]
    path = write_rows(tmp_path / "a.csv", rows, HEADER)
    for seed in range(4):
        assert (
            len(open_test_splits(path, group="author", split_seed=seed)["train"].stats.label_counts)
            == 11
        )


def test_held_out_file_needs_no_group_column(tmp_path):
    path = write_rows(tmp_path / "a.csv", generate_authored_rows(60), HEADER)
    splits = open_test_splits(
        path, group="author", test=write_rows(tmp_path / "b.csv", [("x", "a")])
    )
    assert count_rows(splits) == [540, 60, 1]


def test_open_splits_rejects_invalid_group_column(tmp_path):
    path = write_rows(tmp_path / "a.csv", generate_authored_rows(2), HEADER)
    with pytest.raises(UserError, match=r"no column 'autor'.*Did you mean author.*data\.group="):
        open_test_splits(path, group="autor")
    with pytest.raises(UserError, match=r"too few different values of data\.group=author"):
        open_test_splits(path, group="author")
    empty = write_rows(tmp_path / "b.csv", [(*row, "") for row in IMBALANCED_ROWS], HEADER)
    with pytest.raises(UserError, match="empty in every row"):
        open_test_splits(empty, group="author")
