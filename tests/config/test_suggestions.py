import pytest

from raysuite.config.command_settings import RobustnessSettings
from raysuite.config.loader import load_section, load_settings
from raysuite.errors import UserError


@pytest.mark.parametrize(
    "key", ["train.report_to", "train.logging_steps", "train.fp16", "model.name", "cluster.nodes"]
)
def test_unrelated_setting_error_lists_valid_names_without_suggestion(key):
    with pytest.raises(UserError, match=f"There is no setting {key}. The settings of") as raised:
        load_settings({key: 1})
    assert "Did you mean" not in str(raised.value)


def test_unrelated_command_setting_error_lists_valid_names():
    with pytest.raises(UserError, match="The settings of `robustness` are tests, seed"):
        load_section(RobustnessSettings, "robustness", {"output": 1})


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("train.epohcs", "train.epochs"),
        ("train.batchsize", "train.batch_size"),
        ("train.num_train_epochs", "train.epochs"),
        ("trian.epoch", "train.epochs"),
    ],
)
def test_misspelled_setting_error_suggests_correct_key(key, expected):
    with pytest.raises(UserError, match=rf"Did you mean {expected}\?"):
        load_settings({key: 1})
