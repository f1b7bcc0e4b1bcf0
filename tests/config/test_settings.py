import json
import subprocess
import sys
from pathlib import Path

import pytest

from raysuite import UserError
from raysuite.config.loader import (
    apply_deepspeed_json,
    load_settings,
    merge_nested_dicts,
    read_config,
    split_paths_and_overrides,
    to_yaml,
)

ROOT = Path(__file__).parents[2]


def parse_command_line(*arguments):
    return load_settings(split_paths_and_overrides(arguments)[1])


def test_overrides_are_converted_to_setting_types():
    settings = parse_command_line(
        "train.lr=3e-5",
        "model.freeze_encoder=true",
        "deepspeed.zero_stage=2",
        "data.text=007",
        "data.label=no",
        "data.keep=a, b c",
        "model.max_length=null",
    )
    assert settings.train.lr == 3e-5
    assert settings.model.freeze_encoder is True
    assert settings.deepspeed.zero_stage == 2
    assert (settings.data.text, settings.data.label) == ("007", "no")
    assert settings.data.keep == ["a", "b c"]
    assert settings.model.max_length is None


def test_paths_with_equals_signs_are_not_parsed_as_overrides():
    paths, overrides = split_paths_and_overrides(
        ["logs/dt=2024/", "a.b/c=d.csv", "data.dev=x/dt=1"]
    )
    assert paths == ["logs/dt=2024/", "a.b/c=d.csv"]
    assert overrides == {"data.dev": "x/dt=1"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.epoch=2", "Did you mean train.epochs"),
        ("trian.lr=1", "Did you mean train.lr"),
        ("train.concepts=5", "Did you mean model.concepts"),
        ("epochs=2", "Did you mean train.epochs"),
        ("train.epochs=two", "train.epochs=two: .*integer"),
        ("train.epochs=0", "greater than or equal to 1"),
        ("train.lr=nan", "finite"),
        ("model.head=svm", "'lcf' or 'rgat'"),
        ("deepspeed.zero_stage=4", "0, 1, 2 or 3"),
        ("deepspeed.offload_optimizer=true", "needs deepspeed.zero_stage"),
        ("data.encoding=klingon", "not a known encoding"),
    ],
)
def test_invalid_override_error_names_cause(argument, message):
    with pytest.raises(UserError, match=message):
        parse_command_line(argument)


def test_saved_config_round_trips_and_overrides_take_precedence(tmp_path):
    settings = load_settings({"train": {"lr": 1e-5, "seed": 3}, "data.text": "yes"})
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert load_settings(read_config(tmp_path / "config.yaml")) == settings
    changed = load_settings(read_config(tmp_path / "config.yaml"), {"train.seed": 4})
    assert (changed.train.lr, changed.train.seed) == (1e-5, 4)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda p: p.name)
def test_packaged_configs_load_and_differ_from_defaults(path):
    assert load_settings(read_config(path)) != load_settings()


@pytest.mark.slow
def test_settings_page_matches_schema():
    command = [sys.executable, ROOT / "docs/settings_page.py"]
    page = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert page == (ROOT / "docs/settings.md").read_text(), "run `make docs`"


def load_with_deepspeed_json(tmp_path, content, **overrides):
    (tmp_path / "ds.json").write_text(json.dumps(content))
    return apply_deepspeed_json(
        load_settings({"deepspeed.config": tmp_path / "ds.json"}, overrides)
    )


def test_deepspeed_json_sets_matching_settings_and_keeps_other_keys(tmp_path):
    content = {
        "train_batch_size": 64,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "overlap_comm": "auto"},
    }
    settings, remaining_config = load_with_deepspeed_json(tmp_path, content, train={"seed": 7})
    assert (settings.train.batch_size, settings.train.clip_norm, settings.train.seed) == (
        64,
        0.5,
        7,
    )
    assert (settings.deepspeed.zero_stage, settings.deepspeed.precision) == (2, "bfloat16")
    base_config = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 5, "other": 1}}
    zero_config = merge_nested_dicts(base_config, remaining_config)["zero_optimization"]
    assert zero_config == {"stage": 2, "reduce_bucket_size": 1000, "other": 1}
    assert not {"train_batch_size", "optimizer"} & remaining_config.keys()


def test_deepspeed_json_conflicting_with_settings_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"zero_stage=1, but .* asks for 3"):
        load_with_deepspeed_json(
            tmp_path, {"zero_optimization": {"stage": 3}}, deepspeed={"zero_stage": 1}
        )
    with pytest.raises(UserError, match=r"train\.lr"):
        load_with_deepspeed_json(tmp_path, {"optimizer": {"type": "Adam", "params": {"lr": 0.1}}})
