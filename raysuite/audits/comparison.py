"""Read finished audits and compare two of them, usually before and after a repair.

docs/outputs.md describes the audit directory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import pyarrow.compute as pc

from raysuite.config import report_limits
from raysuite.data.labels import normalize_label
from raysuite.errors import UserError
from raysuite.results.scoring import ResultWarning
from raysuite.storage.atomic import read_json
from raysuite.storage.filesystem import Location, PathLike, parse_location
from raysuite.storage.output_directory import read_manifest
from raysuite.storage.tables import read_parquet_table

AUDIT_FORMAT_VERSION = 3
SUMMARY_FILE = "summary.json"

_SCORE_KEYS = ("rows", "accuracy", "macro_f1", "consistency")
_EVIDENCE_COLUMNS = (
    *("rank", "documents", "z", "wrong_way_accuracy", "relied_on", "reliance"),
    *("deletion", "deletion_low", "deletion_high", "insertion", "insertion_low", "insertion_high"),
    *("insertion_flips", "insertion_control_flips", "insertion_trials"),
    *("substitution", "substitution_low", "substitution_high", "substitution_flips"),
    *("substitution_trials", "substitutes"),
)
_MAX_NAMED_WORDS = 8


@dataclass(frozen=True)
class StoredAudit:
    """A finished audit's directory and the contents of its summary.json.

    Format 1 has no `fingerprints`, and its shortcuts table has only the correlation columns.
    Format 2 has no substitution columns.
    """

    directory: Location
    summary: dict[str, Any]

    @classmethod
    def open(cls, location: PathLike) -> "StoredAudit":
        """Open the output directory of an `audit` or `run` command.

        Raises UserError if the audit is missing, unfinished, damaged or in a newer format.
        """
        root = parse_location(location)
        directory = root if (root / "shortcuts.parquet").is_file() else root / "audit"
        if not (directory / SUMMARY_FILE).is_file() or read_manifest(root).get("unfinished"):
            raise UserError(
                f"{location} holds no finished audit. Give the --out directory of `audit` or `run`."
            )
        try:
            summary = read_json(directory / SUMMARY_FILE)
            version = int(summary["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{directory / SUMMARY_FILE} is damaged: {error!r}") from None
        if version > AUDIT_FORMAT_VERSION:
            raise UserError(
                f"{location} has audit format {version}, and this raysuite reads up to format "
                f"{AUDIT_FORMAT_VERSION}. Upgrade raysuite."
            )
        return cls(directory, {"fingerprints": {}} | summary)

    @property
    def first_corpus(self) -> str:
        """The name of the first corpus, on which the shortcuts were tested."""
        return next(iter(self.summary["corpora"]))

    def read_rows(
        self, table_name: str, condition: pc.Expression | None = None
    ) -> list[dict[str, Any]]:
        """Return the rows of `table_name`.parquet that satisfy `condition`, or all rows."""
        return read_parquet_table(self.directory / f"{table_name}.parquet", condition).to_pylist()


def compare_audits(first_audit: StoredAudit, second_audit: StoredAudit) -> dict[str, Any]:
    """Compare the scores, shortcuts and keywords of two audits.

    Each two-element list in the result holds the value of `first_audit` and that of `second_audit`,
    with None where an audit has no value.
    """
    audits, corpus_pairs = (first_audit, second_audit), _match_corpora(first_audit, second_audit)
    label_by_key: dict[str, str] = {}
    for audit in audits:
        for label in _list_explained_labels(audit):
            label_by_key.setdefault(normalize_label(label), label)
    shortcuts = _compare_shortcuts(audits, label_by_key)
    is_same_model = _compare_digests(*(audit.summary["model"].get("identity") for audit in audits))
    warnings = [
        warning | {"message": f"In audit {name}: {warning['message']}"}
        for name, audit in zip("AB", audits, strict=True)
        for warning in audit.summary.get("warnings", ())
    ]
    if not is_same_model:
        warnings += _iter_reliance_warnings(shortcuts)
    return {
        "models": [audit.summary["model"]["encoder"] for audit in audits],
        "methods": [audit.summary["settings"]["method"] for audit in audits],
        "warnings": warnings,
        "is_same_model": is_same_model,
        "is_same_data": _has_same_rows(
            audits, (first_audit.first_corpus, second_audit.first_corpus)
        ),
        "corpora": [_compare_scores(audits, corpus_pair) for corpus_pair in corpus_pairs],
        "shortcuts": shortcuts,
        "keywords": [_compare_keywords(audits, key, label) for key, label in label_by_key.items()],
    }


def _iter_reliance_warnings(shortcuts: list[dict[str, Any]]) -> Iterator[ResultWarning]:
    """Yield warnings if the second model relies on a requested word, or on new words instead."""

    def format_words(rows: list[dict[str, Any]]) -> str:
        words = list(dict.fromkeys(f"“{row['word']}”" for row in rows))
        return ", ".join(words[:_MAX_NAMED_WORDS]) + ", …" * (len(words) > _MAX_NAMED_WORDS)

    if remaining := [row for row in shortcuts if row["asked"] and row["relied_on"][1]]:
        yield {
            "code": "shortcut_remains",
            "message": f"The predictions of B depend on {format_words(remaining)}: deleting, "
            "inserting or replacing the word has a significant effect. If B was repaired for it, "
            "the repair is incomplete.",
        }
    new_rows = [row for row in shortcuts if not row["asked"] and row["relied_on"] == [False, True]]
    if new_rows and any(row["asked"] for row in shortcuts):
        new_rows.sort(key=lambda row: row["reliance"][0] - row["reliance"][1])
        yield {
            "code": "new_reliance",
            "message": f"B relies on {format_words(new_rows)}, which had no clear effect in A. A "
            "repair can move the reliance to words that occur together with a repaired word. If "
            "these should not matter either, add them to repair.words.",
        }


def _list_explained_labels(audit: StoredAudit) -> list[str]:
    """Return the labels that the audit's report explains, or [] if the model is not explainable."""
    assessment = audit.summary.get("assessment")
    predicted_counts = audit.summary["corpora"][audit.first_corpus]["predicted"]
    if not report_limits.is_explainable(assessment):
        return []
    return report_limits.select_explained_labels(predicted_counts, assessment)


