"""A saved model's metadata and training statistics, which can be read without torch.

docs/outputs.md describes the model directory. A change to its required content needs a new
FORMAT_VERSION and a migration in `SavedModel.open`.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from raysuite.config.resolved import ResolvedAuditSettings, ResolvedModelSettings
from raysuite.config.schema import (
    POST_SCORING_AUDIT_FIELDS,
    ModelSettings,
    Settings,
)
from raysuite.config.traits import Trait
from raysuite.data.corpus import UNKNOWN_LABELS_HINT
from raysuite.data.duplicates import SIGNATURE_COLUMN
from raysuite.data.hashing import is_in_sorted
from raysuite.data.readers.word_files import read_word_list
from raysuite.data.tokenization import WordTokenizer
from raysuite.errors import UserError
from raysuite.storage.atomic import read_json, write_json
from raysuite.storage.cache import download_to_cache
from raysuite.storage.filesystem import (
    Location,
    PathLike,
    is_uri,
    list_children,
    list_file_stats,
    parse_location,
)
from raysuite.storage.fingerprints import WeightsSnapshot, hash_files, hash_repr
from raysuite.storage.output_directory import get_staging_directory, read_manifest
from raysuite.storage.tables import read_parquet_table, write_tables

FORMAT_VERSION = 2
HEAD_WEIGHTS_FILE = "head.safetensors"
REPAIRED_WORDS_FILE = "repaired_words.txt"  # only after a repair
_METADATA_FILE = "raysuite.json"
_TOKENIZER_FILE = "tokenizer.json"
_KEYWORDS_FILE = "keywords.parquet"
_TRAINING_TEXTS_FILE = "training_texts.parquet"
_REQUIRED_FILES = (
    "config.json",
    "model.safetensors",
    HEAD_WEIGHTS_FILE,
    _TOKENIZER_FILE,
    _KEYWORDS_FILE,
    _TRAINING_TEXTS_FILE,
)


def load_saved_tokenizer(
    directory: Location, settings: ResolvedModelSettings, parser: str, use_raw_text: bool = False
) -> WordTokenizer:
    """Load the tokenizer in `directory`. An external model needs `use_raw_text`."""
    tokenizer_json = (directory / _TOKENIZER_FILE).read_text(encoding="utf-8")
    return WordTokenizer(tokenizer_json, settings, parser, use_raw_text)


@dataclass(frozen=True)
class TrainingStatistics:
    """A model's word attributions on its training corpus, and the hashes of the training texts."""

    words: pa.Table  # unit, label, word, count, weight, heaviest_weight, score
    text_hashes: np.ndarray  # one per document, sorted
    method: str | None = None  # the attribution method of `words`, if read from a saved model
    signatures: pa.ChunkedArray | None = None  # one per hash; None for older models

    @property
    def document_count(self) -> int:
        return len(self.text_hashes)

    def contains_hashes(self, hashes: np.ndarray) -> np.ndarray:
        """Return a mask of the `hashes` that belong to a training text."""
        return is_in_sorted(self.text_hashes, hashes)


