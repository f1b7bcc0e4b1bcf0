import inspect

import pytest
from typer.testing import CliRunner

import raysuite
from raysuite.cli.display import RESULT_PRINTERS
from raysuite.cli.main import app
from raysuite.config.command_table import COMMANDS


def test_every_command_has_a_public_function_and_a_printer():
    python_only_names = {"JobError", "UserError", "load", "session", "show"}
    assert COMMANDS.keys() == set(raysuite.__all__) - python_only_names == RESULT_PRINTERS.keys()


@pytest.mark.parametrize("name", COMMANDS)
def test_command_matches_signature_of_public_function(name):
    command, signature = COMMANDS[name], inspect.signature(getattr(raysuite, name))
    keywords = {parameter.name: None for parameter in command.parameters}
    signature.bind(*command.paths, **keywords, **({} if command.manages_jobs else {"settings": {}}))
    for parameter in command.parameters:
        expected = inspect.Parameter.empty if parameter.default is ... else parameter.default
        assert signature.parameters[parameter.name].default == expected
    assert CliRunner().invoke(app, [name, "--help"]).exit_code == 0


@pytest.mark.parametrize(
    ("name", "paths", "expected"),
    [
        ("run", [], []),
        ("run", ["a"], ["a"]),
        ("compare", ["a", "b"], ["a", "b"]),
        ("audit", ["m", "a"], ["m", ["a"]]),
        ("audit", ["m", "a", "b"], ["m", ["a", "b"]]),
        ("robustness", ["m", "n", "a"], [["m", "n"], "a"]),
    ],
)
def test_bind_paths_collects_variadic_arguments(name, paths, expected):
    assert COMMANDS[name].bind_paths(paths) == expected


@pytest.mark.parametrize(
    ("name", "paths", "message"),
    [
        ("audit", ["m"], r"CORPUS\.\.\. is missing. This command takes MODEL CORPUS"),
        ("run", ["a", "b"], "Unexpected argument 'b'"),
        ("doctor", ["a"], "Unexpected argument 'a'"),
    ],
)
def test_bind_paths_rejects_wrong_path_count(name, paths, message):
    with pytest.raises(raysuite.UserError, match=message):
        COMMANDS[name].bind_paths(paths)
