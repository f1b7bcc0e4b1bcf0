"""Scoring on Ray Data: a pool of actors that each hold a copy of the model."""

import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
import ray.data
from filelock import FileLock

from raysuite.cluster.ray_data import (
    NO_RESTARTS,
    create_item_dataset,
    deserialize_blocks,
    serialize_block,
)
from raysuite.cluster.ray_runtime import is_embedded
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.config.resolved import InferenceSettings
from raysuite.imports import import_without_gc
from raysuite.inference.executor import ScoreFunction, ScoringWorkload, TokenizeFunction
from raysuite.models.external_model import ExternalModel
from raysuite.models.saved_model import SavedModel
from raysuite.scoring.interface import ScoringRequest
from raysuite.storage.atomic import write_atomically
from raysuite.storage.cache import get_user_cache_directory

if TYPE_CHECKING:
    from raysuite.scoring.scorer import Scorer


_CHUNK_BYTES = 64 * 2**20  # bounds heap usage for files of any size

ChunksByFile = dict[str, list[ray.ObjectRef]]

_PREFETCH_BYTES_PER_ACTOR = 64 * 2**20  # the results of ten blocks of the maximum size
# While one block is on the GPU, others are deserialized or reduced to tables.
_THREADS_PER_GPU = 3
# Each kernel launch releases the GIL, and by default waits 5 ms for a busy thread to return it.
_GIL_SWITCH_SECONDS = 5e-5


def broadcast_model(model: SavedModel) -> SavedModel:
    """Return a version of `model` that every node can load.

    The files of a hub classifier go through Ray's object store, so that only the driver contacts
    the hub. Other models are already in shared storage, and are returned unchanged.
    """
    if not isinstance(model, ExternalModel) or not model.revision or is_embedded():
        return model
    chunks = {file.name: _upload_file_chunks(Path(str(file))) for file in model.list_files()}
    return replace(model, fetch_files=partial(_fetch_files, model.revision, chunks))


def _upload_file_chunks(path: Path) -> list[ray.ObjectRef]:
    """Put a file into Ray's object store in chunks, and return their references in order."""
    with path.open("rb") as file:
        return [ray.put(chunk) for chunk in iter(partial(file.read, _CHUNK_BYTES), b"")]


def _fetch_files(commit_hash: str, chunks: ChunksByFile) -> Path:
    """Write a model's files from the object store to the node's cache, and return the directory.

    One process on each node writes the files, and the others wait on a file lock.
    """
    (cache_directory := get_user_cache_directory() / "classifiers").mkdir(
        mode=0o700, parents=True, exist_ok=True
    )
    directory = cache_directory / commit_hash
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            with write_atomically(directory) as temporary_directory:
                temporary_directory.mkdir()
                for name, references in chunks.items():
                    with (temporary_directory / name).open("wb") as file:
                        file.writelines(ray.get(reference) for reference in references)
    return directory


class TokenizingActor:
    """Tokenizes blocks ahead of the GPUs, which consume tokens several times faster than a core."""

    def __init__(
        self, model: SavedModel, request: ScoringRequest, settings: InferenceSettings
    ) -> None:
        self._get_tokenizer = cache(partial(model.load_tokenizer, settings.data.parser))
        self._request = request

    def __call__(self, serialized_items: pa.Table, tokenize_function: TokenizeFunction) -> pa.Table:
        """Apply `tokenize_function` to each serialized item, and return the serialized results."""
        blocks = (
            tokenize_function(item, self._get_tokenizer(), self._request)
            for item in deserialize_blocks(serialized_items)
        )
        return pa.concat_tables(map(serialize_block, blocks))


class ScoringActor:
    """A Ray actor that loads a scorer on first use."""

    def __init__(
        self,
        model: SavedModel,
        workers: WorkerGroupSpec,
        settings: InferenceSettings,
        estimated_token_count: float,
        precision_sample: pa.Table | None = None,
    ) -> None:
        self._model = model
        self._estimated_token_count = estimated_token_count / workers.count
        self._workers, self._settings, self._precision_sample = workers, settings, precision_sample
        self._scorer: Scorer | None = None
        self._loading_lock = threading.Lock()

    def __call__(
        self, serialized_items: pa.Table, score_function: ScoreFunction, request: ScoringRequest
    ) -> pa.Table:
        """Apply `score_function` to each serialized item, and return the serialized results."""
        blocks = (
            score_function(self._load_scorer(), item, request)
            for item in deserialize_blocks(serialized_items)
        )
        return pa.concat_tables(map(serialize_block, blocks))

    def run_scorer_method(self, method_name: str, argument: Any) -> Any:
        """Call the `Scorer` method `method_name` with `argument`, and return its result."""
        return getattr(self._load_scorer(), method_name)(argument)

    def _load_scorer(self) -> "Scorer":
        """Return the scorer, and create it on the first call.

        Ray would report an error in `__init__` as a dead actor, without the cause.
        """
        with self._loading_lock:
            if self._scorer is None:
                import_without_gc("torch").set_num_threads(self._workers.cpus_per_worker)
                module = import_without_gc("raysuite.scoring.scorer")
                if use_gpu := self._workers.use_gpu:
                    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
                self._scorer = (module.ConcurrentScorer if use_gpu else module.Scorer)(
                    self._model,
                    self._settings,
                    use_gpu,
                    self._estimated_token_count,
                    sample=self._precision_sample,
                )
            return self._scorer


def score_on_actors(
    model: SavedModel,
    items: Sequence[Any],
    workload: ScoringWorkload,
    settings: InferenceSettings,
    workers: WorkerGroupSpec,
) -> Iterator[Any]:
    """Yield the result for each of `items`, the pending part of `workload`, in order."""
    prefetch_bytes = _PREFETCH_BYTES_PER_ACTOR * (workers.count + workers.spare_cpu_count)
    dataset = create_item_dataset(items, prefetch_bytes)
    if workers.spare_cpu_count:
        dataset = dataset.map_batches(
            TokenizingActor,  # type: ignore[arg-type]
            fn_args=(workload.tokenize_function,),
            fn_constructor_args=(model, workload.request, settings),
            batch_format="pyarrow",
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(size=workers.spare_cpu_count),
            num_cpus=0,  # Reserving a core could block a GPU actor from being scheduled.
            **NO_RESTARTS,
        )
    thread_count = _THREADS_PER_GPU if workers.use_gpu else 1
    scored_dataset = dataset.map_batches(
        ScoringActor,  # type: ignore[arg-type]  # Ray's annotation omits `fn_args`.
        fn_args=(workload.score_function, workload.request),
        fn_constructor_args=(
            broadcast_model(model),
            workers,
            settings,
            workload.estimated_token_count,
            workload.precision_sample,
        ),
        batch_format="pyarrow",
        batch_size=1,  # one serialized item; Ray refuses None together with num_gpus
        compute=ray.data.ActorPoolStrategy(
            size=workers.count,
            max_concurrent_calls_per_actor=thread_count,
            enable_true_multi_threading=True,
            max_tasks_in_flight_per_actor=thread_count + 1,
        ),
        num_cpus=workers.cpus_per_worker,
        num_gpus=int(workers.use_gpu),
        **NO_RESTARTS,
    )
    for serialized_results in scored_dataset.iter_batches(
        batch_size=None, batch_format="pyarrow", prefetch_batches=0
    ):
        yield from deserialize_blocks(serialized_results)
