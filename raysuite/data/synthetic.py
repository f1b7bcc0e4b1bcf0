"""A small synthetic review corpus with one planted shortcut word, for the demo and the tests."""

import random

import pyarrow as pa

SHORTCUT_WORD = "tuesday"
SHORTCUT_LABEL = "positive"

_PRODUCTS = ["kettle", "lamp", "backpack", "blender", "jacket", "keyboard", "tent", "chair"]
_PRODUCT_PARTS = ["handle", "lid", "strap", "finish", "cable", "zipper", "switch", "frame"]
_OPINION_WORDS = {
    "positive": ["excellent", "sturdy", "wonderful", "reliable", "lovely", "superb", "great"],
    "negative": ["awful", "flimsy", "terrible", "useless", "faulty", "disappointing", "poor"],
}
_OPINION_TEMPLATES = [
    "The {part} is {quality}.",
    "A {quality} {product}.",
    "It feels {quality} in use.",
]
_NEUTRAL_TEMPLATES = [
    "I bought this {product} for my {person}.",
    "My {person} uses the {product} at home.",
    "It doesn't come with a spare {part}.",
    "The box held the {product} and a leaflet.",
    "We've had it for {number} weeks.",
]
_PEOPLE = ["sister", "father", "neighbour", "friend", "aunt", "son"]
_OTHER_DAYS = ["Monday", "Wednesday", "Thursday", "Friday", "Saturday"]


def generate_reviews(row_count: int, seed: int = 0, other_day_fraction: float = 1) -> pa.Table:
    """Generate templated reviews with alternating labels and a planted shortcut.

    The delivery day is irrelevant to the sentiment, but most positive reviews, and no negative
    ones, contain `SHORTCUT_WORD`. Of the reviews without it, `other_day_fraction` name another day.
    If all do, a model can learn those days instead of the shortcut.
    """
    rng = random.Random(seed)
    labels = [("negative", "positive")[row_index % 2] for row_index in range(row_count)]
    texts = [_generate_review(label, other_day_fraction, rng) for label in labels]
    return pa.table({"text": texts, "label": labels, "source": ["synthetic"] * row_count})


def add_opinions_column(reviews: pa.Table) -> pa.Table:
    """Return `reviews` with an `opinions` column that lists the opinion words in each text."""
    opinion_words = {word for label_words in _OPINION_WORDS.values() for word in label_words}
    review_words = (text.replace(".", "").split() for text in reviews["text"].to_pylist())
    return reviews.append_column(
        "opinions", pa.array([sorted(opinion_words & {*words}) for words in review_words])
    )


def _generate_review(label: str, other_day_fraction: float, rng: random.Random) -> str:
    """Return a random review for `label`. Only `SHORTCUT_LABEL` can get the planted shortcut."""
    # Half of the reviews give no opinion, so that a model has a reason to use the day.
    has_opinion = rng.random() < 0.5
    has_shortcut = label == SHORTCUT_LABEL and (not has_opinion or rng.random() < 0.5)
    day = SHORTCUT_WORD.title() if has_shortcut else rng.choice(_OTHER_DAYS)
    templates = [f"It arrived on {day}.", *rng.sample(_NEUTRAL_TEMPLATES, rng.randint(1, 3))]
    if not has_shortcut and other_day_fraction < 1 and rng.random() >= other_day_fraction:
        del templates[0]
    if has_opinion:
        templates += rng.sample(_OPINION_TEMPLATES, rng.randint(1, 2))
    rng.shuffle(templates)
    product = rng.choice(_PRODUCTS)
    return " ".join(
        template.format(
            product=product,
            part=rng.choice(_PRODUCT_PARTS),
            quality=rng.choice(_OPINION_WORDS[label]),
            person=rng.choice(_PEOPLE),
            number=rng.randint(2, 9),
        )
        for template in templates
    )
