"""The interface through which every command runs a scorer, and its in-process implementation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from raysuite.config.resolved import InferenceSettings
from raysuite.data.schema import TokenizedDocument
from raysuite.data.tokenization import WordTokenizer
from raysuite.devices import describe_cpu_fallback
from raysuite.imports import import_without_gc
from raysuite.models.saved_model import SavedModel
from raysuite.progress import Progress
from raysuite.scoring.interface import ScoringRequest, TokenizedBlock
from raysuite.storage.filesystem import Location
from raysuite.storage.partitions import MapFunction

if TYPE_CHECKING:
    from raysuite.scoring.scorer import Scorer

# Fixed task sizes make the micro-batches, and so the rounding, independent of the worker count.
_TOKENS_PER_TASK = 32_768
_DOCUMENTS_PER_DESCRIBE_TASK = 32

ScoreFunction = Callable[["Scorer", Any, ScoringRequest], Any]
TokenizeFunction = Callable[[Any, WordTokenizer, ScoringRequest], Any]


class ScoringWorkload(NamedTuple):
    """The items to score and how, with the size estimate that is needed to plan the workers.

    An item is a table of examples, or whatever else `score_function` takes.
    """

    score_function: ScoreFunction
    request: ScoringRequest
    # Returns the items whose results have not been consumed yet.
    list_pending_items: Callable[[], Sequence[Any]]
    estimated_token_count: float
    precision_sample: pa.Table | None = None  # the `sample` argument of `Scorer`
    # Prepares an item for `score_function` on a spare CPU, ahead of a GPU.
    tokenize_function: TokenizeFunction = TokenizedBlock.from_examples


def load_scorer(model: SavedModel, settings: InferenceSettings, use_gpu: bool | None) -> "Scorer":
    """Create a `Scorer`. This defers the import of torch until a scorer is needed."""
    return import_without_gc("raysuite.scoring.scorer").Scorer(model, settings, use_gpu)


@dataclass
class ScoringExecutor(ABC):
    """Runs `model` in this process or on Ray. `select_executor` chooses the implementation.

    `score_items` streams a workload of any size. `predict_probabilities` and `describe_examples`
    take inputs that fit in memory, and keep their scorers loaded between calls until `close`.
    """

    uses_ray: ClassVar[bool]

    model: SavedModel
    settings: InferenceSettings
    progress: Progress

    def score_items(self, workload: ScoringWorkload) -> Generator[Any]:
        """Yield the result of `workload.score_function` for each item, in order.

        At the end, raises an error if the model's files changed during scoring.
        """
        yield from self._map_workload(workload)
        self.model.require_unchanged()

    def predict_probabilities(self, documents: Sequence[TokenizedDocument]) -> np.ndarray:
        """Return the (documents, labels) probabilities, splitting `documents` among the scorers."""
        task_indices = np.cumsum([len(document) for document in documents]) // _TOKENS_PER_TASK
        starts = [*np.flatnonzero(np.diff(task_indices, prepend=-1)), len(documents)]
        blocks = [documents[start:end] for start, end in pairwise(starts)]
        return np.concatenate(self._map_method("predict_probabilities", blocks))

    def describe_examples(self, examples: pa.Table, use_occlusion: bool) -> list[dict[str, Any]]:
        """Return the prediction, word weights and concepts of each example, in order.

        With `use_occlusion`, the word weights come from occlusion instead of `audit.method`.
        """
        starts = range(_DOCUMENTS_PER_DESCRIBE_TASK, len(examples), _DOCUMENTS_PER_DESCRIBE_TASK)
        blocks = [
            examples.take(row_indices) for row_indices in np.split(np.arange(len(examples)), starts)
        ]
        method_name = "describe_by_occlusion" if use_occlusion else "describe_examples"
        return [
            description for block in self._map_method(method_name, blocks) for description in block
        ]

    @abstractmethod
    def uses_gpu_workers(self) -> bool:
        """Return whether Ray workers will score on GPUs, which need larger blocks."""

    @abstractmethod
    def can_workers_write(self, directory: Location) -> bool:
        """Return whether every worker can write to the driver's `directory`."""

    @abstractmethod
    def select_map_function(self, byte_count: int) -> MapFunction:
        """Return the function that runs the tasks of a reduce step over `byte_count` bytes."""

    @abstractmethod
    def start(self) -> None:
        """Start loading the persistent scorers, if that can happen in the background."""

    @abstractmethod
    def close(self) -> None:
        """Release the persistent scorers. A later call loads them again."""

    @abstractmethod
    def _map_workload(self, workload: ScoringWorkload) -> Iterator[Any]:
        """Yield the result for each pending item of `workload`, in order."""

    @abstractmethod
    def _map_method(self, method_name: str, blocks: list[Any]) -> list[Any]:
        """Return the result of the `Scorer` method `method_name` for each block."""


class LocalExecutor(ScoringExecutor):
    """Scores in the calling process, with one scorer that is loaded on first use."""

    uses_ray = False

    def uses_gpu_workers(self) -> bool:
        return False

    def can_workers_write(self, directory: Location) -> bool:
        return True

    def select_map_function(self, byte_count: int) -> MapFunction:
        return map

    def start(self) -> None:
        """Do nothing, because loading here would block the caller."""

    def close(self) -> None:
        vars(self).pop("_scorer", None)

    @cached_property
    def _scorer(self) -> "Scorer":
        """Load the persistent scorer on first use."""
        return load_scorer(self.model, self.settings, self.settings.cluster.use_gpu)

    def _map_workload(self, workload: ScoringWorkload) -> Iterator[Any]:
        self.progress.start_phase("Scoring")
        scorer = self._scorer
        if self.settings.cluster.device == "auto" and (notice := describe_cpu_fallback()):
            self.progress.log_info(notice)
        for item in workload.list_pending_items():
            yield workload.score_function(scorer, item, workload.request)

    def _map_method(self, method_name: str, blocks: list[Any]) -> list[Any]:
        return list(map(getattr(self._scorer, method_name), blocks))
