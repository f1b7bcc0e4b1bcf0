"""Prepare trials on the driver, and manage the disk cache of tokens and hidden states."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from raysuite.cluster.node_pool import run_on_every_node
from raysuite.cluster.resources import WorkerGroupSpec
from raysuite.config.schema import Settings
from raysuite.data.corpus import Corpus
from raysuite.inference.execution import estimate_token_count
from raysuite.models.encoders import fetch_encoder
from raysuite.models.heads import HEADS
from raysuite.scoring.interface import FaithfulnessConfig
from raysuite.storage.atomic import write_text
from raysuite.storage.cache import DiskCache, count_bytes
from raysuite.storage.filesystem import Location, is_local, try_remove_directory
from raysuite.storage.fingerprints import hash_files, hash_repr
from raysuite.sweeps.inputs import InputResolver
from raysuite.sweeps.plan import SweepPlan
from raysuite.sweeps.search import FAITHFULNESS_METRICS
from raysuite.sweeps.trainable import TrialSpec
from raysuite.sweeps.trial_store import SweepDirectory, TrialRecord
from raysuite.training.preparation import (
    create_training_job,
    fetch_pretrained_encoder,
    resolve_encoder_defaults,
    save_pretrained_encoder,
)

# Increment this when a class that the token cache pickles is changed, renamed or moved, or when
# the block boundaries change.
_TOKEN_CACHE_VERSION = 3
_MAX_IDLE_TOKEN_SETS = 8
_SIZE_SAFETY_FACTOR = 1.5  # sizes are estimated from characters


def build_shared_files[Item](
    directory: Path,
    suffix: str,
    get_items: Callable[[], Iterable[Item]],
    write_file: Callable[[Item, Path], None],
) -> list[Path]:
    """Create one file per item, cooperating with other workers, and return the paths in order.

    `write_file` must write atomically, and may skip an item. Each worker first writes the files
    that are not locked, then waits for the rest. A worker that dies releases its lock, and another
    worker writes that file.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for should_block in (False, True):
        paths = []
        for index, item in enumerate(get_items()):
            paths.append(path := directory / f"{index}{suffix}")
            if not path.exists():
                with (
                    suppress(Timeout),
                    FileLock(directory / f"{index}.lock", blocking=should_block),
                ):
                    if not path.exists():
                        write_file(item, path)
        if all(path.exists() for path in paths):
            break
    return [path for path in paths if path.exists()]


