"""Helpers that read and compare an audit's outputs."""

import pyarrow.parquet as pq
from pytest import approx


def read_table_rows(directory, table_name):
    return pq.read_table(directory / f"{table_name}.parquet").to_pylist()


def assert_nested_close(actual, expected, **tolerance):
    """Assert that nested dictionaries and lists are equal, with `tolerance` for floats."""
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        actual, expected = list(actual.values()), [expected[key] for key in actual]
    if isinstance(actual, list):
        for pair in zip(actual, expected, strict=True):
            assert_nested_close(*pair, **tolerance)
    else:
        assert actual == (
            approx(expected, **tolerance or {"abs": 1e-5})
            if isinstance(actual, float)
            else expected
        )
