"""Common export formats and encodings yield the same rows as a clean CSV file."""

import csv
import gzip
import io
import json
import subprocess
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import raysuite
from raysuite import UserError
from raysuite.config.loader import load_settings
from raysuite.config.schema import DataSettings
from raysuite.data.corpus import open_corpus
from raysuite.data.readers import text_io
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.splits import open_splits
from tests.commands import EXECUTABLE_PATH
from tests.data.helpers import read_table, read_text_label_pairs, write_csv, write_file

ROWS = [
    ('It says "hi", twice;\nthen it goes on for a while', "a"),
    ("The café’s crème brûlée was £5 – a naïve price", "b"),
    ("NA", "a"),
    ("007", "b"),
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
DATAFRAME = pd.DataFrame(RECORDS)


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(
        "raysuite.storage.cache.get_user_cache_directory", tmp_path_factory.getbasetemp
    )


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ";"), ("Unicode Text.txt", "\t")])
def test_excel_export_encodings_are_detected(tmp_path, encoding, name, delimiter):
    assert (
        read_text_label_pairs(
            write_csv(tmp_path / name, ROWS, encoding=encoding, delimiter=delimiter)
        )
        == ROWS
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Очень хороший товар, всем советую", "cp1251"),
        ("Świetny produkt, działa bez zarzutu, wyjątkowo się sprawdził", "cp1250"),
        ("とても良い商品でした。また買いたいです。", "shift_jis"),
        ("这个产品非常好，我很喜欢", "gbk"),
    ],
)
def test_other_encodings_require_encoding_setting(tmp_path, text, encoding):
    path = write_csv(tmp_path / "data.csv", [(text, "a")], encoding=encoding)
    with pytest.raises(UserError, match=r"data\.encoding="):
        read_table(path)
    assert read_text_label_pairs(path, encoding=encoding) == [(text, "a")]


def test_invalid_byte_in_utf8_file_raises(tmp_path):
    path = write_csv(tmp_path / "data.csv", ROWS)
    path.write_bytes(path.read_bytes() + b"caf\xe9,a\n")
    with pytest.raises(UserError, match="is not utf-8"):
        read_table(path)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("order", [(0, 1), (1, 0), (2, 1, 0)])
def test_headerless_table_columns_are_inferred(tmp_path, delimiter, order):
    first_row, *other_rows = (
        [(*row, row_index)[column_index] for column_index in order]
        for row_index, row in enumerate(ROWS)
    )
    assert (
        read_text_label_pairs(
            write_csv(tmp_path / "a.csv", other_rows, header=first_row, delimiter=delimiter)
        )
        == ROWS
    )


def test_headerless_table_error_lists_ambiguous_columns(tmp_path):
    first_row, *other_rows = ((label, text, label * 2) for text, label in ROWS)
    path = write_csv(tmp_path / "a.csv", other_rows, header=first_row)
    with pytest.raises(UserError, match=r"column 1 or 3 could be the label\. Pass data\.label="):
        read_table(path)
    assert read_text_label_pairs(path, label="1") == ROWS
    single_column_path = write_file(tmp_path / "b.csv", "A fine text\ntext\n")
    assert read_table(single_column_path, "optional", header=False)["text"].to_pylist() == [
        "A fine text",
        "text",
    ]


def test_workbook_yields_same_rows_as_csv(tmp_path):
    rows = [["Export of May"], [], [None, "Text", "Label"], *([1, *row] for row in ROWS)]
    assert read_text_label_pairs(write_workbook(tmp_path / "a.XLSX", data=rows)) == ROWS
    path = write_workbook(
        tmp_path / "b.xlsx",
        one=rows,
        two=[["text", "label"], [7, 1.0, None, "note"], ["_xD83D__xDE00_", 2]],
    )
    with pytest.raises(UserError, match=r"\['one', 'two'\]\. Choose one with data\.sheet"):
        read_table(path)
    assert read_text_label_pairs(path, sheet="two") == [("7", "1"), ("😀", "2")]
    with pytest.raises(UserError, match="as an Excel workbook"):
        read_table(write_file(tmp_path / "c.xlsx", "text,label"))


