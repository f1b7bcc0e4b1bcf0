"""Measure whether `explain` ranks the decisive words of negated sentences first, and its latency.

    python benchmarks/negation.py RUN [--audit CORPUS]

RUN is a sentiment model. The 100 sentences in negated_reviews.txt were written by a language model
before the method was implemented, and nothing is tuned on them. Timings need an idle machine.

A word is decisive if `predict` gives the sentence without it a probability for the original
prediction that is lower by over 0.3. Sentences without such a word are not counted. The top two
are by `weight`, and punctuation competes for them. Since a sentence can have more than two
decisive words, three counts are given:

- top_word: sentences whose word with the largest probability drop is in the top two;
- full_recall: sentences whose top two contain as many decisive words as exist, up to two;
- words: decisive words in the top two, out of all. The maximum is below 100%, and is printed.

With --audit, it also times an audit of CORPUS with and without occlusion in its documents.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np

import raysuite
from raysuite.api.inference import LoadedModel

SENTENCES = Path(__file__).with_name("negated_reviews.txt").read_text().splitlines()
MIN_PROBABILITY_DROP = 0.3
TOP_K = 2
SETTINGS = {"default": {}, "signed_attention": {"audit.method": "signed_attention"}}


def find_decisive_words(model: LoadedModel, text: str) -> list[int]:
    """Return the start offsets of the decisive words, by descending probability drop."""
    original, words = model.predict(text), list(re.finditer(r"[\w']+", text))
    perturbed_texts = [
        " ".join((text[: word.start()] + text[word.end() :]).split()) for word in words
    ]
    probability_drops = {
        word.start(): original["confidence"] - result["probabilities"][original["prediction"]]
        for word, result in zip(words, model.predict(perturbed_texts), strict=True)
    }
    return sorted(
        (start for start in probability_drops if probability_drops[start] > MIN_PROBABILITY_DROP),
        key=lambda start: -probability_drops[start],
    )


def evaluate_method(name: str, model: LoadedModel, decisive_offsets: dict[str, list[int]]) -> None:
    """Print the model's three decisive-word counts and its `explain` latencies."""
    model.explain("A warm-up call.")
    top_word_count = full_recall_count = word_count = 0
    latencies_ms = []
    for text in SENTENCES:
        start_times = np.array([time.perf_counter(), time.process_time()])
        words = model.explain(text)["words"]
        latencies_ms.append(1000 * ([time.perf_counter(), time.process_time()] - start_times))
        top_offsets = {
            word["start"] for word in sorted(words, key=lambda word: -word["weight"])[:TOP_K]
        }
        if expected := decisive_offsets[text]:
            hit_count = len(top_offsets.intersection(expected))
            top_word_count += expected[0] in top_offsets
            full_recall_count += hit_count == min(len(expected), TOP_K)
            word_count += hit_count
    print(f"{name}: top_word {top_word_count}, full_recall {full_recall_count}, words {word_count}")
    for clock, values in zip(("wall", "CPU"), np.transpose(latencies_ms), strict=True):
        median, p95, maximum = np.percentile(values, [50, 95, 100])
        print(f"  {clock} ms: median {median:.0f}, 95th percentile {p95:.0f}, max {maximum:.0f}")


def measure_audit_durations(model: str, corpus: str) -> None:
    for name, settings in SETTINGS.items():
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            raysuite.audit(model, corpus, settings, out=Path(directory, "audit"), quiet=True)
            print(f"audit, {name}: {time.perf_counter() - start_time:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--audit", metavar="CORPUS")
    args = parser.parse_args()
    models = {name: raysuite.load(args.model, settings) for name, settings in SETTINGS.items()}
    decisive_offsets = {text: find_decisive_words(models["default"], text) for text in SENTENCES}
    counts = np.array([len(words) for words in decisive_offsets.values()])
    print(
        f"{np.count_nonzero(counts)} of {len(counts)} sentences have decisive words, and "
        f"{np.sum(counts > TOP_K)} have over {TOP_K}. Of these {counts.sum()} words, at most "
        f"{counts.clip(max=TOP_K).sum()} can be in the top {TOP_K}."
    )
    for name, model in models.items():
        evaluate_method(name, model, decisive_offsets)
    if args.audit:
        measure_audit_durations(args.model, args.audit)


if __name__ == "__main__":
    main()
