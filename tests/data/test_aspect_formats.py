import json
import pickle
import re

import pytest

import raysuite
from raysuite import UserError
from raysuite.data.readers.absa.records import NOT_TRANSFORMED
from tests.data.helpers import (
    format_annotated_rows,
    list_rows,
    open_test_corpus,
    write_csv,
    write_file,
)

TEXT = "Good tea ( hot ) but stale , dry buns"
EXPECTED_ROWS = [
    ("Good [tea] ( hot ) but stale , dry buns", "positive"),
    ("Good tea ( hot ) but stale , dry [buns]", "negative"),
]
EXPECTED_ROWS_WITH_OPINIONS = [
    ("<Good> [tea] ( hot ) but stale , dry buns", "positive"),
    ("Good tea ( hot ) but <stale> , <dry> [buns]", "negative"),
]
ESCAPED_TEXT = TEXT.replace("(", "-LRB-").replace(")", "-RRB-")


def build_tagged_text(separator, **tags):
    return " ".join(f"{word}{separator}{tags.get(word, 'O')}" for word in ESCAPED_TEXT.split())


def build_term_record(word, polarity, *opinions):
    def get_offsets(word):
        return [TEXT.index(word), TEXT.index(word) + len(word)]

    entry = {"term": word, "polarity": polarity} | dict(
        zip(("from", "to"), get_offsets(word), strict=True)
    )
    opinion_fields = {
        "opinion_words": opinions,
        "opinion_position": list(map(get_offsets, opinions)),
    }
    return entry | (opinion_fields if opinions else {})


def build_semeval_sentence(*opinions, text=TEXT, sentence_id="7"):
    """Return a `<sentence>` element. Each opinion is a (target, polarity, start) tuple."""
    elements = "\n".join(
        f'<Opinion target="{word}" polarity="{polarity}" from="{start}" to="{start + len(word)}"/>'
        for word, polarity, start in opinions
    )
    content = f"<text>{text}</text><Opinions>{elements}</Opinions>"
    return f'<sentence id="{sentence_id}">{content}</sentence>'


def build_semeval_xml(*sentences):
    return f"<Reviews><Review><sentences>{''.join(sentences)}</sentences></Review></Reviews>"


TERM_LIST = {
    "sentence": TEXT,
    "term_list": {
        "7_0": build_term_record("tea", "positive", "Good"),
        "7_1": build_term_record("buns", "negative", "stale", "dry"),
    },
}
RGAT = {
    "tokens": ESCAPED_TEXT.split(),
    "dependencies": [
        ["dep", 2, index] if index != 2 else ["ROOT", 0, 2] for index in range(10, 0, -1)
    ],
    "aspect_sentiment": [["tea", "positive"], ["Buns", "negative"]],
    "from_to": [[1, 2], [8, 9]],
}
TOWE = "s_id\tsentence\ttarget_tags\topinion_words_tags\n" + "".join(
    "\t".join(["7", TEXT, build_tagged_text("\\", **target), build_tagged_text("\\", **opinions)])
    + "\n"
    for target, opinions in [
        ({"tea": "B"}, {"Good": "B"}),
        ({"buns": "B"}, {"stale": "B", "dry": "B"}),
    ]
)
FILES = {
    "2014.xml": f"""<?xml version="1.0" encoding="UTF-8"?>
        <sentences><sentence id="7"><text>{TEXT}</text><aspectTerms>
        <aspectTerm term="tea" polarity="positive" from="5" to="8"/>
        <aspectTerm term="buns" polarity="negative" from="32" to="36"/>
        </aspectTerms></sentence></sentences>""",
    "2016.xml": build_semeval_xml(
        build_semeval_sentence(
            ("tea", "positive", 5), ("buns", "negative", 33), ("tea", "Positive", 5)
        )
    ),
    "a.xml.seg": f"{ESCAPED_TEXT.replace('tea', '$T$')}\ntea\n1\n{TEXT[:-4]}$T$\nbuns\n-1\n",
    "a.apc": f"{TEXT.replace('tea', ' $T$ ')}\ntea \nPositive\n{TEXT[:-4]}$T$\nbuns\nNegative",
    "a.inference": f"Good [B-ASP]tea[E-ASP]{ESCAPED_TEXT[8:-4]}[B-ASP] buns [E-ASP] "
    "$LABEL$ Positive, Negative\n",
    "old.txt": f"Good [ASP]tea[ASP]{TEXT[8:]} !sent! 1\n{TEXT[:-4]}[ASP]buns[ASP] !sent! -1\n",
    "rgat.json": json.dumps([RGAT]),
    "arts.json": json.dumps(
        {
            "7_0": {"sentence": TEXT, "id": "7_0"} | build_term_record("tea", "positive"),
            "7_0_adv1": {"sentence": TEXT, "id": "7_0"} | build_term_record("buns", "negative"),
        },
        indent=2,
    ),
}
FILES_WITH_OPINIONS = {
    "v1.txt": "####".join(
        [
            TEXT,
            build_tagged_text("=", tea="T-POS", buns="TT-NEG"),
            build_tagged_text("=", Good="S", stale="SS", dry="SS"),
        ]
    ),
    "v2.txt": f"{ESCAPED_TEXT}####[([1], [0], 'POS'), ([9], [8], 'NEG'), ([9], [6], 'NEG')]\n",
    "terms.json": json.dumps({"7": TERM_LIST}, indent=2),
    "flint.jsonl": json.dumps(TERM_LIST | {"trans_id": None, "id": 7}) + "\n",
    "flint.json": json.dumps(TERM_LIST | {"trans_id": None}) + "\n",
    "towe.tsv": TOWE,
}


