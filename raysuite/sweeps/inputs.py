"""Resolve and validate each point's settings and data, and decide whether a sweep can resume."""

import uuid
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from raysuite.config.command_settings import SweepSettings, validate_setting_value
from raysuite.config.loader import apply_deepspeed_json
from raysuite.config.schema import Settings, select_keys
from raysuite.config.traits import Trait
from raysuite.data.corpus import Corpus
from raysuite.data.splits import open_splits
from raysuite.data.workspace import Workspace
from raysuite.errors import UserError
from raysuite.storage.atomic import remove_temporary_files
from raysuite.storage.filesystem import Location, remove_path
from raysuite.storage.resume import ResumeManifest, create_resume_error, open_with_stored_defaults
from raysuite.storage.staging import clear_staging_directory
from raysuite.sweeps.plan import PointValues, SweepPlan
from raysuite.sweeps.search import find_missing_requirement
from raysuite.sweeps.trial_store import SweepDirectory, TrialStore
from raysuite.training.config_resolution import get_aspect_use, resolve_data_defaults
from raysuite.training.job import CHECKPOINT_FORMAT_VERSION
from raysuite.training.request import require_encoder, resolve_absolute_paths

_VALIDATION_SAMPLE_COUNT = 50
_CHANGEABLE_SWEEP_KEYS = SweepSettings.select_fields(Trait.RESOURCES)


class ResolvedInputs(NamedTuple):
    """One trial's settings with data-dependent defaults, its DeepSpeed JSON and its data splits."""

    settings: Settings
    deepspeed_json: dict[str, Any]
    splits: dict[str, Corpus]


