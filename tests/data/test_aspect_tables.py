import csv
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raysuite
from raysuite import UserError
from raysuite.data.readers.absa.records import REPEATED_TERM
from raysuite.data.readers.absa.spans import find_term_spans
from raysuite.data.schema import SPAN_COLUMNS
from tests.data.helpers import (
    count_aspects,
    format_annotated_rows,
    list_rows,
    open_test_corpus,
    write_csv,
    write_file,
)

LAMP_TEXT = "The lamp is bright, but its cord is short and stiff."
REPEATED_TERM_TEXT = "Green tea is fine, black tea is not."
HEADER = ("text", "aspect", "label", "opinions")
TOKEN_RECORD = {
    "id": "first",
    "tokens": ["A", "-LRB-", "very", "-RRB-", "bright", "desk", "lamp"],
    "aspect": [5, 7],
    "opinions": [[4, 5]],
    "label": "positive",
    "heads": [7, 3, 5, 3, 7, 7, 0],
    "deprels": ["det", "punct", "advmod", "punct", "amod", "compound", "ROOT"],
}


def write_records(path, records):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        write_csv(path, [record.values() for record in records], header=records[0].keys())
    else:
        write_file(path, "\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(
    ("text", "term", "expected"),
    [
        ("Tea, steak and TEA", "tea", [(0, 3), (15, 18)]),
        ("steak", "tea", [(1, 4)]),
        ("the wine\n list", " Wine List", [(4, 14)]),
        ("It doesn’t fit", "does n't", [(3, 10)]),
        ("Große Straße", "STRASSE", [(6, 12)]),
        ("电池很好", "电池", [(0, 2)]),
        ("c++ (new)", "C++ (", [(0, 5)]),
        ("ha ha ha", "ha ha", [(0, 5)]),
        ("tea", "milk", []),
        ("tea", " ", []),
    ],
)
def test_find_term_spans_prefers_whole_words(text, term, expected):
    assert [(span["start"], span["end"]) for span in find_term_spans(text, term)] == expected


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    "cell",
    [
        "short;stiff",
        "Short | STIFF",
        "stiff, short,",
        "['short', 'stiff']",
        ["short", "stiff"],
        [[36, 41], [46, 51]],
        [{"start": 36, "end": 41}, {"start": 46, "end": 51}],
    ],
    ids=str,
)
def test_span_table_parses_all_opinion_cell_formats(tmp_path, suffix, cell):
    record = {"text": LAMP_TEXT, "aspect": "cord", "label": "bad", "opinions": cell}
    corpus = open_test_corpus(write_records(tmp_path / f"a{suffix}", [record]))
    assert format_annotated_rows(corpus) == [
        ("The lamp is bright, but its [cord] is <short> and <stiff>.", "bad")
    ]
    assert (corpus.task, corpus.stats.unmatched_opinion_count) == ("aspect", 0)


@pytest.mark.parametrize(
    "variant",
    [
        {"delimiter": ";"},
        {"delimiter": "\t", "encoding": "utf-8-sig"},
        {"quoting": csv.QUOTE_ALL, "preamble": "Lamps\n\n"},
        {"header": ("Sentence", "Aspect Term", "Polarity", "opinion_words")},
    ],
    ids=str,
)
def test_span_table_dialect_variants_yield_same_rows(tmp_path, variant):
    rows = [(LAMP_TEXT, " Lamp ", "good", "bright, but"), (), (LAMP_TEXT, "[28, 32]", "bad", "NA")]
    assert format_annotated_rows(
        open_test_corpus(write_csv(tmp_path / "a.csv", rows, **{"header": HEADER} | variant))
    ) == [
        ("The [lamp] is <bright, but> its cord is short and stiff.", "good"),
        ("The lamp is bright, but its [cord] is short and stiff.", "bad"),
    ]


