"""Resolution of a file's column names to roles: text, label, spans, id and kept columns."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from raysuite.config.schema import DataSettings
from raysuite.errors import UserError, format_suggestion

LabelMode = Literal["required", "optional", "ignored"]
AspectMode = Literal["required", "optional", "ignored"]

KEEP_PREFIX = "keep:"
_COLUMN_ALIASES = {
    "text": (
        "review",
        "reviewtext",
        "sentence",
        "content",
        "body",
        "document",
        "comment",
        "tweet",
        "review_body",
    ),
    "label": ("labels", "class", "category", "sentiment", "polarity", "target", "topic"),
}
_RATING_NAMES = ("rating", "overall", "stars", "star_rating")
# The roles of the columns from which spans are built. `tokens` replaces `text`.
SPAN_ROLES = ("tokens", "aspect", "start", "opinions", "heads", "deprels")
# These are tried in order.
_ASPECT_NAMES = ("aspect_term", "aspect", "aspect_terms", "aspects")
_AMBIGUOUS_ASPECT_NAMES = ("term", "target")
_START_NAMES = ("aspect_start", "aspect_from", "start", "from")
_OPINION_NAMES = (
    "opinions",
    "opinion",
    "opinion_words",
    "opinion_word",
    "opinion_terms",
    "opinion_term",
    "opinion_spans",
    "rationales",
    "rationale",
    "rationale_spans",
)


class MissingColumnError(UserError):
    """A file lacks a required column."""


class MissingLabelsError(MissingColumnError):
    """Labels are required, but a file of a format without selectable columns has none."""


@dataclass(frozen=True)
class ColumnRequest:
    """The settings and modes that determine which columns to read from a file."""

    settings: DataSettings
    label_mode: LabelMode
    # The column names that a model was trained with, which take precedence over the aliases.
    training_columns: dict[str, str] = field(default_factory=dict)
    aspect_mode: AspectMode = "ignored"

    @property
    def needs_aspects(self) -> bool:
        """Return whether the file must have aspects, by `aspect_mode` or by `data.aspect`."""
        return self.aspect_mode == "required" or (
            self.aspect_mode == "optional" and bool(self.settings.aspect)
        )

    def resolve(
        self, names: Sequence[str], source: object, list_columns: Collection[str] = ()
    ) -> dict[str, str]:
        """Map `text`, `label`, `id`, `keep:NAME` and the `SPAN_ROLES` to the file's column names.

        `list_columns` are the columns that hold lists.
        """
        aspect_column = self.find_aspect_column(names)
        tokens_column = self._find_tokens_column(names, list_columns)
        requested_columns = {} if tokens_column else {"text": self.settings.text}
        if self.label_mode != "ignored":
            requested_columns["label"] = self.settings.label
        if self.settings.id:
            requested_columns["id"] = self.settings.id
        if self.aspect_mode != "ignored" and self.settings.aspect:
            requested_columns["aspect"] = self.settings.aspect
        if self.settings.opinions:
            requested_columns["opinions"] = self.settings.opinions
        requested_columns |= {KEEP_PREFIX + name: name for name in self.settings.keep}

        columns = {"tokens": tokens_column} if tokens_column else {}
        available_names = [name for name in names if name != aspect_column]
        for role, requested_name in requested_columns.items():
            setting = "data.keep" if role.startswith(KEEP_PREFIX) else f"data.{role}"
            matches = (
                _match_columns(names, [requested_name])
                if requested_name
                else self._infer_columns(available_names, role)
            )
            if (
                len(matches) > 1
                and role == "label"
                and self.label_mode == "optional"
                and not requested_name
            ):
                continue
            if len(matches) > 1:
                raise UserError(
                    f"{source}: {' and '.join(map(repr, matches))} could each be the {role} "
                    "column. "
                    + (f"Pass {setting}=NAME." if len(set(matches)) > 1 else "Rename one of them.")
                )
            if matches:
                columns[role] = matches[0]
            elif requested_name or role == "text" or self.label_mode == "required":
                raise _create_missing_column_error(source, names, requested_name or role, setting)
        if "label" in columns and columns["label"] == columns.get("text"):
            raise UserError(f"{source}: {columns['text']!r} cannot be both the text and the label.")
        return columns | self._resolve_span_columns(names, source, columns, aspect_column)

    def count_explicit_matches(self, columns: dict[str, str]) -> int:
        """Count the non-span `columns` that were resolved without falling back to an alias."""
        requested_columns = {"text": self.settings.text, "label": self.settings.label}
        return sum(
            bool(
                requested_columns.get(role, True)
                or _match_columns([name], [role, self.training_columns.get(role, role)])
            )
            for role, name in columns.items()
            if role not in SPAN_ROLES
        )

    def find_aspect_column(self, names: Sequence[str]) -> str | None:
        """Return the configured or inferred aspect column, or None if it is absent or ignored."""
        if self.aspect_mode == "ignored":
            return None
        if self.settings.aspect:
            return _find_unique_column(names, [self.settings.aspect])
        aliases = [self.training_columns.get("aspect", _ASPECT_NAMES[0]), *_ASPECT_NAMES]
        if self.aspect_mode == "required":
            aliases += _AMBIGUOUS_ASPECT_NAMES
        elif _find_unique_column(names, _START_NAMES):
            aliases.append("term")
        reserved_names = _match_columns(
            names, [self.settings.text or "text", self.settings.label or "label"]
        )
        return _find_unique_column([name for name in names if name not in reserved_names], aliases)

    def _find_tokens_column(
        self, names: Sequence[str], list_columns: Collection[str]
    ) -> str | None:
        """Return the `tokens` list column if the text is to be built from it, else None."""
        tokens_column = _find_unique_column(list(list_columns), ["tokens"])
        if self.settings.text:
            return (
                tokens_column
                if tokens_column in _match_columns(names, [self.settings.text])
                else None
            )
        # With a tokens column, an aspect given as a pair holds token indices, as do the opinions.
        has_token_spans = (
            _find_unique_column(names, [self.settings.aspect or "aspect"]) in list_columns
        )
        return tokens_column if has_token_spans or not self._infer_columns(names, "text") else None

    def _resolve_span_columns(
        self,
        names: Sequence[str],
        source: object,
        columns: dict[str, str],
        aspect_column: str | None,
    ) -> dict[str, str]:
        """Map the aspect, start, opinions and parse roles that are present to column names."""
        reserved_names = [columns.get(role) for role in ("text", "tokens", "label")]
        if self.needs_aspects and aspect_column is None:
            raise _create_missing_column_error(source, names, "aspect", "data.aspect")
        if aspect_column and aspect_column in reserved_names:
            raise UserError(
                f"{source}: {aspect_column!r} cannot be the aspect and the text or label too."
            )
        available_names = [name for name in names if name not in (*reserved_names, aspect_column)]
        aliases = [self.training_columns.get("opinions", _OPINION_NAMES[0]), *_OPINION_NAMES]
        span_columns = {
            "aspect": aspect_column,
            "opinions": columns.get("opinions") or _find_unique_column(available_names, aliases),
        }
        if "tokens" in columns:
            span_columns |= {
                role: _find_unique_column(available_names, [role]) for role in ("heads", "deprels")
            }
        elif aspect_column:
            span_columns["start"] = _find_unique_column(available_names, _START_NAMES)
        return {role: name for role, name in span_columns.items() if name}

    def _infer_columns(self, names: Sequence[str], role: str) -> list[str]:
        """Return the candidate columns for `role`: by training name, role name, then aliases."""
        # A training column named `tokens` is no hint here: a scalar one may hold token counts.
        training_name = self.training_columns.get(role, role)
        if (
            role == "label"
            and self.settings.label_map
            and (rating_columns := _match_columns(names, _RATING_NAMES))
        ):
            return _match_columns(names, [training_name]) or [
                *_match_columns(names, _COLUMN_ALIASES[role]),
                *rating_columns,
            ]
        return (
            _match_columns(
                names, [role if _normalize_name(training_name) == "tokens" else training_name]
            )
            or _match_columns(names, [role])
            or _match_columns(names, _COLUMN_ALIASES[role])
        )


def cast_to_string(source: object, role: str, name: str, column: pa.Array) -> pa.Array:
    """Cast `column` to strings, with NaN as null. Raise `UserError` if it is not scalar."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        raise create_non_scalar_error(source, role, name, column.type) from None


