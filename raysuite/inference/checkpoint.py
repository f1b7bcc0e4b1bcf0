"""The directory of a command's scored parts, which lets it resume without rescoring."""

import json
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, takewhile

import pyarrow as pa

from raysuite.config.schema import POST_SCORING_AUDIT_FIELDS, Settings
from raysuite.config.traits import Trait
from raysuite.data.corpus import Corpus
from raysuite.data.duplicates import SIGNATURE_COLUMN, SIGNATURE_TYPE
from raysuite.explanations.faithfulness import BASELINE_CHECK_COLUMN
from raysuite.inference.parts import Part, PartRange, list_parts, write_part
from raysuite.models.saved_model import SavedModel
from raysuite.scoring.interface import ScoredBlock, ScoringRequest
from raysuite.storage.atomic import create_temporary_directory
from raysuite.storage.filesystem import Location, remove_path
from raysuite.storage.output_directory import SCORING_CHECKPOINT_DIRECTORY
from raysuite.storage.resume import ResumeManifest, create_resume_error

# The version of the manifest's inputs. Each part has its own format version.
CHECKPOINT_FORMAT_VERSION = 2
_MANIFEST_FILE, _REDUCE_DIRECTORY = "request.json", "reduce"
_SAMPLES_FILE, _KERNELS_FILE = "samples.json", "kernels.json"
# Default values for the columns that the ZIP files of earlier releases lack.
_TOKEN_COUNT_DEFAULTS = {"token_count": pa.scalar(0), "unknown_token_count": pa.scalar(0)}
_ROW_DEFAULTS = _TOKEN_COUNT_DEFAULTS | {
    SIGNATURE_COLUMN: pa.scalar(None, SIGNATURE_TYPE),
    BASELINE_CHECK_COLUMN: pa.scalar(None, pa.uint8()),
}
_DEFAULTS_BY_TABLE = {"predictions": _ROW_DEFAULTS, "document_sums": _TOKEN_COUNT_DEFAULTS}


@dataclass(frozen=True)
class ScoringCheckpoint:
    """The parts in a staging directory, and the manifest that they were scored under."""

    staging_directory: Location
    directory: Location
    manifest: ResumeManifest

    @classmethod
    def open(
        cls,
        staging_directory: Location,
        manifest: ResumeManifest,
        overwrite: bool,
        is_fallback: bool = False,
    ) -> "ScoringCheckpoint":
        """Open the checkpoint, and delete its files if they do not match `manifest`.

        Raises a resume error instead if that would delete stored parts and `overwrite` is False.
        With `is_fallback`, the checkpoint is nested in that of the rejected method, so deleting the
        outer checkpoint deletes both.
        """
        directory = staging_directory / SCORING_CHECKPOINT_DIRECTORY
        checkpoint = cls(
            staging_directory, directory / "fallback" if is_fallback else directory, manifest
        )
        stored_manifest = ResumeManifest.read(checkpoint.directory / _MANIFEST_FILE)
        if change := manifest.find_change(stored_manifest):
            if not overwrite and (list_parts(checkpoint.directory) or checkpoint._list_zip_files()):
                raise create_resume_error(staging_directory, change)
            remove_path(checkpoint.directory)
        remove_path(checkpoint.reduce_directory)
        return checkpoint

    @property
    def reduce_directory(self) -> Location:
        """The directory for the work files of the reduce step, which a resumed command repeats."""
        return self.staging_directory / SCORING_CHECKPOINT_DIRECTORY / _REDUCE_DIRECTORY

    def read_parts(self, corpora: Sequence[Corpus]) -> list[Part]:
        """Return the stored parts of `corpora`, after converting an earlier release's ZIP files."""
        zip_paths = self._list_zip_files()
        self.save_blocks(map(_read_zip_file, zip_paths), corpora)
        for path in reversed(zip_paths):  # After an interruption, the conversion can start again.
            remove_path(path)
        return list_parts(self.directory)

    def save_part(self, row_range: PartRange, block: ScoredBlock) -> Part:
        """Store `block`, which has all rows of `row_range`. The manifest precedes any part."""
        if not (manifest_path := self.directory / _MANIFEST_FILE).exists():
            self.manifest.write(manifest_path)
        return write_part(self.directory, row_range, block)

    def save_blocks(self, blocks: Iterable[ScoredBlock], corpora: Sequence[Corpus]) -> list[Part]:
        """Store each of `blocks` as a part. They have the first rows of `corpora`, in order."""
        corpus_names, next_rows, parts = [corpus.name for corpus in corpora], Counter[str](), []
        for block in blocks:
            start, stop = next_rows[block.corpus], block.predictions["row"][-1].as_py() + 1
            parts.append(
                self.save_part(PartRange(corpus_names.index(block.corpus), start, stop), block)
            )
            next_rows[block.corpus] = stop
        return parts

    def _list_zip_files(self) -> list[Location]:
        """Return the numbered files in which earlier releases stored consecutive blocks."""
        paths = (self.directory / f"{file_index}.zip" for file_index in count())
        return list(takewhile(lambda path: path.exists(), paths))


