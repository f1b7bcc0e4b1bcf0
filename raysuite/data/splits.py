"""The train, dev and test corpora of a run.

Splits that the user did not provide are held out from the training data, and the rows of
`data.extra` are added to the training split.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysuite.config.schema import DataSettings
from raysuite.data.corpus import Corpus, CorpusSlice, filter_usable_rows, open_corpus
from raysuite.data.duplicates import (
    NO_GROUP,
    compute_signatures,
    detect_near_duplicates,
    group_near_duplicates,
    merge_column_groups,
)
from raysuite.data.hashing import hash_texts, is_in_sorted
from raysuite.data.labels import get_label_indices
from raysuite.data.readers.columns import KEEP_PREFIX, AspectMode, ColumnRequest, cast_to_string
from raysuite.data.readers.detection import list_data_inputs, list_file_paths
from raysuite.data.readers.plain_text import TextFiles
from raysuite.data.text import strip_markup
from raysuite.data.workspace import Workspace
from raysuite.errors import UserError
from raysuite.storage.fingerprints import create_input_changed_error

SOURCE_TEXT_COLUMN = "source_text"  # the original text of a perturbed row

_HELD_OUT_FRACTION = 0.1


def append_extra_rows(train: Corpus, held_out: Sequence[Corpus], settings: DataSettings) -> Corpus:
    """Return `train` extended by the rows of `data.extra` that do not leak a `held_out` text."""
    held_out_hashes = np.concatenate(
        [
            _hash_stripped_texts(table["text"])
            for corpus in held_out
            for table in corpus.iter_examples()
        ]
    )
    reference_signatures = [_compute_column_signatures(corpora) for corpora in (held_out, [train])]
    combined, withheld_count = train, 0
    for extra in _open_extra_corpora(train, settings):
        extra.require_known_labels(list(train.stats.label_counts))
        is_withheld = _detect_held_out_copies(extra, held_out_hashes)
        if settings.duplicates == "near":
            is_withheld |= _detect_held_out_near_duplicates(extra, *reference_signatures)
        combined = combined.append_rows(extra, ~is_withheld)
        withheld_count += int(is_withheld.sum())
    combined = combined.compute_stats()
    combined.stats.extra_row_count = combined.stats.row_count - train.stats.row_count
    combined.stats.withheld_row_count = withheld_count
    return combined


def _detect_held_out_copies(extra: Corpus, held_out_hashes: np.ndarray) -> np.ndarray:
    """Return whether each row's text or source text has a hash in `held_out_hashes`."""
    columns = extra.columns.keys() & {"text", KEEP_PREFIX + SOURCE_TEXT_COLUMN}
    masks = []
    for table in extra.iter_examples():
        matches = [np.isin(_hash_stripped_texts(table[name]), held_out_hashes) for name in columns]
        masks.append(np.any(matches, axis=0))
    return np.concatenate(masks)


def _detect_held_out_near_duplicates(
    extra: Corpus, held_out: np.ndarray, training: np.ndarray
) -> np.ndarray:
    """Return whether each row is similar to a `held_out` signature and to no `training` one.

    A perturbed row is compared by its source text. A row that also resembles a training text, as
    templated rows do, leaks nothing new.
    """
    source_column = KEEP_PREFIX + SOURCE_TEXT_COLUMN
    column = source_column if source_column in extra.columns else "text"
    signatures = _compute_column_signatures([extra], column)
    is_near_held_out = detect_near_duplicates(signatures, held_out)
    return is_near_held_out & ~detect_near_duplicates(signatures, training)


def _compute_column_signatures(sources: Iterable[Corpus], column: str = "text") -> np.ndarray:
    """Return the MinHash signatures of the texts in `column` for all rows of `sources`."""
    tables = (table for source in sources for table in source.iter_examples())
    return compute_signatures(text or "" for table in tables for text in table[column].to_pylist())


