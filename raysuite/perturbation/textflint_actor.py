"""The Ray Data actor that generates variants. It runs in the TextFlint environment."""

from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from raysuite.cluster.ray_data import deserialize_blocks, serialize_block
from raysuite.imports import import_without_gc
from raysuite.perturbation.types import (
    SLICE_FEATURES_TEST,
    TEXTFLINT_FAILURE_REASON,
    SourceRow,
    Variant,
)
from raysuite.perturbation.validation import PerturbationContext, perturb_row

_MIN_PHRASE_COUNT = 3
_OPPOSITE_POLARITY = {"positive": "negative", "negative": "positive"}


class TextFlintActor:
    """A Ray Data callable that applies TextFlint tests to blocks of source rows."""

    def __init__(self, test_names: list[str], context: PerturbationContext) -> None:
        self._test_names, self._context = test_names, context

    def __call__(self, serialized_blocks: pa.Table) -> pa.Table:
        """Return one serialized block of results, by test name, for each input block."""
        results = map(self._process_block, deserialize_blocks(serialized_blocks))
        return pa.concat_tables(map(serialize_block, results))

    @cached_property
    def _textflint(self) -> Any:
        """The `textflint_adapter` module, imported on first use with its transformations loaded."""
        # Ray reports an exception in `__init__` as a dead actor without its cause, so load here.
        textflint = import_without_gc("raysuite.perturbation.textflint_adapter")
        for test_name in set(self._test_names) - {SLICE_FEATURES_TEST}:
            textflint.load_transformation(test_name)
        return textflint

    @cached_property
    def _phrases(self) -> Any:
        """The phrases that AddDiff appends, by polarity, extracted on first use."""
        return self._textflint.extract_phrases(self._context.phrase_sources)

    def _process_block(self, sources: list[SourceRow]) -> dict[str, list[dict[str, Any]]]:
        """Run all tests on one row before the next, while that row's tokens are cached."""
        results: dict[str, list[dict[str, Any]]] = {name: [] for name in self._test_names}
        for source in sources:
            for test_name, test_results in results.items():
                test_results.append(self._process_row(test_name, source))
        return results

    def _process_row(self, test_name: str, source: SourceRow) -> dict[str, Any]:
        """Return the fields of the row's `Variant`, or its features for `SLICE_FEATURES_TEST`."""
        textflint = self._textflint
        if test_name == SLICE_FEATURES_TEST:
            return textflint.compute_slice_features(source)
        phrases = self._phrases if test_name == "AddDiff" else None
        phrase_polarity = _OPPOSITE_POLARITY.get(source.polarity or "", "neutral")
        if phrases and source.opinions and len(phrases[phrase_polarity]) < _MIN_PHRASE_COUNT:
            return vars(Variant(rejection_reason="too few phrases of the opposite polarity"))
        try:
            transform = partial(textflint.transform_row, test_name, phrases=phrases)
            return vars(perturb_row(test_name, source, self._context, transform))
        except textflint.TextFlintError as error:
            return vars(Variant(str(error), rejection_reason=TEXTFLINT_FAILURE_REASON))