class InputResolver:
    """Validates points as `train` does, with caching and without importing torch."""

    def __init__(self, plan: SweepPlan, workspace: Workspace | None = None) -> None:
        self.plan, self._workspace = plan, workspace
        self._cache: dict[Any, Any] = {}  # opened splits and encoder checks, or their errors
        self.validated_settings: list[Settings] = []  # of points that `validate_points` accepted

    def resolve_point(self, dataset: str, values: PointValues, seed: int) -> ResolvedInputs:
        """Build and validate the settings for `values` and `seed`, and open the splits of
        `dataset`.
        """
        settings, deepspeed_json = apply_deepspeed_json(
            self.plan.build_settings(dataset, values, seed)
        )
        data_settings, aspect_mode = settings.data, get_aspect_use(settings.model)
        should_open_test = bool(self.plan.sweep.test)
        splits = self._get_or_compute(
            (repr(data_settings), aspect_mode),
            lambda: open_splits(
                data_settings, should_open_test, aspect_mode, None, self._workspace
            ),
        )
        settings = resolve_absolute_paths(resolve_data_defaults(settings, splits))
        if not settings.model.vectors:
            self._get_or_compute(
                settings.model.encoder, lambda: require_encoder(settings.model.encoder)
            )
        return ResolvedInputs(settings, deepspeed_json, splits)

    def validate_points(self, log_info: Callable[[str], None]) -> list[ResolvedInputs]:
        """Return the inputs of the valid points, out of the whole grid or a random sample.

        Raise `UserError` unless each dataset has a valid point that can report the objective, and
        one that can report the constraint.
        """
        plan, validated_inputs = self.plan, []
        if plan.search_algorithm == "grid":
            points = list(plan.iter_grid_points())
        else:
            from raysuite.sweeps.sampling import sample_points

            points = sample_points(plan, _VALIDATION_SAMPLE_COUNT)
        for dataset in plan.datasets:
            valid_inputs, error_counts = [], Counter[str]()
            for values in points:
                try:
                    valid_inputs.append(self.resolve_point(dataset, values, plan.seeds[0]))
                except UserError as error:
                    error_counts[str(error)] += 1
            if not valid_inputs:
                raise UserError(next(iter(error_counts)))
            for message in list(error_counts)[:3]:
                log_info(f"Some points will be recorded as failed: {message}")
            for role in ("objective", "constraint"):
                metric = getattr(plan.sweep, role)
                missing_requirements = [
                    find_missing_requirement(metric, resolved.settings, resolved.splits["dev"])
                    for resolved in valid_inputs
                ]
                if all(missing_requirements):
                    raise UserError(
                        f"sweep.{role}={metric} needs {missing_requirements[0]}. "
                        f"Choose another sweep.{role}."
                    )
            validated_inputs += valid_inputs
        self.validated_settings = [point.settings for point in validated_inputs]
        return validated_inputs

    def _get_or_compute(self, key: Any, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, cached under `key`. A `UserError` is cached too, and raised again."""
        if key not in self._cache:
            try:
                self._cache[key] = compute()
            except UserError as error:
                self._cache[key] = error
        if isinstance(cached := self._cache[key], UserError):
            raise UserError(*cached.args)
        return cached


def resume_or_start_sweep(
    staging_directory: Location,
    plan: SweepPlan,
    validated_inputs: list[ResolvedInputs],
    overwrite: bool,
) -> SweepDirectory:
    """Resume the sweep in `staging_directory` if its manifest matches, or else start a new one.

    Raise `UserError` if that would discard results and `overwrite` is false.
    """
    manifest = _build_resume_manifest(plan, validated_inputs)
    sweep_directory = SweepDirectory(staging_directory)
    if stored := ResumeManifest.read(sweep_directory.request_path):
        if not (change := manifest.find_change(stored)):
            remove_path(sweep_directory.scratch_directory)
            remove_temporary_files(staging_directory)
            return SweepDirectory(
                staging_directory,
                stored.state["nonce"],
                should_count_unread_text=stored.format_version == 1,
            )
        if _has_results(sweep_directory) and not overwrite:
            raise create_resume_error(staging_directory, change, "an interrupted sweep")
    clear_staging_directory(staging_directory)
    nonce = uuid.uuid4().hex
    replace(manifest, state={"nonce": nonce}).write(sweep_directory.request_path)
    return SweepDirectory(staging_directory, nonce)


def open_sweep_inputs(
    plan: SweepPlan,
    staging_directory: Location,
    overwrite: bool,
    log_info: Callable[[str], None],
    workspace: Workspace | None = None,
) -> tuple[InputResolver, list[ResolvedInputs]]:
    """Return the resolver of `plan`, and the validated inputs of its points.

    If the sweep resumes one from an earlier version, `resolver.plan` has that version's defaults.
    """

    def open_inputs(defaults: dict[str, Any]) -> tuple[InputResolver, list[ResolvedInputs]]:
        base_overrides = defaults | plan.base_overrides
        resolver = InputResolver(replace(plan, base_overrides=base_overrides), workspace)
        return resolver, resolver.validate_points(log_info)

    sweep_directory = SweepDirectory(staging_directory)
    return open_with_stored_defaults(
        ResumeManifest.read(sweep_directory.request_path),
        open_inputs,
        lambda inputs: _build_resume_manifest(inputs[0].plan, inputs[1]),
        can_restart=overwrite or not _has_results(sweep_directory),
    )


def _has_results(sweep_directory: SweepDirectory) -> bool:
    """Return whether any trial has reported a step, or the summary has been written."""
    return (
        any(trial.steps for trial in TrialStore(sweep_directory.trial_store_directory).trials)
        or sweep_directory.summary_path.exists()
    )


def affects_trial_results(key: str) -> bool:
    """Return whether a change to the setting `key` prevents a sweep from resuming."""
    section, _, name = key.partition(".")
    if section == "sweep":
        return name not in _CHANGEABLE_SWEEP_KEYS
    # Unlike a single run, a sweep compares scores across trials.
    return key in select_keys(Trait.WEIGHTS | Trait.SCORES)


def _build_resume_manifest(
    plan: SweepPlan, validated_inputs: list[ResolvedInputs]
) -> ResumeManifest:
    """Return the settings and data fingerprints that must be unchanged for a sweep to resume."""
    sweep_section = plan.sweep.model_dump(exclude={"space", "datasets", *_CHANGEABLE_SWEEP_KEYS})
    settings = Settings().to_flat_dict() | {
        key: validate_setting_value(key, value) for key, value in plan.base_overrides.items()
    }
    split_names = ["train", "dev", *(["test"] if plan.sweep.test else [])]
    corpus_stats = [
        resolved.splits[name].stats for resolved in validated_inputs for name in split_names
    ]
    inputs = {
        "checkpoint_format": CHECKPOINT_FORMAT_VERSION,
        # Stored manifests spell a `SearchRange` as `Range(...)`.
        "search_space": repr(plan.space).replace("SearchRange(", "Range("),
        "seed_list": plan.seeds,
        "dataset_list": list(plan.datasets),
        "deepspeed_config": sorted({repr(point.deepspeed_json) for point in validated_inputs}),
        "data": sorted({stats.fingerprint for stats in corpus_stats}),
    }
    sweep_settings = {f"sweep.{name}": value for name, value in sweep_section.items()}
    trial_settings = {key: value for key, value in settings.items() if affects_trial_results(key)}
    return ResumeManifest(sweep_settings | trial_settings, inputs)
