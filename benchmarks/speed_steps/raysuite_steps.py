"""The raysuite steps that `speed.py` times: training with DeepSpeed, and audit scoring."""

import itertools
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch.distributed as dist

from raysuite.devices import select_device
from raysuite.inference.part_tasks import compute_block_characters
from raysuite.models.classifier import Classifier
from raysuite.models.encoders import load_encoder
from raysuite.models.saved_model import SavedModel
from raysuite.models.weights import save_trained_weights
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoringRequest, TokenizedBlock
from raysuite.scoring.scorer import Scorer
from raysuite.training.rows import TokenizedRows
from speed_steps.workloads import Workload

_IMDB_CHARACTERS = 52_000_000
# The simulated row count of the training job, which decides whether the step is compiled.
_ROW_COUNT = 10**6


def create_training_step(workload: Workload) -> Callable[[TokenizedRows], None]:
    os.environ |= {"DS_ACCELERATOR": workload.device, "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    from raysuite.training.trainer import Trainer

    init_method = (workload.job.directory.root / uuid.uuid4().hex).as_uri()
    backend = "nccl" if workload.device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=init_method, rank=0, world_size=1)
    job = replace(
        workload.job,
        row_count=_ROW_COUNT,
        character_count=workload.job.character_count * _ROW_COUNT // workload.job.row_count,
        annotated_row_count=workload.job.annotated_row_count * _ROW_COUNT // workload.job.row_count,
    )
    trainer = Trainer(job, select_device(workload.device == "cuda"))
    print(f"raysuite's kernels: {trainer.describe_kernels()}", file=sys.stderr)
    step_counter = itertools.count(1)
    return lambda batch: trainer.train_step(batch, next(step_counter))


def select_audit_blocks(workload: Workload, block_count: int) -> list[TokenizedRows]:
    """Return `block_count` consecutive blocks, sized as in an audit of IMDB's training split."""
    block_character_count = compute_block_characters(
        _IMDB_CHARACTERS, use_gpu=workload.device == "cuda"
    )
    block_row_count = block_character_count * len(workload.rows) // workload.job.character_count
    block_row_count = min(block_row_count, len(workload.rows) // block_count)
    return [
        workload.rows.take(np.arange(index * block_row_count, (index + 1) * block_row_count))
        for index in range(block_count)
    ]


def create_audit_step(
    workload: Workload, blocks: list[TokenizedRows]
) -> Callable[[TokenizedRows], None]:
    """Return a function that computes predictions, word sums and report samples for a block.

    As in the scoring actors, the step includes tokenization on a CPU but not on a GPU.
    """
    job, settings = workload.job, workload.job.settings
    classifier = Classifier(load_encoder(job.directory.model), len(job.labels), settings.model)
    save_trained_weights(classifier, job.directory.model, should_save_encoder=False)
    del classifier
    model = SavedModel(job.directory.model, job.labels, settings.model, settings.audit, {})
    scorer = Scorer(model, settings, use_gpu=workload.device == "cuda")
    request = ScoringRequest(settings.audit, ("word",), is_audit=True)
    serialized_blocks = {}
    for rows in blocks:
        block = workload.examples.take(rows.row_indices)
        if workload.device == "cuda":
            block = TokenizedBlock.from_examples(block, scorer.tokenizer, request)
        serialized_blocks[rows.row_indices.tobytes()] = pickle.dumps(block)
    return lambda rows: score_block(
        scorer, pickle.loads(serialized_blocks[rows.row_indices.tobytes()]), request
    )
