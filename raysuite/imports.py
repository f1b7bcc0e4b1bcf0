"""Faster imports of large libraries, by pausing the garbage collector."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


def import_without_gc(module_name: str) -> ModuleType:
    """Import a module with garbage collection paused, which would repeatedly traverse torch."""
    is_first_import = module_name not in sys.modules
    with pause_garbage_collection():
        module = import_module(module_name)
        if is_first_import and not gc.get_freeze_count():
            # This pair moves every object to the oldest generation. The next two young
            # collections would otherwise each traverse all of the imported objects.
            gc.freeze()
            gc.unfreeze()
    return module


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector within the context, and then restore its state."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
