import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite import UserError
from tests.data.helpers import ROWS, read_table, read_text_label_pairs, write_csv, write_file


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"delimiter": ";"},
        {"delimiter": "\t"},
        {"delimiter": "|"},
        {"lineterminator": "\n", "quoting": csv.QUOTE_ALL},
        {"encoding": "utf-8-sig"},
        {"header": (" TEXT ", "Label")},
        {"header": ("Review Text", "sentiment")},
        {"preamble": "Review\nExported 2 May, by the shop\n\n"},
        {"rows": [ROWS[0], (), ("", ""), *ROWS[1:], ()]},
        {"rows": [*ROWS[:2], ("text", "label"), *ROWS[2:]]},
        {
            "header": ("", "text", "label"),
            "rows": [(index, *row) for index, row in enumerate(ROWS)],
        },
    ],
    ids=str,
)
def test_csv_dialect_variants_yield_same_rows(tmp_path, variant):
    assert read_text_label_pairs(write_csv(tmp_path / "data.CSV", **variant)) == ROWS


def test_table_formats_yield_same_rows_with_consecutive_ids(tmp_path):
    write_csv(tmp_path / "a.csv")
    write_csv(tmp_path / "b.tsv", delimiter="\t")
    records = [{"text": text, "label": label} for text, label in ROWS]
    write_file(tmp_path / "more/c.jsonl", "\n\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "more/d.parquet")
    write_file(tmp_path / "_SUCCESS", "")
    write_file(tmp_path / "README.md", "")
    assert read_text_label_pairs(tmp_path) == ROWS * 4
    assert read_table(tmp_path)["id"].to_pylist() == list(range(16))
    assert read_text_label_pairs(tmp_path / "*.?sv") == ROWS * 2


def test_csv_reader_preserves_quoted_newlines_in_large_file(tmp_path):
    rows = [(f"line {index}\nand another " * 10, "ab"[index % 2]) for index in range(12_000)]
    assert read_text_label_pairs(write_csv(tmp_path / "large.csv", rows)) == rows


@pytest.mark.parametrize("texts", [['"Great" soap', "fine"], ['"Never closed', 'it is 5"', "fine"]])
def test_unquoted_tsv_preserves_quotation_marks(tmp_path, texts):
    path = write_file(
        tmp_path / "data.tsv", "text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts)
    )
    assert read_text_label_pairs(path) == [(text, "a") for text in texts]


def test_inspect_merges_label_spelling_variants(tmp_path):
    labels = [1, 1.0, "1", " 1 ", "Pos", "pos", "pos ", 10, 2]
    lines = (json.dumps({"text": "x", "label": label}) for label in labels)
    label_counts = raysuite.inspect(write_file(tmp_path / "data.jsonl", "\n".join(lines)))["labels"]
    assert list(label_counts.items()) == [("1", 4), ("2", 1), ("10", 1), ("pos", 3)]


def test_inspect_counts_skipped_rows_by_reason(tmp_path):
    texts, labels = ["good", None, "<br />", "odd", "bad"], [1.0, 1.0, 0.0, float("nan"), 0.0]
    pq.write_table(pa.table({"text": texts, "label": labels}), tmp_path / "data.parquet")
    result = raysuite.inspect(tmp_path / "data.parquet")
    assert (result["task"], result["rows"], result["labels"]) == ("document", 2, {"0": 1, "1": 1})
    assert result["skipped"] == {"empty text": 2, "no label": 1}


def test_inspect_reads_all_rows_of_unlabeled_file(tmp_path):
    result = raysuite.inspect(write_file(tmp_path / "data.csv", 'text\n"a, b"\n""\ntext\n'))
    assert (result["rows"], result["labels"], result["skipped"]) == (2, {}, {"empty text": 1})


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\nfine\nLovely scent; body\n", ["fine", "Lovely scent; body"]),
        ("My export\ntext\nfine\n", ["fine"]),
        ("text,category,topic\nfine,a,b,\ngood,a,b,\n", ["fine", "good"]),
        ("text,category\n" + "".join(f"x,{index}\n" for index in range(1001)), ["x"] * 1001),
        ("message,type\nhello,question\nnice,comment\nfine,text\n", "no column 'text'"),
        ("Document,Q3 export\nid,text\n1,good\n", "line 1 and line 2 could each be"),
    ],
    ids=range(6),
)
def test_find_header_never_selects_data_row_of_unlabeled_file(tmp_path, content, expected):
    path = write_file(tmp_path / "data.csv", content)
    if isinstance(expected, list):
        assert read_table(path, "optional")["text"].to_pylist() == expected
    else:
        with pytest.raises(UserError, match=expected):
            read_table(path, "optional")


