"""Writers of stored formats that earlier releases used."""

from raysuite.storage.atomic import write_json
from raysuite.storage.resume import (
    _INPUT_NAMES_BY_LEGACY_KEY,
)

VERSION_2_SETTINGS = {"data.duplicates": "near", "data.group": None}


def write_version_1_manifest(manifest, path):
    """Write `manifest` to `path` in the flat layout and with the settings of format version 1."""
    legacy_keys = {name: key for key, name in _INPUT_NAMES_BY_LEGACY_KEY.items()}

    def drop_later_keys(settings):
        return {key: value for key, value in settings.items() if key not in VERSION_2_SETTINGS}

    record = drop_later_keys(manifest.settings)
    record |= {legacy_keys[name]: value for name, value in manifest.inputs.items()}
    if resolved := manifest.state.get("resolved"):
        write_json(path, {"request": record, "resolved": drop_later_keys(resolved)})
    else:
        write_json(path, record | manifest.state)
