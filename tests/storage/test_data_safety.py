"""Outputs neither expose a user's texts nor destroy a user's files."""

import csv
import errno
import os
import pickle
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import raysuite
from raysuite import JobError, UserError
from raysuite.data.readers.discovery import find_data_files
from raysuite.storage.atomic import (
    create_temporary_directory,
    keep_temporary_directory,
    write_atomically,
    write_text,
)
from raysuite.storage.filesystem import list_relative_files
from raysuite.storage.output_directory import MANIFEST_FILENAME, check_output_file, read_manifest
from raysuite.storage.staging import (
    clear_staging_directory,
    open_file_staging_directory,
    open_staged_directory,
)
from raysuite.storage.tables import write_tables

RUN_FILES = ("report.html", "config.yaml", "model/config.json", "audit/review.csv")
PREDICTION_COLUMNS = ("id", "prediction", "confidence", "top_words", "top_weights", "truncated")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write_run(output_directory, overwrite=False, names=RUN_FILES):
    with open_staged_directory(output_directory, overwrite, resume_type="run") as staging_directory:
        for name in names:
            write_text(staging_directory / name, "")
    return output_directory


def create_interrupted_run(output_directory):
    with (
        pytest.raises(KeyboardInterrupt),
        open_staged_directory(output_directory, False, resume_type="run") as staging_directory,
    ):
        write_text(staging_directory / "checkpoints/state.json", "{}")
        raise KeyboardInterrupt
    return staging_directory


@pytest.mark.parametrize("mode", [0o700, 0o750, 0o2770])
def test_staging_preserves_mode_of_empty_output_directory(tmp_path, mode):
    (output_directory := tmp_path / "out").mkdir()
    output_directory.chmod(mode)
    with open_staged_directory(output_directory, overwrite=False) as staging_directory:
        assert get_mode(staging_directory) == mode
    assert get_mode(output_directory) == mode


def test_overwrite_preserves_file_and_directory_modes(tmp_path):
    output_directory = write_run(tmp_path / "out")
    modes = {".": 0o755, "audit": 0o750, "audit/review.csv": 0o600, MANIFEST_FILENAME: 0o640}
    for name, mode in modes.items():
        (output_directory / name).chmod(mode)
    with open_staged_directory(
        output_directory, overwrite=True, resume_type="run"
    ) as staging_directory:
        assert get_mode(staging_directory) == 0o700
        write_text(staging_directory / "audit/review.csv", "new")
    assert {name: get_mode(output_directory / name) for name in modes} == modes


def test_write_atomically_preserves_mode_and_uses_private_directories(tmp_path):
    (output_file := tmp_path / "out.csv").touch(mode=0o600)
    with (
        open_file_staging_directory(output_file, True, [], "prediction") as staging_directory,
        write_atomically(output_file) as temporary_path,
    ):
        temporary_path.write_text("new")
        assert get_mode(staging_directory) == get_mode(temporary_path.parent) == 0o700
    assert (get_mode(output_file), output_file.read_text(), os.listdir(tmp_path)) == (
        0o600,
        "new",
        ["out.csv"],
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="changing a file's owner needs root")
def test_write_text_preserves_owner_and_group(tmp_path):
    (output_file := tmp_path / "out.html").touch(mode=0o640)
    os.chown(output_file, 1234, 5678)
    write_text(output_file, "new")
    assert (output_file.stat().st_uid, output_file.stat().st_gid, get_mode(output_file)) == (
        1234,
        5678,
        0o640,
    )


def test_embedded_ray_uses_private_session_directory(shared_ray):
    from raysuite.cluster.ray_internals import get_session_directory

    assert get_mode(get_session_directory().parents[1]) == 0o700
    assert get_session_directory().parents[1].name.startswith("raysuite")


@pytest.mark.parametrize("input_name", ["run", "run/model", "run/model/config.json", "link/model"])
@pytest.mark.parametrize("name", ["report.html", "audit/review.csv", MANIFEST_FILENAME])
def test_check_output_file_protects_all_files_of_input_run(tmp_path, input_name, name):
    (tmp_path / "link").symlink_to(run := write_run(tmp_path / "run"))
    with pytest.raises(UserError, match="would replace the input"):
        check_output_file(run / name, True, [tmp_path / input_name])
    (run / "predictions.csv").touch()
    check_output_file(run / "predictions.csv", True, [tmp_path / input_name])


