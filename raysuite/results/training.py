"""The results of `train`, `run`, `demo` and `sweep`."""

from typing import Any, Literal, NotRequired, TypedDict

from raysuite.results.scoring import (
    AssessedResult,
    CorpusMetrics,
    KernelRecord,
    PrimaryMetrics,
    RandomBaselineCheck,
)


class LossPoint(TypedDict):
    """The mean training losses since the previous point."""

    step: int  #: The optimizer step.
    loss: float  #: The classification loss.
    diversity: float  #: The concept diversity penalty.
    opinion_share: NotRequired[float]  #: With IEGA: the fraction of saliency on opinion words.
    annotated_rows: NotRequired[float]  #: With IEGA: the number of supervised rows.


class DevEvaluation(TypedDict):
    """One evaluation on the dev split during training."""

    step: int  #: The optimizer step.
    rows: int  #: The number of dev rows.
    loss: float  #: The mean classification loss.
    accuracy: float  #: The accuracy.
    macro_f1: float  #: The macro-F1.
    train_opinion_share: NotRequired[float]  #: With IEGA: the recent mean `opinion_share`.


class TrainingRecord(TypedDict):
    """The progress, speed and learning curves of a training."""

    steps: int  #: The number of optimizer steps.
    steps_per_epoch: int  #: The number of optimizer steps in one epoch.
    stopped_early: bool  #: Whether training ended before the last scheduled step.
    best_step: int  #: The step whose weights were saved.
    skipped_steps: int  #: The number of steps skipped because a gradient overflowed.
    workers: int  #: The number of training workers.
    precision: str  #: The floating-point type, such as `float32`.
    kernels: KernelRecord  #: The kernels that training used.
    annotated_rows: int  #: The number of rows whose opinion words IEGA supervised.
    tokens: int  #: The number of tokens trained on.
    seconds: float  #: The time spent on training steps.
    tokens_per_second: float  #: The training throughput.
    losses: list[LossPoint]  #: The training loss curve.
    evaluations: list[DevEvaluation]  #: The evaluations on the dev split.
    repair: dict[str, Any] | None  #: For a repair: the `repair` settings, with `words` as a list.


class TrainResult(PrimaryMetrics, AssessedResult):
    """The content of `metrics.json`. The top-level metrics are those of `split`."""

    format_version: int  #: The format version of `metrics.json`.
    split: Literal["test", "dev"]  #: `test` if there is a test split, and otherwise `dev`.
    labels: list[str]  #: The class labels, in the order of the model's outputs.
    splits: dict[str, CorpusMetrics]  #: The metrics of every split, by name.
    training: TrainingRecord  #: The progress, speed and learning curves.
    out: str  #: The output directory.


class RunResult(TrainResult):
    """The result of `run`."""

    report: str  #: The path of the HTML report.


class DemoResult(RunResult):
    """The result of `demo`."""

    data: str  #: The path of the generated reviews.
    planted_word: str  #: The shortcut word that the reviews contain.


class SelectedTrial(TypedDict):
    """The trial that a sweep selected for one dataset."""

    dataset: str | None  #: The dataset's name, or None if the sweep names no datasets.
    point: int  #: The number of the hyperparameter configuration.
    trial: int  #: The number of the trial.
    settings: dict[str, Any]  #: The values of the swept settings and of `train.seed`.
    folder: str  #: The subdirectory of `out` that contains the model.
    lacks: str | None  #: The objective or constraint metric that the trial lacks, if any.
    dev: dict[str, float]  #: The dev metrics, by name.
    test: dict[str, float] | None  #: The test metrics, or None without a test split.
    trust: RandomBaselineCheck | None  #: The model's random-baseline check.


class SweepResult(TypedDict):
    """The content of a sweep's `summary.json`, and its paths."""

    format_version: int  #: The format version of the sweep's files.
    search: str  #: The search algorithm: `grid`, `random` or `optuna`.
    objective: str  #: The value of `sweep.objective`.
    constraint: str | None  #: The value of `sweep.constraint`.
    tolerance: float  #: The value of `sweep.tolerance`.
    asha: bool  #: The value of `sweep.asha`.
    lower_is_better: list[str]  #: The metrics that a sweep minimizes.
    space: dict[str, Any]  #: The values or the range of each swept setting.
    fixed: dict[str, Any]  #: The values of the unswept settings that the report names.
    seeds: list[int]  #: The training seeds of each configuration.
    trials: dict[str, int]  #: The number of trials, by status.
    unrun_points: int  #: The number of grid configurations that the budget excluded.
    choices: list[SelectedTrial]  #: The selected trial of each dataset.
    best: SelectedTrial  #: The first entry of `choices`.
    out: str  #: The output directory.
    report: str  #: The path of the HTML report.