def _open_extra_corpora(train: Corpus, data_settings: DataSettings) -> Iterator[Corpus]:
    """Yield a corpus per table of `data.extra`, keeping `SOURCE_TEXT_COLUMN` if it is present.

    Plain text files form a single corpus.
    """
    settings = DataSettings(encoding=data_settings.encoding, document=data_settings.document)
    aspect_mode: AspectMode = "required" if train.task == "aspect" else "ignored"
    request = ColumnRequest(settings, "required", train.columns, aspect_mode)
    request_with_sources = replace(
        request, settings=settings.model_copy(update={"keep": [SOURCE_TEXT_COLUMN]})
    )
    location = data_settings.extra or ""
    for data_input in list_data_inputs(location, request):
        if isinstance(data_input, TextFiles):
            yield open_corpus(train.name, location, request, train.workspace)
            return
        (path,) = list_file_paths(data_input)
        try:
            yield open_corpus(train.name, path, request_with_sources, train.workspace)
        except UserError:  # the column is absent; any other error is raised again below
            yield open_corpus(train.name, path, request, train.workspace)


def _hash_stripped_texts(texts: Iterable) -> np.ndarray:
    """Return `hash_texts` of the Arrow strings `texts`, with their markup removed."""
    return hash_texts([strip_markup(text.as_py() or "").text for text in texts])


def open_splits(
    settings: DataSettings,
    needs_test: bool,
    aspect_mode: AspectMode = "optional",
    seen_hashes: np.ndarray | None = None,
    workspace: Workspace | None = None,
) -> dict[str, Corpus]:
    """Return the corpora by split name, `train` first, holding out any that are not configured.

    `test` is absent only if `data.dev` is set, `data.test` is not and `needs_test` is False. Texts
    in the sorted `seen_hashes`, on which a model was already trained, are never held out.
    """
    if settings.train is None:
        raise UserError("No training data was given. Pass data.train=FILE.")
    request = ColumnRequest(settings, "required", aspect_mode=aspect_mode)
    full_corpus = open_corpus("train", settings.train, request, workspace).require_rows()
    locations = {"train": settings.train, "dev": settings.dev, "test": settings.test}
    splits = {"train": full_corpus} | {
        name: _open_held_out(name, location, full_corpus, request)
        for name, location in locations.items()
        if location is not None and name != "train"
    }
    labels = list(full_corpus.stats.label_counts)
    if len(labels) < 2:
        raise UserError(
            f"Every row of {full_corpus.location} has the label {labels[0]!r}, and a classifier "
            "needs at least two classes. Add rows of another class, or pass data.label=NAME."
        )
    training_files = {path.resolve() for path in full_corpus.list_paths()}
    for name in splits.keys() - {"train"}:
        splits[name].require_known_labels(labels)
        for path in splits[name].list_paths():
            if path.resolve() in training_files:
                raise UserError(
                    f"{path} is in both data.train and data.{name}, so the {name} "
                    f"scores would be too high. Name separate files, or leave data.{name} unset."
                )

    missing_splits = [name for name in locations if name not in splits]
    if missing_splits == ["test"] and not needs_test:
        missing_splits = []
    if missing_splits:
        split_ids = _assign_splits(full_corpus, request, len(missing_splits), seen_hashes)
        unseen_clause = "" if seen_hashes is None else " that are new to the model"
        unit_name = f"values of data.group={settings.group}" if settings.group else "texts"
        for split_id, name in enumerate(["train", *missing_splits]):
            splits[name] = full_corpus.select_rows(name, split_ids == split_id)
            if not splits[name].stats.row_count:
                raise UserError(
                    f"{full_corpus.location} has too few different {unit_name}{unseen_clause} "
                    f"to set a {name} split aside. Add rows, or pass data.{name}=FILE."
                )
    if settings.extra:
        held_out = [corpus for name, corpus in splits.items() if name != "train"]
        splits["train"] = append_extra_rows(splits["train"], held_out, settings)
    return {name: splits[name] for name in locations if name in splits}


