"""Describe audits, baseline checks and audit comparisons in sentences, for pages and terminals."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from raysuite.config import report_limits

Row = dict[str, Any]
Rows = list[Row]

_MAX_NAMED_WORDS = 5
_MAX_NAMED_LABELS = 6
_MAX_NAMED_CONFUSIONS = 3
_MIN_MASK_ACCURACY_DROP = 0.01

METHOD_NAMES = {
    "signed_attention": "signed attention",
    "attention": "attention",
    "gradient_x_input": "gradient × input",
    "signed_gradient": "signed gradient",
    "gradient_norm": "gradient norm",
    "integrated_gradients": "integrated gradients",
    "random": "random",
}
_BASELINE_CHECK_SENTENCES = {
    True: "So the model relies on the top-ranked words more than on random words.",
    False: "This ranking is no better than chance: do not read it as the model's reasons.",
    None: "That is too few rows to tell whether this ranking is better than chance.",
}

# The keys of the row count and of the accuracy without those rows, and the phrase for each.
_DUPLICATE_FINDINGS = (
    (
        "rows",
        "accuracy_without",
        "Texts in {} that are also in the training data or an earlier corpus",
        "Without them",
    ),
    (
        "near_rows",
        "accuracy_without_near",
        "Rows of {} that are near-duplicates of training texts",
        "Without any duplicates",
    ),
)
_MAX_DESCRIBED_WORDS = 10
_EFFECT_NAMES = {
    "deletion": "drop when it is deleted",
    "insertion": "gain when it is inserted",
    "substitution": "drop when it is replaced",
}
_MODEL_SENTENCES = {
    True: "A and B audit the same model.",
    False: "A and B audit different models.",
    None: "At least one audit does not record which model it read.",
}
_DATA_SENTENCES = {
    True: "Their shortcuts and keywords come from the same rows.",
    False: "Their shortcuts and keywords come from different rows.",
    None: "At least one audit does not record which rows it read.",
}
_CAUSE_SENTENCES: dict[tuple[bool | None, bool | None], str] = {
    (True, False): "Differences between them are not caused by a change of the model.",
    (False, False): "A difference can come from the model or from the data.",
}


class Finding(NamedTuple):
    """One statement at the top of an audit report, which links to the HTML id `section`."""

    section: str
    text: str
    words: tuple[str, ...] = ()  # rendered after the text
    label: str | None = None
    is_warning: bool = False


def list_findings(
    summary: dict[str, Any], corpus_name: str, shortcuts: Rows, slices: Rows, masks: Rows
) -> list[Finding]:
    """Return an audit's findings in reading order: model quality, then what the model relies on.

    `slices` and `masks` hold the rows of the corpus `corpus_name`.
    """
    corpus = summary["corpora"][corpus_name]
    findings = [
        Finding("scores", describe_score(corpus, corpus_name, f"{summary['task']}s")),
        *(
            Finding("scores", warning["message"], is_warning=True)
            for warning in summary.get("warnings", ())
        ),
        *(Finding("confusions", text) for text in describe_errors(corpus)),
        Finding("scores", _describe_unread_text(corpus, corpus_name)),
        *_describe_duplicates(summary["duplicates"]),
        *_describe_listed_words(summary["shortcuts"], shortcuts),
    ]
    if not report_limits.is_explainable(summary.get("assessment")):
        return findings
    return [
        *findings,
        *_describe_shortcuts(summary["shortcuts"], shortcuts),
        *_describe_review_queue(summary["review"]),
        *_describe_weakest_slice(corpus, slices),
        *_describe_concept_masks(masks),
    ]


def get_slice_name(row: dict[str, Any]) -> str:
    """Return the display name of the grouping to which a row of slices.parquet belongs."""
    return {"length": "length in characters", "concept": "top-ranked concept"}.get(
        row["by"], row["column"]
    )


def describe_score(corpus: dict[str, Any], corpus_name: str, row_noun: str = "rows") -> str:
    """Describe the accuracy and macro-F1 in a corpus summary beside the majority baseline's."""
    if corpus["accuracy"] is None:
        label = max(corpus["predicted"], key=corpus["predicted"].get)
        return (
            f"The model predicts “{label}” for {corpus['predicted'][label] / corpus['rows']:.1%} "
            f"of the {corpus['rows']:,} {row_noun} in {corpus_name}. "
            "Accuracy is unknown, because they do not have the model's labels."
        )
    sentences = [
        f"The model is right on {corpus['accuracy']:.1%} of the {corpus['labelled_rows']:,} "
        f"labelled {row_noun} in {corpus_name}, with a macro-F1 of {corpus['macro_f1']:.1%}."
    ]
    if baseline := corpus.get("majority_baseline"):
        sentences.append(
            f"The majority baseline, which always predicts “{baseline['label']}”, is right on "
            f"{baseline['accuracy']:.1%}, with a macro-F1 of {baseline['macro_f1']:.1%}."
        )
    return " ".join(sentences)


