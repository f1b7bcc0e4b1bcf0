"""The plan of a robustness run: its source rows and tests, validated before Ray starts."""

import pkgutil
import random
import re
import runpy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from raysuite.config.command_settings import RobustnessSettings
from raysuite.config.loader import load_settings, read_config
from raysuite.config.schema import DataSettings
from raysuite.data.corpus import Corpus, filter_usable_rows, open_corpus
from raysuite.data.hashing import hash_texts
from raysuite.data.labels import get_label_indices, normalize_label
from raysuite.data.readers.absa.records import POLARITY_BY_ALIAS
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.schema import Span
from raysuite.data.splits import open_splits
from raysuite.data.text import StrippedText, strip_markup
from raysuite.errors import UserError, format_suggestion
from raysuite.models.saved_model import SavedModel
from raysuite.perturbation.textflint_environment import TextFlintEnvironment
from raysuite.perturbation.types import (
    ASPECT_TESTS,
    LABEL_CHANGING_TESTS,
    TRANSFORMATIONS,
    AspectTarget,
    Polarity,
    RobustnessSuite,
    RobustnessTest,
    SourceRow,
    TransformOutput,
    Variant,
)
from raysuite.perturbation.validation import OpinionLexicon, PerturbationContext, perturb_row

TextTransform = Callable[[str], str | None]

ARTS_FORMAT = "ARTS"
_ARTS_VARIANT_ID_PATTERN = re.compile(r"(?P<source>.+)_adv(?P<number>[123])")

_CANONICAL_TEST_NAMES = {name.lower(): name for name in TRANSFORMATIONS} | {
    "detokenize": "Detokenise"
}

_SOURCE_COLUMNS = ["row", "id", "text", "label", "aspect", "opinions"]

_MAX_PHRASE_ROWS = 3000  # every worker parses all of these rows