@pytest.mark.parametrize("has_formatting_noise", [False, True])
@pytest.mark.parametrize("name", FILES | FILES_WITH_OPINIONS)
def test_all_aspect_formats_yield_same_rows(tmp_path, name, has_formatting_noise):
    content = (FILES | FILES_WITH_OPINIONS)[name]
    expected = EXPECTED_ROWS if name in FILES else EXPECTED_ROWS_WITH_OPINIONS
    if has_formatting_noise:
        name, content = name.upper(), "\ufeff" + content.replace("\n", "\r\n\r\n") + "\r\n"
    polarities = write_file(tmp_path / "gold.xml", FILES["2014.xml"])
    corpus = open_test_corpus(write_file(tmp_path / name, content), polarities=str(polarities))
    assert format_annotated_rows(pickle.loads(pickle.dumps(corpus))) == expected
    assert corpus.task == "aspect"
    assert ("opinions" in corpus.columns) == (expected is EXPECTED_ROWS_WITH_OPINIONS)


def test_semeval_skips_rows_only_for_required_fields(tmp_path):
    content = build_semeval_xml(
        build_semeval_sentence(
            ("tea", "conflict", 5), ("buns", "negative", 33), ("buns", "neutral", 33)
        ),
        build_semeval_sentence(
            ("NULL", "positive", 0), ("jam", "positive", 0), ("hot", "neutral", 11)
        ),
        build_semeval_sentence(),
    )
    path = write_file(tmp_path / "a.xml", content)

    def list_outcomes(*modes):
        return [outcome for _, outcome in format_annotated_rows(open_test_corpus(path, *modes))]

    aspects = ["NULL target", "aspect not in the text", "neutral", "no aspect"]
    assert list_outcomes("required") == ["conflict label", "mixed polarities", *aspects]
    assert list_outcomes("optional") == [None, None, *aspects]
    assert list_outcomes("optional", "ignored") == [
        None,
        None,
        "positive",
        "positive",
        "neutral",
        None,
    ]
    assert open_test_corpus(path, "ignored", "ignored").columns == {"text": "text"}


def test_semeval_offsets_resolve_repeated_and_misspelled_terms(tmp_path):
    opinions = [("tea", "negative", 14), ("tea", "positive", 0), ("biscuts", "neutral", 18)]
    path = write_file(
        tmp_path / "a.xml",
        build_semeval_xml(build_semeval_sentence(*opinions, text="Tea &amp; iced tea, a biscuit")),
    )
    assert [text for text, _ in format_annotated_rows(open_test_corpus(path))] == [
        "Tea & iced [tea], a biscuit",
        "[Tea] & iced tea, a biscuit",
        "Tea & iced tea, a [biscuit]",
    ]


def test_towe_reports_missing_polarities(tmp_path):
    path = write_file(tmp_path / "towe.tsv", TOWE)
    with pytest.raises(UserError, match=r"has no polarities.*data\.polarities=FILE"):
        open_test_corpus(path)
    result = raysuite.inspect(path)
    assert (result["rows"], result["labels"]) == (2, {})
    assert "data.polarities" in result["without_labels"]
    unrelated_xml = write_file(
        tmp_path / "b.xml",
        build_semeval_xml(build_semeval_sentence(("tea", "negative", 0), text="tea set")),
    )
    with pytest.raises(UserError, match="gives no polarity to any row"):
        open_test_corpus(path, polarities=str(unrelated_xml))


def test_towe_columns_are_found_by_name(tmp_path):
    header, *rows = ([*line.split("\t")[::-1], "note"] for line in TOWE.splitlines())
    path = write_csv(tmp_path / "towe.csv", rows, header, preamble="Export\n", delimiter=";")
    assert format_annotated_rows(open_test_corpus(path, "optional")) == [
        (text, None) for text, _ in EXPECTED_ROWS_WITH_OPINIONS
    ]


