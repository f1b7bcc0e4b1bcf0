"""`DiskCache` evicts the least recently used entries that exceed any of its limits."""

import os
import time

import pytest

from raysuite.storage.atomic import write_text
from raysuite.storage.cache import DiskCache


@pytest.mark.parametrize(
    ("limits", "options", "expected_keys"),
    [
        ({}, {}, "abcd"),
        ({"max_bytes": 25}, {}, "ab"),
        ({"max_bytes": 25}, {"pinned_keys": {"d"}}, "ad"),
        ({"max_bytes": 25}, {"last_use": {"c": 1, "d": 0}}, "cd"),
        ({"max_bytes": 35}, {"pinned_keys": {"new"}, "reserved_bytes": {"new": 20}}, "a"),
        ({"max_idle_count": 1}, {"pinned_keys": {"c"}}, "ac"),
        ({"max_idle_seconds": 250}, {}, "abc"),
    ],
)
def test_evict_entries_enforces_limits(tmp_path, limits, options, expected_keys):
    for index, key in enumerate("abcd"):
        write_text(tmp_path / key / "file", "x" * 10)
        os.utime(tmp_path / key, (0, time.time() - 100 * index))
    DiskCache(tmp_path, suffix="", **limits).evict_entries(**options)
    assert sorted(os.listdir(tmp_path)) == list(expected_keys)


def test_store_json_never_evicts_files_without_suffix(tmp_path):
    write_text(tmp_path / "notes.json", "x" * 100)
    DiskCache(tmp_path, max_bytes=1).store_json("key", "value")
    assert os.listdir(tmp_path) == ["notes.json"]