@dataclass(frozen=True)
class SavedModel:
    """A model directory and its metadata. The weights are loaded separately."""

    is_external: ClassVar[bool] = False  # whether it is a Hugging Face sequence classifier

    directory: Location
    labels: list[str]
    settings: ResolvedModelSettings
    audit: ResolvedAuditSettings  # used for the saved keyword scores, and the defaults of audits
    columns: dict[str, str]  # the training data's text and label columns
    # The random-baseline check of `audit.method`. Format 1 does not store it.
    baseline_check: dict[str, Any] | None = None
    snapshot: WeightsSnapshot | None = field(default=None, compare=False)  # from `open_any_model`

    @staticmethod
    def is_model_directory(directory: Location) -> bool:
        return (directory / _METADATA_FILE).is_file()

    @classmethod
    def open(cls, location: PathLike) -> "SavedModel":
        """Read the metadata at `location`, a run directory or its `model` subdirectory.

        Raise `UserError` if the model is missing, unfinished, damaged or of a newer format.
        """
        root = parse_location(location)
        directory = root if cls.is_model_directory(root) else root / "model"
        # Uploads to a URI are not atomic, so check the manifest. A sweep nests one level deeper.
        parent_directories = (
            (directory.parent, directory.parent.parent) if is_uri(directory) else ()
        )
        is_uploading = any(
            read_manifest(parent).get("unfinished") for parent in parent_directories if parent.name
        )
        if is_uploading or not cls.is_model_directory(directory):
            is_unfinished = is_uploading or (
                root.name and read_manifest(get_staging_directory(root))
            )
            raise UserError(
                f"The run {location} has not finished. Repeat its command to resume it."
                if is_unfinished
                else f"{location} holds no raysuite model. Give the --out directory of a "
                "finished run, or a Hugging Face classifier's directory or OWNER/NAME."
            )
        try:
            metadata = read_json(directory / _METADATA_FILE)
            if metadata["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{location} has model format {metadata['format_version']}, and this raysuite "
                    f"reads up to format {FORMAT_VERSION}. Upgrade raysuite."
                )
            settings = ResolvedModelSettings.from_settings(ModelSettings(**metadata["model"]))
            audit = ResolvedAuditSettings(**metadata["audit"])
            model = cls(
                directory,
                metadata["labels"],
                settings,
                audit,
                metadata["columns"],
                metadata.get("trust"),
            )
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{directory / _METADATA_FILE} is damaged: {error!r}") from None
        if missing_files := [name for name in _REQUIRED_FILES if not (directory / name).is_file()]:
            raise UserError(
                f"The model in {directory} is incomplete: it lacks {', '.join(missing_files)}."
            )
        return model

    def with_settings(self, settings: Settings) -> "SavedModel":
        """Return a copy with `settings.model`. Raise `UserError` unless only `windows` differs."""
        if settings.audit.reference:
            raise UserError("This model knows its training data. Leave audit.reference out.")
        overridable_fields = ModelSettings.select_fields(Trait.SAVED_OVERRIDABLE)
        for name, value in settings.model:
            trained_value = getattr(self.settings, name)
            if value != trained_value and name not in overridable_fields:
                raise UserError(
                    f"model.{name} was fixed at {trained_value} when the model was trained. "
                    "Leave it out, or train again."
                )
        return replace(self, settings=ResolvedModelSettings.from_settings(settings.model))

    @property
    def label_hint(self) -> str:
        """The advice to show when the data has labels that the model does not know."""
        return UNKNOWN_LABELS_HINT

    def require_unchanged(self) -> None:
        """Raise `UserError` if the weights were replaced since a command opened the model."""
        if self.snapshot:
            self.snapshot.verify_unchanged()

    def list_shared_files(self) -> list[Location]:
        """Return the files that every node must be able to read."""
        return list(list_children(self.directory))

    def fetch_local_directory(self) -> Path:
        """Return a local directory with the model's files, downloading them if they are remote."""
        return download_to_cache(self.directory)

    def load_tokenizer(self, parser: str) -> WordTokenizer:
        return load_saved_tokenizer(self.directory, self.settings, parser)

    def read_repaired_words(self) -> list[str]:
        """Return the words that a repair targeted, or an empty list for an unrepaired model."""
        return (
            read_word_list(path) if (path := self.directory / REPAIRED_WORDS_FILE).is_file() else []
        )

    def get_baseline_check(self, method: str | None) -> dict[str, Any] | None:
        """Return the stored random-baseline check if it was run for `method`, or else None."""
        return self.baseline_check if method == self.audit.method else None

    def compute_fingerprint(self) -> str:
        """Return a hash of the head's weights and the size of the encoder's weight file.

        No two training runs produce the same head, so the large encoder file need not be read.
        """
        sizes = {
            name: file_info.size for name, file_info in list_file_stats(self.directory).items()
        }
        return hash_repr(
            (sizes.get("model.safetensors"), hash_files([self.directory / HEAD_WEIGHTS_FILE]))
        )

    def read_statistics(self) -> TrainingStatistics:
        """Read the keyword table and the training text hashes from the model directory."""
        words = read_parquet_table(self.directory / _KEYWORDS_FILE)
        texts = read_parquet_table(self.directory / _TRAINING_TEXTS_FILE)
        signatures = texts[SIGNATURE_COLUMN] if SIGNATURE_COLUMN in texts.column_names else None
        return TrainingStatistics(words, texts["hash"].to_numpy(), self.audit.method, signatures)

    def finalize(self, statistics: TrainingStatistics) -> None:
        """Write `statistics` and then the metadata file, which marks the model as complete."""
        write_tables([statistics.words], self.directory / _KEYWORDS_FILE)
        texts = pa.table({"hash": statistics.text_hashes})
        # Incomplete signatures, as after resuming an earlier version's blocks, would undercount.
        if statistics.signatures is not None and not statistics.signatures.null_count:
            texts = texts.append_column(SIGNATURE_COLUMN, statistics.signatures)
        write_tables([texts], self.directory / _TRAINING_TEXTS_FILE)
        self.write_metadata()

    def write_metadata(self) -> None:
        """Write the labels, settings and baseline check to `raysuite.json`."""
        metadata = {
            "format_version": FORMAT_VERSION,
            "labels": self.labels,
            "model": self.settings.model_dump(),
            "audit": self.audit.model_dump(exclude=POST_SCORING_AUDIT_FIELDS),
            "columns": self.columns,
            "trust": self.baseline_check,
        }
        write_json(self.directory / _METADATA_FILE, metadata)