@contextmanager
def open_temporary_checkpoint() -> Iterator[ScoringCheckpoint]:
    """Yield a checkpoint for a command that does not resume, and delete it on exit."""
    with create_temporary_directory() as directory:
        yield ScoringCheckpoint.open(directory, ResumeManifest({}, {}), overwrite=True)


def build_scoring_manifest(
    model: SavedModel, corpora: Sequence[Corpus], request: ScoringRequest, settings: Settings
) -> ResumeManifest:
    """Return the inputs and settings that must be unchanged to reuse checkpointed blocks."""
    inputs = {
        "checkpoint_format": CHECKPOINT_FORMAT_VERSION,
        "model": model.compute_fingerprint(),
        "data": [
            [corpus.name, corpus.stats.fingerprint, corpus.stats.layout_fingerprint]
            for corpus in corpora
        ],
        "command": _serialize_request(request),
    }
    return ResumeManifest(settings.select_values(Trait.SCORES | Trait.COLUMNS), inputs)


def _serialize_request(request: ScoringRequest) -> str:
    """Return `request` as the string that manifests store.

    The names in the string are part of `CHECKPOINT_FORMAT_VERSION`, so they are independent of the
    class and field names. A new field that affects scoring must be added here.
    """
    audit_values = request.audit.model_dump() | dict.fromkeys(POST_SCORING_AUDIT_FIELDS)
    audit = ", ".join(f"{name}={value!r}" for name, value in audit_values.items())
    faithfulness = None
    if config := request.faithfulness_config:
        faithfulness = (
            f"Trial(corpus={config.corpus!r}, compared={config.compared_methods!r}, "
            f"deleted={config.deleted_word_counts!r}, kept={config.retained_word_counts!r}, "
            f"share={config.sample_fraction!r})"
        )
    return (
        f"ScoringRequest(audit=AuditSettings({audit}), summed_units={request.summed_units!r}, "
        f"trial={faithfulness}, samples={request.is_audit!r}, "
        f"checked={request.baseline_check_fractions!r}, "
        f"mislabelled={request.label_mismatch_corpora!r})"
    )


def _read_zip_file(path: Location) -> ScoredBlock:
    """Read a block that an earlier release stored as Arrow streams in a ZIP file."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        names = set(archive.namelist())
        tables = {
            name: _read_table(archive, name) for name in names - {_SAMPLES_FILE, _KERNELS_FILE}
        }
        kernels = json.loads(archive.read(_KERNELS_FILE)) if _KERNELS_FILE in names else []
        samples = json.loads(archive.read(_SAMPLES_FILE))
    return ScoredBlock(**tables, samples=samples, kernels=kernels)


def _read_table(archive: zipfile.ZipFile, name: str) -> pa.Table:
    """Read the table `name` of a stored block, with default values for the columns it lacks."""
    table = pa.ipc.open_stream(archive.read(name)).read_all()
    for column_name, value in _DEFAULTS_BY_TABLE.get(name, {}).items():
        if column_name not in table.column_names:
            table = table.append_column(column_name, pa.repeat(value, len(table)))
    return table
