"""The only module that calls TextFlint. It works only in the TextFlint environment."""

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from types import SimpleNamespace
from typing import Any

from raysuite.data.schema import Span
from raysuite.errors import UserError
from raysuite.perturbation.textflint_speedups import apply_speedups
from raysuite.perturbation.types import (
    ASPECT_TESTS,
    CONTROL_TEST,
    TRANSFORMATIONS,
    AspectTarget,
    SourceRow,
    TransformOutput,
)
from raysuite.perturbation.validation import is_negation

# The `__init__` of these packages imports every TextFlint task. Some tasks need libraries that are
# not installed, and some download files.
_STUBBED_PACKAGES = ("", ".input", ".input.dataset", ".generation.generator")
_PARSER_COMPONENTS = ("tok2vec", "parser")

# Each entry is an aspect term and a phrase about that term.
PhrasesByPolarity = dict[str, list[tuple[str, list[str]]]]


class TextFlintError(Exception):
    """An exception that TextFlint raised while it transformed one row."""


def _import_textflint_module(name: str) -> Any:
    """Import `textflint.<name>`, after `_load_processor` has disabled TextFlint's downloads."""
    _load_processor()
    return import_module(f"textflint.{name}")


@cache
def _load_processor() -> Any:
    """Import TextFlint with its downloads disabled, and return its English text processor."""
    saved_environment = dict(os.environ)
    for name in (f"textflint{suffix}" for suffix in _STUBBED_PACKAGES):
        spec = importlib.util.find_spec(name)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
    # `Dataset` is unused, and fails to import if a parent directory's name contains "textflint".
    vars(sys.modules["textflint.input.dataset"])["Dataset"] = None
    install_module = import_module("textflint.common.utils.install")
    install_module.http_get = _reject_download  # type: ignore[attr-defined]
    # The import changes the environment variables for the Hugging Face cache, so restore them.
    for name in os.environ.keys() - saved_environment.keys():
        del os.environ[name]
    os.environ |= saved_environment
    processor = import_module("textflint.common.preprocess").EnProcessor()
    processor.check_initialized()
    apply_speedups(processor)
    return processor


def _reject_download(name: str, *_: Any) -> None:
    """Raise `UserError` for a missing resource. This replaces TextFlint's `http_get`."""
    raise UserError(f"TextFlint lacks {name}. Supply it with `raysuite setup textflint.files=DIR`.")


def verify_and_report_versions() -> str:
    """Check that spaCy and WordNet work, and return the library versions as a JSON string."""
    processor = _load_processor()
    if not processor.get_antonyms(processor.get_pos("The lamp is good"))[-1]:
        raise RuntimeError("The spaCy pipeline or WordNet does not know English adjectives.")
    return json.dumps({name: metadata.version(name) for name in ("textflint", "spacy", "nltk")})


@cache
def load_transformation(test_name: str) -> Any:
    """Return the TextFlint transformation of `test_name`, or "" for the control test."""
    task = TRANSFORMATIONS[test_name].task
    return (
        task and getattr(_import_textflint_module(f"generation.transformation.{task}"), test_name)()
    )


def transform_row(
    test_name: str, source: SourceRow, phrases: PhrasesByPolarity | None
) -> TransformOutput | None:
    """Apply the test to `source`, and return the unvalidated output, or None if there is none.

    Any exception is raised as `TextFlintError`. The caller must seed `random` and `numpy.random`.
    """
    try:
        return _apply_transformation(test_name, source, phrases)
    except Exception as error:
        # TextFlint replaces every exception with a generic one, so report the original.
        raise TextFlintError(repr(error.__context__ or error)[:300]) from error


