"""Resolved settings types, overriding validated settings, and the selection of `audit.method`."""

import pytest
from pydantic import ValidationError

from raysuite.config.loader import load_settings, override_settings, to_yaml
from raysuite.config.resolved import (
    InferenceSettings,
    ResolvedSettings,
    has_explicit_method,
    select_audit_method,
)
from raysuite.errors import UserError

RESOLVED_VALUES = {
    "model.max_length": 8,
    "audit.method": "attention",
    "iega.fraction": 0,
    **{"train.epochs": 1, "train.lr": 0.1, "train.head_steps": 0, "train.eval_steps": 1},
}


def test_resolved_settings_serialize_like_plain_settings():
    settings = load_settings(RESOLVED_VALUES, {"data.label_map": "1-2:low"})
    resolved = ResolvedSettings.from_settings(settings)
    assert to_yaml(resolved) == to_yaml(settings)
    assert list(resolved.audit) == list(settings.audit)  # resume keys depend on the order


@pytest.mark.parametrize("key", RESOLVED_VALUES)
def test_resolved_settings_reject_unset_value(key):
    with pytest.raises(ValidationError, match=key):
        ResolvedSettings.from_settings(load_settings(RESOLVED_VALUES, {key: None}))


def test_override_settings_validates_and_keeps_type_and_explicit_fields():
    settings = InferenceSettings.from_settings(load_settings(RESOLVED_VALUES))
    actual = override_settings(settings, {"train.seed": "3"})
    assert (type(actual), actual.train.seed, actual.train.epochs) == (InferenceSettings, 3, 1)
    assert "diversity_weight" not in actual.train.model_fields_set
    with pytest.raises(UserError, match=r"train\.seed=-1"):
        override_settings(settings, {"train.seed": -1})


@pytest.mark.parametrize(
    ("head", "iega_fraction", "expected"),
    [
        ("aan", 0, "signed_attention"),
        ("san", 0, "signed_attention"),
        ("cnn", 0, "gradient_x_input"),
        ("aan", 1, "signed_gradient"),
        ("spc", 1, "gradient_x_input"),
    ],
)
def test_select_audit_method_prefers_explicit_then_saved_method(head, iega_fraction, expected):
    settings = load_settings({"model.head": head, "iega.fraction": iega_fraction})
    assert select_audit_method(settings) == expected
    assert select_audit_method(settings, "gradient_norm") == "gradient_norm"
    explicit_settings = override_settings(settings, {"audit.method": "attention"})
    assert select_audit_method(explicit_settings, "gradient_norm") == "attention"


def test_has_explicit_method_uses_last_layer():
    assert has_explicit_method(None, {"audit": {"method": "attention"}})
    assert not has_explicit_method({"audit.method": "attention"}, {"audit.method": None})