def test_check_output_file_protects_staged_inputs_and_input_directories(tmp_path):
    staging_directory = create_interrupted_run(tmp_path / "out")
    with pytest.raises(UserError, match="would replace the input"):
        check_output_file(tmp_path / "out", True, [staging_directory / "checkpoints/state.json"])
    write_text(vocabulary_path := tmp_path / "classifier/vocab.csv", "")
    with pytest.raises(UserError, match="would replace the input"):
        check_output_file(vocabulary_path, True, [vocabulary_path.parent])


def test_commands_reject_overwriting_their_inputs(finished_run, reviews, tmp_path):
    run, other_run = (shutil.copytree(finished_run, tmp_path / name) for name in ("run", "other"))
    (tmp_path / "link.html").symlink_to(run / "report.html")
    (other_run / "model/repaired_words.txt").write_text("lamp\n")
    data = reviews / "dev.parquet"
    settings = {"audit.words": other_run / "model/repaired_words.txt"}
    options = {"overwrite": True, "quiet": True}
    for call in (
        lambda: raysuite.compare(run, other_run, out=run / "report.html", overwrite=True),
        lambda: raysuite.compare(
            run / "audit", other_run, out=tmp_path / "link.html", overwrite=True
        ),
        lambda: raysuite.explain(run / "model", "A lamp", out=run / "report.html", **options),
        lambda: raysuite.predict(run, data, out=run / "audit/review.csv", **options),
        lambda: raysuite.audit(run, data, settings, out=other_run, **options),
        lambda: raysuite.robustness(run, data, settings, out=other_run, **options),
        lambda: raysuite.train(run / "config.yaml", out=run, **options),
        lambda: raysuite.run(data, config=run / "config.yaml", out=run, **options),
    ):
        with pytest.raises(UserError, match="would replace the input"):
            call()


@pytest.mark.parametrize("name", ["notes.txt", "mine/a.json", "tensorboard/plot.png", ".draft.tmp"])
def test_staging_neither_lists_nor_deletes_user_files(tmp_path, name):
    write_text(create_interrupted_run(output_directory := tmp_path / "out") / name, "mine")
    with open_staged_directory(output_directory, False, resume_type="run") as staging_directory:
        clear_staging_directory(staging_directory)
        write_text(staging_directory / "report.html", "")
    assert read_manifest(output_directory)["files"] == ["report.html"]
    with pytest.raises(UserError, match="also holds"):
        write_run(output_directory, overwrite=True)
    assert (output_directory / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["checkpoints/backup.safetensors", "model/notes.txt"])
def test_user_file_in_reserved_directory_blocks_only_resume(tmp_path, name):
    write_text(user_file := create_interrupted_run(tmp_path / "first") / name, "mine")
    with pytest.raises(UserError, match=f"holds {name}"):
        write_run(tmp_path / "first", overwrite=True)
    assert user_file.exists()
    output_directory = write_run(tmp_path / "second", names=[name, "checkpoints/state.json"])
    assert (list_relative_files(output_directory), read_manifest(output_directory)["files"]) == (
        {name, MANIFEST_FILENAME},
        [],
    )


@pytest.mark.parametrize("error", [None, UserError("refused")])
def test_file_staging_cleanup_preserves_user_files(tmp_path, error):
    with (
        pytest.raises(type(error or StopIteration())),
        open_file_staging_directory(
            tmp_path / "out.csv", False, [], "prediction"
        ) as staging_directory,
    ):
        (staging_directory / "notes.txt").write_text("mine")
        raise error or StopIteration
    with open_file_staging_directory(tmp_path / "out.csv", False, [], "prediction"):
        write_text(staging_directory / "_parts/0.zip", "")
    assert (staging_directory / "notes.txt").exists() and not (
        staging_directory / "_parts"
    ).exists()


def test_reproduction_manifest_excludes_user_files_of_nested_runs(tmp_path):
    with open_staged_directory(
        output_directory := tmp_path / "out", False, resume_type="reproduction"
    ) as staging_directory:
        write_text(write_run(staging_directory / "run-a") / "notes.txt", "mine")
    assert list_relative_files(output_directory) - set(
        read_manifest(output_directory)["files"]
    ) == {MANIFEST_FILENAME, "run-a/notes.txt"}


@pytest.mark.parametrize(
    "fixture_name", ["finished_run", "repaired_run", "frozen_sweep", "aspect_robustness"]
)
def test_manifest_lists_every_file_that_command_writes(request, shared_ray, fixture_name):
    output_directory = request.getfixturevalue(fixture_name)
    assert list_relative_files(output_directory) == {
        MANIFEST_FILENAME,
        *read_manifest(output_directory)["files"],
    }


