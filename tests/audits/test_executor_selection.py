"""The rule that selects local or Ray scoring, and what the driver imports for it."""

import subprocess
import sys

import pytest

from raysuite.config.loader import load_settings
from raysuite.inference.execution import MAX_LOCAL_CHARACTERS, should_use_ray

PURPOSES = ["inference", "audit", "analysis"]


def list_ray_purposes(character_count, overrides):
    settings = load_settings(overrides)
    return [purpose for purpose in PURPOSES if should_use_ray(character_count, settings, purpose)]


@pytest.mark.parametrize(
    ("character_count", "overrides", "expected"),
    [
        (MAX_LOCAL_CHARACTERS, {}, []),
        (MAX_LOCAL_CHARACTERS + 1, {}, PURPOSES),
        (1, {"cluster.device": "gpu"}, PURPOSES),
        (1, {"cluster.address": "auto"}, PURPOSES),
        (1, {"cluster.workers": 2}, ["inference", "audit"]),
        (1, {"cluster.cpus": 2}, ["inference", "audit"]),
    ],
)
def test_ray_use_depends_on_size_settings_and_purpose(character_count, overrides, expected):
    assert list_ray_purposes(character_count, overrides) == expected


def test_small_input_in_ray_job_uses_ray_only_for_audits(monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert list_ray_purposes(1, {}) == ["audit", "analysis"]


@pytest.mark.slow
def test_importing_score_functions_loads_neither_torch_nor_ray():
    code = (
        "import sys, raysuite.inference.evaluation, raysuite.scoring.pairs;"
        "assert not {'torch', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
