"""Prediction stores for tests of the analyses, built from a table of scored rows."""

import numpy as np
import pyarrow.compute as pc

from raysuite.inference.predictions import PredictionFile, PredictionStore
from raysuite.storage.partitions import TaskContext, write_work_file


def build_prediction_store(rows, directory, files_per_corpus=1):
    """Store `rows`, whose labels are `a` and `b`, in `directory`."""
    context, files = TaskContext(directory), []
    for corpus in rows["corpus"].unique().to_pylist():
        corpus_rows = rows.filter(pc.field("corpus") == corpus)
        for indices, path in zip(
            np.array_split(np.arange(len(corpus_rows)), files_per_corpus),
            context.allocate_paths(files_per_corpus),
            strict=True,
        ):
            write_work_file(path, [corpus_rows.take(indices)])
            files.append(PredictionFile(corpus, path, len(indices)))
    keep_columns = [name for name in rows.column_names if name.startswith("keep:")]
    return PredictionStore(["a", "b"], context, files, keep_columns)
