"""Patches that remove repeated work from TextFlint's helpers without changing its outputs.

TextFlint was written for single sentences. For each edit, it deep-copies the whole text token by
token several times, and validates the mask in quadratic time. No patch touches a transformation or
draws a random number.
"""

import pickle
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

_TEXT_CACHE_SIZE = 4096
_WORD_CACHE_SIZE = 65_536
_TAGGER_COMPONENTS = ("tok2vec", "tagger")
_COPYING_MODULES = ("textflint.common.utils.list_op", "textflint.input.component.sample.sample")


def apply_speedups(processor: Any) -> None:
    """Patch the imported TextFlint and its English text `processor` in this process."""
    processor.tokenize = _wrap_with_cache(processor.tokenize, _TEXT_CACHE_SIZE)
    processor.get_pos = _wrap_with_cache(processor.get_pos, _TEXT_CACHE_SIZE)
    processor.get_synsets = _wrap_with_cache(processor.get_synsets, _WORD_CACHE_SIZE)
    for module_name in _COPYING_MODULES:
        vars(import_module(module_name))["copy"] = SimpleNamespace(deepcopy=_copy_by_pickling)
    _patch_mask_replacement()
    _use_numpy_blas(processor.nlp)


def _wrap_with_cache(function: Callable[..., list], max_size: int) -> Callable[..., list]:
    """Memoize `function`, whose first argument may be a list. Each call returns a new list."""

    @lru_cache(max_size)
    def get_cached_result(text_or_tokens: Any, *args: Any, **kwargs: Any) -> list:
        """Call `function` once per distinct input. Tokens arrive as a tuple, to be hashable."""
        return function(
            list(text_or_tokens) if isinstance(text_or_tokens, tuple) else text_or_tokens,
            *args,
            **kwargs,
        )

    return lambda text_or_tokens, *args, **kwargs: list(
        get_cached_result(
            tuple(text_or_tokens) if isinstance(text_or_tokens, list) else text_or_tokens,
            *args,
            **kwargs,
        )
    )


def _copy_by_pickling(value: Any) -> Any:
    """Return a deep copy. Unlike `copy.deepcopy`, this makes no Python call per list item."""
    return pickle.loads(pickle.dumps(value))


def _patch_mask_replacement() -> None:
    """Make `TextField.replace_mask` linear. TextFlint's method still reports an invalid mask."""
    module = import_module("textflint.input.component.field.text_field")
    replace_mask_by_item = module.TextField.replace_mask
    valid_values = {module.ORIGIN, module.TASK_MASK, module.MODIFIED_MASK}

    def replace_mask(field: Any, mask: Any) -> None:
        """Assign a valid `mask` at once, without copying the current mask for each token."""
        if isinstance(mask, list) and len(mask) == len(field) and valid_values.issuperset(mask):
            field._mask = list(mask)
        else:
            replace_mask_by_item(field, mask)

    module.TextField.replace_mask = replace_mask


def _use_numpy_blas(nlp: Any) -> None:
    """Tag with NumPy's matrix product, which differs from spaCy's slower BLIS only by rounding."""
    operations = import_module("thinc.api").NumpyOps(use_blis=False)
    for name, component in nlp.pipeline:
        if name in _TAGGER_COMPONENTS:
            for layer in component.model.walk():
                layer.ops = operations
