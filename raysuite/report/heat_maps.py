"""Convert word attributions to heat maps, and fit a page's documents into its size budget."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

# Full saturation requires at least this change in log-odds, so that small effects stay pale.
_MIN_FULL_SHADE_LOG_ODDS = 1.0
_MIN_LISTED_SHADE = 0.15
# Near a probability of 1, arbitrary words move the log-odds. Only the top word may be below this.
_MIN_LISTED_EFFECT = 0.001
_MAX_LISTED_WORDS = 5
_TOO_LONG_CAPTION = (
    "This text is too long to measure its words by deletion here. The colours show the model's "
    "audit.method, which only estimates their importance."
)

# These budgets keep a page under 5 MB.
_MAX_GALLERY_BYTES = 2_600_000
_MAX_EXAMPLE_BYTES = 700_000
_BYTES_PER_SPAN = 90
_BYTES_PER_CONCEPT = 500
_QUANTIZATION_STEPS = 10_000
_DISPLAYED_KEYS = ("corpus", "id", "gold", "prediction", "confidence", "rank", "text", "truncated")


class TextSegment(NamedTuple):
    """A span of a document's text, with its styling in a heat map."""

    text: str
    weight: float | None  # None for text between words, and for text that the model did not read
    shade: float  # from 0 to 1, relative to the document's largest attribution
    is_aspect: bool = False
    is_opinion: bool = False
    is_opposing: bool = False  # True if deletion raises the probability of the prediction
    tooltip: str = ""


class EvidenceSummary(NamedTuple):
    """The main words for and against a prediction, and a caption on how they were measured.

    Each list holds (word, formatted change in the prediction's probability on deletion), largest
    first.
    """

    supporting: list[tuple[str, str]]
    opposing: list[tuple[str, str]]
    caption: str


def compute_shades(document: dict[str, Any]) -> list[float]:
    """Return each word's shade from -1 to 1. Negative is evidence against the prediction."""
    if document.get("occlusion"):
        values = [word["evidence"] or 0.0 for word in document["words"]]
        scale = max([_MIN_FULL_SHADE_LOG_ODDS, *map(abs, values)])
    else:
        values = [word["weight"] for word in document["words"]]
        scale = max(values, default=0.0) or 1.0
    return [value / scale for value in values]


def get_effects(document: dict[str, Any]) -> list[float | None]:
    """Return the probability drops behind the shades of a document with `occlusion`."""
    return [
        word["effect"] if word["joint_effect"] is None else word["joint_effect"]
        for word in document["words"]
    ]


def build_shaded_segments(document: dict[str, Any]) -> list[TextSegment]:
    """Split a document into shaded words and unshaded gaps that concatenate to its text."""
    text, words, shades = document["text"], document["words"], compute_shades(document)
    effects = get_effects(document) if document.get("occlusion") else None
    # Several tokens can encode one character, as the bytes of an emoji do.
    groups: list[list[int]] = []
    ends: list[int] = []
    for index, word in enumerate(words):
        if groups and word["start"] < ends[-1]:
            groups[-1].append(index)
            ends[-1] = max(ends[-1], word["end"])
        else:
            groups.append([index])
            ends.append(word["end"])
    group_shades = [sum(shades[index] for index in group) for group in groups]
    scale = max([1.0, *map(abs, group_shades)])

    aspect_spans = [document["aspect"]] if document["aspect"] else []
    segments, position = [], 0
    for group, end, group_shade in zip(groups, ends, group_shades, strict=True):
        start, weight = words[group[0]]["start"], sum(words[index]["weight"] for index in group)
        is_aspect, is_opinion = (
            any(span["start"] < end and start < span["end"] for span in spans)
            for spans in (aspect_spans, document["opinions"])
        )
        strongest_index = max(group, key=lambda index: abs(shades[index]))
        tooltip = f"{weight:.3f}" if effects is None else _format_tooltip(effects[strongest_index])
        shade, is_opposing = abs(group_shade) / scale, group_shade < 0
        segments += [
            TextSegment(text[position:start], None, 0.0),
            TextSegment(
                text[start:end], weight, shade, is_aspect, is_opinion, is_opposing, tooltip
            ),
        ]
        position = end
    segments.append(TextSegment(text[position:], None, 0.0))
    return [segment for segment in segments if segment.text]


def summarize_evidence(document: dict[str, Any]) -> EvidenceSummary | None:
    """Return the main words for and against the prediction, or None without `occlusion`."""
    if "occlusion" not in document:
        return None
    if document["occlusion"] is None:
        return EvidenceSummary([], [], _TOO_LONG_CAPTION)
    shades, effects = compute_shades(document), get_effects(document)

    def list_words(sign: int) -> list[tuple[str, str]]:
        """Return the top supporting (`sign` 1) or opposing (-1) words with their effects."""
        ranking = sorted(range(len(shades)), key=lambda index: -sign * shades[index])
        return [
            (document["words"][index]["word"], _format_change(effect))
            for index in ranking[:_MAX_LISTED_WORDS]
            if sign * shades[index] >= _MIN_LISTED_SHADE
            and (effect := effects[index]) is not None
            and (abs(effect) >= _MIN_LISTED_EFFECT or shades[index] == 1)
        ]

    supporting = list_words(1)
    return EvidenceSummary(supporting, list_words(-1), _build_caption(document, bool(supporting)))


