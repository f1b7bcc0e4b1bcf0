"""Partitioned tables, and the keyword ranking and task planning that build on them. No Ray runs."""

import pickle
import stat

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from raysuite.config.loader import load_settings
from raysuite.data.corpus import open_corpus
from raysuite.data.readers.columns import ColumnRequest
from raysuite.explanations.keywords import WordIndex, rank_within_groups
from raysuite.inference.part_tasks import drop_overlapping_parts, plan_part_tasks
from raysuite.inference.parts import Part, PartRange
from raysuite.inference.word_sums import rank_keywords
from raysuite.storage import partitions
from raysuite.storage.atomic import copy_tree_permissions
from raysuite.storage.partitions import PartitionedTable, TaskContext
from raysuite.storage.tables import read_parquet_table, write_tables


def build_partitioned_table(directory, tables):
    return PartitionedTable(TaskContext(directory), len(tables), tables.__getitem__)


def test_shuffle_keeps_row_order_and_allows_empty_partitions(tmp_path):
    tables = [pa.table({"n": pa.array(values, pa.int64())}) for values in ([7, 4, 3], [], [8, 0])]
    shuffled = build_partitioned_table(tmp_path, tables).shuffle(
        lambda table: table["n"].to_numpy() % 4, 4
    )
    assert list(shuffled.map(lambda table: table["n"].to_pylist())) == [[4, 8, 0], [], [], [7, 3]]


def test_table_is_one_file_or_a_directory_by_size(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "MAX_SINGLE_FILE_ROWS", 3)
    path = tmp_path / "table.parquet"
    for partition_count, is_file in [(4, False), (3, True), (12, False), (5, False)]:
        tables = [pa.table({"n": [index]}) for index in range(partition_count)]
        build_partitioned_table(tmp_path, tables).write(path, partition_count, format_version=2)
        assert path.is_file() == is_file
        assert pd.read_parquet(path)["n"].tolist() == list(range(partition_count))
        assert read_parquet_table(path, pc.field("n") > 1) == pa.concat_tables(tables[2:])


def test_filtered_read_skips_row_groups_by_statistics(tmp_path, monkeypatch):
    write_tables([pa.table({"rank": np.arange(400_000)})], path := tmp_path / "table.parquet")
    read_indices = []

    def record_read(self, index, read=pq.ParquetFile.read_row_group, **options):
        read_indices.append(index)
        return read(self, index, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", record_read)
    assert read_parquet_table(path, pc.field("rank") <= 1)["rank"].to_pylist() == [0, 1]
    assert read_indices == [0] and pq.read_metadata(path).num_row_groups > 2

    parts = [pa.table({"rank": [rank]}) for rank in range(3)]
    build_partitioned_table(tmp_path, parts).write_directory(path := tmp_path / "parts.parquet")
    read_indices.clear()
    assert read_parquet_table(path, pc.field("rank") == 1) == parts[1]
    assert len(read_indices) == 1


def test_empty_filtered_read_retains_no_row_group(tmp_path):
    write_tables([pa.table({"rank": np.arange(10_000)})], path := tmp_path / "table.parquet")
    assert read_parquet_table(path, pc.scalar(False)).get_total_buffer_size() < 1000


def test_directory_that_replaces_private_file_is_private(tmp_path):
    (old_path := tmp_path / "old").touch(0o600)
    (new_path := tmp_path / "new").mkdir(0o755)
    copy_tree_permissions(old_path, new_path)
    assert stat.S_IMODE(new_path.stat().st_mode) == 0o700


@pytest.mark.parametrize("partition_count", [1, 7])
def test_keyword_ranks_across_partitions_equal_ranks_of_one_sort(tmp_path, partition_count):
    rng, row_count, keys = np.random.default_rng(0), 5000, ["corpus", "label"]
    corpus_names, labels = ["train", "dev"], ["é", "b", "Z", "unused"]
    table = pa.table(
        {
            "corpus": rng.choice(corpus_names, row_count),
            "label": rng.choice(labels[:3], row_count, p=[0.9, 0.099, 0.001]),
            "word": rng.permutation(row_count).astype(str),
            # Many scores tie, and others differ only beyond float32's precision.
            "score": rng.choice([1e-50, 0.5, 0.5 + 1e-12, 3.0, *rng.random(200)], row_count),
        }
    )
    tables = [
        rank_within_groups(table.take(indices), keys, "score")
        for indices in np.array_split(np.arange(row_count), partition_count)
    ]
    ranked, count = rank_keywords(build_partitioned_table(tmp_path, tables), corpus_names, labels)
    assert pa.concat_tables(ranked.iter_partitions()) == rank_within_groups(table, keys, "score")
    assert count == row_count and max(ranked.map(len)) < 2 * row_count / partition_count


def test_word_index_cannot_be_sent_to_another_process():
    with pytest.raises(TypeError, match="only in the process"):
        pickle.dumps(WordIndex(pa.chunked_array([["lamp"]])))


def test_resumed_tasks_cover_exactly_the_rows_without_a_part(tmp_path):
    pq.write_table(
        pa.table({"text": [f"lamp {index}" for index in range(100)]}),
        path := tmp_path / "a.parquet",
    )
    settings = load_settings({"score.block_rows": 20})
    corpus = open_corpus("a", path, ColumnRequest(settings.data, "ignored"))
    stored_ranges = [(60, 90), (0, 30), (20, 40), (0, 30)]
    parts = drop_overlapping_parts(
        Part(PartRange(0, start, stop), stop - start) for start, stop in stored_ranges
    )
    tasks = plan_part_tasks([corpus], settings, False, parts)
    rows = [[block["row"].to_pylist() for block in task.iter_blocks()] for task in tasks]
    assert rows == [[list(range(30, 50))], [list(range(50, 60))], [list(range(90, 100))]]
