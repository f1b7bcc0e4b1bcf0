"""The results of the functions that score or audit corpora, and the metrics that they contain."""

from typing import Any, Literal, NotRequired, TypedDict

Task = Literal["document", "aspect"]


class ResultWarning(TypedDict):
    """A problem with the model or the data that does not stop the command."""

    code: str  #: A stable identifier, such as `not_above_baseline`.
    message: str  #: The description that the command prints.


class KernelRecord(TypedDict):
    """The device, precision and optimizations with which the encoder ran."""

    device: str  #: The device type: `cpu` or `cuda`.
    precision: str  #: The numeric type, such as `float32` or `int8`.
    packed: bool  #: Whether sequences were concatenated without padding.
    fused_qkv: bool  #: Whether the query, key and value projections were fused.
    flash_attention: bool  #: Whether flash attention was used.
    compiled: bool  #: Whether `torch.compile` was used.
    cuda_graphs: bool  #: Whether CUDA graphs were used.
    optimizer_in_graph: bool  #: Whether the CUDA graphs include the optimizer step.
    fallbacks: list[str]  #: A message for each optimization that had to be disabled.


class MajorityBaseline(TypedDict):
    """The scores of always predicting the most frequent true label."""

    label: str  #: The most frequent true label.
    accuracy: float  #: The baseline's accuracy.
    macro_f1: float  #: The baseline's macro-F1.


class MajorityBaselineTest(TypedDict):
    """A significance test of the model against a classifier that ignores the text."""

    rows: int  #: The number of tested rows.
    rows_per_label: list[int]  #: The row count of each label that has rows.
    balanced_accuracy: float  #: The mean recall of those labels.
    baseline_balanced_accuracy: float  #: The balanced accuracy of a constant prediction.
    p_value: float  #: The Monte Carlo p-value.
    above_baseline: bool | None  #: The outcome, or None if there are too few rows.


class Assessment(TypedDict):
    """Whether the model is good enough to explain, and the evidence for that."""

    above_baseline: bool | None  #: Whether it beats the baseline; None if undecided.
    source: Literal["run", "data"]  #: Whether its run or this call's data decided.
    corpus: str | None  #: The split or corpus that decided.
    baseline_test: MajorityBaselineTest | None  #: The test that decided.
    failed_corpora: list[str]  #: The corpora on which the model fails the test.
    never_predicted_labels: list[str]  #: The labels that have rows but no prediction.


class AssessedResult(TypedDict):
    """The keys that report the quality of the model."""

    warnings: list[ResultWarning]  #: Problems with the model or the data.
    assessment: Assessment  #: Whether the model is good enough to explain.


class RandomBaselineCheck(TypedDict):
    """A test of whether deleting the top-ranked words matters more than deleting random words."""

    corpus: str  #: The tested corpus.
    method: str  #: The tested attribution method.
    documents: int  #: The number of tested documents.
    flip_rate: float  #: The fraction of predictions that change without the top five words.
    random_flip_rate: float  #: The same fraction without five random words.
    wins: int  #: The number of documents in which the top words matter more.
    losses: int  #: The number of documents in which the random words matter more.
    beats_chance: bool | None  #: The outcome, or None if there are too few documents.
    consistency: float | None  #: The consistency of the whole corpus.
    keywords_method: str  #: The attribution method of the training keywords.
    instead_of: "RandomBaselineCheck | None"  #: The failed check that caused a fallback.


class LabelMetrics(TypedDict):
    """The classification metrics of one label."""

    rows: int  #: The number of rows with this true label.
    precision: float | None  #: The precision, or None if the label is never predicted.
    recall: float | None  #: The recall, or None if the label has no rows.
    f1: float | None  #: The F1 score, or None without rows and predictions.


