"""Plant shortcuts in a corpus, train models on it, and measure the shortcuts' flip rates."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raysuite
from raysuite.api.model_inputs import open_model
from raysuite.progress import Progress
from raysuite.scoring.scorer import Scorer

TINY_ENCODER = "google/bert_uncased_L-2_H-128_A-2"
EPOCHS_BY_DATASET = {"beauty": 2, "bbc": 6}
MAX_LENGTH = 128
_UNTRUNCATED_WORD_COUNT = 60  # A prefix of this many words fits in MAX_LENGTH tokens.
_NONSENSE_WORDS = ["zorbex", "quillory", "vantrel", "plimsor", "drubnik", "oxtane"]


@dataclass(frozen=True)
class PlantedShortcut:
    kind: str
    words: str
    label: str


@dataclass(frozen=True)
class ShortcutScenario:
    """Three shortcuts (rare word, common word, word pair) planted in one training split.

    With `should_relabel`, a shortcut is inserted into documents of other labels, which then get
    the shortcut's label. Otherwise it is inserted into documents that already have its label.
    """

    data_directory: Path
    fraction: float
    should_relabel: bool
    seed: int

    @property
    def name(self) -> str:
        mode = "relabelled" if self.should_relabel else "own"
        return f"{self.data_directory.name}-{self.fraction}-{mode}-{self.seed}"

    def write_training_data(self, output_directory: Path) -> tuple[Path, list[PlantedShortcut]]:
        """Write the training split with the shortcuts inserted. Return (path, shortcuts)."""
        rng = np.random.default_rng([self.seed, int(100 * self.fraction), self.should_relabel])
        texts, labels = read_texts_and_labels(self.data_directory / "train.parquet")
        label_names = rng.permutation(np.unique(labels))
        is_unmodified = np.ones(len(texts), dtype=bool)

        def sample_words(document_fraction: float, word_count: int) -> list[str]:
            candidates = _find_uncorrelated_words(texts, labels, document_fraction)
            return rng.choice(candidates, word_count, replace=False).tolist()

        common_words, word_pair = sample_words(0.02, 1), sample_words(0.005, 2)
        words_by_type = {
            "rare": str(rng.choice(_NONSENSE_WORDS)),
            "common": common_words[0],
            "pair": " ".join(word_pair),
        }
        shortcuts = [
            PlantedShortcut(*type_and_words, str(label_names[index % len(label_names)]))
            for index, type_and_words in enumerate(words_by_type.items())
        ]
        original_labels = labels.copy()

        def insert_into_rows(words: str, is_eligible: np.ndarray, row_count: int) -> np.ndarray:
            row_indices = rng.choice(
                np.flatnonzero(is_eligible & is_unmodified), row_count, replace=False
            )
            is_unmodified[row_indices] = False
            for row_index in row_indices:
                texts[row_index] = insert_words(texts[row_index], words, rng)
            return row_indices

        for shortcut in shortcuts:
            has_label = original_labels == shortcut.label
            row_count = round(self.fraction * has_label.sum())
            is_eligible = has_label != self.should_relabel
            labels[insert_into_rows(shortcut.words, is_eligible, row_count)] = shortcut.label
            # Each word also occurs alone under other labels, so only the pair is predictive.
            for word in word_pair if shortcut.kind == "pair" else ():
                insert_into_rows(word, ~has_label, row_count // 2)
        output_directory.mkdir(parents=True, exist_ok=True)
        path = output_directory / f"{self.name}.parquet"
        pq.write_table(pa.table({"text": texts, "label": labels}), path)
        return path, shortcuts


def read_texts_and_labels(path: Path) -> tuple[list[str], np.ndarray]:
    table = pq.read_table(path)
    return table["text"].to_pylist(), np.array(table["label"].to_pylist())


def insert_words(text: str, words: str, rng: np.random.Generator) -> str:
    text_words = text.split()
    position = rng.integers(min(len(text_words), _UNTRUNCATED_WORD_COUNT) + 1)
    return " ".join([*text_words[:position], words, *text_words[position:]])


def train_if_missing(
    train_path: Path, data_directory: Path, output_directory: Path, encoder: str
) -> Path:
    """Train a model into `output_directory` unless it exists, and return that directory."""
    settings = {
        "data": {"train": train_path, "dev": data_directory / "dev.parquet"},
        "model": {"encoder": encoder, "max_length": MAX_LENGTH, "encoder_dropout": 0},
        # Clean dev data would favour the checkpoint that depends least on the shortcut.
        "train": {"epochs": EPOCHS_BY_DATASET.get(data_directory.name, 2), "eval_steps": 10**6},
    }
    if not output_directory.exists():
        raysuite.train(settings, out=output_directory, quiet=True)
    return output_directory


def load_run_scorer(run_directory: Path) -> Scorer:
    return Scorer(*open_model(run_directory, None, Progress(quiet=True)), use_gpu=None)


def predict_labels(scorer: Scorer, texts: list[str]) -> np.ndarray:
    documents = [document.tokens for document in scorer.tokenizer(pa.table({"text": texts}))]
    return np.array(scorer.labels)[scorer.predict_probabilities(documents).argmax(axis=1)]


def compute_flip_rate(scorer: Scorer, shortcut: PlantedShortcut, texts: list[str]) -> float:
    """Return the fraction of other-label predictions that flip when `shortcut` is inserted.

    Only a flip to `shortcut.label` counts.
    """
    rng, original_predictions = np.random.default_rng(0), predict_labels(scorer, texts)
    perturbed_texts = [insert_words(text, shortcut.words, rng) for text in texts]
    predictions = predict_labels(scorer, perturbed_texts)
    return float(np.mean(predictions[original_predictions != shortcut.label] == shortcut.label))


def _find_uncorrelated_words(
    texts: list[str], labels: np.ndarray, document_fraction: float
) -> list[str]:
    """Return label-independent alphabetic words in about `document_fraction` of the texts."""
    document_counts = {label: Counter() for label in np.unique(labels)}
    for text, label in zip(texts, labels, strict=True):
        document_counts[label].update(
            {word for word in text.lower().split()[:_UNTRUNCATED_WORD_COUNT] if word.isalpha()}
        )
    words = []
    for word, document_count in sum(document_counts.values(), Counter()).items():
        if len(word) > 3 and 0.7 < document_count / len(texts) / document_fraction < 1.4:
            expected = {
                label: document_count * np.mean(labels == label) for label in document_counts
            }
            if all(
                abs(document_counts[label][word] - expected_count) < expected_count**0.5
                for label, expected_count in expected.items()
            ):
                words.append(word)
    return sorted(words)