def load_custom_transform(reference: str) -> tuple[str, TextTransform]:
    """Return the name and the function for `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""
    module_or_path, _, function_name = reference.rpartition(":")
    try:
        if module_or_path.endswith(".py"):
            namespace = runpy.run_path(str(Path(module_or_path).expanduser()))
            return function_name, namespace[function_name]
        return function_name, pkgutil.resolve_name(reference)
    except Exception as error:
        raise UserError(f"Cannot load the test {reference}: {error!r}") from None


def apply_custom_transform(
    test_name: str, function: TextTransform, sources: list[SourceRow], context: PerturbationContext
) -> RobustnessTest:
    """Apply a user's label-preserving `function` to each source row, and validate the outputs.

    The global states of `random` and `numpy.random` are restored afterwards.
    """

    def transform_row(source: SourceRow) -> TransformOutput | None:
        """Return the text of `source` as `function` rewrites it, or None to skip the row."""
        try:
            text = function(source.text)
        except Exception as error:
            raise UserError(f"The test {test_name} failed on row {source.id}: {error!r}") from error
        if not isinstance(text, str | None):
            raise UserError(
                f"The test {test_name} must return a text or None, and not {text!r:.60}."
            )
        return None if text is None else TransformOutput(text)

    random_states = random.getstate(), np.random.get_state()
    try:
        variants = [perturb_row(test_name, source, context, transform_row) for source in sources]
    finally:
        random.setstate(random_states[0])
        np.random.set_state(random_states[1])
    return RobustnessTest(
        (function.__doc__ or "a function of your own").strip().splitlines()[0], variants
    )


def split_arts_variants(
    rows: list[SourceRow],
) -> tuple[list[SourceRow], dict[str, RobustnessTest], int]:
    """Separate the rows of an ARTS test set into sources and published variants by their IDs.

    Return the source rows, the tests by name, and the number of variants whose source is missing.
    """
    sources = [row for row in rows if not _ARTS_VARIANT_ID_PATTERN.fullmatch(row.id)]
    index_by_id = {source.id: source_index for source_index, source in enumerate(sources)}
    orphan_count = 0
    tests: dict[str, RobustnessTest] = {}
    for row in rows:
        if not (match := _ARTS_VARIANT_ID_PATTERN.fullmatch(row.id)):
            continue
        if match["source"] not in index_by_id:
            orphan_count += 1
            continue
        test_name = ASPECT_TESTS[int(match["number"]) - 1]
        if test_name not in tests:
            description = f"{TRANSFORMATIONS[test_name].description}, as published in ARTS"
            tests[test_name] = RobustnessTest(
                description, [Variant(rejection_reason="none is published")] * len(sources)
            )
        tests[test_name].variants[index_by_id[match["source"]]] = Variant(
            row.text, row.label, row.aspect
        )
    return (
        sources,
        {test_name: tests[test_name] for test_name in ASPECT_TESTS if test_name in tests},
        orphan_count,
    )


@dataclass(frozen=True)
class SelectedTests:
    """The tests to run, grouped by the origin of their variants, and the skipped tests."""

    published: list[str] = field(default_factory=list)
    textflint: list[str] = field(default_factory=list)
    functions: dict[str, TextTransform] = field(default_factory=dict)
    skipped_tests: dict[str, str] = field(default_factory=dict)


def select_tests(
    requested_tests: list[str] | None,
    functions: Mapping[str, TextTransform],
    published_tests: Collection[str],
    skip_reasons: Mapping[str, str],
    environment: TextFlintEnvironment,
) -> SelectedTests:
    """Resolve `requested_tests`, or the default tests if None, into the tests that can run.

    `skip_reasons` gives the reason for each aspect test that the data does not support. A test that
    cannot run raises `UserError` if it was requested, and is otherwise recorded as skipped.
    """
    custom_transforms = dict(functions) | dict(
        load_custom_transform(reference) for reference in requested_tests or [] if ":" in reference
    )
    for name in custom_transforms:
        if name.lower() in _CANONICAL_TEST_NAMES or not re.fullmatch(r"\w[\w.-]*", name):
            raise UserError(f"{name!r} cannot name a test of your own. Give it another name.")
    if requested_tests is not None:
        test_names = list(
            dict.fromkeys(
                _resolve_test_name(requested_name)
                for requested_name in requested_tests
                if ":" not in requested_name
            )
        )
    elif published_tests:
        test_names = list(published_tests)
    else:
        test_names = [name for name, spec in TRANSFORMATIONS.items() if spec.is_default]
    selection = SelectedTests(
        [name for name in test_names if name in published_tests], [], custom_transforms
    )
    for name in (name for name in test_names if name not in published_tests):
        skip_reason = skip_reasons.get(name)
        if missing_file := environment.find_missing_file(name):
            skip_reason = (
                f"it needs TextFlint's {missing_file}, from `raysuite setup textflint.files=DIR`"
            )
        if skip_reason and requested_tests is not None:
            raise UserError(f"{name} cannot run: {skip_reason}.")
        if skip_reason:
            selection.skipped_tests[name] = skip_reason
        else:
            selection.textflint.append(name)
    if selection.textflint and (missing_component := environment.find_missing_component()):
        raise UserError(
            f"{missing_component} is not set up in {environment.home}. Run `raysuite setup`."
        )
    if not (selection.published or selection.textflint or custom_transforms):
        raise UserError("robustness.tests names no test. Leave it out to run the default ones.")
    return selection


def _resolve_test_name(name: str) -> str:
    """Return the canonical spelling of a TextFlint test's name, or raise `UserError`."""
    if name in LABEL_CHANGING_TESTS:
        raise UserError(f"{name} can change a text's label, so its scores would mean nothing.")
    if name.lower() not in _CANONICAL_TEST_NAMES:
        available_tests_hint = f" The tests are {', '.join(TRANSFORMATIONS)}."
        hint = format_suggestion(name, TRANSFORMATIONS) or available_tests_hint
        raise UserError(f"There is no test {name}.{hint}")
    return _CANONICAL_TEST_NAMES[name.lower()]


