"""The worker side of a sweep: train and evaluate trials with shared tokens and hidden states.

Trials use the same training loop and scoring pass as `train`.
"""

import copy
import gc
import pickle
from bisect import bisect
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.distributed as dist
from pyarrow import feather

from raysuite.cluster.worker import broadcast_from_rank_zero
from raysuite.data.batching import group_by_length
from raysuite.data.corpus import filter_usable_rows
from raysuite.data.schema import TokenizedDocument
from raysuite.data.tokenization import WordTokenizer
from raysuite.explanations.keyword_metrics import (
    compute_concept_balance,
    compute_concept_overlap,
    compute_npmi_coherence,
    list_top_keywords,
)
from raysuite.explanations.keywords import KeywordScorer
from raysuite.inference.evaluation import ReduceOptions, ScoredCorpora, reduce_blocks
from raysuite.inference.part_tasks import iter_example_blocks
from raysuite.models.encoders import load_encoder
from raysuite.models.hidden_state_cache import (
    HiddenStateCache,
    count_state_rows,
    write_hidden_states,
)
from raysuite.scoring.blocks import score_block
from raysuite.scoring.interface import (
    FaithfulnessConfig,
    ScoredBlock,
    ScoringRequest,
    TokenizedBlock,
)
from raysuite.scoring.scorer import BATCH_TOKENS, Scorer
from raysuite.storage.atomic import write_atomically
from raysuite.storage.cache import count_bytes, download_temporarily, download_to_cache
from raysuite.sweeps.preparation import build_shared_files
from raysuite.sweeps.search import (
    METRIC_TOP_K,
    TRAINING_LOOP_METRICS,
    extract_metrics,
    extract_test_metrics,
)
from raysuite.sweeps.trainable import TrialSpec, TrialSpecRef
from raysuite.training.data_loader import InMemoryRowStream, append_size_column
from raysuite.training.job import RunDirectory, TrainingJob, TrainingState, build_saved_model
from raysuite.training.loop import convert_out_of_memory_error, run_training_loop
from raysuite.training.metrics_file import build_training_record, write_metrics
from raysuite.training.preparation import list_best_model_files
from raysuite.training.rows import AnnotationSelection, build_token_table
from raysuite.training.trainer import Trainer

ATTRIBUTION_UNITS = ("word", "piece")
TrialReport = dict[str, Any]


class SharedTokenCache:
    """A trial's corpora, tokenized once on disk for all trials with the same `tokens_key`.

    Each block is stored twice: pickled for scoring, and as Arrow rows that training memory-maps.
    """

    def __init__(self, trial_spec: TrialSpec) -> None:
        self.directory, self._job = trial_spec.tokens_directory, trial_spec.job
        self._tokenizer: WordTokenizer | None = None
        # Restrict access, because the directory contains corpus text.
        trial_spec.sweep_directory.cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        read_blocks = partial(
            iter_example_blocks, trial_spec.corpora, self._job.settings, trial_spec.workers.use_gpu
        )
        self.block_paths = build_shared_files(
            self.directory, ".pickle", read_blocks, self._write_block
        )
        self.rows_by_split, self.block_paths_by_split = {}, {}
        for split_name in (corpus.name for corpus in trial_spec.corpora):
            self.block_paths_by_split[split_name] = [
                path for path in self.block_paths if _get_rows_path(path, split_name).exists()
            ]
            self.rows_by_split[split_name] = pa.concat_tables(
                feather.read_table(_get_rows_path(path, split_name), memory_map=True)
                for path in self.block_paths_by_split[split_name]
            )

    def is_valid_for(self, trial_spec: TrialSpec) -> bool:
        """Return whether this cache has the tokens of `trial_spec`, and no file was evicted."""
        return self.directory == trial_spec.tokens_directory and all(
            path.exists() for path in self.block_paths
        )

    def _write_block(self, examples: pa.Table, path: Path) -> None:
        """Tokenize `examples`, and write their training rows, then the pickled block at `path`."""
        job = self._job
        self._tokenizer = self._tokenizer or job.load_tokenizer()
        block = TokenizedBlock.from_examples(
            examples, self._tokenizer, ScoringRequest(job.settings.audit, ATTRIBUTION_UNITS)
        )
        if texts := block.texts:
            usable_examples = filter_usable_rows(examples)
            rows = build_token_table(usable_examples, texts.tokens, texts.opinions, job.labels)
            with write_atomically(
                _get_rows_path(path, examples["corpus"][0].as_py())
            ) as temporary_path:
                sized_rows = append_size_column(rows, usable_examples, job.character_count)
                feather.write_feather(sized_rows, temporary_path, compression="uncompressed")
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(pickle.dumps(block))


