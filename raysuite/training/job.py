"""The training job that the driver sends to workers, its state, and the files that record it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from raysuite.config.loader import to_yaml
from raysuite.config.resolved import ResolvedSettings
from raysuite.data.corpus import Corpus
from raysuite.data.tokenization import WordTokenizer, estimate_token_count
from raysuite.errors import JobError, UserError
from raysuite.explanations.substitutes import SubstitutionGroup
from raysuite.models.external_model import open_any_model
from raysuite.models.saved_model import SavedModel, load_saved_tokenizer
from raysuite.storage.atomic import read_json, write_json, write_text
from raysuite.storage.filesystem import Location
from raysuite.storage.output_directory import CHECKPOINTS_DIRECTORY
from raysuite.training.config_resolution import count_steps_per_epoch

CHECKPOINT_FORMAT_VERSION = 1
OUTPUT_NOT_SHARED_MESSAGE = "A worker cannot see --out. Choose a shared directory or a URI."
_OPINION_SHARE_KEY = "train_opinion_share"
# Checkpoint selection accepts this much lower a macro-F1 in return for a higher `opinion_share`.
MACRO_F1_TOLERANCE = 0.01
_MIN_ANNOTATED_ROW_COUNT = 30  # the mean `opinion_share` of fewer rows is mostly noise
# From its initial 2**10, the loss scale halves with each skipped step.
_LOSS_SCALE_SEARCH_STEPS = 10
_MAX_SKIPPED_FRACTION = 0.05
_MAX_REDRAWN_CORPUS_CHARACTERS = 4_000_000


@dataclass
class TrainingState:
    """The progress of a run. Its field names are the keys of each checkpoint's `state.json`."""

    step: int = 0
    finished: bool = False
    workers: int = 0
    precision: str = ""
    kernels: dict[str, Any] = field(default_factory=dict)  # as `Kernels.describe` returns them
    skipped_steps: int = 0  # updates that DeepSpeed dropped because a gradient overflowed
    best_step: int = 0
    annotated_rows: int = 0  # rows whose opinion words IEGA has supervised
    tokens: int = 0
    seconds: float = 0.0  # spent on training steps
    losses: list[dict[str, float]] = field(default_factory=list)
    evaluations: list[dict[str, float]] = field(default_factory=list)
    # These are the sums from `LossCurve.export_unlogged_sums`.
    unlogged: list[float] = field(default_factory=list)

    def record_skipped_step(self) -> None:
        """Count the current step as skipped. Raise `JobError` if too many steps have overflowed."""
        self.skipped_steps += 1
        if self.skipped_steps > _LOSS_SCALE_SEARCH_STEPS + _MAX_SKIPPED_FRACTION * self.step:
            raise JobError(
                f"DeepSpeed skipped {self.skipped_steps} of {self.step} steps because their "
                f"gradients overflowed in {self.precision}. Set deepspeed.precision=float32, or "
                "lower train.lr."
            )

    def record_evaluation(self, evaluation: dict[str, float]) -> None:
        """Append a dev evaluation and update `best_step`.

        Among evaluations within `MACRO_F1_TOLERANCE` of the highest macro-F1, `opinion_share` on
        the training rows counts too: macro-F1 plateaus first, and dev may have no opinion words.
        """
        self.evaluations.append(
            {"step": self.step, **evaluation, **self._compute_recent_opinion_share()}
        )
        # The weights of the other evaluations have been deleted.
        candidates = [
            entry for entry in self.evaluations if entry["step"] in (self.best_step, self.step)
        ]
        min_macro_f1 = max(entry["macro_f1"] for entry in self.evaluations) - MACRO_F1_TOLERANCE
        earliest_share = next(
            (
                entry[_OPINION_SHARE_KEY]
                for entry in self.evaluations
                if _OPINION_SHARE_KEY in entry
            ),
            0.0,
        )
        best_evaluation = max(
            candidates,
            key=lambda entry: (
                min(entry["macro_f1"], min_macro_f1),  # equal for all within the tolerance
                entry["macro_f1"] + entry.get(_OPINION_SHARE_KEY, earliest_share),
                -entry["loss"],
            ),
        )
        self.best_step = int(best_evaluation["step"])

    def _compute_recent_opinion_share(self) -> dict[str, float]:
        """Return `{"train_opinion_share": mean}` over the loss points since the last evaluation.

        Earlier points are included until `_MIN_ANNOTATED_ROW_COUNT` rows are covered. The result is
        empty if the whole history has fewer annotated rows.
        """
        last_evaluation_step = self.evaluations[-1]["step"] if self.evaluations else 0
        row_count, opinion_shares = 0.0, []
        for entry in reversed(self.losses):
            if "opinion_share" in entry and (
                entry["step"] > last_evaluation_step or row_count < _MIN_ANNOTATED_ROW_COUNT
            ):
                row_count += entry["annotated_rows"]
                opinion_shares.append(entry["opinion_share"])
        return (
            {_OPINION_SHARE_KEY: fmean(opinion_shares)}
            if row_count >= _MIN_ANNOTATED_ROW_COUNT
            else {}
        )

    @property
    def evaluations_since_best(self) -> int:
        return sum(evaluation["step"] > self.best_step for evaluation in self.evaluations)