def _open_held_out(name: str, location: str, train: Corpus, request: ColumnRequest) -> Corpus:
    """Open the dev or test corpus at `location`, which must have the same task as `train`."""
    # Opinion words are costly to annotate, so dev and test need not have that column.
    train_columns = train.columns
    request = ColumnRequest(
        request.settings.model_copy(update={"opinions": None}),
        request.label_mode,
        {"opinions": request.settings.opinions or train_columns.get("opinions", "opinions")},
        "required" if train.task == "aspect" else request.aspect_mode,
    )
    corpus = open_corpus(name, location, request, train.workspace)
    if corpus.task != train.task:
        raise UserError(
            f"{location} has aspects and the training data has none. Give data.{name} documents, "
            "or name the training data's aspect column with data.aspect=NAME."
        )
    return corpus.require_rows()


def _assign_splits(
    corpus: Corpus, request: ColumnRequest, held_out_count: int, seen_hashes: np.ndarray | None
) -> np.ndarray:
    """Return for each row 0 (training) or the index of a held-out split. Unusable rows get 0."""
    settings, labels = request.settings, list(corpus.stats.label_counts)
    column_groups = _read_column_groups(corpus, request) if settings.group else None
    read_keys = partial(_read_split_keys, labels=labels, duplicates=settings.duplicates)
    batches = [batch for slice_batches in corpus.map_slices(read_keys) for batch in slice_batches]
    row_indices, hashes, classes, signatures = map(np.concatenate, zip(*batches, strict=True))
    del batches

    groupings = [np.unique(hashes, return_inverse=True)[1]]
    if settings.duplicates == "near":
        groupings.insert(0, group_near_duplicates(hashes, signatures, classes))
    # A few templated texts can form too few groups. Only exact duplicates are then kept together.
    for groups in groupings:
        if column_groups is not None:
            groups = merge_column_groups(groups, column_groups[row_indices], classes)
        usable_split_ids = assign_stratified_splits(
            groups, hashes, classes, held_out_count, settings
        )
        if seen_hashes is not None:
            is_seen = is_in_sorted(seen_hashes, hashes)
            if column_groups is not None:  # a text of many groups is in several splits anyway
                is_seen &= ~np.isin(hashes, hashes[usable_split_ids == 0])
            usable_split_ids[np.isin(groups, groups[is_seen])] = 0
        if np.count_nonzero(np.bincount(usable_split_ids)) > held_out_count:
            break
    split_ids = np.zeros(corpus.stats.total_row_count, dtype=np.int8)
    split_ids[row_indices] = usable_split_ids
    return split_ids


def _read_split_keys(
    corpus_slice: CorpusSlice, labels: list[str], duplicates: str
) -> list[tuple[np.ndarray, ...]]:
    """Return for each table the usable rows' indices, text hashes, classes and signatures."""
    batches: list[tuple[np.ndarray, ...]] = []
    for examples in map(filter_usable_rows, corpus_slice.iter_examples()):
        texts = examples["text"].to_pylist()
        classes = np.array(get_label_indices(examples["label"].to_pylist(), labels), np.int16)
        signatures = compute_signatures(texts if duplicates == "near" else [])
        batches.append((examples["row"].to_numpy(), hash_texts(texts), classes, signatures))
    return batches