def read_tokenized_block(path: Path) -> TokenizedBlock:
    return pickle.loads(path.read_bytes())


def _get_rows_path(block_path: Path, split_name: str) -> Path:
    """Return the path of the Arrow file with the training rows of the block at `block_path`."""
    return block_path.with_suffix(f".{split_name}.arrow")


def evaluate_trial(
    trial_spec: TrialSpec,
    token_cache: SharedTokenCache,
    frozen_encoder: Any,
    cached_states: HiddenStateCache | None,
    is_final: bool,
) -> dict[str, float]:
    """Score the best weights so far, save their statistics, and return the dev metrics.

    All ranks must call this, and ranks other than 0 return an empty dictionary. With `is_final`,
    the result includes test metrics if the trial has a test corpus.
    """
    job, settings = trial_spec.job, trial_spec.job.settings
    with _open_best_model_directory(job.directory) as model_directory:
        model = build_saved_model(job, trial_spec.train_corpus, model_directory)
        use_gpu = trial_spec.workers.use_gpu
        scorer = Scorer(
            model, settings, use_gpu, encoder=frozen_encoder, hidden_state_cache=cached_states
        )
    test_corpus = trial_spec.test_corpus if is_final else None
    corpora = [trial_spec.train_corpus, trial_spec.dev_corpus, *filter(None, [test_corpus])]
    blocks = _score_trial_blocks(
        scorer, trial_spec, token_cache, should_score_test=bool(test_corpus)
    )
    if dist.get_rank() != 0:
        deque(blocks, maxlen=0)  # Scoring is a collective.
        return {}
    options = ReduceOptions(includes_training=True)
    with reduce_blocks(blocks, model, corpora, settings, options) as scored:
        keyword_metrics = _compute_keyword_metrics(scored, token_cache)

    summaries = dict(scored.summaries)
    test_metrics = extract_test_metrics(summaries.pop(test_corpus.name)) if test_corpus else {}
    trial_spec.statistics_directory.mkdir(exist_ok=True)
    replace(model, directory=trial_spec.statistics_directory).finalize(scored.training_statistics)
    write_metrics(job.directory.root, job.labels, summaries, build_training_record(job))
    dev_metrics = extract_metrics(summaries["dev"] | keyword_metrics)
    return dev_metrics | test_metrics


def _score_trial_blocks(
    scorer: Scorer, trial_spec: TrialSpec, token_cache: SharedTokenCache, should_score_test: bool
) -> Iterator[ScoredBlock]:
    """Yield the scored train and dev blocks, and the test blocks if `should_score_test`.

    The trial's ranks score instead of a `ScoringExecutor`, because they already hold the devices,
    the tokenized blocks and the frozen encoder's hidden states.
    """
    test_paths = token_cache.block_paths_by_split.get("test", [])
    train_dev_paths = [path for path in token_cache.block_paths if path not in test_paths]
    for split_name, paths in [
        ("dev", train_dev_paths),
        ("test", test_paths if should_score_test else []),
    ]:
        faithfulness_config = FaithfulnessConfig(
            split_name,
            deleted_word_counts=tuple(range(1, METRIC_TOP_K + 1)),
            retained_word_counts=(METRIC_TOP_K,),
        )
        request = ScoringRequest(
            trial_spec.job.settings.audit,
            ATTRIBUTION_UNITS,
            faithfulness_config if trial_spec.should_measure_faithfulness else None,
        )
        yield from _score_blocks_across_ranks(scorer, paths, request)


@contextmanager
def _open_best_model_directory(run_directory: RunDirectory) -> Iterator[Path]:
    """Yield a temporary local model directory of symlinks to the run's best model files."""
    best_weights, files = broadcast_from_rank_zero(
        lambda: (
            run_directory.get_best_weights_path(run_directory.load_state().best_step),
            list_best_model_files(run_directory),
        )
    )
    with (
        download_temporarily(best_weights) as local_weights,
        TemporaryDirectory(prefix="raysuite-") as model_directory,
    ):
        local_directories = {
            run_directory.model: download_to_cache(run_directory.model),
            best_weights: local_weights,
        }
        for name, file in files.items():
            Path(model_directory, name).symlink_to(local_directories[file.parent] / name)
        yield Path(model_directory)


