import importlib.util
import subprocess
import sys

import pyarrow as pa
import pytest

from raysuite import UserError
from raysuite.api import installation
from raysuite.data.dependency_parsing import find_missing_parser_dependency, load_parser
from raysuite.data.readers.absa.spans import build_parsed_tokens, find_term_spans
from raysuite.data.schema import NO_HEAD, Span
from tests.tiny_models import build_tokenizer, create_word_tokenizer

PIPELINE = "en_core_web_sm"


@pytest.fixture
def parser():
    if missing := find_missing_parser_dependency(PIPELINE):
        pytest.skip(missing[0])
    return load_parser(PIPELINE)


def test_parser_returns_spans_heads_and_one_root_per_sentence(parser):
    text = "  The lamp\n is bright. I like it."
    parse, empty = parser([text, " "])
    words = [text[token["start"] : token["end"]] for token in parse]
    assert words == ["The", "lamp", "is", "bright", ".", "I", "like", "it", "."]
    assert [token["head"] for token in parse] == [1, 2, NO_HEAD, 2, 2, 6, NO_HEAD, 6, 6]
    assert [token["relation"] for token in parse[:4]] == ["det", "nsubj", "root", "acomp"]
    assert {token["relation"] for token in parse} <= set(parser.relations)
    assert empty == []
    assert load_parser(PIPELINE) is parser


def test_parser_rejects_text_over_max_length(parser):
    with pytest.raises(UserError, match="1,000,002 characters is too long to parse"):
        parser(["a " * 500_001])


def test_build_parsed_tokens_reattaches_whitespace_dependents():
    spans = [Span(start=index, end=index + 1) for index in range(3)]
    parse = build_parsed_tokens("a b", spans, [1, 2, NO_HEAD], ["det", "dep", "ROOT"])
    assert [(token["start"], token["head"]) for token in parse] == [(0, 1), (2, NO_HEAD)]


def test_load_parser_error_includes_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "spacy" or None)
    with pytest.raises(UserError, match="python -m spacy download xx_absent"):
        load_parser("xx_absent")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"pip install 'raysuite\[parse\]'"):
        load_parser("xx_absent")


def test_load_parser_rejects_pipeline_without_parser(tmp_path):
    pytest.importorskip("spacy").blank("en").to_disk(tmp_path)
    with pytest.raises(UserError, match="has no parser"):
        load_parser(str(tmp_path))


@pytest.mark.parametrize(("head", "should_pass"), [("aan", True), ("rgat", False)])
def test_doctor_fails_on_missing_pipeline_only_for_rgat(monkeypatch, head, should_pass):
    monkeypatch.setattr(installation, "_check_imports_and_gpus", lambda cluster: [])
    checks = installation.doctor({"data.parser": "xx_absent", "model.head": head})["checks"]
    (check,) = (entry for entry in checks if entry["name"] == "parser")
    assert check["ok"] == should_pass
    assert "spacy download xx_absent" in check["fix"]


@pytest.mark.slow
def test_inspect_of_aspect_file_imports_no_heavy_library(tmp_path):
    (tmp_path / "a.seg").write_text("Hot $T$\ntea\n1\n")
    program = (
        "import sys, raysuite; print(raysuite.inspect(sys.argv[1])['task'], "
        "{'spacy', 'torch', 'ray'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.strip() == "aspect set()"


def test_relation_tags_ignore_markup(parser):
    tokenizer = create_word_tokenizer(build_tokenizer("wordpiece").to_str(), 64, "rgat")
    texts = ["Nice place. The food was great.", "Nice place.<br /><br />The <b>food</b> was great."]
    rows = [{"text": text, "aspect": find_term_spans(text, "food")[0]} for text in texts]
    clean, marked_up = tokenizer(pa.Table.from_pylist(rows))
    assert marked_up.tokens.tags.tolist() == clean.tokens.tags.tolist()