def describe_errors(corpus: dict[str, Any]) -> Iterator[str]:
    """Yield one sentence on the weakest labels and one on the largest confusions, if any."""
    if not (confusions := report_limits.find_largest_confusions(corpus)):
        return
    ranking = rank_labels_by_f1(corpus)
    weakest = [
        f"“{label}” (F1 {metrics['f1']:.1%}, recall {metrics['recall']:.1%} of "
        f"{metrics['rows']:,} rows)"
        for label, metrics in ranking[: min(max(len(ranking) - 1, 1), _MAX_NAMED_CONFUSIONS)]
    ]
    yield f"Weakest label{'s' * (len(weakest) > 1)}: {', '.join(weakest)}."
    largest = [
        f"“{label}” predicted as “{prediction}” ({row_count:,} row{'s' * (row_count > 1)})"
        for label, prediction, row_count in confusions[:_MAX_NAMED_CONFUSIONS]
    ]
    yield f"Largest confusion{'s' * (len(largest) > 1)}: {', '.join(largest)}."


def rank_labels_by_f1(corpus: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Return the labels that have rows with their metrics, lowest F1 and then most rows first."""
    return sorted(
        (item for item in corpus.get("per_label", {}).items() if item[1]["rows"]),
        key=lambda item: (item[1]["f1"], -item[1]["rows"]),
    )


def _describe_unread_text(corpus: dict[str, Any], corpus_name: str) -> str:
    """State how many rows of a corpus were truncated, and the fraction of unknown tokens."""
    text = f"In {corpus_name}, {corpus['truncated']:,} of {corpus['rows']:,} rows were truncated"
    if not corpus.get("token_count"):
        return f"{text}."
    fraction = corpus["unknown_token_count"] / corpus["token_count"]
    return f"{text}, and {fraction:.1%} of the tokens are unknown to the model."


def _describe_duplicates(duplicates: dict[str, Any]) -> Iterator[Finding]:
    """Yield findings on each corpus's duplicate counts and its accuracy without those rows."""
    for corpus_name, counts in duplicates.items():
        for count_key, accuracy_key, text, condition in _DUPLICATE_FINDINGS:
            if row_count := counts.get(count_key):
                accuracy = counts[accuracy_key]
                suffix = "" if accuracy is None else f" {condition}, accuracy is {accuracy:.1%}."
                yield Finding("scores", f"{text.format(corpus_name)}: {row_count:,}.{suffix}")


def _describe_shortcuts(counts: dict[str, Any], rows: Rows) -> Iterator[Finding]:
    """Yield findings on the words with the largest effects, or state that there are none."""
    relied_rows = [row for row in rows if row["relied_on"] and row.get("supported", True)]
    if not any(row["relied_on"] for row in rows):
        yield Finding(
            "shortcuts",
            f"None of the {counts['tested']:,} tested words has a significant effect on the "
            "predictions."
            if counts["tested"]
            else "No word was tested as a shortcut.",
        )
    strongest = sorted(relied_rows, key=lambda row: -row["reliance"])
    for label in list(dict.fromkeys(row["label"] for row in strongest))[:_MAX_NAMED_LABELS]:
        words = tuple(row["word"] for row in relied_rows if row["label"] == label)
        text = f"Tested words that move predictions most towards “{label}”:"
        yield Finding("shortcuts", text, words[:_MAX_NAMED_WORDS], label)
    if inserted_rows := [row for row in relied_rows if row["insertion_trials"]]:
        top_row = max(inserted_rows, key=lambda row: row["insertion"])
        trial_count = top_row["insertion_trials"]
        flip_count, control_count = (
            round(top_row[f"insertion_{name}"] * trial_count) for name in ("flips", "control_flips")
        )
        yield Finding(
            "shortcuts",
            f"Inserting “{top_row['word']}” changes the prediction to “{top_row['label']}” in "
            f"{flip_count} of {trial_count} documents. Inserting a control word of similar "
            f"frequency does so in {control_count}. "
            "Check whether the word is a valid reason for that label.",
        )


def _describe_listed_words(counts: dict[str, Any], rows: Rows) -> Iterator[Finding]:
    """Yield a warning for each listed or repaired word on which the model relies."""
    # Audits without the substitution test lack this key.
    for word in counts.get("asked_relied_on", [])[:_MAX_NAMED_WORDS]:
        text = f"The predictions depend on the listed or repaired word “{word}”."
        for row in rows:
            if row["word"] == word and row["substitution_flips"]:
                values = (
                    row[key] for key in ("substitution_flips", "substitution_trials", "substitutes")
                )
                text += f" Replacing it {_describe_substitution(*values)}"
        yield Finding("shortcuts", text, is_warning=True)


def _describe_substitution(flip_rate: float, trial_count: int, substitutes: list[str]) -> str:
    """Return the end of a sentence that starts with "Replacing" and a word."""
    names = ", ".join(f"“{word}”" for word in substitutes)
    return f"by {names} changes {round(flip_rate * trial_count)} of {trial_count} predictions."


def _describe_review_queue(review: dict[str, Any]) -> Iterator[Finding]:
    """Yield a finding with the number of disputed labels, if there are any."""
    if review["disputed"]:
        yield Finding(
            "review",
            f"Labels that may be wrong: {review['disputed']:,} of the {review['rows']:,} rows in "
            "the review queue. For these, the model and a separate Naive Bayes classifier agree "
            "on another label.",
        )


def _describe_weakest_slice(corpus: dict[str, Any], slices: Rows) -> Iterator[Finding]:
    """Yield a finding on the worst slice with a significantly high error rate, if any."""
    if significant_slices := [row for row in slices if row["stands_out"]]:
        worst = max(significant_slices, key=lambda row: row["error_low"])
        yield Finding(
            "errors",
            f"Where the {get_slice_name(worst)} is {worst['value']}, the error rate is "
            f"{worst['error_rate']:.1%} of {worst['labelled']:,} rows, against "
            f"{1 - corpus['accuracy']:.1%} overall.",
        )


def _describe_concept_masks(masks: Rows) -> Iterator[Finding]:
    """Yield a finding on the concept whose masking lowers accuracy most, given labelled rows."""
    if scored_masks := [row for row in masks if row["accuracy_lost"] is not None]:
        top_mask = max(scored_masks, key=lambda row: row["accuracy_lost"])
        yield Finding(
            "masks",
            f"Of the model's concepts (attention heads), concept {top_mask['concept']} "
            "matters most: masking it lowers accuracy by "
            f"{100 * top_mask['accuracy_lost']:.1f} percentage points."
            if top_mask["accuracy_lost"] >= _MIN_MASK_ACCURACY_DROP
            else "Masking any one of the model's concepts (attention heads) lowers accuracy by "
            f"less than {100 * _MIN_MASK_ACCURACY_DROP:.0f} percentage point.",
        )


def describe_baseline_check(baseline_check: dict[str, Any] | None) -> str:
    """Describe the deletion test of a word ranking against random words.

    Consistency is left out: word weights that depend on the prediction make it high even for a
    ranking that fails this test.
    """
    if baseline_check is None:
        return (
            "The model has no stored test of this word ranking against random words. "
            "raysuite evaluate runs one."
        )
    sentences = []
    if rejected_check := baseline_check["instead_of"]:
        sentences.append(
            f"Words are ranked by {METHOD_NAMES[baseline_check['method']]}, a saliency, because "
            f"{METHOD_NAMES[rejected_check['method']]} did no better than chance on "
            f"{rejected_check['corpus']}."
        )
    sentences += [
        f"In {baseline_check['documents']:,} rows of {baseline_check['corpus']}, deleting the five "
        f"top-ranked words changes {baseline_check['flip_rate']:.1%} of the predictions, and "
        f"deleting five random words changes {baseline_check['random_flip_rate']:.1%}.",
        "Deleting the top-ranked words lowers the predicted label's probability more than deleting "
        f"random words in {baseline_check['wins']:,} rows, "
        f"and less in {baseline_check['losses']:,}.",
        _BASELINE_CHECK_SENTENCES[baseline_check["beats_chance"]],
    ]
    return " ".join(sentences)


def describe_inputs(is_same_model: bool | None, is_same_data: bool | None) -> str:
    """State whether two audits used the same model and the same rows. None means not recorded."""
    cause = _CAUSE_SENTENCES.get((is_same_model, is_same_data), "")
    return f"{_MODEL_SENTENCES[is_same_model]} {_DATA_SENTENCES[is_same_data]} {cause}".strip()


def describe_word_changes(shortcuts: list[Row]) -> list[str]:
    """Describe the effect in both audits of each word from `audit.words` or a repair.

    `shortcuts` is ordered by effect, and can have one row per label for a word.
    """
    requested_rows = [row for row in shortcuts if row["asked"]]
    row_by_word: dict[str, Row] = {}
    for row in sorted(requested_rows, key=lambda row: None in row["reliance"]):
        row_by_word.setdefault(row["word"], row)
    return [_describe_word_change(row) for row in list(row_by_word.values())[:_MAX_DESCRIBED_WORDS]]


def _describe_word_change(row: Row) -> str:
    """Describe one word's deletion, insertion and substitution effects in audits A and B."""

    def format_effect(value: float | None) -> str:
        """Format a probability change in percentage points. None means not tested."""
        return "not tested" if value is None else f"{round(100 * value, 1) + 0:.1f}"

    effects = [
        f"the {name} is {format_effect(row[key][0])} in A and {format_effect(row[key][1])} in B"
        for key, name in _EFFECT_NAMES.items()
        if row[key] != [None, None]
    ]
    if not effects:
        return f"“{row['word']}” was tested in neither audit."
    sentences = [
        f"Effect of “{row['word']}” on the probability of “{row['label']}”, in percentage points: "
        f"{'; '.join(effects)}."
    ]
    # A word can have a large effect and flip no prediction, so two zero rates are omitted.
    if None not in (flip_rates := row["insertion_flips"]) and any(flip_rates):
        sentences.append(
            f"Inserting it flips {flip_rates[0]:.1%} of other predictions to that label in A "
            f"and {flip_rates[1]:.1%} in B."
        )
    for name, flip_rate, trial_count, substitutes in zip(
        "AB", row["substitution_flips"], row["substitution_trials"], row["substitutes"], strict=True
    ):
        if flip_rate:
            description = _describe_substitution(flip_rate, trial_count, substitutes)
            sentences.append(f"In {name}, replacing it {description}")
    if None in row["reliance"]:
        sentences.append("To test it in both, repeat the other audit with audit.words=FILE.")
    return " ".join(sentences)
