"""Write the archives that tests/test_stored_formats.py opens, using the code of a released commit.

From the repository root, for COMMIT 9630710 with FORMAT 2, and for f0db909 with FORMAT 1:

    mkdir RELEASE && git archive COMMIT | tar -x -C RELEASE
    cd RELEASE  # Ray workers import from the current directory first
    OMP_NUM_THREADS=1 PYTHONPATH=$PWD python ../tests/stored/generate.py FORMAT WORK_DIRECTORY

This writes `format-FORMAT.tar.xz` beside this file. Outputs that WORK_DIRECTORY already holds are
reused. The imports from `raysuite` and `tests` resolve in RELEASE, so they keep that commit's
names. Never regenerate an archive with the current code: add one for each new release instead.
"""

import argparse
import io
import json
import random
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import raysuite
from raysuite.data.synthetic import synthetic_reviews
from tests.aspect_reviews import aspect_records, write_records
from tests.tiny import save_tiny_encoder

ROOT_PLACEHOLDER = b"@ROOT@"
TEXT_SUFFIXES = {".json", ".jsonl", ".yaml", ".html", ".csv"}
TILE_LENGTH = 997  # prime, so that the rows of a tiled matrix differ
ASPECT_HEADS = ("spc", "aen", "lcf", "rgat")
TRAIN_SETTINGS = {
    "model.concepts": 3,
    "model.relation_heads": 2,
    "train.epochs": 8,
    "train.batch_size": 16,
    "train.lr": 4e-3,
    "train.head_lr": 3e-3,
    "train.head_steps": 0,
    "train.diversity_weight": 0.2,
    "train.eval_steps": 26,
    "train.patience": 0,
}
# Without dropout, a resumed command does not depend on the order of random draws.
NO_DROPOUT = {"model.dropout": 0, "model.encoder_dropout": 0, "model.concept_dropout": 0}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1, default=str))


def write_inputs(directory):
    """Write a tiny encoder, word vectors, and synthetic document and aspect data."""
    save_tiny_encoder(directory / "encoder", num_hidden_layers=1)
    for name, row_count, seed in [("train", 230, 1), ("corpus", 160, 2), ("texts", 6, 3)]:
        pq.write_table(synthetic_reviews(row_count, seed), directory / f"{name}.parquet")
    write_records(directory / "aspect-train.jsonl", aspect_records(60))
    write_records(directory / "aspect-texts.jsonl", aspect_records(3, seed=1))
    text = " ".join(synthetic_reviews(230, 1)["text"].to_pylist())
    words, generator = sorted(set(text.lower().replace(".", " . ").split())), random.Random(0)
    lines = (
        " ".join([word, *(f"{generator.gauss(0, 1):.3f}" for _ in range(8))]) for word in words
    )
    (directory / "vectors.txt").write_text("\n".join(lines) + "\n")


def is_archived(relative_path):
    """Exclude logs, TensorBoard events and Ray's own files, which name the host."""
    return relative_path.suffix != ".log" and not {"tensorboard", "ray"} & {*relative_path.parts}