@pytest.mark.parametrize(
    "content",
    [
        *(
            DATAFRAME.to_json(orient=orient)
            for orient in ("records", "columns", "index", "split", "table")
        ),
        DATAFRAME.to_json(orient="records", lines=True),
        json.dumps({"version": 1, "rows": RECORDS}, indent=1),
        json.dumps(DATAFRAME.to_dict("list")),
        json.dumps({"columns": ["text", "label"], "data": RECORDS}),
    ],
    ids=range(9),
)
def test_json_reader_supports_common_layouts(tmp_path, content):
    assert read_text_label_pairs(write_file(tmp_path / "a.json", content)) == ROWS


def test_gzipped_files_are_read_and_truncation_raises(tmp_path):
    DATAFRAME.to_csv(tmp_path / "a.csv.gz", encoding="utf-16")
    DATAFRAME.to_json(tmp_path / "b.jsonl.GZ", orient="records", lines=True, compression="gzip")
    assert read_text_label_pairs(tmp_path) == ROWS * 2
    (truncated_path := tmp_path / "a.csv.gz").write_bytes(truncated_path.read_bytes()[:-12])
    with pytest.raises(UserError, match=r"Cannot read .*a\.csv\.gz"):
        read_table(tmp_path)


def test_text_reader_labels_rows_by_directory(tmp_path):
    for index, (text, label) in enumerate([*ROWS, ("No stars", "unsup")]):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{index}.txt").write_bytes(text.encode("cp1252"))
    write_file(tmp_path / "urls.txt", "A list")
    assert read_text_label_pairs(tmp_path) == [
        *sorted(ROWS, key=lambda row: row[1]),
        ("No stars", None),
        ("A list", None),
    ]
    assert raysuite.inspect(tmp_path)["skipped"] == {"no label": 2}
    assert read_table(tmp_path, id="file")["id"][0].as_py() == "a/0.txt"


@pytest.mark.parametrize("names", [("neg.txt", "pos.txt"), ("reviews.neg", "reviews.pos")])
def test_text_reader_labels_rows_by_file_name(tmp_path, names):
    for name, content in zip(names, ("bad\r\n\r\nworse", "good\n"), strict=True):
        write_file(tmp_path / name, content)
    assert read_text_label_pairs(tmp_path) == [("bad", "neg"), ("worse", "neg"), ("good", "pos")]


def test_ambiguous_text_files_require_document_setting(tmp_path):
    for name in ("1.txt", "2.txt"):
        write_file(tmp_path / "flat" / name, "One\ntwo")
    with pytest.raises(UserError, match=r"data\.document=line or data\.document=file"):
        read_table(tmp_path / "flat")
    assert (
        read_table(tmp_path / "flat", "optional", document="file")["text"].to_pylist()
        == ["One\ntwo"] * 2
    )
    assert read_text_label_pairs(tmp_path / "flat", document="line")[1:3] == [
        ("two", "1"),
        ("One", "2"),
    ]


