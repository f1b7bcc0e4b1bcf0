"""Sentences with two aspects each, their opinion words and their parses."""

import json
import random

import pyarrow as pa

ASPECT_TERMS = ["lid", "strap", "cable", "frame", "zipper", "handle", "switch", "finish"]
OPINION_WORDS_BY_LABEL = {
    "positive": ["great", "superb", "lovely"],
    "negative": ["awful", "poor", "faulty"],
    "neutral": ["spare", "held"],
}
SENTENCE_ENDINGS = [[], ["at", "home"], ["in", "use"], ["for", "weeks"]]
DEPENDENCY_HEADS = [2, 3, 0, 3, 3, 7, 8, 3, 8]
DEPENDENCY_RELATIONS = ["det", "nsubj", "ROOT", "acomp", "cc", "det", "nsubj", "conj", "acomp"]


def generate_aspect_records(sentence_count, seed=0):
    """Return two JSON Lines records, one per aspect, for each generated sentence.

    An example is "The lid is great and the strap is poor at home .".
    """
    rng, records = random.Random(seed), []
    for _ in range(sentence_count):
        aspects, ending = rng.sample(ASPECT_TERMS, 2), rng.choice(SENTENCE_ENDINGS)
        labels = rng.choices(list(OPINION_WORDS_BY_LABEL), k=2)
        opinion_a, opinion_b = (rng.choice(OPINION_WORDS_BY_LABEL[label]) for label in labels)
        text = f"The {aspects[0]} is {opinion_a} and the {aspects[1]} is {opinion_b}"
        sentence = {
            "tokens": text.split(),
            "heads": [*DEPENDENCY_HEADS, *[8, 10][: len(ending)], 3],
            "deprels": [*DEPENDENCY_RELATIONS, *["prep", "pobj"][: len(ending)], "punct"],
        }
        sentence["tokens"] += [*ending, "."]
        for label, aspect_index in zip(labels, (1, 6), strict=True):
            spans = {
                "aspect": [aspect_index, aspect_index + 1],
                "opinions": [[aspect_index + 2, aspect_index + 3]],
            }
            records.append(sentence | spans | {"label": label})
    return records


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def to_example_table(records):
    """Convert `records` to the tokenizer's input columns, independently of raysuite's readers."""
    examples = []
    for record in records:
        tokens = record["tokens"]

        def to_character_span(start, stop, tokens=tokens):
            end = len(" ".join(tokens[:stop]))
            return {"start": end - len(" ".join(tokens[start:stop])), "end": end}

        edges = enumerate(zip(record["heads"], record["deprels"], strict=True))
        examples.append(
            {
                "text": " ".join(tokens),
                "aspect": to_character_span(*record["aspect"]),
                "opinions": [to_character_span(*token_range) for token_range in record["opinions"]]
                or None,
                "parse": [
                    to_character_span(token_index, token_index + 1)
                    | {"head": head - 1, "relation": relation.lower()}
                    for token_index, (head, relation) in edges
                ],
            }
        )
    return pa.Table.from_pylist(examples)