def _score_blocks_across_ranks(
    scorer: Scorer, paths: list[Path], request: ScoringRequest
) -> Iterator[ScoredBlock]:
    """Score the blocks round-robin across ranks, and yield all results in order on every rank."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    for start in range(0, len(paths), world_size):
        local_paths = paths[start : start + world_size][rank : rank + 1]
        results = [
            [score_block(scorer, read_tokenized_block(path), request) for path in local_paths]
        ] * world_size
        if world_size > 1:
            dist.all_gather_object(results, results[rank])
        yield from (block for blocks in results for block in blocks)


def _compute_keyword_metrics(
    scored: ScoredCorpora, token_cache: SharedTokenCache
) -> dict[str, float | None]:
    """Return the concept overlap, concept balance and NPMI coherence of the dev keywords."""
    keyword_scorer = KeywordScorer(scored.training_statistics, scored.settings.audit)
    words = scored.word_sums.select_rows(dev_filter := pc.field("corpus") == "dev")
    concepts = keyword_scorer.compute_concepts(
        words, scored.aggregator.document_sums.compute_total().filter(dev_filter)
    )
    keyword_lists = list_top_keywords(
        keyword_scorer.compute_keywords(words, {"dev": scored.summaries["dev"]["rows"]})
    )
    training_texts = (
        read_tokenized_block(path).texts for path in token_cache.block_paths_by_split["train"]
    )
    return {
        "concept_overlap": compute_concept_overlap(concepts),
        "concept_balance": compute_concept_balance(concepts),
        "coherence": compute_npmi_coherence(
            keyword_lists,
            (texts.occurrences_by_unit[keyword_scorer.unit] for texts in training_texts if texts),
        ),
    }


@torch.no_grad()
def build_shared_states(
    trial_spec: TrialSpec, token_cache: SharedTokenCache, trainer: Trainer
) -> HiddenStateCache:
    """Cache the frozen encoder's hidden states on disk for all trials, and return the cache.

    Blocks that would exceed `trial_spec.max_state_bytes` are not cached.
    """
    states_directory = trial_spec.states_directory
    classifier = trainer.classifier
    device = trainer.device
    assert states_directory is not None
    row_bytes = (
        torch.float32.itemsize * classifier.encoder.config.hidden_size * len(classifier.head.views)
    )
    max_batch_tokens = min(BATCH_TOKENS[device.type], trainer.batch_tokens)

    def read_block_documents(block_path: Path) -> list[TokenizedDocument]:
        texts = read_tokenized_block(block_path).texts
        return texts.tokens if texts else []

    def build_single_token_documents() -> list[TokenizedDocument]:
        """Return a document for each distinct token, as `signed_attention` requires."""
        token_ids = [
            pc.unique(pc.list_flatten(rows["ids"])) for rows in token_cache.rows_by_split.values()
        ]
        return trial_spec.job.load_tokenizer().build_single_token_documents(
            np.unique(np.concatenate(token_ids))
        )

    def encode_documents(read_documents: Callable[[], list[TokenizedDocument]], path: Path) -> None:
        """Write the documents' hidden states to `path`, unless they exceed the cache limit."""
        documents = read_documents()
        required_bytes = sum(count_state_rows(classifier, documents)) * row_bytes
        if (
            not required_bytes
            or count_bytes(states_directory.parent) + required_bytes > trial_spec.max_state_bytes
        ):
            return
        groups = group_by_length(list(map(len, documents)), max_batch_tokens, classifier.is_packed)
        states = [
            classifier.compute_hidden_states(
                classifier.collate([documents[index] for index in group], device)
            )
            for group in groups
        ]
        ordered_documents = [documents[index] for index in np.concatenate(groups)]
        with write_atomically(path) as temporary_path:
            write_hidden_states(
                temporary_path,
                ordered_documents,
                torch.cat(states).cpu(),
                count_state_rows(classifier, ordered_documents),
            )

    document_readers: list[Callable[[], list[TokenizedDocument]]] = [
        partial(read_block_documents, block_path) for block_path in token_cache.block_paths
    ]
    if trial_spec.job.settings.audit.method == "signed_attention":
        document_readers.append(build_single_token_documents)
    paths = build_shared_files(
        states_directory, ".safetensors", lambda: document_readers, encode_documents
    )
    return HiddenStateCache(paths, trainer.precision)