def _match_corpora(
    first_audit: StoredAudit, second_audit: StoredAudit
) -> list[tuple[str | None, ...]]:
    """Pair the corpus names of two audits, with None for a missing counterpart.

    Corpora are matched by fingerprint, then by name. The audits' first corpora are paired if both
    remain unmatched.
    """
    first_names, second_names = (
        list(audit.summary["corpora"]) for audit in (first_audit, second_audit)
    )
    matches: dict[str, str] = {}
    for is_match in (
        lambda pair: _has_same_rows((first_audit, second_audit), pair),
        lambda pair: pair[0] == pair[1],
        lambda pair: pair == (first_audit.first_corpus, second_audit.first_corpus),
    ):
        for first_name, second_name in product(first_names, second_names):
            if (
                first_name not in matches
                and second_name not in matches.values()
                and is_match((first_name, second_name))
            ):
                matches[first_name] = second_name
    unpaired = [(None, name) for name in second_names if name not in matches.values()]
    return [*((name, matches.get(name)) for name in first_names), *unpaired]


def _has_same_rows(
    audits: tuple[StoredAudit, ...], corpus_names: tuple[str | None, ...]
) -> bool | None:
    """Return whether the named corpora have equal fingerprints, or None if one is not stored."""
    pairs = zip(audits, corpus_names, strict=True)
    return _compare_digests(*(audit.summary["fingerprints"].get(name) for audit, name in pairs))


def _compare_digests(
    first_digest: str | int | None, second_digest: str | int | None
) -> bool | None:
    """Return whether the digests are equal, or None if one is missing, as in older audits."""
    return None if None in (first_digest, second_digest) else first_digest == second_digest


def _compare_scores(
    audits: tuple[StoredAudit, ...], corpus_names: tuple[str | None, ...]
) -> dict[str, Any]:
    """Return both audits' row count, accuracy, macro-F1 and consistency for a corpus pair."""
    summaries = [
        audit.summary["corpora"].get(name, {})
        for audit, name in zip(audits, corpus_names, strict=True)
    ]
    scores = {key: [summary.get(key) for summary in summaries] for key in _SCORE_KEYS}
    return {
        "names": list(corpus_names),
        "is_same_data": _has_same_rows(audits, corpus_names),
    } | scores


def _compare_shortcuts(
    audits: tuple[StoredAudit, ...], label_by_key: dict[str, str]
) -> list[dict[str, Any]]:
    """Return one row per (label, word) pair with the shortcut metrics of both audits.

    Words that either audit was requested to test come first, by descending reliance. The top-ranked
    words of either audit follow. `label_by_key` maps normalized labels to display names.
    """
    tables = [
        {(normalize_label(row["label"]), row["word"]): row for row in audit.read_rows("shortcuts")}
        for audit in audits
    ]
    requested_words = {
        word for audit in audits for word in audit.summary.get("shortcuts", {}).get("asked", ())
    }

    def get_max_reliance(key: tuple[str, str]) -> float:
        """Return the higher reliance of a (label, word) pair in the two audits, or else 0."""
        return max(table.get(key, {}).get("reliance") or 0 for table in tables)

    sort_keys: dict[tuple[str, str], tuple[Any, ...]] = {
        key: (0, -get_max_reliance(key), key)
        if key[1] in requested_words
        else (1, key[0], row["rank"], key[1])
        for table in reversed(tables)
        for key, row in table.items()
        if key[1] in requested_words
        or (row["rank"] <= report_limits.MAX_SHORTCUTS and key[0] in label_by_key)
    }
    return [
        {
            "label": label_by_key.get(key[0], key[0]),
            "word": key[1],
            "asked": key[1] in requested_words,
        }
        | {name: [table.get(key, {}).get(name) for table in tables] for name in _EVIDENCE_COLUMNS}
        for key in sorted(sort_keys, key=sort_keys.__getitem__)
    ]


def _compare_keywords(
    audits: tuple[StoredAudit, ...], label_key: str, label: str
) -> dict[str, Any]:
    """Return each audit's top keywords for `label`, whose normalized form is `label_key`.

    The list is empty for an audit that does not explain the label.
    """
    word_lists = []
    for audit in audits:
        audit_label = next(
            (name for name in audit.summary["labels"] if normalize_label(name) == label_key), label
        )
        condition = (pc.field("corpus") == audit.first_corpus) & (pc.field("label") == audit_label)
        is_top_ranked = pc.field("rank") <= report_limits.MAX_KEYWORDS
        rows = audit.read_rows("keywords", condition & is_top_ranked)
        assessment = audit.summary.get("assessment")
        never_predicted = assessment["never_predicted_labels"] if assessment else ()
        is_explained = (
            report_limits.is_explainable(assessment) and audit_label not in never_predicted
        )
        word_lists.append([row["word"] for row in rows] if is_explained else [])
    return {"label": label, "words": word_lists}
