"""Parsers for the fixed ABSA formats: ARTS, TextFlint, ASTE, PyABSA, SemEval, R-GAT and TOWE."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element

import pyarrow as pa
from defusedxml import DefusedXmlException, ElementTree
from pydantic import BaseModel, ConfigDict, Field

from raysuite.config.schema import DataSettings
from raysuite.data.readers.absa.records import (
    ASPECT_NOT_IN_TEXT,
    NOT_IN_SEMEVAL,
    NOT_TRANSFORMED,
    NULL_TARGET,
    AspectRow,
    MalformedRecordError,
    merge_duplicate_targets,
    wrap_record_errors,
)
from raysuite.data.readers.absa.spans import (
    JoinedTokens,
    decode_cell,
    find_nearest_span,
    is_similar_text,
    iter_tag_runs,
    normalize_term,
    require_same_length,
    restore_brackets,
    split_tagged_words,
)
from raysuite.data.readers.columns import ColumnRequest
from raysuite.data.readers.delimited import DelimitedFile
from raysuite.data.readers.discovery import find_xml_files
from raysuite.data.readers.json_files import iter_json_records
from raysuite.data.readers.text_io import iter_nonblank_lines, read_full_text
from raysuite.data.schema import ParsedToken, Span
from raysuite.errors import UserError
from raysuite.storage.filesystem import Location

ASTE_SEPARATOR = "####"

ASPECT_PLACEHOLDER = re.compile(r"\$T\$", re.IGNORECASE)
ASPECT_MARKER = re.compile(r"\[(?:[BE]-)?ASP\]", re.IGNORECASE)
_MARKED_TERM = re.compile(r"\[(?:B-)?ASP\](.*?)\[(?:E-)?ASP\]", re.IGNORECASE)
_LABEL_SEPARATOR = re.compile(r"\$LABEL\$|!sent!", re.IGNORECASE)
_TREEBANK_QUOTE = re.compile(r"(?<!\S)(?:``?|'')(?!\S)")
_UNLABELED_VALUES = ("", "-100", "-999")  # PyABSA's padding labels


class _ArtsRecord(BaseModel):
    """The optional id and the validation options common to all ARTS and TextFlint records."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_min_length=0)

    id: str | None = None


class _ArtsTerm(_ArtsRecord):
    """An aspect term with its character offsets, polarity and opinion words."""

    term: str
    start: int = Field(alias="from")
    end: int = Field(alias="to")
    polarity: str | None = None
    opinion_words: list[str] = []
    opinion_position: list[tuple[int, int]] = []


class _ArtsEnrichedRecord(_ArtsTerm):
    """A sentence with one aspect term."""

    sentence: str


class _ArtsTermListRecord(_ArtsRecord):
    """A sentence with all its terms. `trans_id` names the one that TextFlint transformed."""

    sentence: str
    term_list: dict[str, _ArtsTerm]
    trans_id: str | None = None