def test_text_reader_keeps_all_class_files_and_rejects_mixed_splits(tmp_path):
    for split in ("train", "test"):
        for name in ("pos/a.txt", "pos/old/b.txt", "pos/license.md", "neg/7", "neg/0.ab12"):
            (tmp_path / split / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(tmp_path / split / name, f"{split} {name}\nmore")
    write_file(tmp_path / "train/info.json", "{}")
    assert raysuite.inspect(tmp_path / "train")["labels"] == {"neg": 2, "pos": 3}
    assert raysuite.inspect(tmp_path / "test", {"data.document": "line"})["labels"]["neg"] == 4
    (tmp_path / "train/info.json").unlink()
    with pytest.raises(UserError, match="holds several splits"):
        read_table(tmp_path)
    data_settings = DataSettings(
        train=str(tmp_path / "train"), dev=write_csv(tmp_path / "a.csv", [("x", "pos")]).as_posix()
    )
    splits = open_splits(
        data_settings.model_copy(update={"extra": str(tmp_path / "test")}), needs_test=False
    )
    assert (splits["train"].stats.extra_row_count, len(splits["train"].list_paths())) == (5, 10)


def test_aspect_file_directories_are_not_read_as_classes(tmp_path):
    for name in ("14res", "15res"):
        write_file(tmp_path / name / "train.txt", "The $T$ is fine\nlid\n1\n")
        write_file(tmp_path / name / "README.md", "A note")
    assert raysuite.inspect(tmp_path)["labels"] == {"positive": 2}


def test_tab_delimited_txt_files_are_read_as_tables(tmp_path):
    for name in ("jan.txt", "feb.txt"):
        write_csv(tmp_path / name, ROWS[1:], header=("text", "Urteil"), delimiter="\t")
    with pytest.raises(UserError, match="no column 'label'"):
        read_table(tmp_path)
    assert read_text_label_pairs(tmp_path, label="Urteil") == ROWS[1:] * 2


def test_numeric_data_row_is_not_detected_as_header(tmp_path):
    rows = [(index % 3, f"A longer text, number {index}", index) for index in range(1, 13)]
    path = write_csv(tmp_path / "a.csv", rows[1:], header=rows[0])
    expected = [(text, str(label)) for label, text, _ in rows]
    assert read_text_label_pairs(path, text="2", label="1") == expected
    request = ColumnRequest(DataSettings(), "optional", {"text": "2", "label": "1"})
    assert open_corpus("data", path, request).stats.row_count == 12
    pd.DataFrame(rows).to_csv(path, index=False)
    assert read_text_label_pairs(path, text="1", label="0") == expected


def test_label_map_with_ambiguous_label_column_raises(tmp_path):
    path = write_csv(
        tmp_path / "a.csv", [("x", "0", "1"), ("y", "Good", "5")], ("text", "sentiment", "rating")
    )
    with pytest.raises(UserError, match="'sentiment' and 'rating' could each be"):
        read_table(path, label_map="0:bad,1:good")
    assert read_text_label_pairs(path, label="sentiment", label_map="0:bad,1:good") == [
        ("x", "bad"),
        ("y", "good"),
    ]


def test_inspect_reads_amazon_and_imdb_dumps(real_data):
    for year in (2018, 2023):
        path = real_data / f"formats/amazon_all_beauty_{year}.jsonl"
        with pytest.raises(UserError, match=r"data\.label_map=1-2:negative"):
            read_table(path)
        result = raysuite.inspect(path, {"data.label_map": "1-2:negative,4-5:positive"})
        assert result["labels"] == {"negative": 4, "positive": 4}
        assert result["skipped"] == {"a label that data.label_map lacks": 2}
    assert raysuite.inspect(real_data / "formats/aclImdb/train")["labels"] == {"neg": 3, "pos": 3}


def test_label_map_syntaxes_are_equivalent():
    forms = ["1-2:bad, 5:good", {1: "bad", "2": "bad", 5: "good"}, '{"1-2": "bad", "5": "good"}']
    actual = [load_settings({"data.label_map": form}).data.label_map for form in forms]
    assert actual == [{"1": "bad", "2": "bad", "5": "good"}] * 3
    with pytest.raises(UserError, match="OLD:NEW"):
        load_settings({"data.label_map": "bad,good"})


def test_open_corpus_reads_dataframes_and_hugging_face_datasets(tmp_path):
    import datasets

    mixed = pd.DataFrame(
        {"text": ["fine", 7, None], "label": [1.0, 2, float("nan")]}, index=[*"xyz"]
    )
    assert (
        read_text_label_pairs(DATAFRAME)
        == read_text_label_pairs(pa.Table.from_pylist(RECORDS))
        == ROWS
    )
    assert read_text_label_pairs(mixed) == [("fine", "1"), ("7", "2"), (None, None)]
    assert read_table(mixed.rename_axis("key"), id="key")["id"].to_pylist() == [*"xyz"]
    invalid_values = pd.DataFrame(
        {"text": pd.Series(["cut \ud83d"], dtype=object), "label": [1], "more": [{}]}
    )
    assert (
        read_text_label_pairs(invalid_values) == [("cut ?", "1")]
        and len(read_table(pa.chunked_array([["a"]]), "optional")) == 1
    )
    with pytest.raises(UserError, match="A list is no path"):
        read_table(["a text"])
    assert load_settings({"data.train": DATAFRAME}) == load_settings(
        {"data.train": DATAFRAME.copy()}
    )
    dataset = datasets.Dataset.from_list(RECORDS).class_encode_column("label")
    assert read_text_label_pairs(dataset) == ROWS and read_text_label_pairs(
        dataset.select([3, 0])
    ) == [ROWS[3], ROWS[0]]
    dataset.to_parquet(tmp_path / "train.parquet")
    dataset.select([1]).to_parquet(tmp_path / "test.parquet")
    assert (
        read_text_label_pairs(f"hf:{tmp_path}"),
        read_text_label_pairs(f"hf:{tmp_path}@test"),
    ) == (ROWS, ROWS[1:2])
    with pytest.raises(UserError, match=r"Cannot load the dataset.*test"):
        read_table(f"hf:{tmp_path}@dev")


TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\ufeff")).map(
    "x{}x".format
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(TEXTS, st.sampled_from("ab")), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;|"),
    line_terminator=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    suffix=st.sampled_from(["", ".gz"]),
)
def test_arbitrary_text_round_trips_in_any_dialect(
    tmp_path, rows, delimiter, line_terminator, encoding, suffix
):
    compress = gzip.compress if suffix else bytes
    options = {"delimiter": delimiter, "lineterminator": line_terminator, "quoting": csv.QUOTE_ALL}
    csv.writer(table := io.StringIO(), **options).writerows([("text", "label"), *rows])
    records = json.dumps(
        [{"text": text, "label": label} for text, label in rows], ensure_ascii=False
    )
    for name, content in [("a.csv", table.getvalue()), ("a.json", records)]:
        (path := tmp_path / f"{name}{suffix}").write_bytes(compress(content.encode(encoding)))
        assert read_text_label_pairs(path) == rows


