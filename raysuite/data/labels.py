"""Normalization of labels, so that spelling variants count as one class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

MAX_LABELS = 1000


def clean_label(raw_label: str) -> str:
    """Collapse whitespace and drop a zero decimal part (`1.0` becomes `1`). Case is kept."""
    return re.sub(r"^([+-]?\d+)\.0+$", r"\1", " ".join(raw_label.split()))


def normalize_label(raw_label: str) -> str:
    """Return the key by which labels are compared: NFKC-normalized, cleaned and case-folded."""
    return clean_label(unicodedata.normalize("NFKC", raw_label)).casefold()


def merge_label_counts(raw_label_counts: Counter[str]) -> dict[str, int]:
    """Sum the counts of each label's variants under its most frequent spelling.

    The result is ordered by `sort_labels`.
    """
    name_by_key: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for raw_label, count in sorted(
        raw_label_counts.items(), key=lambda entry: (-entry[1], entry[0])
    ):
        counts[name_by_key.setdefault(normalize_label(raw_label), raw_label)] += count
    return {name: counts[name] for name in sort_labels(counts)}


def sort_labels(names: Iterable[str]) -> list[str]:
    """Sort integer labels by value, followed by the other labels alphabetically."""

    def get_sort_key(name: str) -> tuple[float, str]:
        """Order integer names by value, then all other names case-insensitively."""
        return (
            int(name) if re.fullmatch(r"[+-]?\d{1,18}", name) else float("inf"),
            name.casefold(),
        )

    return sorted(names, key=get_sort_key)


def get_label_indices(raw_labels: Iterable[str | None], label_names: list[str]) -> list[int | None]:
    """Return the index of each label in `label_names`, or None if it is missing or unknown."""
    raw_labels = list(raw_labels)
    index_by_key = {normalize_label(name): index for index, name in enumerate(label_names)}
    index_by_raw_label = {
        raw_label: index_by_key.get(normalize_label(raw_label))
        for raw_label in set(raw_labels)
        if raw_label is not None
    }
    return [
        None if raw_label is None else index_by_raw_label[raw_label] for raw_label in raw_labels
    ]