def test_stray_quotes_do_not_merge_rows_of_ragged_tsv(tmp_path):
    path = write_file(tmp_path / "a.tsv", 'text\tlabel\n"Best\ta\nbad\tb\nit is 12"\tb\nno label\n')
    assert read_text_label_pairs(path) == [
        ('"Best', "a"),
        ("bad", "b"),
        ('it is 12"', "b"),
        ("no label", None),
    ]


def test_open_corpus_raises_on_unsupported_shard(tmp_path):
    write_csv(tmp_path / "a.csv")
    write_file(tmp_path / "b.parquet.gzip", "")
    with pytest.raises(UserError, match=r"Cannot read .*b\.parquet\.gzip"):
        read_table(tmp_path)


def test_ids_and_keep_columns_of_mixed_types_are_lossless(tmp_path):
    write_file(tmp_path / "a.jsonl", '{"text": "x", "key": 9007199254740993, "meta": {}}')
    write_file(tmp_path / "b.jsonl", '{"text": "y", "key": 1.5, "meta": null}')
    columns = {name: pa.array(["z"], pa.string_view()) for name in ("text", "key", "meta")}
    pq.write_table(pa.table(columns), tmp_path / "c.parquet")
    table = read_table(tmp_path, "ignored", id="key", keep="meta")
    assert table["id"].to_pylist() == ["9007199254740993", "1.5", "z"]
    assert table["keep:meta"].to_pylist() == ["{}", None, "z"]


def test_ids_and_keep_columns_are_preserved_across_formats(tmp_path):
    write_file(tmp_path / "a.jsonl", '{"text": "x", "key": 7, "stars": 1, "tags": ["t"]}')
    write_file(tmp_path / "b.csv", "text,key,stars,tags\ny,007,2,u\n")
    assert read_table(tmp_path / "a.jsonl", "ignored", id="key")["id"].to_pylist() == [7]
    combined = read_table(tmp_path, "ignored", id="key", keep="tags")
    assert combined["id"].to_pylist() == ["7", "007"]
    assert combined["keep:tags"].to_pylist() == ['["t"]', "u"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "words,label\nx,a\n", "no column 'text'.*'words', 'label'.*data.text="),
        ("a.csv", "text,stars\nx,1\n", "no column 'label'.*data.label="),
        ("a.csv", "text,class,topic\nx,1,2\n", "'class' and 'topic' could each be"),
        ("a.csv", "text,text,label\nx,y,a\n", "Rename one"),
        ("a.csv", "text,label\nfine,a\nnot, quoted,b\n", "line 3: it has 3 cells"),
        ("a.csv", "text,label,note\ngood, cheap,a,\nfine,a,\n", "line 2: it has 4 cells"),
        ("a.csv", 'text,label\n"never closed,a\nx,b\n', "line 2"),
        ("a.csv", "text,label\n" + "".join(f"x,{index}\n" for index in range(1001)), "over 1,000"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": \n', "line 2"),
        ("a.jsonl", '[{"text": "x", "label": 1}]', "one whole object"),
        ("a.jsonl", '{"text": ["x"], "label": 1}', "not one text per row"),
        ("a.jsonl", '{"text": "x", "label": [1]}\n{"text": "y", "label": 1}', "not one label"),
        ("a.parquet", "text,label\n", "as Parquet"),
        ("a.docx", "", "Cannot tell the format"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_table_error_includes_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_table(write_file(tmp_path / name, content))


def test_missing_file_error_suggests_similar_name(tmp_path):
    write_csv(tmp_path / "train.csv")
    with pytest.raises(UserError, match=r"No file or directory matches.*Did you mean .*train\.csv"):
        read_table(tmp_path / "trian.csv")


def test_open_corpus_rejects_line_over_length_limit(tmp_path):
    with pytest.raises(UserError, match="the limit"):
        read_table(write_file(tmp_path / "a.csv", "text,label\n" + "x" * 10_000_001))


def test_inspect_reads_all_rows_of_beauty_dataset(real_data):
    result = raysuite.inspect(real_data / "docs/beauty")
    assert result["rows"] + sum(result["skipped"].values()) == 11_108
    assert list(result["labels"]) == ["negative", "positive"]