def _build_caption(document: dict[str, Any], has_support: bool) -> str:
    """Return caveats on a document's occlusion: unmeasured words, joint deletion or no support."""
    occlusion, word_count = document["occlusion"], len(document["words"])
    sentences = []
    if occlusion["measured_words"] < occlusion["deletable_words"]:
        sentences.append(
            f"{occlusion['measured_words']} of {word_count:,} words were measured: "
            "those that cheaper methods rank highest."
        )
    if occlusion["joint_words"]:
        sentences.append(
            "No measured word decides alone. Deleting the top "
            f"{occlusion['joint_words']:,} words together lowers the probability to "
            f"{occlusion['joint_probability']:.1%}, so the top words are each measured with "
            "the rest of them deleted."
        )
    elif not has_support:
        sentences.append("No measured word clearly supports the prediction.")
    return " ".join(sentences)


def _format_change(effect: float) -> str:
    """Format the probability drop `effect` as a signed change in percentage points."""
    percentage_points = -100 * effect
    decimal_count = 1 if abs(percentage_points) >= 0.1 else 3
    return f"{percentage_points:+.{decimal_count}f}"


def _format_tooltip(effect: float | None) -> str:
    """Return a word's tooltip with its effect on deletion. None means not measured."""
    return "Not measured" if effect is None else f"If deleted: {_format_change(effect)} points"


def pack_gallery(documents: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Encode `documents` compactly for dialog.js, skipping those that exceed the byte budget.

    `documents` must be in priority order. Words become ids in a shared vocabulary, and weights
    become integers.
    """
    vocabulary: dict[str, int] = {}
    packed, remaining_bytes = [], _MAX_GALLERY_BYTES
    for document in documents:
        words = document["words"]
        new_words = {word["word"] for word in words} - vocabulary.keys()
        new_word_ids = {
            word: len(vocabulary) + offset for offset, word in enumerate(sorted(new_words))
        }
        ends = [0, *(word["end"] for word in words)]
        entry = {key: document[key] for key in _DISPLAYED_KEYS} | {
            "aspect": document["aspect"],
            "gaps": [word["start"] - end for word, end in zip(words, ends, strict=False)],
            "lengths": [word["end"] - word["start"] for word in words],
            "words": [
                new_word_ids.get(word["word"], vocabulary.get(word["word"])) for word in words
            ],
            **_pack_attributions(document),
            "concepts": {
                concept: _quantize_weights(words, f"concept_{concept}")
                for concept in document["shaded"]
            },
        }
        if (byte_count := _count_json_bytes([entry, sorted(new_words)])) <= remaining_bytes:
            packed.append(entry)
            vocabulary |= new_word_ids
            remaining_bytes -= byte_count
    return {"vocabulary": list(vocabulary), "documents": packed, "steps": _QUANTIZATION_STEPS}


def select_examples_within_budget(examples: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the examples, in order, whose estimated HTML size fits `_MAX_EXAMPLE_BYTES`."""
    selected, remaining_bytes = [], _MAX_EXAMPLE_BYTES
    for example in examples:
        markup_bytes = _BYTES_PER_SPAN * len(example["words"])
        markup_bytes += _BYTES_PER_CONCEPT * len(example["concepts"])
        if (byte_count := _count_json_bytes(example["text"]) + markup_bytes) <= remaining_bytes:
            selected.append(example)
            remaining_bytes -= byte_count
    return selected


def _pack_attributions(document: dict[str, Any]) -> dict[str, Any]:
    """Return a document's quantized word weights, with its effects and evidence if measured.

    A document without `occlusion` has the weights of an explicit `audit.method`, or comes from an
    older audit.
    """
    evidence = summarize_evidence(document)
    packed = {"evidence": evidence._asdict()} if evidence else {}
    if not document.get("occlusion"):
        return packed | {"weights": _quantize_weights(document["words"], "weight")}
    return packed | {
        "weights": [round(shade * _QUANTIZATION_STEPS) for shade in compute_shades(document)],
        "effects": [
            effect and round(effect * _QUANTIZATION_STEPS) for effect in get_effects(document)
        ],
    }


def _quantize_weights(words: list[dict[str, Any]], key: str) -> list[int]:
    """Return each word's value for `key` as an integer in units of 1 / `_QUANTIZATION_STEPS`."""
    return [round(word[key] * _QUANTIZATION_STEPS) for word in words]


def _count_json_bytes(content: Any) -> int:
    """Estimate the size of `content` as JSON in a page, including escaped HTML characters."""
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    return len(text.encode()) + 5 * sum(map(text.count, "<>&'\""))