class RankingMetrics(TypedDict, total=False):
    """The metrics of a word ranking. Each dictionary maps k, as a string, to the value at k."""

    mrr: float  #: The mean reciprocal rank of the best-ranked opinion word.
    hit_rate: dict[str, float]  #: The fraction of rows with an opinion word in the top k.
    aopc: dict[str, float]  #: The mean accuracy lost by deleting the top 1 to k words.
    flip_rate: dict[str, float]  #: The fraction of predictions that change without the top k.
    comprehensiveness: dict[str, float]  #: The probability lost without the top k words.
    post_hoc_accuracy: dict[str, float]  #: The accuracy with only the top k words.
    sufficiency: dict[str, float]  #: The probability lost with only the top k words.


class PrimaryMetrics(RankingMetrics):
    """The metrics of a corpus that a training result repeats at its top level."""

    method: str  #: The attribution method that ranked the words.
    rows: int  #: The number of scored rows.
    truncated: int  #: The number of rows that the model read only in part.
    accuracy: float | None  #: The accuracy, or None without usable labels.
    macro_f1: float | None  #: The macro-F1, or None without usable labels.
    majority_baseline: MajorityBaseline | None  #: The scores of a constant prediction.
    consistency: float | None  #: The fraction of predictions that the top words alone give.
    compared: NotRequired[dict[str, RankingMetrics]]  #: The metrics of other rankings, by name.
    trust: NotRequired[RandomBaselineCheck]  #: The random-baseline check, if it was run.


class CorpusMetrics(PrimaryMetrics):
    """The counts and metrics of one corpus or split."""

    source: str  #: The location of the data.
    kernels: list[KernelRecord]  #: The distinct kernel configurations of the scorers.
    token_count: int  #: The number of tokens read, without special tokens.
    unknown_token_count: int  #: The number of those tokens that the vocabulary lacks.
    skipped: dict[str, int]  #: The number of skipped rows, by reason.
    predicted: dict[str, int]  #: The number of predictions, by label.
    labelled_rows: int  #: The number of scored rows with a usable true label.
    annotated_rows: int  #: The number of rows with opinion words.
    unknown_labels: list[str]  #: The labels in the data that the model lacks.
    baseline_test: MajorityBaselineTest | None  #: None without held-out rows of two labels.
    per_label: NotRequired[dict[str, LabelMetrics]]  #: The metrics by label, for labelled data.
    confusion: NotRequired[list[list[int]]]  #: Row counts, indexed by true and predicted label.
    edited_rows: NotRequired[int]  #: The number of rows in the deletion metrics.
    seen_in_training: int  #: The number of rows whose text is in the training data.
    error_when_consistent: float | None  #: The error rate of the consistent predictions.
    error_when_inconsistent: float | None  #: The error rate of the inconsistent predictions.
    distinct_concept_words: NotRequired[dict[str, int]]  #: In audits: top concept words per label.


class EvaluateResult(CorpusMetrics, AssessedResult):
    """The metrics of the evaluated data, and the assessment of the model."""


class PredictResult(TypedDict):
    """The row counts of the predictions that `predict` wrote."""

    out: str  #: The output file or directory.
    rows: int  #: The number of input rows, which is also the number of output rows.
    scored: int  #: The number of rows with a prediction.
    skipped: dict[str, int]  #: The number of rows without a prediction, by reason.
    truncated: int  #: The number of rows that the model read only in part.
    warnings: list[ResultWarning]  #: Problems with the model or the data.


class TextPrediction(TypedDict):
    """The prediction for one text."""

    prediction: str  #: The predicted label.
    confidence: float  #: The probability of the predicted label.
    probabilities: dict[str, float]  #: The probability of each label.
    truncated: bool  #: Whether the model read only a part of the text.


class CharacterSpan(TypedDict):
    """A range of characters in a text."""

    start: int  #: The offset of the first character.
    end: int  #: The offset after the last character.


class WeightedWord(TypedDict):
    """A word and its attribution."""

    word: str  #: The word.
    weight: float  #: The word's fraction of the total attribution.


class WordAttribution(WeightedWord, CharacterSpan):
    """One word of an explained text. The optional keys are present if occlusion was measured."""

    effect: NotRequired[float | None]  #: The probability lost when the word is deleted.
    joint_effect: NotRequired[float | None]  #: The same, with redundant words already deleted.
    evidence: NotRequired[float | None]  #: The log-odds lost. A negative value opposes the label.


