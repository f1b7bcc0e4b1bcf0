import shlex

import pytest
import yaml

from raysuite import UserError
from raysuite.config.command_settings import load_sweep_settings
from raysuite.config.loader import split_paths_and_overrides
from raysuite.submission.command import CommandLine
from tests.commands import run_command


def parse_and_prefix_paths(line):
    return CommandLine.parse(shlex.split(line)).map_paths(
        lambda path, input_type: f"{input_type}/{path}"
    )


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("audit m a b --out o --json", "audit model/m data/a data/b --out=o --json"),
        (
            "raysuite robustness m n a --fail-under 1",
            "robustness model/m model/n data/a --fail-under=1",
        ),
        ("explain m --text '--a.b=c; $(d)'", "explain model/m '--text=--a.b=c; $(d)'"),
        ("run a data.dev=b data.id=null", "run data/a data.dev=data/b data.id=null"),
        ("sweep sweep.datasets=a,b", "sweep sweep.datasets=dataset/a,dataset/b"),
    ],
)
def test_map_paths_changes_only_path_arguments(line, expected):
    assert parse_and_prefix_paths(line).to_args() == shlex.split(expected)


def test_map_paths_keeps_search_space_lists():
    args = parse_and_prefix_paths(
        "sweep 'sweep.space.data.train=[a, b]' 'sweep.space={model.encoder: [c]}'"
    ).to_args()
    spaces = [
        load_sweep_settings(split_paths_and_overrides([argument])[1])[0].space
        for argument in args[1:]
    ]
    assert spaces == [{"data.train": ["data/a", "data/b"]}, {"model.encoder": ["encoder/c"]}]


def test_map_paths_rewrites_config_and_drops_overridden_paths(tmp_path):
    config = {"data": {"train": "a", "dev": "b"}, "sweep": {"space": {"data.extra": ["c", None]}}}
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config))
    actual = parse_and_prefix_paths(f"sweep {tmp_path}/my.yaml data.train=d")
    assert actual.to_args() == ["sweep", "config.yaml", "data.train=data/d"]
    assert actual.config == {
        "data": {"dev": "data/b"},
        "sweep": {"space": {"data.extra": ["data/c", None]}},
    }


@pytest.mark.slow
def test_submit_rejects_invalid_arguments_before_connecting():
    with pytest.raises(UserError, match="Did you mean audit"):
        CommandLine.parse(["adit"])
    for args, expected_message in [
        (["train", "--output", "a"], "--output"),
        (["doctor"], "dashboard's URL"),
    ]:
        process = run_command("submit", "--address", "head:6379", "--", *args)
        assert process.returncode == 2 and expected_message in process.stderr


def test_parse_finds_bundled_config_from_any_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command_line = CommandLine.parse(["train", "configs/aan-paper.yaml"])
    assert command_line.paths == ["config.yaml"] and command_line.config["model"]["freeze_encoder"]
