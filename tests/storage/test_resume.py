"""`ResumeManifest` reads every stored format, and reports each change of a setting or an input."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from raysuite.storage.atomic import read_json
from raysuite.storage.resume import (
    FORMAT_VERSION,
    ResumeManifest,
    list_legacy_defaults,
    open_with_stored_defaults,
)
from tests.storage.helpers import VERSION_2_SETTINGS

RELEASED_ARCHIVE = Path(__file__).parents[1] / "stored/format-2.tar.xz"
RELEASED_MANIFESTS = {
    "run": "interrupted/run.partial/checkpoints/request.json",
    "sweep": "interrupted/sweep.partial/_request.json",
    "audit": "interrupted/audit.partial/_parts/request.json",
}
MANIFEST = ResumeManifest({"train.seed": 0, "data.dev": None}, {"training_data": 1}, {"nonce": "a"})


def read_released_record(command):
    with tarfile.open(RELEASED_ARCHIVE) as archive:
        return json.load(archive.extractfile(RELEASED_MANIFESTS[command]))


def read_as_manifest(record, directory):
    (path := directory / "request.json").write_text(json.dumps(record))
    return ResumeManifest.read(path)


def test_manifest_round_trips_and_ignores_state(tmp_path):
    path = tmp_path / "request.json"
    assert ResumeManifest.read(path) is None
    MANIFEST.write(path)
    assert read_json(path)["format_version"] == FORMAT_VERSION
    assert ResumeManifest.read(path) == MANIFEST and list_legacy_defaults(MANIFEST) == []
    assert replace(MANIFEST, state={}).find_change(MANIFEST) is None


@pytest.mark.parametrize(
    ("stored_fields", "expected_change"),
    [
        ({"settings": {"train.seed": 1, "data.dev": None}}, "train.seed was 1 and is now 0"),
        ({"settings": {"train.seed": 0}}, "data.dev was absent and is now None"),
        ({"settings": MANIFEST.settings | {"a.b": 1}}, "a.b was 1 and is now absent"),
        ({"inputs": {"training_data": 2}}, "the training data has changed"),
        ({"inputs": {"renamed_data": 1}}, "the training data has changed"),
    ],
)
def test_find_change_reports_changed_and_missing_keys(stored_fields, expected_change):
    assert MANIFEST.find_change(replace(MANIFEST, **stored_fields)) == expected_change


def test_find_change_rejects_missing_and_later_manifests(tmp_path):
    assert "missing" in MANIFEST.find_change(None)
    stored = read_as_manifest({"format_version": FORMAT_VERSION + 1, "unknown": 0}, tmp_path)
    assert "version of raysuite" in MANIFEST.find_change(stored)


@pytest.mark.parametrize("command", RELEASED_MANIFESTS)
def test_migration_keeps_every_released_key_compared(command, tmp_path):
    record = read_released_record(command)
    manifest, values = read_as_manifest(record, tmp_path), record.get("request", record)
    assert all("." in key for key in manifest.settings)
    for key in values.keys() - {"nonce", "audit.words", "audit.edits", "audit.edited_rows"}:
        original_value, values[key] = values[key], "changed"
        assert manifest.find_change(read_as_manifest(record, tmp_path)), key
        values[key] = original_value


@pytest.mark.parametrize(("command", "state_key"), [("run", "resolved"), ("sweep", "nonce")])
def test_migration_distinguishes_versions_1_and_2(command, state_key, tmp_path):
    record = read_released_record(command)
    version_1 = read_as_manifest(record, tmp_path)
    assert version_1.format_version == 1 and version_1.state == {state_key: record[state_key]}
    expected_defaults = {"data.duplicates": "exact", "model.windows": 1}
    assert list_legacy_defaults(version_1) == [expected_defaults]

    record.get("request", record).update(VERSION_2_SETTINGS)
    version_2 = read_as_manifest(record, tmp_path)
    assert version_2.format_version == 2 and list_legacy_defaults(version_2) == []
    assert version_2.find_change(version_1) == "data.duplicates was exact and is now near"


@pytest.mark.parametrize(
    ("seed", "can_restart", "expected_duplicates"),
    [
        (0, False, ["exact"]),
        (0, True, ["exact"]),
        (1, False, ["exact"]),
        (1, True, ["exact", "near"]),
    ],
)
def test_inputs_are_opened_again_only_for_a_restart(seed, can_restart, expected_duplicates):
    stored = ResumeManifest({"data.duplicates": "exact", "train.seed": 0}, {}, format_version=1)
    opened_inputs = []

    def open_inputs(defaults):
        opened_inputs.append({"data.duplicates": "near", "train.seed": seed} | defaults)
        return opened_inputs[-1]

    actual = open_with_stored_defaults(
        stored, open_inputs, lambda inputs: ResumeManifest(inputs, {}), can_restart
    )
    assert actual is opened_inputs[-1]
    assert [inputs["data.duplicates"] for inputs in opened_inputs] == expected_duplicates