def _read_column_groups(corpus: Corpus, request: ColumnRequest) -> np.ndarray:
    """Return for each row the rank of its `data.group` value, or NO_GROUP if that is missing."""
    name, location = request.settings.group or "", request.settings.train or ""
    request = replace(request, settings=request.settings.model_copy(update={"keep": [name]}))
    try:
        grouped_corpus = open_corpus(corpus.name, location, request, corpus.workspace)
    except UserError as error:  # the same files have been opened without this column
        raise UserError(str(error).replace("data.keep", "data.group")) from None
    if grouped_corpus.stats.fingerprint != corpus.stats.fingerprint or not np.array_equal(
        grouped_corpus.find_usable_rows(), corpus.find_usable_rows()
    ):
        raise create_input_changed_error(location)
    tables = grouped_corpus.iter_examples()
    columns = [
        cast_to_string(location, "group", name, table[KEEP_PREFIX + name]) for table in tables
    ]
    chunks = [chunk for column in columns for chunk in column.chunks]
    values = pc.utf8_trim_whitespace(pa.chunked_array(chunks, pa.string()))
    has_value = pc.not_equal(values, "").fill_null(False).to_numpy()
    if not has_value.any():
        raise UserError(f"data.group={name}: that column of {location} is empty in every row.")
    ranks = pc.rank(values, tiebreaker="dense").to_numpy().astype(np.int64)
    return np.where(has_value, ranks, NO_GROUP)


def assign_stratified_splits(
    groups: np.ndarray,
    hashes: np.ndarray,
    classes: np.ndarray,
    held_out_count: int,
    settings: DataSettings,
) -> np.ndarray:
    """Return each row's split: 0 for training, or 1 to `held_out_count` for a held-out split.

    Each held-out split gets a tenth of every class, and no group is divided. The result depends on
    the texts and `data.split_seed`, not on the order of the rows.
    """
    sizes = np.bincount(groups)
    # A group with several labels is stratified by the rarest, which has the fewest rows to spare.
    rarity_ranks = np.argsort(np.argsort(np.bincount(classes), kind="stable"), kind="stable")
    group_class = np.full(len(sizes), len(rarity_ranks))
    np.minimum.at(group_class, groups, rarity_ranks[classes])
    # Saved configs with data.duplicates=exact must reproduce their splits row for row.
    is_legacy = settings.duplicates == "exact" and not settings.group

    group_split = np.zeros(len(sizes), dtype=np.int8)
    order = _shuffle_groups(groups, hashes, settings.split_seed)
    for label in np.unique(group_class):
        label_groups = order[group_class[order] == label]
        row_count = sizes[label_groups].sum()
        quota = max(round(row_count * _HELD_OUT_FRACTION), 1)
        for split_id in range(1, held_out_count + 1):
            unassigned = label_groups[group_split[label_groups] == 0]
            eligible = unassigned[1:]  # training keeps one group of every class
            eligible = eligible[sizes[eligible] <= quota]
            if sizes[eligible].sum() < quota / 2 and not is_legacy:
                # Too few rows would remain to select a checkpoint, so add the closest to the quota.
                oversized = unassigned[~np.isin(unassigned, eligible)]
                oversized = oversized[sizes[oversized] <= row_count / 3]
                distances = np.abs(np.log(sizes[oversized] / quota))
                eligible = np.append(eligible, oversized[distances.argsort(kind="stable")[:1]])
            group_split[eligible[np.cumsum(sizes[eligible]) - sizes[eligible] < quota]] = split_id
    if not is_legacy:  # a label that occurs only in other labels' groups must be trained on too
        for label in np.setdiff1d(classes, classes[group_split[groups] == 0]):
            group_split[order[np.isin(order, groups[classes == label])][0]] = 0
    return group_split[groups]


def _shuffle_groups(groups: np.ndarray, hashes: np.ndarray, seed: int) -> np.ndarray:
    """Return the group ids in the random order of each group's lowest hash.

    Shuffling texts instead of groups means that merging two groups moves few other rows.
    """
    distinct_hashes, text_indices = np.unique(hashes, return_inverse=True)
    text_ranks = np.argsort(np.random.default_rng(seed).permutation(len(distinct_hashes)))
    first_texts = np.full(groups.max() + 1, len(distinct_hashes))
    np.minimum.at(first_texts, groups, text_indices)
    return np.argsort(text_ranks[first_texts], kind="stable")