class ConceptAttribution(TypedDict):
    """One concept of an explained text."""

    concept: int  #: The 1-based concept ID.
    weight: float  #: The concept's weight in the prediction.
    words: list[WeightedWord]  #: The words to which the concept attends most.


class OcclusionSummary(TypedDict):
    """The extent of an occlusion measurement."""

    measured_words: int  #: The number of words whose deletion was scored.
    deletable_words: int  #: The number of words that could be deleted.
    joint_words: int  #: The number of redundant words that were deleted together.
    joint_probability: float | None  #: The predicted label's probability without those words.


class DocumentExplanation(TextPrediction):
    """A text with its prediction, word attributions and concepts."""

    text: str  #: The explained text.
    aspect: CharacterSpan | None  #: The aspect term, or None for a document model.
    opinions: list[CharacterSpan]  #: The annotated opinion words, if the data has any.
    words: list[WordAttribution]  #: The words that the model read, in text order.
    concepts: list[ConceptAttribution]  #: The concepts, by descending weight.
    occlusion: NotRequired[OcclusionSummary | None]  #: With occlusion; None for a very long text.


class ExplainResult(DocumentExplanation):
    """The explanation of one text."""

    method: str  #: `occlusion`, or the attribution method that gave the weights.
    trust: RandomBaselineCheck | None  #: The model's stored check of an explicit `audit.method`.


class KeywordDivergence(TypedDict):
    """The difference between two corpora's keyword distributions for one label."""

    label: str  #: The predicted label.
    first: str  #: The name of the first corpus.
    second: str  #: The name of the second corpus.
    kl_first_second: float  #: KL(first, second), in bits.
    kl_second_first: float  #: KL(second, first), in bits.
    jensen_shannon: float  #: The Jensen-Shannon divergence, in bits.
    shared: list[str]  #: The top keywords of both corpora.
    distinctive_first: list[str]  #: The top keywords of only the first corpus.
    distinctive_second: list[str]  #: The top keywords of only the second corpus.


class DuplicateSummary(TypedDict):
    """The rows of one corpus that duplicate a training text or a text of an earlier corpus."""

    rows: int  #: The number of exact duplicates.
    accuracy_without: float | None  #: The accuracy without the exact duplicates.
    near_rows: int | None  #: The number of near-duplicates of training texts, if measured.
    accuracy_without_near: float | None  #: The accuracy without duplicates of either type.


class ShortcutSummary(TypedDict):
    """The counts of the shortcut tests, whose rows are in `shortcuts.parquet`."""

    corpus: str  #: The tested corpus.
    by: Literal["label", "prediction"]  #: The column with which the words were correlated.
    sampled: int  #: The number of sampled documents.
    edits: int  #: The number of scored edited documents.
    tested: int  #: The number of tested pairs of a label and a word.
    relied_on: int  #: The number of those pairs on which the model relies.
    asked: list[str]  #: The words of `audit.words` and of the model's repair.
    asked_relied_on: list[str]  #: The words in `asked` on which the model relies.
    absent: list[str]  #: The words in `asked` that the sample lacks.


class ReviewSummary(TypedDict):
    """The counts of the label review queue, whose rows are in `review.parquet`."""

    rows: int  #: The number of rows in the queue.
    disputed: int  #: The number of those rows whose label is probably wrong.
    excluded: dict[str, int]  #: The number of rows excluded from the queue, by reason.


