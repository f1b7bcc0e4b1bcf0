import re
from pathlib import Path

import pytest
import yaml

import raysuite
from raysuite.config.command_settings import SearchRange
from raysuite.config.loader import read_config, split_paths_and_overrides
from raysuite.errors import UserError
from raysuite.sweeps.plan import build_sweep_plan
from tests.sweeps.helpers import build_test_plan

SHIPPED_SWEEPS_DIRECTORY = Path(__file__).parents[2] / "configs/sweeps"
EXPECTED_TRIAL_COUNTS = {
    "aan-grid": 66,
    "aan-grid-small": 14,
    "iega-fractions": 240,
    "iega-fractions-small": 20,
}


def create_dataset_directory(directory, *file_names):
    directory.mkdir(parents=True)
    for name in file_names:
        (directory / name).touch()
    return directory


@pytest.mark.parametrize(
    "path", sorted(SHIPPED_SWEEPS_DIRECTORY.iterdir()), ids=lambda path: path.name
)
def test_shipped_sweep_configs_have_valid_points(path, tmp_path, monkeypatch):
    config = read_config(path)
    monkeypatch.chdir(tmp_path)
    for directory in config["sweep"].get("datasets", []):
        create_dataset_directory(Path(directory), "train.csv")
    plan = build_sweep_plan(config, None)
    distinct_settings = {
        repr(plan.build_settings(dataset, values, seed))
        for dataset in plan.datasets
        for values in plan.iter_grid_points()
        for seed in plan.seeds
    }
    assert len(distinct_settings) == plan.max_trial_count == EXPECTED_TRIAL_COUNTS[path.stem]
    assert list(build_sweep_plan(config, {"data.train": "own.csv"}).datasets) == [""]


def test_space_values_are_cast_to_setting_types_from_file_and_cli():
    expected = {"train.lr": [1e-4, 1e-3], "model.concepts": SearchRange(2, 20, is_log=True)}
    nested_yaml = (
        "{space: {train: {lr: [1e-4, 0.001, 1e-3]}, model: {concepts: {loguniform: [2, 20]}}}}"
    )
    _, cli_overrides = split_paths_and_overrides(
        ["sweep.space.train.lr=[1e-4,1e-3]", "sweep.space.model.concepts={loguniform: [2, 20]}"]
    )
    from_file = build_sweep_plan({"sweep": yaml.safe_load(nested_yaml)}, None)
    from_command = build_sweep_plan({}, cli_overrides)
    assert from_file.space == from_command.space == expected
    assert (
        build_sweep_plan(yaml.safe_load(yaml.safe_dump(from_file.to_config())), None) == from_file
    )
    assert from_file.search_algorithm == "random"


def test_scalar_override_pins_swept_setting():
    space = {"model.concepts": [5, 6], "train.lr": [0.1, 0.2]}
    plan = build_sweep_plan({"train.lr": 0.5, "sweep": {"space": space}}, {"model.concepts": "7"})
    point_settings = [plan.build_settings("", values, 0) for values in plan.iter_grid_points()]
    assert [(settings.model.concepts, settings.train.lr) for settings in point_settings] == [
        (7, 0.1),
        (7, 0.2),
    ]


def test_grid_deduplicates_equivalent_points():
    head_plan = build_test_plan({"model.head": ["san", "aan"], "model.concepts": [2, 3]})
    assert [list(values.values()) for values in head_plan.iter_grid_points()] == [
        ["san"],
        ["aan", 2],
        ["aan", 3],
    ]
    weight_plan = build_test_plan({"iega.weight": [0.1, 0.4], "iega.fraction": [0, 1]})
    assert [list(values.values()) for values in weight_plan.iter_grid_points()] == [
        [0],
        [0.1, 1],
        [0.4, 1],
    ]


def test_grid_groups_points_by_encoder():
    plan = build_test_plan({"model.concepts": [2, 3], "model.encoder": ["a", "b"]})
    assert [values["model.encoder"] for values in plan.iter_grid_points()] == ["a", "a", "b", "b"]


