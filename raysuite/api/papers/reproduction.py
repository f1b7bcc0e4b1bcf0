"""The state of a paper reproduction and its nested commands, and its tables of mean scores."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa

from raysuite.api.model_inputs import list_corpus_files
from raysuite.api.sessions import session
from raysuite.api.sweeps import sweep
from raysuite.config.command_settings import SPLIT_KEYS
from raysuite.config.loader import (
    COMMANDS_BY_SECTION,
    Overrides,
    PathLike,
    flatten_overrides,
    load_settings,
    read_config,
    split_section,
)
from raysuite.data.corpus import Corpus, filter_usable_rows
from raysuite.data.readers.columns import AspectMode
from raysuite.data.readers.discovery import derive_corpus_names, find_split_files
from raysuite.data.splits import open_splits
from raysuite.errors import JobError, UserError
from raysuite.progress import Progress
from raysuite.storage.atomic import read_json, write_atomically
from raysuite.storage.cache import ensure_tables_directory
from raysuite.storage.filesystem import Location, list_children
from raysuite.storage.fingerprints import hash_repr
from raysuite.storage.output_directory import WORK_DIRECTORY, read_manifest
from raysuite.storage.resume import ResumeManifest, create_resume_error, open_with_stored_defaults
from raysuite.storage.staging import clear_staging_directory
from raysuite.storage.tables import read_parquet_table, write_tables
from raysuite.sweeps.inputs import affects_trial_results

_MANIFEST_PATH = f"{WORK_DIRECTORY}/request.json"
_SWEPT_KEYS = {"model.head", "model.concepts", "model.concept_dropout", "iega.fraction"}
_SMALL_SCALE_ROW_COUNTS = {"train": 2000, "dev": 500, "test": 1000}

Row = dict[str, Any]


@dataclass
class PaperReproduction:
    """The inputs of one `reproduce` call, with methods that run each nested command only once."""

    paper: str
    is_small_scale: bool
    config: Overrides  # the paper's bundled sweep config
    dataset_directories: dict[str, str]  # by dataset name
    splits: dict[str, dict[str, Corpus]]
    settings: dict[str, Any]  # the user's overrides, applied to every training
    sections: dict[str, dict[str, Any]]  # the user's command-specific overrides, by section
    is_quiet: bool
    notes: list[str] = field(default_factory=list)  # differences from the paper
    legacy_defaults: dict[str, Any] = field(default_factory=dict)  # included in `settings`

    @classmethod
    def open(
        cls,
        paper: str,
        directories: Sequence[PathLike],
        overrides: Overrides | None,
        twin: bool,
        quiet: bool,
        staging_directory: Location,
    ) -> "PaperReproduction":
        """Validate `overrides`, open the datasets and load the paper's bundled sweep config.

        The datasets are split as they were for the interrupted work in `staging_directory`.
        """
        directories = [directories] if isinstance(directories, str | os.PathLike) else directories
        sections = {}
        for name in COMMANDS_BY_SECTION:
            sections[name], overrides = split_section(overrides, name)
        if not directories or (settings := flatten_overrides(overrides or {})).keys() & SPLIT_KEYS:
            raise UserError("Name each dataset as a directory with files such as train.csv.")
        space_keys = [f"sweep.{key}" for key in sections["sweep"] if key.startswith("space")]
        for key in [*settings.keys() & _SWEPT_KEYS, *space_keys]:
            raise UserError(f"The paper's tables decide {key}. Leave it out.")
        config_name = "aan-grid" if paper == "aan" else "iega-fractions" + "-small" * twin
        directories_by_name = dict(
            zip(derive_corpus_names(directories), map(str, directories), strict=True)
        )
        bundled_config = read_config(f"configs/sweeps/{config_name}.yaml")

        def open_inputs(defaults: dict[str, Any]) -> "PaperReproduction":
            splits = _open_datasets(paper, directories_by_name, defaults | settings)
            return cls(
                paper,
                twin,
                bundled_config,
                directories_by_name,
                splits,
                defaults | settings,
                sections,
                quiet,
                legacy_defaults={key: defaults[key] for key in defaults.keys() - settings.keys()},
            )

        stored = ResumeManifest.read(staging_directory / _MANIFEST_PATH)
        return open_with_stored_defaults(
            stored, open_inputs, cls._build_resume_manifest, can_restart=True
        )

    def list_data_files(self) -> list[Location]:
        return list_corpus_files(
            corpus for splits in self.splits.values() for corpus in splits.values()
        )

    def get_inference_settings(self) -> dict[str, Any]:
        """Return the user's `cluster` and `data` settings, which also apply to a trained model."""
        return {
            key: value
            for key, value in self.settings.items()
            if key.startswith(("cluster.", "data."))
        }

    @contextmanager
    def use_staging_directory(self, staging_directory: Location, overwrite: bool) -> Iterator[None]:
        """Run nested commands in `staging_directory`, in one Ray session, within the context.

        If the stored manifest differs, the directory is cleared. Discarding finished results in
        that way requires `overwrite`.
        """
        manifest_path = staging_directory / _MANIFEST_PATH
        manifest, stored = self._build_resume_manifest(), ResumeManifest.read(manifest_path)
        if not stored:
            manifest.write(manifest_path)
        elif change := manifest.find_change(stored):
            if any(map(_is_finished, list_children(staging_directory))) and not overwrite:
                raise create_resume_error(staging_directory, change)
            clear_staging_directory(staging_directory)
            manifest.write(manifest_path)
        self._staging_directory, self._should_overwrite = staging_directory, overwrite
        with session(self.settings):
            yield

    def run_if_missing(self, name: str, command: Callable[..., Any], *arguments: Any) -> Location:
        """Run `command` into the subdirectory `name` unless it is finished; return its path."""
        if not _is_finished(output_directory := self._staging_directory / name):
            with Progress(self.is_quiet) as progress:
                progress.log_info(f"Running {name}")
            command(
                *arguments,
                out=output_directory,
                overwrite=self._should_overwrite,
                quiet=self.is_quiet,
            )
        return output_directory

    def run_sweep(self, name: str, config: Overrides, **sweep_defaults: Any) -> list[Row]:
        """Run a sweep on all datasets, and return its finished trials with their test metrics.

        The reasons for unfinished trials are appended to `notes`.
        """
        sweep_section = (
            sweep_defaults
            | self.sections["sweep"]
            | {"datasets": [*self.dataset_directories.values()], "test": True}
        )
        output_directory = self.run_if_missing(
            name, sweep, config, self.settings | {"sweep": sweep_section}
        )
        trials = read_parquet_table(output_directory / "trials.parquet").to_pylist()
        failure_reasons = [
            trial["error"] or trial["status"] for trial in trials if trial["status"] != "finished"
        ]
        failure_reasons += ["out of budget"] * bool(
            read_json(output_directory / "summary.json")["unrun_points"]
        )
        for reason in dict.fromkeys(failure_reasons):
            self.notes.append(f"Results are missing, or have fewer seeds, in {name}: {reason}")
        return [trial for trial in trials if trial["status"] == "finished"]

    def train_best_models(self, name: str, config: Overrides) -> dict[str, Location]:
        """Run a sweep, and return the directory of the best run by dataset name."""
        self.run_sweep(name, config)
        choices = read_json(self._staging_directory / name / "summary.json")["choices"]
        if len(choices) < len(self.dataset_directories):
            raise JobError(self.notes[-1])
        return {
            choice["dataset"]: self._staging_directory / name / choice["folder"]
            for choice in choices
        }

    def use_samples(self) -> None:
        """Replace each dataset with a small sample of its splits.

        The samples are written to the user's cache, so that the paths in the runs' configs stay
        valid.
        """
        sample_directory = ensure_tables_directory() / hash_repr(
            [self._list_fingerprints(name) for name in self.dataset_directories]
        )
        for name, splits in self.splits.items():
            self.dataset_directories[name] = str(sample_directory / name)
            for split, corpus in splits.items():
                with write_atomically(
                    sample_directory / name / f"{split}.parquet"
                ) as temporary_path:
                    write_tables(
                        [_sample_rows(corpus, _SMALL_SCALE_ROW_COUNTS[split])], temporary_path
                    )
        self.settings = {
            key: value for key, value in self.settings.items() if not key.startswith("data.")
        }
        sizes = ", ".join(
            f"{row_count:,} {split}" for split, row_count in _SMALL_SCALE_ROW_COUNTS.items()
        )
        self.notes.append(f"Each dataset is cut to at most {sizes} rows.")

    def _build_resume_manifest(self) -> ResumeManifest:
        """Return the values that must be unchanged for an interrupted reproduction to resume."""
        overrides = self.settings | {
            f"sweep.{key}": value for key, value in self.sections["sweep"].items()
        }
        relevant_overrides = [
            (key, value)
            for key, value in overrides.items()
            if affects_trial_results(key) and key not in self.legacy_defaults
        ]
        config = copy.deepcopy(self.config)
        if self.legacy_defaults:  # the bundled configs of that version had no `model.windows`
            config.get("model", {}).pop("windows", None)
        fingerprints = [(name, self._list_fingerprints(name)) for name in self.dataset_directories]
        # Overrides are not validated and may not be JSON values, so they are compared as text.
        inputs = {
            "paper": [self.paper, self.is_small_scale],
            "override_list": repr(sorted(relevant_overrides)),
            "config": repr(config),
            "data": repr(fingerprints),
        }
        return ResumeManifest({}, inputs)

    def _list_fingerprints(self, name: str) -> list[int]:
        """Return the content fingerprint of each split of the dataset `name`."""
        return [corpus.stats.fingerprint for corpus in self.splits[name].values()]