def test_towe_joins_by_text_when_sentence_ids_collide(tmp_path):
    sentences = [
        build_semeval_sentence(("buns", "positive", 0), text="buns of another domain"),
        build_semeval_sentence(
            ("Good tea", "neutral", 0), text="Good tea (hot) but stale, dry buns", sentence_id="9"
        ),
    ]
    write_file(tmp_path / "gold.xml", build_semeval_xml(*sentences))
    corpus = open_test_corpus(write_file(tmp_path / "towe.tsv", TOWE), polarities=str(tmp_path))
    assert [outcome for _, outcome in format_annotated_rows(corpus)] == [
        "neutral",
        "no SemEval polarity",
    ]


def test_textflint_format_labels_only_transformed_term(tmp_path):
    lines = [json.dumps(TERM_LIST | {"trans_id": name}) for name in ("7_1", "7_0")]
    path = write_file(tmp_path / "trans.json", "\n".join(lines))
    outcomes = [outcome for _, outcome in format_annotated_rows(open_test_corpus(path))]
    assert outcomes == [NOT_TRANSFORMED, "negative", "positive", NOT_TRANSFORMED]
    assert open_test_corpus(path, "optional").stats.row_count == 4


def test_rgat_format_preserves_parse(tmp_path):
    corpus = open_test_corpus(write_file(tmp_path / "a.json", FILES["rgat.json"]))
    assert list_rows(corpus)[1]["parse"][:3] == [
        {"start": 0, "end": 4, "head": 1, "relation": "dep"},
        {"start": 5, "end": 8, "head": -1, "relation": "root"},
        {"start": 9, "end": 10, "head": 1, "relation": "dep"},
    ]


def test_placeholder_format_normalizes_quotes_across_rows(tmp_path):
    content = "`` $T$ '' or ` tea ' , $T$\njam\n0\n\" jam \" or ' $T$ ' , jam\ntea\n0\n"
    assert format_annotated_rows(open_test_corpus(write_file(tmp_path / "a.raw", content))) == [
        ("\" [jam] \" or ' tea ' , jam", "neutral"),
        ("\" jam \" or ' [tea] ' , jam", "neutral"),
    ]


def test_pyabsa_inference_format_allows_missing_labels(tmp_path):
    path = write_file(tmp_path / "a.txt", "Nice day\nHot [B-ASP]tea[E-ASP]\n")
    assert format_annotated_rows(open_test_corpus(path, "optional")) == [
        ("Nice day", "no aspect"),
        ("Hot [tea]", None),
    ]


def test_aspect_file_uses_record_id_when_requested(tmp_path):
    path = write_file(tmp_path / "a.json", FILES["arts.json"])
    assert [row["id"] for row in list_rows(open_test_corpus(path))] == [0, 1]
    rows = list_rows(open_test_corpus(path, id="id", keep="aspect"))
    assert [(row["id"], row["keep:aspect"]) for row in rows] == [
        ("7_0", "tea"),
        ("7_0_adv1", "buns"),
    ]
    with pytest.raises(UserError, match=r"no column 'id' for data\.id"):
        open_test_corpus(write_file(tmp_path / "a.apc", FILES["a.apc"]), id="id")


