"""The classes of the heads in `config.heads.HEAD_SPECS`, keyed by the value of `model.head`."""

from collections.abc import Callable
from importlib import import_module

from raysuite.config.heads import HEAD_SPECS
from raysuite.config.schema import ModelSettings
from raysuite.models.heads.layers import Head

HEADS: dict[str, Callable[[int, int, ModelSettings], Head]] = {
    name: getattr(import_module(f"{__name__}.{name}"), spec.class_name)
    for name, spec in HEAD_SPECS.items()
}