def _open_datasets(
    paper: str, directories: dict[str, str], settings: dict[str, Any]
) -> dict[str, dict[str, Corpus]]:
    """Open the splits in each directory, and return them by dataset name and split name."""
    aspect_use: AspectMode = "required" if paper == "iega" else "ignored"
    return {
        name: open_splits(
            load_settings(settings, find_split_files(directory)).data, True, aspect_use
        )
        for name, directory in directories.items()
    }


def _is_finished(directory: Location) -> bool:
    """Return whether `directory` contains the complete output of a command."""
    is_result = directory.is_dir() and directory.suffix != ".partial"
    return bool(
        is_result and (manifest := read_manifest(directory)) and not manifest.get("unfinished")
    )


def _sample_rows(corpus: Corpus, max_rows: int) -> pa.Table:
    """Return the text and label of at most `max_rows` usable rows, sampled with a fixed seed."""
    row_mask = np.random.default_rng(0).permutation(corpus.stats.row_count) < max_rows
    sampled_tables, offset = [], 0
    for examples in corpus.iter_examples():
        valid_rows = filter_usable_rows(examples).select(["text", "label"])
        sampled_tables.append(
            valid_rows.filter(row_mask[offset : (offset := offset + len(valid_rows))])
        )
    return pa.concat_tables(sampled_tables)


def compute_mean_test_metric(trials: Iterable[Row], metric: str, **filters: Any) -> float | None:
    """Return the mean test `metric` of the trials whose columns equal `filters`, or None."""
    matching_trials = (
        trial for trial in trials if all(trial[key] == value for key, value in filters.items())
    )
    scores = [score for trial in matching_trials if (score := trial[f"test_{metric}"]) is not None]
    return fmean(scores) if scores else None


def build_score_table(
    title: str,
    trials_by_model: Mapping[str, list[Row]],
    datasets: Iterable[str],
    metric_titles: Mapping[str, str],
) -> Row:
    """Return a table of mean test metrics: a row per model, a column per dataset and metric."""
    column_keys = [(dataset, metric) for dataset in datasets for metric in metric_titles]
    return {
        "title": title,
        "columns": [
            "Model",
            *(f"{dataset} {metric_titles[metric]}".strip() for dataset, metric in column_keys),
        ],
        "rows": [
            [
                model,
                *(
                    compute_mean_test_metric(trials, metric, dataset=dataset)
                    for dataset, metric in column_keys
                ),
            ]
            for model, trials in trials_by_model.items()
            if trials
        ],
    }
