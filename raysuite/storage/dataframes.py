"""Conversion of DataFrames and Hugging Face datasets to Parquet files in the user's cache.

Workers and later commands can read those files, and so need no other input path for such data.
"""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from raysuite.errors import UserError
from raysuite.storage.atomic import create_temporary_directory
from raysuite.storage.cache import ensure_tables_directory
from raysuite.storage.fingerprints import hash_files

_DATASET_NAME_PATTERN = re.compile(
    r"hf:(?P<name>(?!//)[^:@]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?"
)


def is_dataframe(value: Any) -> bool:
    """Return whether `value` is tabular data from pandas, Polars, Arrow or `datasets`."""
    return hasattr(value, "__arrow_c_stream__") or hasattr(value, "with_format")


def is_dataset_name(text: str) -> bool:
    """Return whether `text` has the form `hf:NAME[:CONFIG][@SPLIT]`."""
    return _DATASET_NAME_PATTERN.fullmatch(text) is not None


def materialize_data_source(source: Any) -> Any:
    """Store a DataFrame or `hf:NAME[:CONFIG][@SPLIT]` dataset as Parquet and return the path.

    Any other `source` is returned unchanged.
    """
    if isinstance(source, str) and (name_match := _DATASET_NAME_PATTERN.fullmatch(source)):
        return _download_dataset(*name_match.groups())
    return (
        _store_table(_convert_dataframe_to_table(source), "dataframe")
        if is_dataframe(source)
        else source
    )


@cache
def _download_dataset(name: str, config: str | None, split: str | None) -> Path:
    """Store a Hugging Face dataset split, by default train, as Parquet and return the path."""
    try:
        import datasets
    except ImportError:
        raise UserError("A dataset's name needs: pip install 'raysuite[datasets]'") from None
    try:
        dataset = datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"Cannot load the dataset {name}: {error}") from None
    if split is None:
        if len(dataset) > 1 and "train" not in dataset:
            raise UserError(f"{name} has the splits {list(dataset)}. Name one: hf:{name}@SPLIT.")
        split = "train" if "train" in dataset else next(iter(dataset))
        dataset = dataset[split]
    return _store_table(
        _convert_dataframe_to_table(dataset), re.sub(r"[^\w-]+", "-", f"{Path(name).name}-{split}")
    )


def _convert_dataframe_to_table(dataframe: Any) -> Any:
    """Convert a DataFrame, series or dataset to an Arrow table. A series becomes column `text`."""
    import pyarrow as pa

    if hasattr(dataframe, "with_format"):
        return _convert_dataset_to_table(dataframe)
    if not hasattr(dataframe, "iloc"):
        columns = pa.chunked_array(dataframe)
        is_table = pa.types.is_struct(columns.type)
        return pa.Table.from_struct_array(columns) if is_table else pa.table({"text": columns})
    if dataframe.ndim == 1:
        dataframe = dataframe.to_frame("text")
    if any(name and name not in dataframe for name in dataframe.index.names):
        dataframe = dataframe.reset_index()

    def convert_column(values: Any) -> pa.Array:
        """Convert a pandas column to an Arrow array that Parquet can store."""
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            if "struct<>" not in str((typed_array := pa.array(values, from_pandas=True)).type):
                return typed_array  # Parquet cannot store empty structs
        # Fall back to strings, for example for mixed types or unpaired surrogates.
        texts = [str(value).encode(errors="replace") for value in values]
        return pa.array(texts, pa.string(), mask=values.isna().to_numpy())

    return pa.table(
        [convert_column(series) for _, series in dataframe.items()], names=list(map(str, dataframe))
    )


def _convert_dataset_to_table(dataset: Any) -> Any:
    """Convert a Hugging Face dataset to an Arrow table with class names in place of class ids.

    The id -1, which marks a withheld label, becomes null.
    """
    import pyarrow as pa

    if isinstance(dataset, dict) or not hasattr(dataset, "__len__"):
        raise UserError("Give one split of the dataset, such as dataset['test'], and no stream.")
    table = dataset.with_format("arrow")[:].replace_schema_metadata()
    for column_name, feature in dataset.features.items():
        if class_names := getattr(feature, "names", None):
            class_ids = [
                None if class_id == -1 else class_id for class_id in table[column_name].to_pylist()
            ]
            class_column = pa.array(class_names).take(pa.array(class_ids, pa.int64()))
            table = table.set_column(
                table.column_names.index(column_name), column_name, class_column
            )
    return table


def _store_table(table: Any, name: str) -> Path:
    """Write `table` to the cache as Parquet and return the path.

    The path contains a hash of the content, so that a repeated call can resume.
    """
    import pyarrow.parquet as pq

    tables_directory = ensure_tables_directory()
    with create_temporary_directory(tables_directory) as temporary_directory:
        pq.write_table(table, temporary_path := Path(temporary_directory, f"{name}.parquet"))
        (content_directory := tables_directory / hash_files([temporary_path])).mkdir(exist_ok=True)
        return temporary_path.replace(content_directory / temporary_path.name)