class TrialRunner:
    """Runs trials consecutively on one worker, and reuses loaded encoders and tokens."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._load_encoder_cached = lru_cache(2)(load_encoder)
        self._token_cache: SharedTokenCache | None = None
        self._reports: Generator[TrialReport, None, None] | None = None
        gc.freeze()  # exclude library objects from the garbage collection after each trial

    def __call__(self, new_spec_ref: TrialSpecRef | None) -> TrialReport:
        """Train until the next dev evaluation, and return its report.

        `new_spec_ref` replaces the current trial with a new one. None continues the current one.
        """
        if new_spec_ref:
            if self._reports:
                self._reports.close()
                gc.collect()  # DeepSpeed's engine holds its model in reference cycles
                torch.cuda.empty_cache()  # for trials that share the GPU
            self._reports = self._run_trial(new_spec_ref.load_spec())
        assert self._reports is not None
        return next(self._reports)

    def _run_trial(self, trial_spec: TrialSpec) -> Generator[TrialReport, None, None]:
        """Train one trial, yielding a report after each dev evaluation and then a final report."""
        job = trial_spec.job
        if self._token_cache is None or not self._token_cache.is_valid_for(trial_spec):
            self._token_cache = SharedTokenCache(trial_spec)
        token_cache, cached_states = self._token_cache, None
        state = broadcast_from_rank_zero(job.directory.load_state)

        def evaluate_best_weights(
            cached_states: HiddenStateCache | None, is_final: bool = False
        ) -> dict[str, float]:
            """Return the trial's metrics, on a copy of the loaded encoder if it is frozen."""
            is_frozen = job.settings.model.freeze_encoder
            encoder = copy.deepcopy(self._get_encoder(job)) if is_frozen else None
            return evaluate_trial(trial_spec, token_cache, encoder, cached_states, is_final)

        with convert_out_of_memory_error(job):
            trainer = Trainer(job, self._device, self._get_encoder(job))
            try:
                if trainer.frozen_encoder_cache and trial_spec.states_directory:
                    trainer.frozen_encoder_cache.disk_cache = cached_states = build_shared_states(
                        trial_spec, token_cache, trainer
                    )
                annotated_rows = AnnotationSelection.from_corpus(
                    trial_spec.train_corpus, job.settings
                ).filter_opinions(token_cache.rows_by_split["train"])
                train_rows = InMemoryRowStream(annotated_rows, job.settings.train)
                dev_rows = InMemoryRowStream(
                    AnnotationSelection.create_empty().filter_opinions(
                        token_cache.rows_by_split["dev"]
                    )
                )
                reported_rung_count = _count_reached_rungs(trial_spec, state)

                def needs_best_weights(state: TrainingState) -> bool:
                    """Return whether ASHA needs a metric of the stored best weights at `state`."""
                    is_new_rung = _count_reached_rungs(trial_spec, state) > reported_rung_count
                    return is_new_rung and trial_spec.pruning_metric not in TRAINING_LOOP_METRICS

                training_states = (
                    iter(())
                    if state.finished
                    else run_training_loop(trainer, train_rows, dev_rows, needs_best_weights)
                )
                for state in training_states:
                    if state.finished:
                        continue
                    report = _build_report(state)
                    if needs_best_weights(state):
                        report |= evaluate_best_weights(cached_states)
                    reached_rung_count = _count_reached_rungs(trial_spec, state)
                    if reached_rung_count > reported_rung_count:
                        reported_rung_count = reached_rung_count
                        report["rung"] = reached_rung_count - 1
                    yield report
            finally:
                trainer.close()
        del trainer
        gc.collect()
        yield (
            _build_report(state)
            | evaluate_best_weights(cached_states, is_final=True)
            | {"done": True}
        )

    def _get_encoder(self, job: TrainingJob) -> Any:
        """Return the job's pretrained encoder, from an in-memory cache if possible."""
        model_settings = job.settings.model
        dropout = None if model_settings.freeze_encoder else model_settings.encoder_dropout
        return self._load_encoder_cached(download_to_cache(job.directory.model), dropout)


def _build_report(state: TrainingState) -> TrialReport:
    """Return the step count, the training time and the metrics of the best dev evaluation."""
    best_evaluation = next(
        evaluation for evaluation in state.evaluations if evaluation["step"] == state.best_step
    )
    progress = {"steps": state.step, "training_seconds": state.seconds}
    return progress | {name: best_evaluation[name] for name in TRAINING_LOOP_METRICS}


def _count_reached_rungs(trial_spec: TrialSpec, state: TrainingState) -> int:
    """Return how many ASHA rungs the trial has reached.

    The initial `train.head_steps` do not count, because they reveal nothing about the encoder's
    hyperparameters.
    """
    settings = trial_spec.job.settings
    start_step = 0 if settings.model.freeze_encoder else settings.train.head_steps
    return bisect(
        trial_spec.rung_fractions,
        (state.step - start_step) / (trial_spec.job.total_steps - start_step) + 1e-9,
    )
