import csv

import pyarrow as pa
import pytest

from raysuite import UserError
from raysuite.storage.atomic import write_atomically, write_text
from raysuite.storage.output_directory import check_output_file
from raysuite.storage.staging import open_staged_directory
from raysuite.storage.tables import write_tables


def write_result(output_directory, text, overwrite=False, **options):
    with open_staged_directory(output_directory, overwrite, **options) as staging_directory:
        (staging_directory / "summary.json").write_text(text)


def test_staging_creates_output_directory_only_on_success(tmp_path):
    with open_staged_directory(tmp_path / "out", overwrite=False) as staging_directory:
        (staging_directory / "summary.json").write_text("done")
        assert not (tmp_path / "out").exists()
    assert (tmp_path / "out/summary.json").read_text() == "done"
    assert [entry.name for entry in tmp_path.iterdir()] == ["out"]


def test_staging_replaces_output_only_with_overwrite_and_on_success(tmp_path):
    output_directory = tmp_path / "out"
    write_result(output_directory, "first")
    with pytest.raises(UserError, match="--overwrite"):
        write_result(output_directory, "second")
    with (
        pytest.raises(KeyboardInterrupt),
        open_staged_directory(output_directory, overwrite=True) as staging_directory,
    ):
        (staging_directory / "report.html").write_text("")
        raise KeyboardInterrupt
    assert (output_directory / "summary.json").read_text() == "first"
    write_result(output_directory, "third", overwrite=True)
    assert (output_directory / "summary.json").read_text() == "third"
    assert not (output_directory / "report.html").exists()


def test_overwrite_never_deletes_user_files(tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/chapter.tex").write_text("")
    with pytest.raises(UserError, match="did not write"):
        write_result(tmp_path / "thesis", "", overwrite=True)

    write_result(tmp_path / "out", "first")
    (tmp_path / "out/notes.txt").write_text("")
    with pytest.raises(UserError, match=r"notes\.txt"):
        write_result(tmp_path / "out", "", overwrite=True)

    (tmp_path / "thesis").rename(tmp_path / "new.partial")
    with pytest.raises(
        UserError, match=r"new\.partial already exists, and raysuite did not write it"
    ):
        write_result(tmp_path / "new", "")
    with pytest.raises(UserError, match="replace the input"):
        check_output_file(
            tmp_path / "out/notes.txt", overwrite=True, inputs=[tmp_path / "out/notes.txt"]
        )


def test_staging_preserves_interrupted_run_of_other_command(tmp_path):
    with (
        pytest.raises(KeyboardInterrupt),
        open_staged_directory(tmp_path / "out", False, resume_type="run") as staging_directory,
    ):
        write_text(staging_directory / "checkpoints/state.json", "hours of work")
        raise KeyboardInterrupt
    with pytest.raises(UserError, match="interrupted run"):
        write_result(tmp_path / "out", "")
    assert (staging_directory / "checkpoints/state.json").exists()


def test_staging_rejects_concurrent_writer(tmp_path):
    with (
        open_staged_directory(tmp_path / "out", overwrite=False),
        pytest.raises(UserError, match="right now"),
    ):
        write_result(tmp_path / "out", "")


def test_write_atomically_keeps_only_old_file_on_failure(tmp_path):
    (tmp_path / "file").write_text("old")
    with (
        pytest.raises(OSError, match="full"),
        write_atomically(tmp_path / "file") as temporary_path,
    ):
        temporary_path.write_text("half")
        raise OSError("disk full")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_csv_writer_escapes_formulas(tmp_path):
    texts = ["=1+1", "@cmd", "-1", "-1+2", "plain"]
    write_tables([pa.table({"=head": texts})], tmp_path / "out.csv", ".csv")
    with (tmp_path / "out.csv").open() as file:
        cells = [row[0] for row in csv.reader(file)]
    assert cells == ["'=head", "'=1+1", "'@cmd", "-1", "'-1+2", "plain"]
