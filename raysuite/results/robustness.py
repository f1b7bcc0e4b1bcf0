"""The result of `robustness`. Each `_interval` is a 95% bootstrap interval, as [low, high]."""

from typing import Literal, NotRequired, TypedDict

from raysuite.results.scoring import RandomBaselineCheck, Task


class LabelRecall(TypedDict):
    """The recall of one label. The `_before` keys are present in the metrics of a test."""

    rows: int  #: The number of rows with this true label.
    recall: float | None  #: The recall, or None without rows.
    rows_before: NotRequired[int]  #: The number of source rows with this true label.
    recall_before: NotRequired[float | None]  #: The recall on those source rows.


class PerturbationMetrics(TypedDict):
    """A model's metrics on one test. Without rows, scores are None and optional keys are absent."""

    rows: int  #: The number of accepted variants.
    dropped: dict[str, int]  #: The number of rejected variants, by reason.
    repaired: dict[str, int]  #: The number of corrected variants, by correction.
    not_applicable: dict[str, int]  #: The number of rows without a variant, by reason.
    labels: dict[str, LabelRecall]  #: The recall of each label.
    accuracy: float | None  #: The accuracy on the variants.
    accuracy_interval: NotRequired[list[float]]  #: The 95% interval of `accuracy`.
    accuracy_before: NotRequired[float]  #: The accuracy on their source rows.
    accuracy_before_interval: NotRequired[list[float]]  #: The 95% interval of `accuracy_before`.
    accuracy_change: NotRequired[float]  #: `accuracy` minus `accuracy_before`.
    accuracy_change_interval: NotRequired[list[float]]  #: The 95% interval of `accuracy_change`.
    macro_f1: float | None  #: The macro-F1 on the variants.
    macro_f1_interval: NotRequired[list[float]]  #: The 95% interval of `macro_f1`.
    macro_f1_before: NotRequired[float]  #: The macro-F1 on their source rows.
    macro_f1_before_interval: NotRequired[list[float]]  #: The 95% interval of `macro_f1_before`.
    macro_f1_change: NotRequired[float]  #: `macro_f1` minus `macro_f1_before`.
    macro_f1_change_interval: NotRequired[list[float]]  #: The 95% interval of `macro_f1_change`.
    flip_rate: float | None  #: The fraction of variants that change the prediction.
    flip_rate_interval: NotRequired[list[float]]  #: The 95% interval of `flip_rate`.
    ars: float | None  #: The fraction of pairs in which source and variant are both correct.
    ars_interval: NotRequired[list[float]]  #: The 95% interval of `ars`.
    overlap: float | None  #: The fraction of the top five words that remain in the top five.
    overlap_rows: NotRequired[int]  #: The number of pairs on which `overlap` was measured.


class SourceScores(TypedDict):
    """A model's scores on unperturbed rows."""

    accuracy: float  #: The accuracy on the unperturbed rows.
    accuracy_interval: list[float]  #: The 95% interval of `accuracy`.
    macro_f1: float  #: The macro-F1 on the unperturbed rows.
    macro_f1_interval: list[float]  #: The 95% interval of `macro_f1`.


class SliceMetrics(SourceScores):
    """A model's scores on a subset of the unperturbed rows."""

    rows: int  #: The number of rows in the slice.


class RobustnessMetrics(SourceScores):
    """One model's metrics on the unperturbed rows, on each test and on each slice."""

    method: str  #: The attribution method behind `overlap`.
    trust: RandomBaselineCheck | None  #: The model's stored check of that method.
    baseline_macro_f1: float  #: The macro-F1 of always predicting the most frequent label.
    labels: dict[str, LabelRecall]  #: The recall of each label on the unperturbed rows.
    ars: float | None  #: The fraction of `ars_rows` that are correct with all their variants.
    ars_interval: NotRequired[list[float]]  #: The 95% interval of `ars`.
    ars_rows: int  #: The number of rows with an accepted variant of an aspect test.
    tests: dict[str, PerturbationMetrics]  #: The metrics of each test, by name.
    slices: dict[str, SliceMetrics]  #: The scores of each slice, by name.


class ModelRobustness(RobustnessMetrics):
    """The robustness metrics of a named model."""

    name: str  #: The model's name, derived from its path.


class ThresholdRecord(TypedDict):
    """One threshold of `fail_under` or `max_drop`."""

    rule: Literal["fail_under", "max_drop"]  #: The option that set the threshold.
    test: str | None  #: The test, or None for every test.
    metric: str  #: `macro_f1`, `accuracy`, `recall:LABEL` or `ars`.
    value: float  #: The minimum score or the maximum decrease.


class GateEntry(TypedDict):
    """A comparison of one model's test with a threshold."""

    model: str  #: The model's name.
    test: str  #: The test's name.
    message: str  #: Why the comparison failed or was skipped.


class ThresholdViolation(GateEntry):
    """A threshold that a model did not meet."""

    rule: Literal["fail_under", "max_drop", "baseline"]  #: The violated rule.
    metric: str  #: The compared metric.
    score: float | None  #: The model's score, or None if it could not be measured.
    least: float | None  #: The minimum score that would pass.


class RobustnessResult(RobustnessMetrics):
    """The content of `summary.json`, and its paths. The top-level metrics are the first model's."""

    format_version: int  #: The format version of the output files.
    task: Task  #: Whether the models classify documents or aspects.
    source: str  #: The location of the data.
    rows: int  #: The number of source rows that were tested.
    rows_in_data: int  #: The number of usable rows in the data.
    skipped: dict[str, int]  #: The number of skipped rows, by reason.
    models: list[ModelRobustness]  #: The metrics of each model.
    meanings: dict[str, str]  #: The description of each test.
    not_run: dict[str, str]  #: The reason for each test that was not run.
    thresholds: list[ThresholdRecord]  #: The thresholds that were applied.
    passed: bool  #: Whether `shortfalls` is empty.
    shortfalls: list[ThresholdViolation]  #: The violated thresholds.
    not_judged: list[GateEntry]  #: The comparisons that were skipped for too few rows.
    out: str  #: The output directory.
    report: str  #: The path of the HTML report.