def resolve_polarities(labels: list[str], settings: RobustnessSettings) -> dict[str, Polarity]:
    """Return the polarity of each label, from `settings` or inferred from the label names.

    The result is empty if the names are ambiguous, as 0 and 1 are: neither is assumed to be
    neutral.
    """
    configured_labels = {"positive": settings.positive, "negative": settings.negative}
    if not any(configured_labels.values()):
        inferred_polarities: dict = {
            label: POLARITY_BY_ALIAS.get(normalize_label(label)) for label in labels
        }
        polarities = set(inferred_polarities.values())
        is_unambiguous = None not in polarities and {"positive", "negative"} <= polarities
        return inferred_polarities if is_unambiguous else {}
    label_indices = get_label_indices(configured_labels.values(), labels)
    if None in label_indices or len(set(label_indices)) < 2:
        raise UserError(
            f"robustness.positive and robustness.negative must name two of {labels[:20]}."
        )
    polarity_by_index = dict(zip(label_indices, configured_labels, strict=True))
    return {
        label: polarity_by_index.get(label_index, "neutral")  # type: ignore[misc]
        for label_index, label in enumerate(labels)
    }


def read_source_rows(
    corpus: Corpus,
    labels: list[str],
    polarities: dict[str, Polarity],
    max_rows: int,
    seed: int,
    annotated_only: bool = False,
) -> list[SourceRow]:
    """Read the rows to perturb, without markup, sampling about `max_rows` of a larger corpus.

    Rows with the same text are sampled together. Rows whose label is not in `labels` are dropped.
    """
    row_count = corpus.stats.annotated_row_count if annotated_only else corpus.stats.row_count
    sources = []
    sample_fraction = max_rows / max(row_count, 1)
    for examples in corpus.iter_examples():
        usable_examples = filter_usable_rows(examples)
        if annotated_only:
            usable_examples = usable_examples.filter(usable_examples["opinions"].is_valid())
        if sample_fraction < 1:
            usable_examples = usable_examples.filter(
                hash_to_unit_interval(usable_examples["text"].to_pylist(), seed) < sample_fraction
            )
        label_ids = get_label_indices(usable_examples["label"].to_pylist(), labels)
        for row, label_id in zip(
            usable_examples.select(_SOURCE_COLUMNS).to_pylist(), label_ids, strict=True
        ):
            if label_id is None:
                continue
            stripped, label = strip_markup(row["text"]), labels[label_id]
            aspect = row["aspect"] and _map_span_to_stripped_text(stripped, row["aspect"])
            opinions = [
                _map_span_to_stripped_text(stripped, span) for span in row["opinions"] or []
            ]
            annotations = aspect, opinions, polarities.get(label)
            sources.append(
                SourceRow(row["row"], str(row["id"]), stripped.text, label, *annotations)
            )
    return _attach_other_targets(sources)


def hash_to_unit_interval(texts: list[str], seed: int) -> np.ndarray:
    """Return a pseudorandom number from 0 to 1 per text, determined by the text and `seed`."""
    odd_multiplier = np.random.default_rng(seed).integers(2**63, dtype=np.uint64) | np.uint64(1)
    return (hash_texts(list(texts)) * odd_multiplier) / 2.0**64


def _map_span_to_stripped_text(stripped: StrippedText, span: Span) -> Span:
    """Convert the offsets of `span` from the original text to the text without markup."""
    if not stripped.edit_ends:
        return span
    start, end = stripped.map_offsets_to_stripped(np.array([span["start"], span["end"]])).tolist()
    return Span(start=start, end=end)


def _attach_other_targets(sources: list[SourceRow]) -> list[SourceRow]:
    """Return `sources` with `other_targets` set to the other aspects of each row's text."""
    targets_by_text: dict[str, dict[tuple[int, int], AspectTarget]] = {}
    for source in sources:
        if source.aspect:
            target = AspectTarget(source.aspect, source.opinions, source.polarity)
            targets_by_text.setdefault(source.text, {})[
                source.aspect["start"], source.aspect["end"]
            ] = target
    return [
        replace(
            source,
            other_targets=[
                other_target
                for other_target in targets_by_text[source.text].values()
                if other_target.aspect != source.aspect
            ],
        )
        if source.aspect
        else source
        for source in sources
    ]