def test_span_table_assigns_repeated_terms_in_row_order(tmp_path):
    rows = [
        (REPEATED_TERM_TEXT, "tea", "good", "is"),
        (LAMP_TEXT, "lamp", "good", ""),
        (REPEATED_TERM_TEXT, "Tea", "bad", "is"),
    ]
    corpus = open_test_corpus(write_csv(tmp_path / "a.csv", rows, HEADER))
    expected = [
        ("Green [tea] <is> fine, black tea is not.", "good"),
        ("Green tea is fine, black [tea] <is> not.", "bad"),
    ]
    assert format_annotated_rows(corpus)[::2] == expected
    assert format_annotated_rows(pickle.loads(pickle.dumps(corpus)))[::2] == expected
    for count in (1, 3):
        corpus = open_test_corpus(write_csv(tmp_path / "b.csv", rows[:1] * count, HEADER))
        assert corpus.stats.skip_counts == {REPEATED_TERM: count}


@pytest.mark.parametrize("start", ["25", "25.0", "26"])
def test_start_column_selects_aspect_occurrence(tmp_path, start):
    header = ("sentence", "term", "polarity", "from")
    corpus = open_test_corpus(
        write_csv(tmp_path / "a.csv", [(REPEATED_TERM_TEXT, "tea", "bad", start)], header)
    )
    assert format_annotated_rows(corpus) == [("Green tea is fine, black [tea] is not.", "bad")]


def test_corpus_stats_count_annotations_and_skip_reasons(tmp_path):
    rows = [
        (LAMP_TEXT, "lamp", "good", "bright; rig; dim"),
        (LAMP_TEXT, "cord", "bad", "[[40, 400]]"),
        (LAMP_TEXT, "", "bad", "stiff"),
        (LAMP_TEXT, "NULL", "bad", ""),
        (LAMP_TEXT, "plug", "bad", "loose"),
        (LAMP_TEXT, "cord", "", "short"),
        ("", "cord", "bad", ""),
        (LAMP_TEXT, "cord", "bad", "short"),
    ]
    path = write_csv(tmp_path / "a.csv", rows, HEADER)
    corpus = open_test_corpus(path)
    stats = corpus.stats
    assert (
        stats.row_count,
        count_aspects(corpus),
        stats.annotated_row_count,
        stats.unparsed_row_count,
    ) == (3, 3, 2, 3)
    assert stats.unmatched_opinion_count == 3
    assert corpus.find_annotated_rows().tolist() == [0, 7]
    reasons = ["no aspect", "NULL target", "aspect not in the text", "no label", "empty text"]
    assert [row["reason"] for row in list_rows(corpus)[2:7]] == reasons

    documents = open_test_corpus(path, aspect_mode="ignored")
    assert (documents.task, count_aspects(documents)) == ("document", 0)
    assert documents.stats.skip_counts == {"no label": 1, "empty text": 1}
    assert documents.find_annotated_rows().tolist() == [0, 2, 7]


def test_corpus_fingerprint_depends_on_spans(tmp_path):
    rows = [
        (LAMP_TEXT, "lamp", "a", ""),
        (LAMP_TEXT, "cord", "a", ""),
        (LAMP_TEXT, "cord", "a", "short"),
    ]
    fingerprints = [
        open_test_corpus(write_csv(tmp_path / "a.csv", [row], HEADER)).stats.fingerprint
        for row in [*rows, rows[0]]
    ]
    assert len(set(fingerprints)) == 3
    assert fingerprints[0] == fingerprints[3]


def test_document_corpus_reads_rationale_column(tmp_path):
    rows = [("Dull plot, dull cast.", "bad", "dull"), ("Fine.", "good", "")]
    corpus = open_test_corpus(write_csv(tmp_path / "a.csv", rows, ("text", "label", "Rationale")))
    assert corpus.task == "document"
    assert format_annotated_rows(corpus) == [
        ("<Dull> plot, <dull> cast.", "bad"),
        ("Fine.", "good"),
    ]
    assert list_rows(corpus)[1]["opinions"] is None


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize(
    "extra_fields",
    [
        {"aspect": "16:9"},
        {"aspect": 1.5},
        {"aspect": None},
        {"aspects": ["price", "size"]},
        {"term": "film"},
        {"opinion": True},
        {"rationale": "[unclosed"},
        {"opinions": [[1, 2, 3], [-4, 2**40]]},
        {"opinions": {"count": 2}, "rationale": "x"},
        {"tokens": 3},
        {"tokens": ["a", "film"], "heads": 2},
    ],
    ids=str,
)
def test_span_table_ignores_unrelated_column_with_span_name(tmp_path, suffix, extra_fields):
    records = [{"text": text, "label": "a"} | extra_fields for text in ("A film.", "A book.")]
    corpus = open_test_corpus(write_records(tmp_path / f"a{suffix}", records))
    assert (corpus.task, format_annotated_rows(corpus)) == (
        "document",
        [("A film.", "a"), ("A book.", "a")],
    )
    table = next(corpus.iter_examples())
    assert table.select(SPAN_COLUMNS.names).schema == SPAN_COLUMNS


