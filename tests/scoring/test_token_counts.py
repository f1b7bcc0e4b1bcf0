import zipfile
from types import SimpleNamespace

import pyarrow as pa

from raysuite.config.schema import ModelSettings
from raysuite.inference.checkpoint import ScoringCheckpoint
from raysuite.inference.parts import PartRange, group_parts, read_part_group
from raysuite.models.saved_model import load_saved_tokenizer
from raysuite.scoring.assessment import count_tokens
from raysuite.scoring.interface import ScoredBlock
from raysuite.storage.resume import ResumeManifest


def test_token_counts_exclude_special_and_truncated_tokens(encoder):
    tokenizer = load_saved_tokenizer(encoder, ModelSettings(max_length=8, windows=1), "")
    documents = tokenizer(pa.table({"text": ["lamp ሰላም lamp", "lamp " * 20 + "ሰላም"]}))
    counts = count_tokens([document.tokens for document in documents], tokenizer)
    assert counts["token_count"].tolist() == [3, 6]
    assert counts["unknown_token_count"].tolist() == [1, 0]


def test_zip_blocks_without_token_counts_are_summed_with_new_parts(tmp_path):
    def build_tables(row_index, **counts):
        keys = {"corpus": ["train"], "label": ["a"], "gold": ["a"]}
        return {
            "predictions": pa.table(keys | {"row": [row_index]}),
            "document_sums": pa.table(keys | {"documents": [1]} | counts),
        }

    checkpoint = ScoringCheckpoint.open(tmp_path, ResumeManifest({}, {}), overwrite=False)
    block = ScoredBlock(**build_tables(1, token_count=[5], unknown_token_count=[2]))
    checkpoint.save_part(PartRange(0, 1, 2), block)
    with zipfile.ZipFile(checkpoint.directory / "0.zip", "w") as archive:
        archive.writestr("samples.json", "[]")
        for name, table in build_tables(0).items():
            with archive.open(name, "w") as file, pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
    parts = sorted(checkpoint.read_parts([SimpleNamespace(name="train")]))
    (group,) = group_parts(checkpoint.directory, parts)
    (row,) = read_part_group(group, []).document_sums.to_pylist()
    assert (row["documents"], row["token_count"], row["unknown_token_count"]) == (2, 5, 2)
    assert not (checkpoint.directory / "0.zip").exists()