def _apply_transformation(
    test_name: str, source: SourceRow, phrases: PhrasesByPolarity | None
) -> TransformOutput | None:
    """Build the TextFlint sample for `source`, and return the transformation's first output."""
    if test_name == CONTROL_TEST:
        return TransformOutput(
            _load_processor().inverse_tokenize(_load_processor().tokenize(source.text))
        )
    if test_name in ASPECT_TESTS:
        sample = _import_textflint_module("input.component.sample").ABSASample(
            _build_absa_record(source), trans_id="0"
        )
        for transformed_sample in load_transformation(test_name).transform(
            sample, field="sentence", extra_text=phrases
        ):
            term = transformed_sample.term_list["0"]
            return TransformOutput(
                transformed_sample.sentence.text, Span(start=term["from"], end=term["to"])
            )
        raise ValueError("it lost track of a span")
    for transformed_sample in load_transformation(test_name).transform(
        _build_masked_sample(source), field="x"
    ):
        return TransformOutput(transformed_sample.x.text)
    return None


def extract_phrases(sources: Sequence[SourceRow]) -> PhrasesByPolarity:
    """Return the phrases for AddDiff, which TextFlint extracts from the parses of `sources`.

    Each source row must have opinion spans and a polarity.
    """
    generator_class = _import_textflint_module("generation.generator.absa_generator").ABSAGenerator
    records, nlp = {}, _load_processor().nlp
    for text, source in {row.text: row for row in sources}.items():
        with suppress(AssertionError, ValueError):  # TextFlint rejects a span without tokens
            sample_module = _import_textflint_module("input.component.sample")
            records[text] = sample_module.ABSASample(_build_absa_record(source)).data
    disabled_components = [name for name in nlp.pipe_names if name not in _PARSER_COMPONENTS]
    parses = dict(zip(records, nlp.pipe(records, disable=disabled_components), strict=True))
    # A real generator would download its authors' training data.
    fake_generator = SimpleNamespace(
        examples=records,
        nlp=parses.__getitem__,
        dataset_config="training",
        get_extra_sentence=generator_class.get_extra_sentence,
    )
    return generator_class.get_extra_text(fake_generator)


def compute_slice_features(source: SourceRow) -> dict[str, int]:
    """Return TextFlint's `length`, `negation` and `question` subpopulation scores for a row."""
    sample = _build_sample(source)
    return {
        name: int(subpopulation.score(sample, "x"))
        for name, subpopulation in _load_subpopulations().items()
    }


@cache
def _load_subpopulations() -> dict[str, Any]:
    """Return TextFlint's length, negation and question subpopulation scorers, by name."""
    module = _import_textflint_module("generation.subpopulation.UT")
    phrase_subpopulations = {
        name: module.PhraseSubPopulation(name) for name in ("negation", "question")
    }
    return {"length": module.LengthSubPopulation(), **phrase_subpopulations}


def _build_sample(source: SourceRow) -> Any:
    """Convert `source` to a TextFlint sentiment analysis sample."""
    return _import_textflint_module("input.component.sample").SASample(
        {"x": source.text, "y": source.label}
    )


def _build_masked_sample(source: SourceRow) -> Any:
    """Return a TextFlint sample whose aspect and negation words are masked from replacement."""
    sample = _build_sample(source)
    mask_value = _import_textflint_module("common.settings").TASK_MASK
    words, aspect_range = sample.x.words, range(0)
    if source.aspect:
        offsets = source.aspect["start"], source.aspect["end"]
        aspect_range = range(
            *(len(_load_processor().tokenize(source.text[:offset])) for offset in offsets)
        )
    sample.x._mask = [
        mask_value * (word_index in aspect_range or is_negation(word))
        for word_index, word in enumerate(words)
    ]
    return sample


def _build_absa_record(source: SourceRow) -> dict[str, Any]:
    """Convert `source` to TextFlint's ABSA record, omitting aspects without opinion spans."""
    assert source.aspect is not None
    targets = [AspectTarget(source.aspect, source.opinions, source.polarity), *source.other_targets]
    terms = [
        {
            "term": source.text[target.aspect["start"] : target.aspect["end"]],
            "from": target.aspect["start"],
            "to": target.aspect["end"],
            "polarity": target.polarity,
            "opinion_words": [source.text[span["start"] : span["end"]] for span in target.opinions],
            "opinion_position": [[span["start"], span["end"]] for span in target.opinions],
        }
        for target in targets
        if target.opinions
    ]
    return {
        "sentence": source.text,
        "term_list": {str(term_index): term for term_index, term in enumerate(terms)},
    }
