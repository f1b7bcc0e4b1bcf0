"""Partial aggregates of scored rows, which tasks compute and the driver adds up."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.config.schema import AuditSettings
from raysuite.explanations.aggregation import DOCUMENT_KEYS, RunningSum, sum_by_keys
from raysuite.explanations.faithfulness import METRIC_KEYS, BaselineCheck
from raysuite.explanations.keywords import NO_PREDICTION, KeywordNaiveBayes, KeywordScorer
from raysuite.inference.observations import (
    BaselineCheckObservations,
    HeldOutObservations,
    select_checked_rows,
    select_observations,
)
from raysuite.inference.parts import PartGroup, read_part_group
from raysuite.models.saved_model import TrainingStatistics
from raysuite.scoring.interface import merge_kernel_records, select_report_samples
from raysuite.storage.filesystem import Location
from raysuite.storage.partitions import write_work_file

_CONSISTENCY_KEYS = [*DOCUMENT_KEYS, "consistent"]


class PartialAggregate(NamedTuple):
    """What the driver needs of a group of parts. No field grows with the number of rows."""

    corpus: str
    column_names: list[str]
    scored_row_count: int
    document_sums: pa.Table | None
    metric_sums: pa.Table | None
    consistency_sums: pa.Table
    observations: pa.Table
    checked_rows: pa.Table
    samples: list[dict[str, Any]]
    kernels: list[dict[str, Any]]


@dataclass(frozen=True)
class PartAggregator:
    """The task that checks the consistency of a group of parts, and aggregates its rows."""

    labels: list[str]
    settings: AuditSettings
    training_statistics: TrainingStatistics

    @cached_property
    def _naive_bayes(self) -> KeywordNaiveBayes:
        """The consistency classifier, built from the training corpus's keyword scores."""
        scores = KeywordScorer(self.training_statistics, self.settings).compute_training_scores()
        return KeywordNaiveBayes(scores, self.labels, self.settings.smoothing)

    def __call__(self, group_and_path: tuple[PartGroup, Location | None]) -> PartialAggregate:
        """Aggregate the group. If there is a path, also write its rows there.

        These get the column `keyword_prediction`, the label that a row's top words alone predict.
        It is null for ties, skipped rows and training texts.
        """
        group, output_path = group_and_path
        block = read_part_group(group)
        rows = block.predictions
        is_held_out = rows["prediction"].is_valid().to_numpy().copy()
        scored_row_count = int(is_held_out.sum())
        # The keywords come from the training texts, which would inflate the consistency.
        is_held_out[is_held_out] = ~self.training_statistics.contains_hashes(
            rows["hash"].drop_null().to_numpy()
        )
        label_ids = np.full(len(rows), NO_PREDICTION)
        if is_held_out.any():
            top_words = rows["top_words"].filter(is_held_out).to_pylist()
            label_ids[is_held_out] = self._naive_bayes.predict_label_ids(top_words)
        keyword_labels = pa.array(self.labels).take(
            pa.array(label_ids, mask=label_ids == NO_PREDICTION)
        )
        rows = rows.append_column("keyword_prediction", keyword_labels)
        if output_path:
            write_work_file(output_path, [rows])
        held_out_rows = rows.filter(is_held_out)
        return PartialAggregate(
            block.corpus,
            rows.column_names,
            scored_row_count,
            block.document_sums,
            block.metric_sums,
            _sum_consistency(held_out_rows),
            select_observations(held_out_rows),
            select_checked_rows(rows),
            block.samples,
            block.kernels,
        )


def _sum_consistency(rows: pa.Table) -> pa.Table:
    """Count `rows` by document key and by whether `keyword_prediction` equals `prediction`."""
    columns = {
        "corpus": rows["corpus"],
        "label": rows["prediction"],
        "gold": rows["gold"],
        "consistent": pc.equal(rows["keyword_prediction"], rows["prediction"]).fill_null(False),
        "documents": np.ones(len(rows), dtype=np.int64),
    }
    return sum_by_keys(pa.table(columns), _CONSISTENCY_KEYS)


class AuditAggregator:
    """Adds up partial aggregates on the driver: the document, metric and consistency sums."""

    def __init__(
        self,
        labels: list[str],
        settings: AuditSettings,
        training_statistics: TrainingStatistics,
        includes_training: bool,
        rejected_check: BaselineCheck | None,
    ) -> None:
        """Create empty sums.

        `includes_training` is True if the training corpus is among the aggregated corpora.
        `rejected_check` is the failed baseline check of the method that `settings.method` replaces.
        """
        self.labels, self.settings, self.rejected_check = labels, settings, rejected_check
        self.training_statistics, self.includes_training = training_statistics, includes_training
        self.document_sums = RunningSum(DOCUMENT_KEYS)
        self.metric_sums = RunningSum(METRIC_KEYS)
        # These two exclude training texts. The observations also count copies of a text once.
        self.consistency_sums = RunningSum(_CONSISTENCY_KEYS)
        self.held_out_observations = HeldOutObservations()
        self.samples: list[dict[str, Any]] = []
        self.kernels: list[dict[str, Any]] = []
        self._check_observations = BaselineCheckObservations()

    def add_partial_aggregate(self, aggregate: PartialAggregate) -> None:
        """Add the aggregate of the next group of parts."""
        if aggregate.document_sums is not None:
            self.document_sums.add_table(aggregate.document_sums)
        check_sums = self._check_observations.sum_new_rows(aggregate.corpus, aggregate.checked_rows)
        for metric_sums in filter(None, (aggregate.metric_sums, check_sums)):
            self.metric_sums.add_table(metric_sums)
        self.consistency_sums.add_table(aggregate.consistency_sums)
        self.held_out_observations.add_rows(aggregate.corpus, aggregate.observations)
        self.samples = select_report_samples([*self.samples, *aggregate.samples])
        self.kernels = merge_kernel_records([*self.kernels, *aggregate.kernels])