def test_open_corpus_ignores_documentation_beside_data_files(tmp_path):
    write_file(tmp_path / "a.txt", FILES_WITH_OPINIONS["v2.txt"])
    write_file(tmp_path / "b.xml", FILES["2016.xml"])
    write_file(tmp_path / "README.txt", "Two files.")
    assert (
        format_annotated_rows(open_test_corpus(tmp_path))
        == EXPECTED_ROWS_WITH_OPINIONS + EXPECTED_ROWS
    )
    write_csv(tmp_path / "c.csv")
    assert (open_test_corpus(tmp_path).task, open_test_corpus(tmp_path).stats.row_count) == (
        "document",
        4,
    )
    write_file(tmp_path / "d.json", "{}")
    with pytest.raises(UserError, match=r"Cannot read .*d\.json"):
        open_test_corpus(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", "<sentences>\n<sentence>", "not well-formed XML.*line 2"),
        ("a.xml", "<notes/>", "not SemEval XML"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "entities"),
        ("a.xml", '<a><sentence id="4"/></a>', r"sentence 1 \(id 4\): it has no <text>"),
        ("a.xml", FILES["2014.xml"].replace('"5"', '"x"'), "sentence 1.*whole numbers"),
        (
            "a.xml",
            build_semeval_xml(build_semeval_sentence(("tea", "great", 5))),
            "sentence 1.*'great' is not a polarity",
        ),
        ("a.txt", "", "is empty"),
        ("a.txt", "Just a note.", "Cannot tell the format.*from its content"),
        ("a.txt", "a b####[([0], [1], 'POS')]\n\nc d", "line 3: it does not end in triplets"),
        ("a.txt", "a b####[([0], [2], 'POS')]", "line 1: .*outside the 2 tokens"),
        ("a.txt", "a b####[([0], 'POS')]", r"line 1: triplets\.0"),
        ("a.txt", "a b####a=T-POS b=O", "line 1: it is not sentence####"),
        ("a.txt", "a b####a=T-POS b=O####a=O", "line 1: it has 2 target tags and 1"),
        ("a.txt", "a b####a=T-POS b####a=O b=S", "line 1: 'b' is not a word with a known tag"),
        ("a.seg", "a $T$\nb\n1\nc $T$\nd\n", "line 4: a row is three lines"),
        ("a.seg", "a $T$\n1\nc $T$\nd\n1\n", "line 1: a row is three lines"),
        ("a.seg", "a $T$\nb\n2\n", "line 1: '2' is not a polarity"),
        ("a.inference", "a [B-ASP]b $LABEL$ 1", r"line 1: each \[B-ASP\] needs"),
        ("a.inference", "[B-ASP]b[E-ASP] $LABEL$ 1,0", "line 1: it has 1 aspect.* and 2 label"),
        ("a.tsv", TOWE.replace("buns\\B", "buns\\X"), "record 2: .*known tag"),
        ("a.tsv", TOWE.splitlines()[0], "has no rows"),
        ("a.json", '[\n{"tokens": ', "line 2: not valid JSON"),
        ("a.json", '[{"words": "a"}]', "has no column 'text'"),
        ("a.json", "7", "Cannot tell the format"),
        ("a.json", json.dumps([RGAT, 3]), "record 2: "),
        ("a.json", json.dumps([RGAT | {"from_to": []}]), "record 1: it needs one from_to"),
        ("a.json", json.dumps([RGAT | {"tokens": ["a"]}]), "record 1: .*each token once"),
        ("a.json", '{"k": {"sentence": "a", "term": "a"}}', "record 'k': from: Field required"),
        ("a.jsonl", json.dumps(TERM_LIST | {"trans_id": "9"}), "line 1: its trans_id '9'"),
    ],
    ids=lambda value: value[:24],
)
def test_malformed_aspect_file_error_includes_location(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        open_test_corpus(write_file(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "row_count", "annotated_count", "skip_counts"),
    [
        ("formats/semeval2014_laptops.xml", 38, 0, {"no aspect": 19, "conflict label": 1}),
        ("formats/semeval2014_restaurants.xml", 44, 0, {"no aspect": 19}),
        ("formats/semeval2015_restaurants.xml", 40, 0, {"no aspect": 4, "NULL target": 13}),
        ("formats/semeval2016_restaurants.xml", 40, 0, {"no aspect": 4, "NULL target": 13}),
        ("formats/aste_v1_14res.txt", 67, 60, {}),
        ("formats/aste_v2_14res_triplets.txt", 70, 70, {}),
        ("formats/towe_14res.tsv", 74, 74, {}),
        ("formats/Restaurants_Train.xml.seg", 60, 0, {}),
        ("formats/pyabsa_laptop14.apc", 60, 0, {}),
        ("formats/pyabsa_laptop14.apc.inference", 40, 0, {}),
        ("formats/rgat_restaurants_biaffine_depparsed.json", 81, 0, {}),
        ("formats/arts_term_list_laptop.json", 53, 53, {}),
        ("robustness/arts/laptop_test_enriched.json", 1877, 0, {}),
        ("robustness/arts/rest_test_enriched.json", 3530, 0, {}),
    ],
)
def test_inspect_reads_published_aspect_formats(
    real_data, name, row_count, annotated_count, skip_counts
):
    result = raysuite.inspect(real_data / name)
    assert (result["rows"], result["annotated"], result["skipped"]) == (
        row_count,
        annotated_count,
        skip_counts,
    )
    assert result["unplaced_opinions"] == 0


def test_towe_joined_rows_match_prepared_dataset(real_data):
    gold = real_data / "formats/semeval2014_restaurants.xml"
    towe = real_data / "formats/towe_14res.tsv"
    common_ids = set(re.findall(r'sentence id="(\d+)"', gold.read_text()))
    expected = sum(line.split("\t")[0] in common_ids for line in towe.read_text().splitlines())
    rows = format_annotated_rows(open_test_corpus(towe, polarities=str(gold)))
    joined = [row for row in rows if row[1] != "no SemEval polarity"]
    assert len(joined) == expected
    assert set(joined) <= set(
        format_annotated_rows(open_test_corpus(real_data / "absa/res14/train.jsonl"))
    )