def create_non_scalar_error(
    source: object, role: str, column_name: str, content_type: object
) -> UserError:
    """Create the error for a column that does not hold one scalar value per row."""
    return UserError(
        f"{source}: the {role} column {column_name!r} holds {content_type}, and not one {role} "
        f"per row. Name another column with data.{role}=NAME."
    )


def _create_missing_column_error(
    source: object, names: Sequence[str], expected_name: str, setting: str
) -> MissingColumnError:
    """Create an error that lists the file's columns and names the `setting` that selects one."""
    hint = ""
    if expected_name == "label" and _match_columns(names, _RATING_NAMES):
        hint = " Or map the ratings: data.label_map=1-2:negative,4-5:positive."
    elif expected_name == "text" and any(" " in name.strip() for name in names):
        hint = " If the file has no header, pass data.header=false."
    formatted_names = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    return MissingColumnError(
        f"{source} has no column {expected_name!r}. Its columns are: {formatted_names}."
        f"{format_suggestion(expected_name, names)} Name the right one with {setting}=NAME.{hint}"
    )


def _find_unique_column(names: Sequence[str], aliases: Sequence[str]) -> str | None:
    """Return the column for the first of `aliases` that matches exactly one name, or None."""
    matches_per_alias = (_match_columns(names, [alias]) for alias in aliases)
    return next((matches[0] for matches in matches_per_alias if len(matches) == 1), None)


def _match_columns(names: Sequence[str], aliases: Sequence[str]) -> list[str]:
    """Return the `names` that match any of `aliases` after `_normalize_name`.

    For a single alias, exact matches take precedence.
    """
    if len(aliases) == 1 and aliases[0] in names:
        return [name for name in names if name == aliases[0]]
    return [name for name in names if _normalize_name(name) in map(_normalize_name, aliases)]


@lru_cache(1024)  # each of thousands of small files compares the same names
def _normalize_name(name: str) -> str:
    """Case-fold a column name and remove its whitespace, underscores and hyphens."""
    return re.sub(r"[\s_-]", "", name).casefold()