def test_inspect_reports_ignored_aspect_column(tmp_path):
    path = write_csv(tmp_path / "a.csv", [(LAMP_TEXT, "design", "good", "")], HEADER)
    result = raysuite.inspect(path)
    assert (result["task"], result["unread_columns"]) == ("document", {"aspect": "aspect"})
    result = raysuite.inspect(path, {"data.aspect": "aspect"})
    assert (result["task"], result["skipped"]) == ("aspect", {"aspect not in the text": 1})


def test_row_with_opinion_label_is_not_detected_as_header(tmp_path):
    path = write_file(tmp_path / "a.csv", "text,kind\ntext,opinion\nfine,fact\n")
    assert open_test_corpus(path, "ignored").stats.row_count == 2


def test_span_columns_resolve_from_settings_model_or_aspect_mode(tmp_path):
    header = ("text", "target", "sentiment", "why")
    path = write_csv(tmp_path / "a.csv", [(REPEATED_TERM_TEXT, "black tea", "bad", "not")], header)
    expected = [("Green tea is fine, [black tea] is <not>.", "bad")]
    names = {"aspect": "target", "opinions": "why"}
    assert format_annotated_rows(open_test_corpus(path, **names)) == expected
    assert format_annotated_rows(open_test_corpus(path, training_columns=names)) == expected
    assert (
        format_annotated_rows(open_test_corpus(path, aspect_mode="required", opinions="why"))
        == expected
    )


def test_open_corpus_rejects_missing_or_mixed_aspects(tmp_path):
    documents = write_csv(tmp_path / "a.csv")
    with pytest.raises(UserError, match=r"no column 'aspect'.*data\.aspect=NAME"):
        open_test_corpus(documents, aspect_mode="required")
    with pytest.raises(UserError, match=r"no column 'why'.*data\.opinions=NAME"):
        open_test_corpus(documents, opinions="why")
    write_csv(tmp_path / "b.csv", [(LAMP_TEXT, "lamp", "a", "")], HEADER)
    with pytest.raises(UserError, match=r"b\.csv has aspects and .*a\.csv has none"):
        open_test_corpus(tmp_path)
    assert open_test_corpus(tmp_path, aspect_mode="ignored").stats.row_count == 5
    multi_aspect_path = write_csv(
        tmp_path / "c.csv", [(LAMP_TEXT, "['lamp', 'cord']", "a", "")], HEADER
    )
    with pytest.raises(UserError, match="record 1: it has 2 aspects"):
        open_test_corpus(multi_aspect_path, aspect_mode="required")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
