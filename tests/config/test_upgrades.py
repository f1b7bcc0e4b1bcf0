"""Runs and sweeps from before `data.duplicates` keep their split."""

import pytest
import yaml

from raysuite.api.training import _open_data, _open_request
from raysuite.config.loader import apply_deepspeed_json, load_settings, read_config
from raysuite.storage.atomic import write_json
from raysuite.storage.resume import ResumeManifest
from raysuite.sweeps.inputs import InputResolver, open_sweep_inputs, resume_or_start_sweep
from raysuite.sweeps.plan import build_sweep_plan
from raysuite.sweeps.trial_store import SweepDirectory
from raysuite.training.job import TrainingState
from raysuite.training.request import create_training_request
from tests.data.helpers import generate_copies, open_test_splits, write_rows
from tests.storage.helpers import write_version_1_manifest

LEGACY_DEFAULTS = {"data.duplicates": "exact", "model.windows": 1}


@pytest.fixture
def base_overrides(encoder, tmp_path):
    return {
        "data.train": write_rows(tmp_path / "a.csv", generate_copies()),
        "model.encoder": encoder,
    }


def downgrade_manifest(path):
    write_version_1_manifest(ResumeManifest.read(path), path)


def test_exact_duplicates_reproduce_legacy_split(base_overrides):
    splits = open_test_splits(base_overrides["data.train"], duplicates="exact")
    assert [corpus.stats.fingerprint for corpus in splits.values()] == [
        1216239900,
        1325765120,
        643302406,
    ]


def test_only_legacy_saved_config_defaults_to_exact_duplicates(tmp_path):
    def read_duplicates(config):
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        plan = build_sweep_plan(read_config(path), {"sweep.seeds": 2})
        return load_settings(plan.base_overrides).data.duplicates

    run_config = load_settings().model_dump()
    assert read_duplicates(run_config) == "near"
    del run_config["data"]["duplicates"], run_config["data"]["group"]
    assert read_duplicates(run_config) == "exact"
    sweep_config = build_sweep_plan({"sweep.seeds": 2}, None).to_config()
    assert read_duplicates(sweep_config) == "exact"
    assert read_duplicates({"data.duplicates": "near"} | sweep_config) == "near"
    assert read_duplicates({"data": {"train": "a.csv", "split_seed": 3}}) == "near"


def test_legacy_run_resumes_unless_overwritten_with_new_settings(base_overrides, tmp_path):
    def build_request(*layers):
        settings, deepspeed_json = apply_deepspeed_json(load_settings(*layers))
        settings, splits = _open_data(settings, None, should_audit=True)
        return create_training_request(
            settings, deepspeed_json, splits, staging_directory, overwrite=True
        )

    def open_duplicates_setting(overwrite, *layers):
        request = _open_request([base_overrides, *layers], staging_directory, overwrite, True)
        return request.settings.data.duplicates

    staging_directory = tmp_path / "run.partial"
    legacy_request = build_request(LEGACY_DEFAULTS, base_overrides)
    legacy_request.write_resume_manifest(legacy_request.settings)
    legacy_request.directory.commit_state(TrainingState(step=5))
    assert open_duplicates_setting(False) == "near"
    downgrade_manifest(legacy_request.directory.checkpoints / "request.json")

    for overwrite in (False, True):
        settings = _open_request([base_overrides], staging_directory, overwrite, True).settings
        assert {key: settings.to_flat_dict()[key] for key in LEGACY_DEFAULTS} == LEGACY_DEFAULTS
        assert build_request(settings.model_dump()).is_resuming
    assert open_duplicates_setting(True, {"train.seed": 9}) == "near"


def test_legacy_sweep_resumes_unless_overwritten_with_new_settings(base_overrides, tmp_path):
    def start_sweep(plan):
        return resume_or_start_sweep(
            staging_directory, plan, InputResolver(plan).validate_points(print), overwrite=False
        )

    (staging_directory := tmp_path / "sweep.partial").mkdir()
    config = base_overrides | {"sweep.seeds": 2}
    nonce = start_sweep(build_sweep_plan(config, LEGACY_DEFAULTS)).nonce
    sweep_directory = SweepDirectory(staging_directory)
    downgrade_manifest(sweep_directory.request_path)
    write_json(sweep_directory.summary_path, {})

    for overwrite in (False, True):
        plan = build_sweep_plan(config, None)
        resolver, _ = open_sweep_inputs(plan, staging_directory, overwrite, print)
        assert start_sweep(resolver.plan).nonce == nonce
    changed_plan = build_sweep_plan(config, {"train.seed": 9})
    assert open_sweep_inputs(changed_plan, staging_directory, True, print)[0].plan == changed_plan
