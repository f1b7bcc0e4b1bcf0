"""Dependency parsing with spaCy, and the aspect-rooted relation tags that R-GAT reads."""

import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from raysuite.data.readers.absa.spans import build_parsed_tokens
from raysuite.data.schema import NO_HEAD, ParsedToken, Span
from raysuite.errors import UserError

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc


# The parser of spaCy's pipelines reads only their `tok2vec` or `transformer`.
_EXCLUDED_COMPONENTS = (
    "attribute_ruler",
    "entity_ruler",
    "lemmatizer",
    "morphologizer",
    "ner",
    "senter",
    "tagger",
    "textcat",
    "trainable_lemmatizer",
)

# A tag id is an index into these tags followed by the relations of the training data.
FIXED_TAGS = ("<blank>", "<unknown>", "<2>", "<3>", "<4>", "<unconnected>")
_MAX_TREE_DISTANCE = 4
_PUNCTUATION_RELATION = "punct"


class DependencyParser:
    """A spaCy pipeline that returns parses as lists of `ParsedToken`."""

    def __init__(self, pipeline: "Language") -> None:
        self._pipeline = pipeline
        self.relations: list[str] = sorted(
            {relation.lower() for relation in pipeline.pipe_labels["parser"]}
        )

    def __call__(self, texts: Sequence[str]) -> list[list[ParsedToken]]:
        """Parse each text, omitting whitespace tokens. Each sentence has its own root."""
        max_length = max(map(len, texts), default=0)
        if max_length > self._pipeline.max_length:
            raise UserError(
                f"A text of {max_length:,} characters is too long to parse: spaCy takes up to "
                f"{self._pipeline.max_length:,}. Shorten it to the sentences around its aspect."
            )
        return [_convert_spacy_document(document) for document in self._pipeline.pipe(texts)]


@functools.cache
def load_parser(name: str) -> DependencyParser:
    """Load and cache the spaCy pipeline with the package name or directory `name`."""
    if missing := find_missing_parser_dependency(name):
        raise UserError("Cannot parse text: {}. {}".format(*missing))
    try:
        import spacy

        pipeline = spacy.load(
            Path(name).expanduser() if _is_pipeline_directory(name) else name,
            exclude=_EXCLUDED_COMPONENTS,
        )
    except (ImportError, OSError, ValueError, AttributeError) as error:
        raise UserError(
            f"Cannot load the spaCy pipeline {name}: {error} Reinstall it, or change data.parser."
        ) from None
    if "parser" not in pipeline.pipe_labels:
        raise UserError(f"The spaCy pipeline {name} has no parser. Name another with data.parser.")
    return DependencyParser(pipeline)


def find_missing_parser_dependency(name: str) -> tuple[str, str] | None:
    """Return (problem, fix) if spaCy or the pipeline `name` is not installed, else None.

    Neither of them is imported.
    """
    download_command = f"python -m spacy download {name}"
    if importlib.util.find_spec("spacy") is None:
        return "spaCy is not installed", f"Run: pip install 'raysuite[parse]' && {download_command}"
    if _is_pipeline_directory(name) or (name.isidentifier() and importlib.util.find_spec(name)):
        return None
    hint = "Point data.parser at a pipeline's name or directory."
    return (
        f"the spaCy pipeline {name} is not installed",
        f"Run: {download_command}" if name.isidentifier() else hint,
    )


def _is_pipeline_directory(name: str) -> bool:
    """Return whether `name` is the path of a saved spaCy pipeline."""
    return (Path(name).expanduser() / "config.cfg").is_file()


def _convert_spacy_document(document: "Doc") -> list[ParsedToken]:
    """Convert a spaCy `Doc` to parsed tokens, omitting whitespace tokens."""
    return build_parsed_tokens(
        document.text,
        [Span(start=token.idx, end=token.idx + len(token)) for token in document],
        [NO_HEAD if token.head.i == token.i else token.head.i for token in document],
        [token.dep_ for token in document],
    )


def compute_relation_tags(parse: Sequence[ParsedToken], aspect: Span) -> list[str]:
    """Return a tag for each token of `parse` that describes its relation to `aspect`.

    The tag is the dependency relation for a neighbor of the aspect, and otherwise the tree
    distance. The search is breadth-first from all aspect tokens at once; the first tag assigned
    wins.
    """
    neighbors: list[list[tuple[int, str]]] = [[] for _ in parse]
    for index, token in enumerate(parse):
        if token["head"] != NO_HEAD:
            neighbors[index].append((token["head"], token["relation"]))
            neighbors[token["head"]].append((index, token["relation"]))

    tags = {
        index: "<blank>"
        for index, token in enumerate(parse)
        if token["start"] < aspect["end"] and aspect["start"] < token["end"]
    }
    next_frontier = list(tags)
    for distance in range(1, _MAX_TREE_DISTANCE + 1):
        frontier, next_frontier = next_frontier, []
        for index, relation in (edge for token in frontier for edge in neighbors[token]):
            if index not in tags:
                tag = relation if distance == 1 else f"<{distance}>"
                tags[index] = "<blank>" if relation == _PUNCTUATION_RELATION else tag
                next_frontier.append(index)
    return [tags.get(index, "<unconnected>") for index in range(len(parse))]


def encode_relation_tags(tags: Sequence[str], relations: Sequence[str]) -> np.ndarray:
    """Return the index of each tag in `[*FIXED_TAGS, *relations]`, or that of `<unknown>`."""
    id_by_tag = {tag: tag_id for tag_id, tag in enumerate([*FIXED_TAGS, *relations])}
    return np.array([id_by_tag.get(tag, id_by_tag["<unknown>"]) for tag in tags], dtype=np.int32)
