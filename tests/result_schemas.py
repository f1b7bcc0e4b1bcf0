"""Validation of a public function's result against its return annotation."""

from typing import get_type_hints

from pydantic import TypeAdapter


def assert_matches_schema(function, result):
    """Assert that `result` has every required key, no undeclared key, and the declared types."""
    schema = get_type_hints(function)["return"]
    TypeAdapter(schema).validate_python(result, strict=True, extra="forbid")