@pytest.mark.parametrize("extra_fields", [{}, {"text": "A (very) bright desk lamp"}], ids=str)
def test_token_table_converts_token_spans_to_character_spans(tmp_path, suffix, extra_fields):
    unannotated = TOKEN_RECORD | {"id": "second", "opinions": [], "heads": None, "deprels": None}
    path = write_records(
        tmp_path / f"a{suffix}", [TOKEN_RECORD | extra_fields, unannotated | extra_fields]
    )
    corpus = open_test_corpus(path, id="id")
    assert format_annotated_rows(corpus) == [
        ("A ( very ) <bright> [desk lamp]", "positive"),
        ("A ( very ) bright [desk lamp]", "positive"),
    ]
    first_row, second_row = list_rows(corpus)
    assert [token["head"] for token in first_row["parse"]] == [6, 2, 4, 2, 6, 6, -1]
    assert first_row["parse"][-1] == {"start": 23, "end": 27, "head": -1, "relation": "root"}
    assert (second_row["id"], second_row["opinions"], second_row["parse"]) == ("second", None, None)
    assert corpus.stats.relations == {"det", "punct", "advmod", "amod", "compound", "root"}
    assert corpus.stats.unparsed_row_count == 1
    assert corpus.columns["text"] == "tokens"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"aspect": [5, 8]}, "outside the 7 tokens"),
        ({"aspect": [5, 5]}, "is empty"),
        ({"aspect": "lamp"}, "aspect: "),
        ({"opinions": [[-1, 2]]}, "outside the 7 tokens"),
        ({"tokens": "A lamp"}, "tokens: "),
        ({"heads": [0]}, "7 tokens have 1 heads"),
        ({"heads": [7, 3, 2, 3, 7, 7, 0]}, "no tree"),
        ({"heads": [9, 3, 5, 3, 7, 7, 0]}, "no tree"),
        ({"deprels": None}, "both `heads` and `deprels`"),
    ],
    ids=str,
)
def test_malformed_token_record_error_includes_record_number(tmp_path, change, message):
    with pytest.raises(UserError, match=f"record 2: .*{message}"):
        open_test_corpus(write_records(tmp_path / "a.jsonl", [TOKEN_RECORD, TOKEN_RECORD | change]))


def test_inspect_reports_task_aspect_and_opinions(tmp_path):
    result = raysuite.inspect(write_records(tmp_path / "a.jsonl", [TOKEN_RECORD]))
    assert (result["task"], result["format"]) == ("aspect", "JSON Lines")
    assert (result["rows"], result["annotated"], result["parsed"]) == (1, 1, 1)
    assert result["examples"][0]["aspect"] == "desk lamp"
    assert result["examples"][0]["opinions"] == ["bright"]


@pytest.mark.parametrize(
    ("name", "negative", "neutral", "positive"),
    [("lap14/train", 576, 149, 852), ("res15/test", 116, 18, 288)],
)
def test_inspect_reads_all_rows_of_published_datasets(real_data, name, negative, neutral, positive):
    result = raysuite.inspect(real_data / f"absa/{name}.jsonl")
    assert result["labels"] == {"negative": negative, "neutral": neutral, "positive": positive}
    assert result["annotated"] == result["parsed"] == negative + neutral + positive


def test_unrelated_opinion_column_is_ignored_unless_configured(tmp_path):
    texts = ["A positive note, all positive, positive.", "Fine.", "Bad."]
    rows = [(text, "a", "positive") for text in texts]
    path = write_csv(tmp_path / "a.csv", rows, ("text", "label", "opinion"))
    result = raysuite.inspect(path)
    assert (result["annotated"], result["unread_columns"]) == (0, {"opinions": "opinion"})
    assert raysuite.inspect(path, {"data.opinions": "opinion"})["annotated"] == 1


@pytest.mark.parametrize(
    ("text", "term", "expected"),
    [
        ("The fish &amp; chips.", "fish & chips", ["fish &amp; chips"]),
        ("The fish &amp; chips.", "fish &amp; chips", ["fish &amp; chips"]),
        ("The <b>wine</b> list.", "wine list", ["wine</b> list"]),
        ('The <a href="/menu">menu</a>.', "menu", ["menu"]),
        ('See <a href="/menu">this</a>.', "menu", []),
    ],
)
def test_find_term_spans_ignores_markup(text, term, expected):
    assert [text[span["start"] : span["end"]] for span in find_term_spans(text, term)] == expected


@pytest.mark.parametrize(
    ("other_label", "skip_counts"), [("Positive", {"conflict label": 1}), ("peace", {})]
)
def test_conflict_label_is_skipped_only_among_polarities(tmp_path, other_label, skip_counts):
    rows = [(LAMP_TEXT, "lamp", other_label), (LAMP_TEXT, "cord", "Conflict")]
    result = raysuite.inspect(write_csv(tmp_path / "a.csv", rows, HEADER[:3]))
    assert (result["skipped"], len(result["labels"])) == (skip_counts, 2 - len(skip_counts))
