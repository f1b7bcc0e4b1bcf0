"""Rank planted shortcuts by raysuite's evidence, z-score, the AAN paper's score and Captum.

    python benchmarks/shortcuts.py DIRECTORY... --out OUTPUT

Each DIRECTORY holds train.parquet, dev.parquet and test.parquet. A shortcut counts as learned if
inserting it flips half of the test predictions of other labels. For raysuite a word pair must rank
as a phrase; for the baselines either word counts. Finished models are reused.
"""

import argparse
import json
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from captum.attr import InputXGradient
from planted_shortcuts import (
    TINY_ENCODER,
    PlantedShortcut,
    ShortcutScenario,
    compute_flip_rate,
    load_run_scorer,
    read_texts_and_labels,
    train_if_missing,
)
from sklearn.feature_extraction.text import CountVectorizer

import raysuite
from raysuite.explanations.attribution import compute_log_odds
from raysuite.scoring.scorer import Scorer

RANKINGS = ("raysuite", "z", "keyword score", "Captum")
PLANTED_FRACTIONS = (0.01, 0.05, 0.2)
MIN_LEARNED_FLIP_RATE, TOP_K = 0.5, 10


def compute_baseline_rankings(scorer: Scorer, path: Path) -> dict[str, dict[str, list[str]]]:
    """Return the words in descending score order, by baseline name and then by label."""
    texts, labels = read_texts_and_labels(path)
    documents, classifier = scorer.tokenizer(pa.table({"text": texts})), scorer._classifier
    sums = {name: {label: Counter() for label in scorer.labels} for name in RANKINGS[1:]}
    for start in range(0, len(documents), 32):
        batch_documents = documents[start : start + 32]
        batch = classifier.collate(
            [document.tokens for document in batch_documents], scorer._device
        )
        with torch.no_grad():
            output = classifier(batch)
        predicted_label_ids = output.logits.argmax(dim=1)

        def sum_log_odds(
            embeddings: torch.Tensor, batch=batch, predicted_label_ids=predicted_label_ids
        ) -> torch.Tensor:
            logits = classifier(batch, embeddings[0]).logits
            return compute_log_odds(logits, predicted_label_ids).sum()[None]

        embeddings = classifier.embed(batch)[None].detach().requires_grad_()
        attributions = batch.packing.unpack(
            InputXGradient(sum_log_odds).attribute(embeddings)[0].sum(dim=-1)
        )
        for name, padded_weights in [
            ("keyword score", output.token_weights),
            ("Captum", attributions),
        ]:
            for document, label, row in zip(
                batch_documents, predicted_label_ids.tolist(), padded_weights.tolist(), strict=True
            ):
                word_indices = document.tokens.word_index.tolist()
                for word_index, weight in zip(word_indices, row, strict=False):
                    if word_index >= 0:
                        sums[name][scorer.labels[label]][document.words[word_index]] += weight
    word_counts = Counter(word for document in documents for word in document.words)
    for scores in sums["keyword score"].values():
        for word in scores:
            scores[word] /= word_counts[word] + len(texts) / 40

    vectorizer = CountVectorizer(
        binary=True, ngram_range=(1, 2), tokenizer=list, token_pattern=None
    )
    document_term_matrix = vectorizer.set_params(preprocessor=list).fit_transform(
        document.words for document in documents
    )
    for label in scorer.labels:
        prior, document_counts = np.mean(labels == label), document_term_matrix.sum(axis=0).A1
        label_fractions = document_term_matrix[labels == label].sum(axis=0).A1 / document_counts
        z_scores = (label_fractions - prior) / np.sqrt(prior * (1 - prior) / document_counts)
        sums["z"][label] = Counter(
            dict(zip(vectorizer.get_feature_names_out(), z_scores, strict=True))
        )
    return {
        name: {
            label: [word for word, _ in word_scores.most_common()]
            for label, word_scores in scores_by_label.items()
        }
        for name, scores_by_label in sums.items()
    }