KILLED_WRITER_SCRIPT = """
import os, pathlib, signal, sys
from raysuite.storage.atomic import create_temporary_directory, write_atomically
root = pathlib.Path(sys.argv[1])
with write_atomically(root / "out/page.html") as path, create_temporary_directory(root) as other:
    path.write_text("a user's text")
    (other / "log").write_text("a user's text")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_stale_cleanup_removes_only_directories_of_killed_process(tmp_path):
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path])
    assert process.returncode == -signal.SIGKILL
    (stale_directory,), (stale_sibling,) = tmp_path.glob("raysuite*"), (tmp_path / "out").iterdir()
    copied_directory = shutil.copytree(stale_directory, tmp_path / "raysuite0000000a")
    (user_directory := tmp_path / "out/.notes.0000000a.tmp").mkdir()
    with create_temporary_directory(tmp_path) as exempt_directory:
        keep_temporary_directory(exempt_directory)
    with (
        create_temporary_directory(tmp_path) as active_directory,
        create_temporary_directory(tmp_path),
    ):
        write_text(tmp_path / "out/page.html", "")
        assert [path for path in (stale_directory, stale_sibling) if path.exists()] == []
        assert all(
            path.exists()
            for path in (
                active_directory,
                exempt_directory,
                copied_directory / "log",
                user_directory,
            )
        )


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("data_name", ["data.csv", "text.txt"])
def test_find_files_rejects_prediction_outputs_among_data_files(tmp_path, suffix, data_name):
    table = pa.table({name: ["x"] for name in (*PREDICTION_COLUMNS, "text")})
    write_tables([table], output := tmp_path / f"first{suffix}", suffix)
    (tmp_path / data_name).write_text("text,prediction\nfine,good\n")
    for location in (tmp_path, tmp_path / "*"):
        with pytest.raises(UserError, match=f"first{suffix}, which is an output of raysuite"):
            find_data_files(location)
    assert find_data_files(output) == find_data_files(tmp_path / "first*") == [output]


def test_find_files_skips_output_directories_unless_named(tmp_path):
    write_text(data := tmp_path / "data.csv", "text\nfine\n")
    run = write_run(tmp_path / "run")
    write_text(create_interrupted_run(tmp_path / "next") / "audit/review.csv", "")
    assert find_data_files(tmp_path) == [data]
    review = [run / "audit/review.csv"]
    assert find_data_files(run / "audit") == find_data_files(tmp_path / "*/audit/*.csv") == review
    with pytest.raises(UserError, match=r"review\.csv, which is an output"):
        find_data_files(tmp_path / "**/*.csv")


def test_find_files_skips_report_page_in_label_directory(tmp_path):
    for name in ("bad/a.txt", "good/b.txt"):
        write_text(tmp_path / name, "A text")
    write_text(tmp_path / "good/why.html", "<title>Explanation · raysuite</title>")
    assert find_data_files(tmp_path) == [tmp_path / "bad/a.txt", tmp_path / "good/b.txt"]


@pytest.mark.parametrize("prefix", [" ", "\n", " \r\n\t", "\u00a0", "\ufeff", "\x0b"])
def test_csv_writer_escapes_formula_after_whitespace(tmp_path, prefix):
    formulas = [prefix + formula for formula in ("=1+1", "+A1", "-A1", "@SUM(1)", "\uff1d1")]
    non_formulas = [f"{prefix}text = 1", " -1", ""]
    write_tables([pa.table({formulas[0]: formulas + non_formulas})], tmp_path / "out.csv", ".csv")
    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == [f"'{formula}" for formula in (formulas[0], *formulas)] + non_formulas


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has /dev/full")
def test_full_disk_raises_job_error(finished_run, reviews, tmp_path, monkeypatch):
    open_path = Path.open

    def open_on_full_disk(path, mode="r", *args, **kwargs):
        is_output = "w" in mode and path.name.startswith("out.")
        return open_path(Path("/dev/full") if is_output else path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    for call in (
        lambda: raysuite.predict(finished_run, reviews / "dev.parquet", out=tmp_path / "out.csv"),
        lambda: raysuite.explain(finished_run, "A lamp", out=tmp_path / "out.html"),
    ):
        with pytest.raises(JobError, match="The disk is full") as error_info:
            call()
        assert error_info.value.__cause__.errno == errno.ENOSPC
    assert not list(tmp_path.glob(".*"))


def test_every_public_function_translates_disk_errors_and_can_be_pickled():
    for name in set(raysuite.__all__) - {"JobError", "UserError"}:
        function = getattr(raysuite, name)
        assert function.__wrapped__.__name__ == name
        assert pickle.loads(pickle.dumps(function)) is function