def test_decompression_bombs_and_deep_nesting_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(text_io, "_MAX_UNCHECKED_BYTES", 10**6)
    content = b"text,label\n" + (b"a" * 1000 + b",b\n") * 50_000
    for name in ("a.csv.gz", "a.json.gz", "a.xml.gz"):
        (path := tmp_path / name).write_bytes(gzip.compress(content))
        with pytest.raises(UserError, match="unpacks to over 100 times its size"):
            read_table(path)
    with zipfile.ZipFile(path := tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("xl/sharedStrings.xml", content)
    with pytest.raises(UserError, match="unpacks to over 100 times its size"):
        read_table(path)
    for name, depth in [("a.jsonl", 101), ("a.json", 101), ("a.jsonl", 100_000)]:
        record = '{"text": "x", "label": 1, "more": ' + "[" * depth + "]" * depth + "}"
        with pytest.raises(UserError, match="nested over 100 deep"):
            read_table(write_file(tmp_path / name, record))


def test_workbook_reader_rejects_xml_entities(tmp_path):
    original = zipfile.ZipFile(write_workbook(tmp_path / "a.xlsx", data=[["text", "label"], *ROWS]))
    with zipfile.ZipFile(path := tmp_path / "b.xlsx", "w") as file:
        for name in original.namelist():
            declaration = b'<!DOCTYPE x [<!ENTITY e "text">]>' * ("sheet2" in name)
            file.writestr(name, declaration + original.read(name))
    with pytest.raises(UserError, match="Entities"):
        read_table(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("character_count", "use_dictionary"), [(5_000_000, True), (50_000, False)]
)
def test_parquet_bomb_is_rejected_within_memory_limit(tmp_path, character_count, use_dictionary):
    texts = pa.DictionaryArray.from_arrays([0] * 4000, ["a " * (character_count // 2)])
    options = {"use_dictionary": use_dictionary, "store_schema": False, "compression": "zstd"}
    table = pa.table({"text": texts, "label": ["a", "b"] * 2000})
    pq.write_table(table, path := tmp_path / "a.parquet", **options)
    command = ["prlimit", f"--data={2**31}", EXECUTABLE_PATH, "inspect", path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and "100 times its size" in process.stderr