@dataclass(frozen=True)
class RunDirectory:
    """The paths in the staging directory of an unfinished run."""

    root: Location
    # A sweep stores the model and the TensorBoard events outside of `root`.
    model_override: Location | None = None
    events_override: Location | None = None

    @property
    def model(self) -> Location:
        """The directory of the tokenizer and the pretrained, or finally the best, weights."""
        return self.model_override or self.root / "model"

    @property
    def events(self) -> Location:
        """The directory of the TensorBoard event files."""
        return self.events_override or self.root / "tensorboard"

    @property
    def checkpoints(self) -> Location:
        """Return the directory of the run's checkpoints."""
        return self.root / CHECKPOINTS_DIRECTORY

    @property
    def progress_path(self) -> Location:
        return self.checkpoints / "progress.json"

    def get_checkpoint_path(self, step: int) -> Location:
        return self.checkpoints / f"step-{step}.safetensors"

    def get_best_weights_path(self, step: int) -> Location:
        return self.checkpoints / f"best-{step}"

    def load_state(self) -> TrainingState:
        """Return the last committed training state, or the initial state if there is none."""
        path = self.checkpoints / "state.json"
        if not path.exists():
            return TrainingState()
        stored_fields = read_json(path)
        if stored_fields.pop("format_version", None) != CHECKPOINT_FORMAT_VERSION:
            raise UserError(
                f"Another version of raysuite wrote the checkpoints in {self.root}. Finish the run "
                "with that version, or delete the directory."
            )
        return TrainingState(**stored_fields)

    def commit_state(self, state: TrainingState) -> None:
        """Write `state.json`. A checkpoint is valid only after this file refers to its step."""
        write_json(
            self.checkpoints / "state.json",
            {"format_version": CHECKPOINT_FORMAT_VERSION} | asdict(state),
        )


@dataclass(frozen=True)
class TrainingJob:
    """The resolved settings, training data statistics and paths that each worker needs."""

    settings: ResolvedSettings
    deepspeed_json: dict[str, Any]
    labels: list[str]
    row_count: int
    character_count: int
    directory: RunDirectory
    repaired_words: Sequence[str] = ()
    substitution_groups: Sequence[SubstitutionGroup] = ()  # only for `repair.method=substitution`
    annotated_row_count: int = 0  # training rows with opinion words, before `iega.fraction`
    is_external_model: bool = False  # whether it repairs a Hugging Face sequence classifier

    @property
    def is_fully_annotated(self) -> bool:
        """Whether IEGA supervises all training rows, so one forward pass serves both losses."""
        uses_all = self.settings.iega.fraction == 1 and self.settings.repair.method != "penalty"
        return uses_all and self.annotated_row_count == self.row_count

    @property
    def repairs_each_epoch(self) -> bool:
        """Whether the workers tokenize raw texts, and draw new substitutes in every epoch.

        In a small corpus, a single draw correlates with the labels by chance, and the model learns
        that. IEGA's annotations and a frozen encoder's states need tokens that do not change.
        """
        settings = self.settings
        return (
            bool(self.substitution_groups)
            and self.character_count <= _MAX_REDRAWN_CORPUS_CHARACTERS
            and not (settings.iega.fraction or settings.model.freeze_encoder)
        )

    @property
    def steps_per_epoch(self) -> int:
        return count_steps_per_epoch(self.row_count, self.settings.train.batch_size)

    @property
    def total_steps(self) -> int:
        return self.settings.train.epochs * self.steps_per_epoch

    @property
    def encoder_token_count(self) -> float:
        """The estimated encoder work of the run, in tokens. A backward pass counts twice."""
        cost_factor = 1 if self.settings.model.freeze_encoder else 3
        tokens_per_epoch = estimate_token_count(
            self.character_count, self.row_count, self.settings.model
        )
        return tokens_per_epoch * cost_factor * self.total_steps / self.steps_per_epoch

    def write_config(self) -> None:
        """Write the resolved settings to the run's `config.yaml`."""
        write_text(self.directory.root / "config.yaml", to_yaml(self.settings))

    def require_shared_directory(self) -> None:
        """Raise `UserError` if this worker cannot access the run directory.

        The worker's node may have joined the cluster after the driver's own check.
        """
        if not self.directory.model.exists():
            raise UserError(OUTPUT_NOT_SHARED_MESSAGE)

    def load_tokenizer(self) -> WordTokenizer:
        return load_saved_tokenizer(
            self.directory.model,
            self.settings.model,
            self.settings.data.parser,
            self.is_external_model,
        )


def build_saved_model(
    job: TrainingJob, train_corpus: Corpus, model_directory: Location
) -> SavedModel:
    """Return the `SavedModel` of a trained job. It can score, but lacks training statistics."""
    if job.is_external_model:
        external_model = open_any_model(model_directory)
        return replace(external_model, labels=job.labels, settings=job.settings.model)
    detected_columns = train_corpus.columns
    columns: dict[str, str] = {
        role: detected_columns[role]
        for role in ("text", "label", "aspect", "opinions")
        if role in detected_columns
    }
    return SavedModel(model_directory, job.labels, job.settings.model, job.settings.audit, columns)
