"""Tests that `import_without_gc` leaves the garbage collector's settings unchanged."""

import gc
import sys

import pytest

from raysuite.imports import import_without_gc


@pytest.fixture
def module_name(tmp_path, monkeypatch):
    """The name of a module that has not been imported, and that records the collector's state."""
    (tmp_path / "gc_probe.py").write_text("import gc\nwas_enabled = gc.isenabled()")
    monkeypatch.syspath_prepend(tmp_path)
    yield "gc_probe"
    del sys.modules["gc_probe"]


def test_import_without_gc_pauses_collection_and_freezes_nothing(module_name):
    freeze_count = gc.get_freeze_count()
    assert not import_without_gc(module_name).was_enabled
    assert gc.isenabled() and gc.get_freeze_count() <= freeze_count


def test_import_without_gc_keeps_frozen_objects_frozen(module_name):
    gc.freeze()
    try:
        import_without_gc(module_name)
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
