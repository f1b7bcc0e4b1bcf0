import inspect
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import get_type_hints, is_typeddict

import pytest

import raysuite
from raysuite.config.command_table import COMMANDS

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def api_page():
    return SimpleNamespace(**runpy.run_path(str(DOCS_DIRECTORY / "api_page.py")))


def test_api_page_matches_docstrings_and_schemas(api_page, capsys):
    api_page.print_page()
    expected = (DOCS_DIRECTORY / "python-api.md").read_text()
    assert capsys.readouterr().out == expected, "run `make docs`"


def test_public_functions_document_parameters_result_and_errors(api_page):
    for name, function in (api_page.FUNCTIONS | api_page.METHODS).items():
        _, sections = api_page.parse_docstring(function)
        expected = [key for key in inspect.signature(function).parameters if key != "self"]
        assert list(api_page.parse_entries(sections["Args"])) == expected, name
        assert sections.get("Returns") or sections.get("Yields"), name
        error_names = api_page.parse_entries(sections["Raises"]).keys()
        assert error_names and error_names <= {"UserError", "JobError"}, name


def test_every_command_returns_a_schema():
    for name in COMMANDS:
        assert is_typeddict(get_type_hints(getattr(raysuite, name))["return"]), name


def test_every_schema_key_has_a_description(api_page):
    for name, schema in api_page.SCHEMAS.items():
        for key, _, description in api_page.iter_schema_keys(schema):
            assert description, (name, key)


@pytest.mark.slow
def test_schemas_load_neither_ray_nor_torch(api_page):
    modules = ", ".join({schema.__module__ for schema in api_page.SCHEMAS.values()})
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"ray", "torch", "pydantic", "pyarrow"} & set(loaded_modules)