class FeatureCache:
    """Pins the tokens and hidden states of running trials, and evicts the others on every disk.

    `cache_gb` limits the hidden states, and None means half of the available disk space.
    """

    def __init__(
        self,
        sweep_directory: SweepDirectory,
        cache_gb: float | None,
        log_info: Callable[[str], None],
    ) -> None:
        self._sweep_directory, self._log_info = sweep_directory, log_info
        self._pinned_keys: dict[int, list[str]] = {}  # by trial number
        self._last_use: dict[str, int] = {}
        # The keys that were pinned when each eviction last ran, to skip redundant evictions.
        self._keys_at_last_eviction: dict[Any, set[str]] = {}
        available_bytes = min(self._run_on_every_disk(_measure_available_bytes))
        self.max_state_bytes = available_bytes / 2 if cache_gb is None else cache_gb * 1e9

    def pin_tokens(self, trial_number: int, cache_key: str) -> None:
        """Protect the tokens at `cache_key` for a trial, and evict the oldest idle entries."""
        self._pin_and_evict(trial_number, cache_key, _evict_tokens)

    def pin_states(self, trial_number: int, cache_key: str, state_bytes: float) -> None:
        """Protect the hidden states at `cache_key`, and evict idle ones to fit `state_bytes`."""
        if state_bytes > self.max_state_bytes and cache_key not in self._last_use:
            self._log_info(
                f"The cached hidden states need about {state_bytes / 1e9:.1f} GB, and "
                f"sweep.cache_gb is {self.max_state_bytes / 1e9:.1f}. "
                "Each trial recomputes the remainder."
            )
        reserved_bytes = _SIZE_SAFETY_FACTOR * state_bytes
        self._pin_and_evict(
            trial_number, cache_key, _evict_states, self.max_state_bytes, cache_key, reserved_bytes
        )

    def release_trial(self, trial_number: int) -> None:
        """Unpin the trial's cache entries, so that they can be evicted."""
        self._pinned_keys.pop(trial_number, None)

    def clear(self) -> None:
        """Delete the node-local cache directories."""
        self._run_on_every_disk(_delete_cache_directory)

    def _pin_and_evict(
        self, trial_number: int, cache_key: str, evict: Callable[..., None], *args: Any
    ) -> None:
        """Pin `cache_key`, and run `evict` on each disk unless it already ran with these pins."""
        self._pinned_keys.setdefault(trial_number, []).append(cache_key)
        self._last_use[cache_key] = trial_number
        pinned_keys = {key for keys in self._pinned_keys.values() for key in keys}
        if self._keys_at_last_eviction.get((evict, args)) != pinned_keys:
            self._keys_at_last_eviction[evict, args] = pinned_keys
            self._run_on_every_disk(evict, pinned_keys, self._last_use, *args)

    def _run_on_every_disk(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call `function(sweep_directory, *args)` here, or on every node if the output is a URI."""
        task = partial(function, self._sweep_directory, *args)
        return (
            [task()]
            if is_local(self._sweep_directory.root)
            else [*run_on_every_node(task).values()]
        )


def _measure_available_bytes(sweep_directory: SweepDirectory) -> int:
    """Return the cache disk's free bytes plus the bytes of the hidden states already cached."""
    sweep_directory.cache_directory.parent.mkdir(parents=True, exist_ok=True)
    if sweep_directory.cache_directory != sweep_directory.work_directory:
        # Restrict access: the directory is in the user's cache and contains corpus text.
        sweep_directory.cache_directory.mkdir(mode=0o700, exist_ok=True)
    free_bytes = shutil.disk_usage(sweep_directory.cache_directory.parent).free
    return free_bytes + count_bytes(sweep_directory.states_directory)


def _evict_tokens(
    sweep_directory: SweepDirectory, pinned_keys: set[str], last_use: dict[str, int]
) -> None:
    """Delete all idle token entries except the `_MAX_IDLE_TOKEN_SETS` most recently used."""
    cache = DiskCache(
        sweep_directory.tokens_directory, max_idle_count=_MAX_IDLE_TOKEN_SETS, suffix=""
    )
    cache.evict_entries(pinned_keys, last_use)


def _evict_states(
    sweep_directory: SweepDirectory,
    pinned_keys: set[str],
    last_use: dict[str, int],
    max_bytes: float,
    new_key: str,
    reserved_bytes: float,
) -> None:
    """Delete idle hidden states until `reserved_bytes` for `new_key` fit within `max_bytes`."""
    cache = DiskCache(sweep_directory.states_directory, max_bytes, suffix="")
    cache.evict_entries(pinned_keys, last_use, {new_key: reserved_bytes})


def _delete_cache_directory(sweep_directory: SweepDirectory) -> None:
    """Delete a node-local cache. A cache in the work directory is deleted with that directory."""
    if sweep_directory.cache_directory != sweep_directory.work_directory:
        try_remove_directory(sweep_directory.cache_directory)


class TrialSpecBuilder:
    """Builds each trial's `TrialSpec`, and manages the encoders and features that trials share."""

    def __init__(
        self,
        plan: SweepPlan,
        input_resolver: InputResolver,
        sweep_directory: SweepDirectory,
        workers: WorkerGroupSpec,
        log_info: Callable[[str], None],
    ) -> None:
        self._plan = plan
        self._input_resolver = input_resolver
        self._sweep_directory = sweep_directory
        self._workers, self._log_info = workers, log_info
        self._load_pretrained_cached = lru_cache(2)(_load_pretrained)
        self.feature_cache = FeatureCache(sweep_directory, plan.sweep.cache_gb, log_info)

    def prepare_trial(self, trial: TrialRecord) -> TrialSpec:
        """Build the trial's spec, and pin its tokens and hidden states in `feature_cache`."""
        trial_spec = self.build_spec(trial)
        self.feature_cache.pin_tokens(trial.number, trial_spec.tokens_key)
        if trial_spec.states_key:
            encoder, *_ = self._load_pretrained_cached(trial_spec.job.directory.model)
            token_count = estimate_token_count(trial_spec.corpora, trial_spec.job.settings.model)
            state_bytes = token_count * encoder.config.hidden_size * torch.float32.itemsize
            self.feature_cache.pin_states(trial.number, trial_spec.states_key, state_bytes)
        return trial_spec

    def build_spec(self, trial: TrialRecord) -> TrialSpec:
        """Resolve the trial's settings, data and cache keys, without pinning cache entries."""
        plan = self._plan
        settings, deepspeed_json, splits = self._input_resolver.resolve_point(
            trial.dataset, trial.values, trial.seed
        )
        train_corpus, dev_corpus = splits["train"], splits["dev"]
        test_corpus = splits["test"] if plan.sweep.test else None
        pretrained_directory = self._ensure_pretrained(settings, train_corpus)
        encoder, tokenizer, tokenizer_digest = self._load_pretrained_cached(pretrained_directory)
        settings = resolve_encoder_defaults(
            settings,
            train_corpus,
            encoder,
            tokenizer,
            self._sweep_directory.should_count_unread_text,
        )
        run_directory = self._sweep_directory.get_run_directory(trial.number, pretrained_directory)
        tokens_key = self._compute_tokens_key(
            settings, tokenizer_digest, train_corpus, dev_corpus, test_corpus
        )
        is_frozen = settings.model.freeze_encoder
        requested_faithfulness_metrics = {plan.sweep.objective, plan.sweep.constraint} & set(
            FAITHFULNESS_METRICS
        )
        return TrialSpec(
            job=create_training_job(settings, deepspeed_json, train_corpus, run_directory),
            workers=self._workers,
            train_corpus=train_corpus,
            dev_corpus=dev_corpus,
            test_corpus=test_corpus,
            sweep_directory=self._sweep_directory,
            tokens_key=tokens_key,
            states_key=self._compute_states_key(settings, pretrained_directory, tokens_key)
            if is_frozen
            else None,
            max_state_bytes=self.feature_cache.max_state_bytes,
            should_measure_faithfulness=bool(
                requested_faithfulness_metrics
                or FaithfulnessConfig.from_corpus(dev_corpus, settings.audit).retained_word_counts
            ),
            rung_fractions=plan.rung_fractions if trial.seed == plan.seeds[0] else [],
            pruning_metric=plan.pruning_metric,
        )

    def _ensure_pretrained(self, settings: Settings, train_corpus: Corpus) -> Location:
        """Save the pretrained encoder in the work directory if needed, and return its directory."""
        model_settings = settings.model
        # An LSTM is randomly initialized, so each seed needs its own copy.
        seed = settings.train.seed if model_settings.encoder == "lstm" else None
        pretrained_directory = (
            self._sweep_directory.work_directory
            / "encoders"
            / hash_repr((model_settings.encoder, model_settings.vectors, seed))
        )
        completion_marker = pretrained_directory.with_name(f"{pretrained_directory.name}.whole")
        if not completion_marker.exists():
            save_pretrained_encoder(
                *fetch_pretrained_encoder(settings, train_corpus, self._log_info),
                pretrained_directory,
            )
            write_text(completion_marker, "")
        return pretrained_directory

    def _compute_tokens_key(
        self, settings: Settings, tokenizer_digest: str, *corpora: Corpus | None
    ) -> str:
        """Return a cache key that hashes every input that affects the tokenized blocks."""
        model_settings = settings.model
        sequence_options = (
            model_settings.max_length,
            model_settings.windows,
            model_settings.reads_aspects,
        )
        relations = model_settings.reads_parses and model_settings.relations
        data_identity = settings.data, *(corpus.stats.fingerprint for corpus in corpora if corpus)
        block_options = settings.score.block_rows, self._workers.use_gpu
        key_parts = tokenizer_digest, sequence_options, relations, data_identity, block_options
        return hash_repr((_TOKEN_CACHE_VERSION, *key_parts))

    def _compute_states_key(
        self, settings: Settings, pretrained_directory: Location, tokens_key: str
    ) -> str:
        """Return a cache key that hashes every input that affects a frozen encoder's states."""
        head_class: Any = HEADS[settings.model.head or ""]
        encoding_options = (
            head_class.views,
            head_class.use_first_token_only,
            settings.deepspeed.precision,
        )
        return hash_repr((pretrained_directory.name, tokens_key, encoding_options))


def _load_pretrained(pretrained_directory: Location) -> tuple[Any, Any, str]:
    """Return the encoder, its tokenizer, and a digest that is equal for identical tokenizers."""
    encoder, tokenizer = fetch_encoder(str(pretrained_directory))
    return encoder, tokenizer, hash_files([pretrained_directory / "tokenizer.json"])