def read_files(directory):
    """Return the content of each archived file under `directory`, by relative path."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path: (directory / path).read_bytes() for path in sorted(paths) if is_archived(path)}


@contextmanager
def capture_staging_directory(source, destination, is_ready):
    """Copy `source` to `destination` while the enclosed command runs, once `is_ready(source)`.

    The copy is what killing the command at that time would leave. The command continues, and so
    also produces the results that resuming the copy must reproduce.
    """
    has_exited = threading.Event()

    def poll_directory():
        while not has_exited.wait(0.005):
            with suppress(FileNotFoundError):
                if not is_ready(source):
                    continue
                files = read_files(source)
                if files == read_files(source) and is_ready(source):
                    return files
        raise RuntimeError(f"The command exited before {source} could be copied.")

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(poll_directory)
        try:
            yield
        finally:
            has_exited.set()
    for path, content in future.result().items():
        (destination / path).parent.mkdir(parents=True, exist_ok=True)
        (destination / path).write_bytes(content)


def has_unfinished_checkpoint(directory):
    state = json.loads((directory / "checkpoints/state.json").read_text())
    return state["step"] > 0 and not state["finished"]


def has_unfinished_second_trial(directory):
    return has_unfinished_checkpoint(directory / "work/trials/1")


def has_unfinished_parts(directory):
    return (directory / "_parts/0.zip").exists() and not (directory / "_parts/3.zip").exists()


def write_final_checkpoint(overrides, output_directory):
    """Run the training loop of 9630710 in this process, as a sweep's trial does.

    `raysuite.train` then finds a finished checkpoint, and writes the model without starting a
    Ray Train worker, which takes far longer than this training.
    """
    from raysuite.data.examples import usable_rows
    from raysuite.data.splits import open_splits
    from raysuite.storage.staging import staged_folder
    from raysuite.training.loop import fit
    from raysuite.training.patient import admit
    from raysuite.training.stream import HeldRows
    from raysuite.training.task import aspect_use
    from tests.training.jobs import Interruption, prepared_job

    settings, _ = admit(overrides)
    splits = open_splits(settings.data, False, aspect_use(settings.model), None)
    train, dev = (
        HeldRows(pa.concat_tables(map(usable_rows, splits[name].examples())))
        for name in ("train", "dev")
    )
    with suppress(Interruption), staged_folder(output_directory, True, resumable="run") as stage:
        fit(prepared_job(settings, splits, stage), train, dev, torch.device("cpu"))
        raise Interruption


def tile_large_tensors(path):
    """Fill each large tensor in the file `path` by repeating its first `TILE_LENGTH` values.

    AEN's head takes 2.5 MB on any encoder. Tiled, it compresses, and keeps its keys and shapes.
    """
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    large_tensors = {
        name: np.resize(tensor.ravel()[:TILE_LENGTH], tensor.shape)
        for name, tensor in tensors.items()
        if tensor.size > 4 * TILE_LENGTH
    }
    if large_tensors:
        save_file(tensors | large_tensors, path, metadata)


def write_model(root, name, settings, data_prefix="", data_suffix=".parquet", in_process=False):
    """Train `models/NAME`, and write its predictions to `expected/NAME.jsonl`."""
    model, inputs = root / "models" / name, root / "inputs"
    if not model.exists():
        paths = {
            "data.train": inputs / f"{data_prefix}train{data_suffix}",
            "model.encoder": inputs / "encoder",
        }
        overrides = TRAIN_SETTINGS | paths | settings
        if in_process:
            write_final_checkpoint(overrides, model)
        raysuite.train(None, overrides, out=model, quiet=True)
        tile_large_tensors(model / "model/head.safetensors")
    texts, output_path = inputs / f"{data_prefix}texts{data_suffix}", f"expected/{name}.jsonl"
    raysuite.predict(model, texts, out=root / output_path, overwrite=True, quiet=True)


def write_other_models(root):
    """Write a model for each head but `aan`, and one on word vectors."""
    from raysuite.cluster.worker import work_alone

    work_alone(SimpleNamespace(cpus=1, use_gpu=False))
    for head in ("san", "cnn"):
        write_model(root, head, {"model.head": head}, in_process=True)
    for head in ASPECT_HEADS:
        settings = {"model.head": head, "iega.fraction": 0}
        write_model(root, head, settings, "aspect-", ".jsonl", in_process=True)
    vectors = {"model.vectors": root / "inputs/vectors.txt", "model.encoder": "vectors"}
    write_model(root, "vectors", vectors | {"model.head": "aan"}, in_process=True)


def write_interrupted_command(root, name, is_ready, *arguments):
    """Write `interrupted/NAME.partial`, its arguments, and the finished `expected/NAME`."""
    destination = root / f"interrupted/{name}.partial"
    if destination.exists():
        return
    write_json(root / f"interrupted/{name}.json", arguments)
    with capture_staging_directory(root / f"expected/{name}.partial", destination, is_ready):
        command = getattr(raysuite, name)
        command(*arguments, out=root / f"expected/{name}", overwrite=True, quiet=True)


def write_format_1(root):
    write_model(root, "aan", {"model.head": "aan"})
    corpus, output_directory = root / "inputs/corpus.parquet", root / "expected/audit"
    raysuite.audit(root / "models/aan", corpus, out=output_directory, overwrite=True, quiet=True)


def write_format_2(root):
    train_path, corpus = root / "inputs/train.parquet", root / "inputs/corpus.parquet"
    settings = TRAIN_SETTINGS | NO_DROPOUT | {"model.encoder": root / "inputs/encoder"}
    write_interrupted_command(root, "run", has_unfinished_checkpoint, train_path, settings)

    shutil.copytree(root / "expected/run", root / "models/aan", dirs_exist_ok=True)
    write_model(root, "aan", {})
    audit_settings = {"score.block_rows": 8, "data.keep": ["source"]}
    write_interrupted_command(
        root, "audit", has_unfinished_parts, root / "models/aan", corpus, audit_settings
    )

    space = {"train.head_lr": [3e-3, 1e-2, 1e-5]}
    sweep_config = {key: value for key, value in settings.items() if key not in space}
    sweep_config |= {"data.train": train_path, "sweep": {"space": space, "concurrency": 1}}
    write_interrupted_command(root, "sweep", has_unfinished_second_trial, sweep_config)

    write_other_models(root)
    raysuite.robustness(
        root / "models/aan",
        corpus,
        {"robustness.tests": ["string:capwords"], "robustness.cache_gb": 0},
        functions={"change_day": change_day},
        out=root / "expected/robustness",
        overwrite=True,
        quiet=True,
    )


def change_day(text):
    """Replace Tuesday with Monday."""
    return text.replace("Tuesday", "Monday")


def write_archive(root, archive_path):
    """Archive `root` without its own path, owners or modification times."""
    root_bytes = bytes(root)
    with tarfile.open(archive_path, "w:xz", preset=9) as archive:
        for path, content in read_files(root).items():
            if path.name == "_raysuite.json":
                manifest = json.loads(content)
                manifest["files"] = [name for name in manifest["files"] if is_archived(Path(name))]
                content = json.dumps(manifest).encode()
            # A replacement of equal length keeps the offsets within a binary file valid.
            width = 0 if path.suffix in TEXT_SUFFIXES else len(root_bytes)
            portable_content = content.replace(root_bytes, ROOT_PLACEHOLDER.ljust(width, b"_"))
            member = tarfile.TarInfo(path.as_posix())
            member.size = len(portable_content)
            archive.addfile(member, io.BytesIO(portable_content))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format_version", type=int, choices=[1, 2])
    parser.add_argument("work_directory", type=Path)
    arguments = parser.parse_args()
    root = arguments.work_directory.resolve()
    print(f"Generating with {raysuite.__file__}")
    if not (root / "inputs").exists():
        write_inputs(root / "inputs")
    with raysuite.session({"cluster.cpus": 1}):
        {1: write_format_1, 2: write_format_2}[arguments.format_version](root)
    write_archive(root, Path(__file__).with_name(f"format-{arguments.format_version}.tar.xz"))


if __name__ == "__main__":
    main()