@dataclass(frozen=True)
class RobustnessPlan:
    """The validated inputs from which `build_suite` generates the variants."""

    suite: RobustnessSuite  # contains only the published tests
    selection: SelectedTests
    context: PerturbationContext
    environment: TextFlintEnvironment


def is_arts_corpus(corpus: Corpus) -> bool:
    return all(file.format == ARTS_FORMAT for file in corpus.files)


def build_robustness_plan(
    corpus: Corpus,
    model: SavedModel,
    settings: RobustnessSettings,
    functions: Mapping[str, TextTransform],
    environment: TextFlintEnvironment,
    log_info: Callable[[str], None],
) -> RobustnessPlan:
    """Sample the source rows, select the tests and build the opinion lexicon, without Ray."""
    labels, published_tests = model.labels, dict[str, RobustnessTest]()
    has_aspects = corpus.task == "aspect"
    polarities = resolve_polarities(labels, settings) if has_aspects else {}
    max_rows = corpus.stats.row_count if is_arts_corpus(corpus) else settings.max_rows
    sources = read_source_rows(corpus, labels, polarities, max_rows, settings.seed)
    if not sources:
        raise UserError(f"robustness.max_rows={max_rows} sampled no rows. Increase it.")
    if len(sources) < corpus.stats.row_count:
        log_info(
            f"Testing {len(sources):,} of {corpus.stats.row_count:,} rows; see robustness.max_rows"
        )
    if is_arts_corpus(corpus):
        sources, published_tests, orphan_count = split_arts_variants(sources)
        if orphan_count:
            log_info(f"Left out: {orphan_count:,} variants whose original is missing")

    skip_reasons, phrase_sources = {}, list[SourceRow]()
    if not has_aspects:
        skip_reasons = dict.fromkeys(ASPECT_TESTS, "it is for a model of aspects")
    elif not corpus.stats.annotated_row_count:
        skip_reasons = dict.fromkeys(ASPECT_TESTS, "the data has no opinion words")
    elif not polarities:
        skip_reason = "robustness.positive and robustness.negative must say which labels those are"
        skip_reasons = dict.fromkeys(ASPECT_TESTS, skip_reason)
    else:
        if phrase_corpus := _open_phrase_corpus(model, settings):
            annotated_sources = read_source_rows(
                phrase_corpus, labels, polarities, _MAX_PHRASE_ROWS, settings.seed, True
            )
            # TextFlint draws phrases by index, so their order must not depend on the row order.
            phrase_sources = sorted(
                annotated_sources, key=lambda source: (source.text, str(source.aspect))
            )
        if not phrase_sources:
            skip_reasons["AddDiff"] = (
                "the model's training data is gone or has no opinion words; name annotated data "
                "for its phrases with robustness.phrases=FILE"
            )
    selection = select_tests(settings.tests, functions, published_tests, skip_reasons, environment)
    skipped_tests = selection.skipped_tests if has_aspects else {}
    for test_name, skip_reason in skipped_tests.items():
        log_info(f"{test_name} is left out: {skip_reason}")
    suite = RobustnessSuite(
        sources,
        labels,
        {test_name: published_tests[test_name] for test_name in selection.published},
    )
    context = PerturbationContext(
        settings.seed,
        OpinionLexicon.from_sources([*sources, *phrase_sources], polarities),
        phrase_sources,
    )
    return RobustnessPlan(
        replace(suite, skipped_tests=skipped_tests), selection, context, environment
    )


def _open_phrase_corpus(model: SavedModel, settings: RobustnessSettings) -> Corpus | None:
    """Open the source of AddDiff's phrases: `robustness.phrases`, or the model's train split.

    Return None if the model's training data cannot be opened.
    """
    if settings.phrases:
        request = ColumnRequest(DataSettings(), "required", model.columns, "required")
        return open_corpus("phrases", settings.phrases, request).require_rows()
    try:
        data_settings = load_settings(read_config(model.directory.parent / "config.yaml")).data
        # Use only the train split, because the file may also contain the rows under test.
        return open_splits(data_settings.model_copy(update={"extra": None}), True, "required")[
            "train"
        ]
    except UserError:
        return None
