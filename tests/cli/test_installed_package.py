"""Tests of the built wheel, and of `raysuite.load` in a user's program."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from pytest import approx

import raysuite

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_wheel_contains_configs_and_templates(tmp_path):
    source = tmp_path / "source"
    for name in ("raysuite", "configs"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build_command = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        source,
    ]
    subprocess.run(build_command, cwd=tmp_path, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site_directory := tmp_path / "site")
    for directory in ("report/templates", "configs/sweeps"):
        assert {*os.listdir(site_directory / "raysuite" / directory)} == {
            *os.listdir(ROOT / "raysuite" / directory)
        }
    program = (
        "from raysuite.config import loader\n"
        "print(loader.__file__, *loader.read_config('configs/aan-paper.yaml'))"
    )
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    stdout = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert stdout.decode().startswith(str(site_directory)) and b" train" in stdout


def test_loaded_model_matches_explain_function(finished_run):
    model, texts = raysuite.load(finished_run), ["An awful lamp", "superb " * 100]
    for text, actual in zip(texts, model.predict(iter(texts)), strict=True):
        expected = raysuite.explain(finished_run, text)
        assert model.explain(text) == expected
        assert actual["probabilities"] == approx(expected["probabilities"], abs=1e-6)
        assert (actual["prediction"], actual["truncated"]) == (
            expected["prediction"],
            len(text) > 99,
        )
    assert model.predict([]) == [] and model.predict("Fine")["prediction"] in model.labels
    with pytest.raises(raysuite.UserError, match="has no words"):
        model.predict(["Fine", None])