def find_shortcut_rank(
    shortcut: PlantedShortcut, ranking: list[str], is_strict: bool
) -> int | None:
    """Return the shortcut's 1-based rank, or None. Unless `is_strict`, any of its words counts."""
    accepted_words = {shortcut.words, *([] if is_strict else shortcut.words.split())}
    return next(
        (rank for rank, word in enumerate(ranking, start=1) if word in accepted_words), None
    )


def measure_shortcut_ranks(
    run_directory: Path,
    data_path: Path,
    shortcuts: list[PlantedShortcut],
    test_path: Path,
    audit_directory: Path,
) -> list[dict]:
    """Audit `data_path`, and return each shortcut's flip rate and its rank in each ranking."""
    raysuite.audit(run_directory, data_path, out=audit_directory, overwrite=True, quiet=True)
    table = pq.read_table(audit_directory / "shortcuts.parquet").to_pylist()
    scorer = load_run_scorer(run_directory)
    baseline_rankings, rows = compute_baseline_rankings(scorer, data_path), []
    for shortcut in shortcuts:
        label_rows = [row for row in table if row["label"] == shortcut.label]
        rankings = {"raysuite": [row["word"] for row in label_rows]}
        rankings |= {
            name: rankings_by_label[shortcut.label]
            for name, rankings_by_label in baseline_rankings.items()
        }
        flip_rate = compute_flip_rate(scorer, shortcut, read_texts_and_labels(test_path)[0])
        result = {"audit": audit_directory.name, **vars(shortcut), "flips": flip_rate}
        for name, ranking in rankings.items():
            result[name] = find_shortcut_rank(shortcut, ranking, is_strict=name == "raysuite")
        result["relied_on"] = any(
            row["relied_on"] for row in label_rows if row["word"] == shortcut.words
        )
        rows.append(result)
        print(json.dumps(rows[-1]), flush=True)
    return rows


def print_summary_row(title: str, rows: list[dict]) -> None:
    top_k_counts = (sum((row[name] or np.inf) <= TOP_K for row in rows) for name in RANKINGS)
    print(f"| {title} | {len(rows)} |", *(f"{count} |" for count in top_k_counts), end=" ")
    print(f"{sum(row['relied_on'] for row in rows)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--encoder", default=TINY_ENCODER)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    output_directory, training_results, audit_only_results = args.out, [], []
    with raysuite.session():
        for data_directory in args.directories:
            test_path = data_directory / "test.parquet"
            clean_run = train_if_missing(
                data_directory / "train.parquet",
                data_directory,
                output_directory / data_directory.name,
                args.encoder,
            )
            for should_relabel, fraction in product((True, False), PLANTED_FRACTIONS):
                scenario = ShortcutScenario(data_directory, fraction, should_relabel, args.seed)
                train_path, shortcuts = scenario.write_training_data(output_directory)
                run = train_if_missing(
                    train_path, data_directory, output_directory / scenario.name, args.encoder
                )
                training_results += measure_shortcut_ranks(
                    run,
                    train_path,
                    shortcuts,
                    test_path,
                    output_directory / f"{scenario.name}-audit",
                )
                if not should_relabel:
                    audit_only_results += measure_shortcut_ranks(
                        clean_run,
                        train_path,
                        shortcuts,
                        test_path,
                        output_directory / f"{scenario.name}-clean",
                    )
    print("| shortcuts | cases |", *(f"{name} |" for name in RANKINGS), "relied on |")
    print_summary_row(
        "learned", [row for row in training_results if row["flips"] >= MIN_LEARNED_FLIP_RATE]
    )
    print_summary_row("only in the audited corpus", audit_only_results)
    print(
        f"The latter's maximum flip rate is {max(row['flips'] for row in audit_only_results):.1%}."
    )


if __name__ == "__main__":
    main()
