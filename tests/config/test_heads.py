"""The registry of heads, and the settings and messages that are derived from it."""

import pytest

from raysuite.config.heads import HEAD_SPECS, format_head_names
from raysuite.config.loader import load_settings
from raysuite.config.schema import Settings
from raysuite.errors import UserError


@pytest.mark.parametrize("name", HEAD_SPECS)
def test_registered_head_is_a_valid_setting(name):
    spec = HEAD_SPECS[name]
    model = load_settings({"model.head": name, "audit.method": spec.default_method}).model
    assert (model.reads_aspects, model.reads_parses) == (spec.reads_aspects, spec.reads_parses)
    assert set(spec.setting_keys) <= Settings().to_flat_dict().keys()


def test_unregistered_head_is_rejected_with_the_valid_names():
    with pytest.raises(UserError, match=r"model\.head=unknown: Input should be 'aan', 'san'"):
        load_settings({"model.head": "unknown"})


def test_format_head_names_separates_document_and_aspect_heads():
    assert format_head_names("or", reads_aspects=False).startswith("aan, san")
    assert format_head_names("and", reads_aspects=True, quote="`").startswith("`spc`, `aen`")