class AuditResult(AssessedResult):
    """The content of an audit's `summary.json`, and the path of its report."""

    format_version: int  #: The format version of the audit's files.
    task: Task  #: Whether the model classifies documents or aspects.
    labels: list[str]  #: The class labels, in the order of the model's outputs.
    rows: int  #: The number of scored rows in all corpora.
    consistency: float | None  #: The consistency over all corpora.
    model: dict[str, Any]  #: The `model` settings, `training_rows`, `has_training` and `identity`.
    settings: dict[str, Any]  #: The resolved `audit` settings.
    corpora: dict[str, CorpusMetrics]  #: The metrics of each corpus, by name.
    fingerprints: dict[str, int]  #: A hash of each corpus's rows.
    comparisons: list[KeywordDivergence]  #: One entry per label and compared pair of corpora.
    duplicates: dict[str, DuplicateSummary]  #: The duplicate counts of each corpus.
    shortcuts: ShortcutSummary  #: The counts of the shortcut tests.
    review: ReviewSummary  #: The counts of the label review queue.
    report: str  #: The path of the HTML report.


class CorpusComparison(TypedDict):
    """The metrics of one corpus. Each list has a value per audit, or None where one is missing."""

    names: list[str | None]  #: The name of the corpus.
    is_same_data: bool | None  #: Whether the rows are equal; None without both fingerprints.
    rows: list[int | None]  #: The number of scored rows.
    accuracy: list[float | None]  #: The accuracy.
    macro_f1: list[float | None]  #: The macro-F1.
    consistency: list[float | None]  #: The consistency.


class ShortcutComparison(TypedDict):
    """The evidence for one word. Each list has a value per audit, or None where one is missing."""

    label: str  #: The label with which the word is correlated.
    word: str  #: The word or phrase.
    asked: bool  #: Whether either audit was required to test the word.
    rank: list[int | None]  #: The word's rank among the label's shortcut candidates.
    documents: list[int | None]  #: The number of documents that contain the word.
    z: list[float | None]  #: The z-score of its correlation with the label.
    wrong_way_accuracy: list[float | None]  #: The accuracy where it occurs with another label.
    relied_on: list[bool | None]  #: Whether any of the three tests has a significant effect.
    reliance: list[float | None]  #: The mean of `deletion` and `insertion`.
    deletion: list[float | None]  #: The probability lost by deleting it, relative to a control.
    deletion_low: list[float | None]  #: The lower bound of the 95% interval of `deletion`.
    deletion_high: list[float | None]  #: The upper bound of that interval.
    insertion: list[float | None]  #: The probability gained by inserting it, relative to a control.
    insertion_low: list[float | None]  #: The lower bound of the 95% interval of `insertion`.
    insertion_high: list[float | None]  #: The upper bound of that interval.
    insertion_flips: list[float | None]  #: The fraction of insertions that give the label.
    insertion_control_flips: list[float | None]  #: The same fraction for the control word.
    insertion_trials: list[int | None]  #: The number of documents in the insertion test.
    substitution: list[float | None]  #: The probability lost by replacing it by `substitutes`.
    substitution_low: list[float | None]  #: The lower bound of the 95% interval of `substitution`.
    substitution_high: list[float | None]  #: The upper bound of that interval.
    substitution_flips: list[float | None]  #: The fraction of substitutions that lose the label.
    substitution_trials: list[int | None]  #: The number of documents in the substitution test.
    substitutes: list[list[str] | None]  #: The words that occur in the same contexts.


class KeywordComparison(TypedDict):
    """The top keywords of one label in two audits."""

    label: str  #: The label.
    words: list[list[str]]  #: Each audit's keywords; empty if it does not explain the label.


class CompareResult(TypedDict):
    """The comparison of two audits."""

    audits: list[str]  #: The names of the two audits.
    models: list[str]  #: The encoder of each audit's model.
    methods: list[str]  #: The attribution method of each audit.
    warnings: list[ResultWarning]  #: The warnings of both audits and of the comparison.
    is_same_model: bool | None  #: Whether the weights are equal; None if a digest is missing.
    is_same_data: bool | None  #: Whether the first corpora are equal; None if a hash is missing.
    corpora: list[CorpusComparison]  #: The metrics of each matched pair of corpora.
    shortcuts: list[ShortcutComparison]  #: The required and the top-ranked shortcut words.
    keywords: list[KeywordComparison]  #: The top keywords of each label.
    report: NotRequired[str]  #: The path of the HTML page, if `out` was given.
