import uuid

import pytest

from raysuite.data.readers.discovery import derive_corpus_names, find_data_files, find_split_files
from raysuite.storage.atomic import write_text
from raysuite.storage.filesystem import list_relative_files, parse_location
from raysuite.submission.inputs import upload_inputs


@pytest.fixture
def remote_output():
    return parse_location(f"mock:///{uuid.uuid4().hex}/out")


def write_data_files(directory, *names):
    for name in names:
        write_text(directory / name, f"text\n{name}")
    return [str(directory / name) for name in names]


def test_upload_inputs_copies_only_split_files_of_dataset(tmp_path, remote_output):
    write_data_files(tmp_path, "train.csv", "test.xml", "raw/customers.csv", "notes.csv")
    (uri,) = upload_inputs({str(tmp_path): "dataset"}, remote_output, print).values()
    assert list_relative_files(parse_location(uri)) == {"train.csv", "test.xml"}
    assert list(find_split_files(uri)) == ["data.train", "data.test"]


def test_upload_inputs_preserves_corpus_names_and_glob_matches(tmp_path, remote_output):
    paths = write_data_files(tmp_path, "shop/test.csv", "forum/test.csv", "forum/other.csv")
    uris = upload_inputs(dict.fromkeys(paths, "data"), remote_output, print)
    assert derive_corpus_names(list(uris.values())) == derive_corpus_names(paths)
    write_data_files(tmp_path, "part-1.csv", "part-2.csv", "part-10.csv")
    (uri,) = upload_inputs({str(tmp_path / "part-?.csv"): "data"}, remote_output, print).values()
    assert [file.name for file in find_data_files(uri)] == ["part-1.csv", "part-2.csv"]


def test_upload_inputs_skips_unchanged_content(tmp_path, remote_output):
    inputs = dict.fromkeys(write_data_files(tmp_path, "a.csv"), "data")
    initial_uris = upload_inputs(inputs, remote_output, print)
    write_data_files(tmp_path, "a.csv")
    assert upload_inputs(inputs, remote_output, pytest.fail) == initial_uris
    write_text(tmp_path / "a.csv", "text\nother")
    assert upload_inputs(inputs, remote_output, print) != initial_uris