def test_plan_extracts_seeds_from_search_space():
    plan = build_test_plan({"train.seed": [4, 9], "model.concepts": [2, 3]})
    assert (plan.seeds, list(plan.space), plan.max_trial_count) == ([4, 9], ["model.concepts"], 4)
    assert build_sweep_plan({"train.seed": 5, "sweep.seeds": 3}, None).seeds == [5, 6, 7]


def test_plan_extracts_datasets_from_settings_that_change_dev_rows(tmp_path):
    space = {"data.train": ["x/a.csv", "x/b.csv"]}
    assert list(build_test_plan(space).datasets) == ["a", "b"]
    plan_with_dev = build_sweep_plan({"data.dev": "dev.csv", "sweep.space": space}, None)
    assert (list(plan_with_dev.datasets), list(plan_with_dev.space)) == ([""], ["data.train"])

    directory = create_dataset_directory(
        tmp_path / "res", "Train.csv", "validation.csv", "notes.txt"
    )
    plan = build_sweep_plan({"data.test": "replaced.csv"}, {"sweep.datasets": [directory]})
    data_settings = plan.build_settings("res", {}, 0).data
    assert [data_settings.train, data_settings.dev] == [
        str(directory / "Train.csv"),
        str(directory / "validation.csv"),
    ]
    assert data_settings.test is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sweep.space": {}}, "nothing to sweep"),
        ({"sweep.space": {"model.concept": [2]}}, "Did you mean model.concepts"),
        ({"sweep.space": {"model.concepts": [2, 0]}}, "model.concepts=0: Input should be greater"),
        ({"sweep.space": {"model.concepts": 4}}, "Give it a list"),
        ({"sweep.space": {"model.concepts": []}}, "Give it a list"),
        ({"sweep.space": {"train.lr": {"uniform": [2, 1]}}}, "the lower first"),
        ({"sweep.space": {"model.head": {"uniform": ["aan", "san"]}}}, "takes two numbers"),
        ({"sweep.space": {"iega.weight": {"loguniform": [0, 1]}}}, "must start above 0"),
        ({"sweep.space.train.lr": "{uniform: [1, 2]}", "sweep.search": "grid"}, "needs a list"),
        ({"sweep.space.train.lr": "[1, 2"}, "Cannot read"),
        ({"sweep.space": {"cluster.workers": [1, 2]}}, "same for all trials"),
        ({"sweep.space": {"data.test": ["a", "b"]}}, "sweep.datasets"),
        ({"sweep.space.train.seed": [1, 2], "sweep.seeds": 2}, "Give the seeds once"),
        ({"sweep.space.train.epochs": range(1, 6000)}, "limit is 10,000"),
        ({"sweep.seeds": 3, "sweep.trials": 2}, "less than one point's seeds"),
        ({"sweep.objectve": "mrr"}, "Did you mean sweep.objective"),
        ({"sweep.objective": "f1"}, "sweep.objective=f1: Input should be"),
        ({"sweep.objective": "mrr"}, "needs opinion words in the dev data"),
        ({"sweep.constraint": "concept_overlap", "model.head": "san"}, "needs model.head=aan"),
        ({"sweep.datasets": "nowhere"}, "nowhere is not a directory"),
        ({"sweep.trials_per_gpu": 2, "cluster.workers": 2}, "cannot share a GPU"),
        ({"data.train": "missing.csv"}, "No file or directory matches"),
        ({"model.dropout": 7}, "model.dropout=7"),
    ],
)
def test_sweep_raises_user_error_before_writing_output(
    overrides, message, encoder, reviews, tmp_path
):
    config = {"data.train": reviews / "train.parquet", "model.encoder": encoder}
    config["sweep.space"] = {"model.concepts": [2, 3]}
    with pytest.raises(UserError, match=re.escape(message)):
        raysuite.sweep(config, overrides, out=tmp_path / "out", quiet=True)
    assert not list(tmp_path.iterdir())
