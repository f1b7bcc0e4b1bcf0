"""The key sets that are derived from the traits declared on the settings' fields."""

import pytest

from raysuite.config.command_settings import INPUT_PATHS, SweepSettings
from raysuite.config.schema import RUN_INPUT_PATHS, ScoreSettings, Settings, select_keys
from raysuite.config.traits import Trait

_POST_SCORING_KEYS = "audit.words audit.edits audit.edited_rows"
_RESOURCE_KEYS = (
    "cluster. speed. score.batch_tokens score.block_rows train.accumulation train.batch_tokens "
    "train.cache_gb train.checkpoint_ deepspeed.activation_checkpointing"
)
_CONTENT_KEYS = "repair.model repair.words deepspeed.config"


def _expand_prefixes(prefixes: str) -> set[str]:
    return {key for key in Settings().to_flat_dict() if key.startswith(tuple(prefixes.split()))}


@pytest.mark.parametrize(
    ("trait", "included_prefixes", "excluded_prefixes"),
    [
        (
            Trait.WEIGHTS,
            "data. model. train. iega. deepspeed. repair.",
            f"data.id data.keep {_RESOURCE_KEYS} {_CONTENT_KEYS}",
        ),
        (Trait.WEIGHTS_BY_CONTENT, _CONTENT_KEYS, ""),
        (Trait.SCORES, "audit. model.windows score.precision data.parser", _POST_SCORING_KEYS),
        (Trait.COLUMNS, "data.id data.keep", ""),
        (Trait.POST_SCORING, _POST_SCORING_KEYS, ""),
        (Trait.RESOURCES, _RESOURCE_KEYS, ""),
        (
            Trait.TRAINING_ONLY,
            "train. iega. deepspeed. repair. data.train data.dev data.test data.extra data.group "
            "data.duplicates data.split_seed",
            "",
        ),
        (Trait.FINE_TUNING_ONLY, "train.lr train.head_steps model.encoder_dropout", ""),
        (
            Trait.FEATURE_CACHE,
            "data. model.encoder model.vectors model.max_length model.windows",
            "",
        ),
        (Trait.SAVED_OVERRIDABLE, "model.windows", ""),
        (Trait.EXTERNAL_OVERRIDABLE, "model.max_length model.labels", ""),
        (Trait.REPAIR_OVERRIDABLE, "model.dropout model.concept_dropout model.encoder_dropout", ""),
    ],
)
def test_select_keys_returns_pinned_members(
    trait: Trait, included_prefixes: str, excluded_prefixes: str
) -> None:
    expected = _expand_prefixes(included_prefixes) - _expand_prefixes(excluded_prefixes)
    assert set(select_keys(trait)) == expected


def test_every_run_setting_declares_an_effect() -> None:
    for section, values in Settings():
        for name, field in type(values).model_fields.items():
            traits = [item for item in field.metadata if isinstance(item, Trait)]
            assert len(traits) == 1, f"{section}.{name} needs one Trait in its Annotated type"
            assert traits[0] & Trait.EFFECTS, f"{section}.{name} declares no effect"


def test_undeclared_field_affects_weights_and_scores() -> None:
    class ExtendedSettings(ScoreSettings):
        undeclared: int = 0

    assert ExtendedSettings.select_fields(Trait.WEIGHTS) == ["undeclared"]
    assert "undeclared" in ExtendedSettings.select_fields(Trait.SCORES)
    assert "undeclared" not in ExtendedSettings.select_fields(Trait.RESOURCES)


def test_sweep_resource_fields_are_pinned() -> None:
    expected = ["trials", "minutes", "concurrency", "trials_per_gpu", "cache_gb"]
    assert SweepSettings.select_fields(Trait.RESOURCES) == expected


def test_input_paths_are_pinned() -> None:
    assert {key: path.type for key, path in INPUT_PATHS.items()} == {
        **dict.fromkeys(("data.train", "data.dev", "data.test", "data.extra"), "data"),
        **dict.fromkeys(("data.polarities", "audit.reference", "robustness.phrases"), "data"),
        **dict.fromkeys(("model.vectors", "repair.words", "audit.words"), "file"),
        "sweep.datasets": "dataset",
        "robustness.tests": "function",
        "model.encoder": "encoder",
        "deepspeed.config": "setting",
        "repair.model": "model",
    }
    relative_keys = {key for key, path in RUN_INPUT_PATHS.items() if not path.is_saved_absolute}
    assert relative_keys == {"audit.reference", "deepspeed.config"}