def read_arts_enriched(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield the rows of ARTS JSON that has one aspect term per record."""
    for location, key, content in iter_json_records(path, settings.encoding):
        with wrap_record_errors(path, location):
            record = _ArtsEnrichedRecord.model_validate(content)
            # Only the key distinguishes an original from its variants.
            yield _build_arts_row(AspectRow(location, record.sentence, id=key or record.id), record)


def read_arts_term_lists(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield a row per aspect of ARTS or TextFlint JSON that has a `term_list` per sentence."""
    for location, key, content in iter_json_records(path, settings.encoding):
        with wrap_record_errors(path, location):
            record = _ArtsTermListRecord.model_validate(content)
            if record.trans_id is not None and record.trans_id not in record.term_list:
                raise MalformedRecordError(
                    f"its trans_id {record.trans_id!r} is not in its term_list"
                )
            sentence = AspectRow(location, record.sentence, id=key or record.id)
            targets = []
            for term_id, term in record.term_list.items():
                row = _build_arts_row(replace(sentence, id=term_id), term)
                # A transformation rewrites the sentence for one term, and may invalidate others.
                if record.trans_id not in (None, term_id):
                    row = replace(row, polarities=[], no_label_reason=NOT_TRANSFORMED)
                targets.append(row)
            yield from merge_duplicate_targets(sentence, targets)


def _build_arts_row(sentence: AspectRow, term: _ArtsTerm) -> AspectRow:
    """Return `sentence` with the aspect span, polarity and opinion spans of `term`."""
    if len(term.opinion_words) != len(term.opinion_position):
        raise MalformedRecordError(
            f"{term.term!r} needs one opinion_position for each of its opinion_words"
        )
    opinions = [
        find_nearest_span(sentence.text, word, *offsets)
        for word, offsets in zip(term.opinion_words, term.opinion_position, strict=True)
    ]
    return replace(
        sentence,
        aspect=find_nearest_span(sentence.text, term.term, term.start, term.end),
        no_aspect_reason=ASPECT_NOT_IN_TEXT,
        polarities=[term.polarity] if term.polarity else [],
        opinions=list(filter(None, opinions)),
        unmatched_opinion_count=opinions.count(None),
    )


class _AsteLine(BaseModel):
    """The (target token indices, opinion token indices, polarity) triplets of an ASTE line."""

    triplets: list[tuple[list[int], list[int], str]]


def read_aste_v2(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield a row per aspect from lines of the form `sentence####triplets`."""
    for location, line in iter_nonblank_lines(path, settings.encoding):
        with wrap_record_errors(path, location):
            words, separator, triplet_text = line.rpartition(ASTE_SEPARATOR)
            if not separator or isinstance(triplets := decode_cell(triplet_text), str):
                raise MalformedRecordError(
                    "it does not end in triplets such as ####[([1], [3], 'POS')]"
                )
            tokens = JoinedTokens(words.split())
            sentence = AspectRow(location, tokens.text)
            targets = [
                replace(
                    sentence,
                    aspect=_get_covering_span(tokens, target) if target else None,
                    no_aspect_reason=NULL_TARGET,
                    polarities=[polarity],
                    opinions=[_get_covering_span(tokens, opinion)] if opinion else [],
                )
                for target, opinion, polarity in _AsteLine(triplets=triplets).triplets
            ]
            yield from merge_duplicate_targets(sentence, targets)


def read_aste_v1(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield a row per aspect from lines of the form `sentence####target tags####opinion tags`."""
    for location, line in iter_nonblank_lines(path, settings.encoding):
        with wrap_record_errors(path, location):
            if len(fields := line.split(ASTE_SEPARATOR)) != 3:
                raise MalformedRecordError("it is not sentence####target tags####opinion tags")
            words, target_tags = split_tagged_words(fields[1], "=", r"O|T+-\w+")
            _, opinion_tags = split_tagged_words(fields[2], "=", r"O|S+")
            require_same_length(target_tags, opinion_tags)
            tokens = JoinedTokens(words)
            sentence = AspectRow(location, tokens.text)
            opinions = [
                (len(tag), tokens.get_span(*run)) for tag, *run in iter_tag_runs(opinion_tags)
            ]
            targets = []
            for tag, *run in iter_tag_runs(target_tags):
                # A target tagged TT has the opinions tagged SS.
                tag_prefix, polarity = tag.split("-")
                target_opinions = [span for length, span in opinions if length == len(tag_prefix)]
                targets.append(
                    AspectRow(
                        location, tokens.text, tokens.get_span(*run), [polarity], target_opinions
                    )
                )
            yield from merge_duplicate_targets(sentence, targets)


def _get_covering_span(tokens: JoinedTokens, token_indices: list[int]) -> Span:
    """Return the character span from the first to the last of `token_indices`."""
    return tokens.get_span(min(token_indices), max(token_indices) + 1)


def read_placeholder_format(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield a row for every three lines: a sentence with `$T$`, its term and its polarity."""
    lines = iter_nonblank_lines(path, settings.encoding)
    for location, sentence in lines:
        next_lines = [line for _, line in itertools.islice(lines, 2)]
        with wrap_record_errors(path, location):
            has_placeholder = [
                bool(ASPECT_PLACEHOLDER.search(line)) for line in (sentence, *next_lines)
            ]
            if has_placeholder != [True, False, False]:
                raise MalformedRecordError(
                    "a row is three lines: a sentence with $T$, its term, its polarity"
                )
        term, polarity = next_lines
        # Where `$T$` occurs several times, the first is the aspect.
        before, *after = ASPECT_PLACEHOLDER.split(sentence)
        yield _build_marked_row(location, before, term, term.join(after), polarity)


def read_pyabsa_inference(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield a row per `[B-ASP]term[E-ASP]`, with the polarities that follow `$LABEL$`, if any."""
    for location, line in iter_nonblank_lines(path, settings.encoding):
        sentence, _, label_text = _LABEL_SEPARATOR.sub("\n", line, count=1).partition("\n")
        segments = _MARKED_TERM.split(sentence)  # the terms are at the odd indices
        term_indices = range(1, len(segments), 2)
        polarities = label_text.split(",") if label_text.strip() else [""] * len(term_indices)
        with wrap_record_errors(path, location):
            if any(map(ASPECT_MARKER.search, segments)):
                raise MalformedRecordError("each [B-ASP] needs one [E-ASP] after it")
            if term_indices and len(polarities) != len(term_indices):
                raise MalformedRecordError(
                    f"it has {len(term_indices)} aspect(s) and {len(polarities)} label(s)"
                )
        if not term_indices:
            yield _build_marked_row(location, sentence, "", "", label_text)
        for index, polarity in zip(term_indices, polarities, strict=False):
            yield _build_marked_row(
                location,
                "".join(segments[:index]),
                segments[index],
                "".join(segments[index + 1 :]),
                polarity,
            )


def _build_marked_row(
    location: str, before: str, term: str, after: str, polarity: str
) -> AspectRow:
    """Build a row whose text is `before + term + after`, normalized, with `term` as its aspect."""
    text = _normalize_treebank_text(before + term + after)
    text_through_term = _normalize_treebank_text(before + term)
    start = len(text_through_term) - len(_normalize_treebank_text(term))
    aspect = Span(start=start, end=len(text_through_term)) if term.strip() else None
    return AspectRow(
        location, text, aspect, [] if polarity.strip() in _UNLABELED_VALUES else [polarity]
    )


def _normalize_treebank_text(text: str) -> str:
    """Restore Treebank-escaped quotes and brackets, and collapse whitespace."""
    # These files were tokenized row by row, so one sentence has ` in one row and ' in the next.
    text = _TREEBANK_QUOTE.sub(lambda match: "'" if match[0] == "`" else '"', text)
    return restore_brackets(" ".join(text.split()))


def read_semeval(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield a row per aspect of SemEval 2014 (`aspectTerm`) or 2015 and 2016 (`Opinion`) XML."""
    elements = _parse_semeval_sentences(path, settings.encoding)
    for sentence_number, element in enumerate(elements, start=1):
        sentence_id = element.get("id")
        location = f"sentence {sentence_number}" + (f" (id {sentence_id})" if sentence_id else "")
        with wrap_record_errors(path, location):
            if (text := element.find("text")) is None:
                raise MalformedRecordError("it has no <text>")
            sentence = AspectRow(location, "".join(text.itertext()), id=sentence_id)
            targets = [*element.iter("aspectTerm"), *element.iter("Opinion")]
            yield from merge_duplicate_targets(
                sentence, [_build_semeval_row(sentence, target) for target in targets]
            )


def _parse_semeval_sentences(path: Location, encoding: str) -> list[Element]:
    """Parse the XML file at `path`, rejecting entities, and return its `<sentence>` elements."""
    try:
        root = ElementTree.fromstring(read_full_text(path, encoding))
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not well-formed XML: {error}.") from None
    except DefusedXmlException:
        raise UserError(f"{path} declares XML entities, which are not read. Remove them.") from None
    if not (sentences := list(root.iter("sentence"))):
        raise UserError(f"{path} is not SemEval XML: it has no <sentence> elements.")
    return sentences


def _build_semeval_row(sentence: AspectRow, element: Element) -> AspectRow:
    """Return `sentence` with the polarity and aspect span of the target `element`."""
    polarity = element.get("polarity")
    row = replace(sentence, polarities=[polarity] if polarity else [])
    term = element.get("term", element.get("target"))
    if not term:
        return row
    if term == "NULL":
        return replace(row, no_aspect_reason=NULL_TARGET)
    try:
        start, end = int(element.get("from", "")), int(element.get("to", ""))
    except ValueError:
        raise MalformedRecordError(f"{term!r} needs whole numbers in `from` and `to`") from None
    return replace(
        row,
        aspect=find_nearest_span(row.text, term, start, end),
        no_aspect_reason=ASPECT_NOT_IN_TEXT,
    )


class SemEvalPolarityIndex:
    """SemEval targets by sentence id and text, to label pre-tokenized copies of the sentences."""

    def __init__(self, location: str, settings: DataSettings) -> None:
        self._rows_by_text: dict[str, list[AspectRow]] = defaultdict(list)
        self._rows_by_id: dict[str | None, list[AspectRow]] = defaultdict(list)
        for path in find_xml_files(location):
            for row in read_semeval(path, settings):
                if row.aspect:
                    self._rows_by_text[_keep_alphanumerics(row.text)].append(row)
                    self._rows_by_id[row.id].append(row)

    def attach_polarities(self, row: AspectRow) -> AspectRow:
        """Return `row` with the polarities of its matching SemEval targets, which may be none."""
        matches = _match_target(row, self._match_sentence(row)) if row.aspect else []
        polarities = [polarity for match in matches for polarity in match.polarities]
        return replace(row, polarities=polarities, no_label_reason=NOT_IN_SEMEVAL)

    def _match_sentence(self, row: AspectRow) -> list[AspectRow]:
        """Return the SemEval rows for `row`, matched by id and similar text, else by text."""
        # An id alone is ambiguous, because the domains of one year reuse the same ids.
        id_matches = [
            candidate
            for candidate in self._rows_by_id[row.id]
            if is_similar_text(candidate.text, row.text)
        ]
        return id_matches or self._rows_by_text[_keep_alphanumerics(row.text)]


def _match_target(row: AspectRow, candidates: list[AspectRow]) -> list[AspectRow]:
    """Return the nearest `candidates` with the term of `row`, or else those that overlap it."""
    term, start, end = _compute_target_key(row)
    targets = [(candidate, *_compute_target_key(candidate)) for candidate in candidates]
    if term_matches := [
        (abs(other_start - start), candidate)
        for candidate, other_term, other_start, _ in targets
        if other_term == term
    ]:
        min_distance = min(distance for distance, _ in term_matches)
        return [candidate for distance, candidate in term_matches if distance == min_distance]
    return [
        candidate
        for candidate, _, other_start, other_end in targets
        if other_start < end and start < other_end
    ]


def _compute_target_key(row: AspectRow) -> tuple[str, int, int]:
    """Return the aspect's normalized term, start and end, counted in alphanumeric characters.

    These are invariant under tokenization.
    """
    assert row.aspect is not None
    term = _keep_alphanumerics(row.text[row.aspect["start"] : row.aspect["end"]])
    start = len(_keep_alphanumerics(row.text[: row.aspect["start"]]))
    return term, start, start + len(term)


def _keep_alphanumerics(text: str) -> str:
    """Return the letters and digits of `normalize_term(text)`."""
    return "".join(filter(str.isalnum, normalize_term(text)))


class _RgatRecord(BaseModel):
    """A sentence of R-GAT's JSON: its tokens, their dependencies and its aspects."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_min_length=0)

    tokens: list[str]
    dependencies: list[tuple[str, int, int]] = []  # relation, head, dependent; counted from 1
    aspect_sentiment: list[tuple[str, str]]
    from_to: list[tuple[int, int]]


def read_rgat(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield a row per aspect of R-GAT's JSON, with the sentence's dependency parse."""
    for location, _, content in iter_json_records(path, settings.encoding):
        with wrap_record_errors(path, location):
            record = _RgatRecord.model_validate(content)
            if len(record.aspect_sentiment) != len(record.from_to):
                raise MalformedRecordError("it needs one from_to for each aspect_sentiment")
            tokens = JoinedTokens(record.tokens)
            sentence = AspectRow(
                location, tokens.text, parse=_build_rgat_parse(tokens, record.dependencies)
            )
            targets = []
            for (term, polarity), (first_token, _end) in zip(
                record.aspect_sentiment, record.from_to, strict=True
            ):
                # `from_to` is [start, end), but was counted by another tokenizer than `tokens`
                # and may be a few words off. So it only says which occurrence is meant.
                start = sum(span["end"] - span["start"] + 1 for span in tokens.spans[:first_token])
                aspect = find_nearest_span(tokens.text, restore_brackets(term), start, start)
                row = replace(sentence, aspect=aspect, no_aspect_reason=ASPECT_NOT_IN_TEXT)
                targets.append(replace(row, polarities=[polarity]))
            yield from merge_duplicate_targets(sentence, targets)


def _build_rgat_parse(
    tokens: JoinedTokens, arcs: list[tuple[str, int, int]]
) -> list[ParsedToken] | None:
    """Build a parse from 1-based (relation, head, dependent) `arcs`; None if there are none."""
    if not arcs:
        return None
    relations, heads, dependents = zip(*sorted(arcs, key=lambda arc: arc[2]), strict=True)
    if list(dependents) != list(range(1, len(tokens.spans) + 1)):
        raise MalformedRecordError("its dependencies must name each token once, counting from 1")
    return tokens.build_parse(heads, relations)


def read_towe(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Return a row per aspect of a TOWE table, with polarities from `data.polarities` if set."""
    rows = []
    for _, sentence_rows in itertools.groupby(
        _iter_towe_rows(path, settings), key=lambda row: (row.id, row.text)
    ):
        targets = list(sentence_rows)
        rows += merge_duplicate_targets(targets[0], targets)
    if settings.polarities is not None:
        rows = list(
            map(SemEvalPolarityIndex(settings.polarities, settings).attach_polarities, rows)
        )
        if rows and not any(row.polarities for row in rows):
            raise UserError(
                f"{settings.polarities} gives no polarity to any row of {path}. Point "
                "data.polarities at the SemEval XML of the same year, domain and split."
            )
    return iter(rows)


def _iter_towe_rows(path: Location, settings: DataSettings) -> Iterator[AspectRow]:
    """Yield an unlabeled row for each target span in the BIO tags of a TOWE table."""
    column_settings = DataSettings(
        id="s_id", text="target_tags", label="opinion_words_tags", encoding=settings.encoding
    )
    table = DelimitedFile.open(path, ColumnRequest(column_settings, "required"))
    records = (record for batch in table.iter_batches() for record in pa.table(batch).to_pylist())
    for record_number, record in enumerate(records, start=1):
        with wrap_record_errors(path, location := f"record {record_number}"):
            words, target_tags = split_tagged_words(record["text"], "\\", "[BIO]")
            _, opinion_tags = split_tagged_words(record["label"], "\\", "[BIO]")
            require_same_length(target_tags, opinion_tags)
            tokens = JoinedTokens(words)
            row = AspectRow(
                location,
                tokens.text,
                opinions=_decode_bio_spans(tokens, opinion_tags),
                id=record["id"],
            )
            aspects = _decode_bio_spans(tokens, target_tags)
            yield from [replace(row, aspect=span) for span in aspects] or [row]


def _decode_bio_spans(tokens: JoinedTokens, tags: list[str]) -> list[Span]:
    """Return the character span of each run of tokens that the BIO `tags` mark."""
    return [tokens.get_span(*match.span()) for match in re.finditer("[BI]I*", "".join(tags))]
