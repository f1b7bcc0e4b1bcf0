"""The audit stage of `check`: every scoring actor scores the same probe documents."""

import os
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import ray
from ray.util.queue import Queue

from raysuite.audits.pipeline import write_audit
from raysuite.config.loader import override_settings
from raysuite.config.resolved import ResolvedAuditSettings
from raysuite.data.corpus import Corpus
from raysuite.data.occurrences import TokenizedTexts
from raysuite.inference.checkpoint import open_temporary_checkpoint
from raysuite.inference.evaluation import ReduceOptions, evaluate_corpora
from raysuite.inference.ray_executor import RayExecutor
from raysuite.progress import Progress
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import ScoringRequest, TokenizedBlock
from raysuite.training.job import TrainingJob, build_saved_model

if TYPE_CHECKING:
    from raysuite.scoring.scorer import Scorer

# This exceeds what Ray Data queues on one actor, so blocks remain for the last actor that starts.
BLOCKS_PER_WORKER = 8
_PROBE_ROW_COUNT = 32
_BARRIER_TIMEOUT_SECONDS = 300
_POLL_INTERVAL_SECONDS = 0.2


@dataclass(frozen=True)
class _ReportingScoreFunction:
    """A `ScoreFunction` that makes each actor put one report in `reports` after its first block.

    No actor returns a block until all `worker_count` actors have reported, or the barrier times
    out. Without the barrier, the first actor to start might score all of a small corpus.
    """

    probe_examples: pa.Table
    reports: Queue
    worker_count: int
    # Each actor has a separate copy of this dictionary, which the actor's threads share.
    deadlines_by_pid: dict[int, float] = field(default_factory=dict)

    def __call__(
        self, scorer: "Scorer", block: pa.Table | TokenizedBlock, request: ScoringRequest
    ) -> Any:
        """Score `block`, report on this process's first call, and wait for the other actors."""
        result = score_block(scorer, block, request)
        new_deadline = time.monotonic() + _BARRIER_TIMEOUT_SECONDS
        deadline = self.deadlines_by_pid.setdefault(os.getpid(), new_deadline)
        if deadline is new_deadline:  # `setdefault` is atomic, so this holds for one call
            self.reports.put(self._build_report(scorer, request.audit))
        while self.reports.size() < self.worker_count and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
        return result

    def _build_report(self, scorer: "Scorer", audit: ResolvedAuditSettings) -> dict[str, Any]:
        """Return this actor's node, device and kernels, and its scores for `probe_examples`."""
        texts = TokenizedTexts.from_examples(self.probe_examples, scorer.tokenizer, [audit.unit])
        scores = scorer.score_documents(texts.tokens, audit.method)
        token_weights = scores.token_weights[:, 0].float().cpu().numpy()
        return {
            "node_id": ray.get_runtime_context().get_node_id(),
            "gpu_id": next(map(str, ray.get_gpu_ids()), None),
            "pid": os.getpid(),
            "device": scores.token_weights.device.type,
            "kernels": scorer.kernels,
            "scores": np.concatenate([scores.probabilities.ravel(), token_weights]),
        }


def check_audit(
    job: TrainingJob, splits: dict[str, Corpus], worker_count: int, progress: Progress
) -> dict[str, Any]:
    """Audit `splits` on `worker_count` actors, and return how closely the actors' scores agree.

    The model directory of `job` must hold the job's best weights. The result has the scored row
    count, the attribution method and the keys of `summarize_reports`.
    """
    corpora, directory = list(splits.values()), job.directory.root / "audit"
    row_count = sum(corpus.stats.row_count for corpus in corpora)
    block_rows = max(row_count // (BLOCKS_PER_WORKER * worker_count), 1)
    overrides = {"cluster.workers": worker_count, "score.block_rows": block_rows}
    settings = override_settings(job.settings, overrides)
    model = build_saved_model(replace(job, settings=settings), splits["train"], job.directory.model)
    queue = Queue(actor_options={"num_cpus": 0})
    request = ScoringRequest(settings.audit, summed_units=("word", "piece"), is_audit=True)
    request = request.with_baseline_check(splits["dev"])
    probe_examples = next(splits["dev"].iter_examples())[:_PROBE_ROW_COUNT]
    score_function = _ReportingScoreFunction(probe_examples, queue, worker_count)
    options = ReduceOptions(includes_training=True, should_store_rows=True)
    executor = RayExecutor(model, settings, progress)
    with open_temporary_checkpoint() as checkpoint:
        try:
            scored_corpora = evaluate_corpora(
                executor, corpora, request, options, checkpoint, score_function
            )
            reports = queue.get_nowait_batch(queue.size())
        finally:
            queue.shutdown(force=True)
        write_audit(directory, scored_corpora, True, [], progress)
    scored_count = sum(summary["rows"] for summary in scored_corpora.summaries.values())
    return {"rows": scored_count, "method": settings.audit.method} | summarize_reports(reports)


def summarize_reports(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Return one `scorers` entry per GPU or CPU process, and the largest score difference."""
    scorers = {
        (report["node_id"], report["gpu_id"] or str(report["pid"])): {
            key: report[key] for key in ("node_id", "gpu_id", "device", "kernels")
        }
        for report in reports
    }
    # Scores lie in [0, 1], so NaN counts as the largest possible difference.
    score_ranges = np.nan_to_num(np.ptp([report["scores"] for report in reports], axis=0), nan=1.0)
    return {
        "scorers": [scorers[key] for key in sorted(scorers)],
        "largest_difference": float(score_ranges.max()),
    }
