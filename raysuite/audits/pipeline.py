"""Turn scored corpora into an audit directory: the tables and summary behind the report."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raysuite.audits import label_review
from raysuite.audits.comparison import AUDIT_FORMAT_VERSION, SUMMARY_FILE
from raysuite.audits.duplicates import DuplicateAnalysis, find_duplicates
from raysuite.audits.error_analysis import compute_concept_mask_metrics, compute_slice_metrics
from raysuite.audits.gallery import (
    build_gallery,
    describe_confusion_rows,
    limit_examples,
    select_confusion_rows,
    select_distinctive_word_rows,
    select_example_rows,
    update_example_descriptions,
)
from raysuite.audits.sampling import (
    CorpusSample,
    reload_texts,
    sample_predictions,
    truncate_long_texts,
)
from raysuite.audits.shortcuts import ShortcutAnalysis
from raysuite.config import report_limits
from raysuite.config.loader import override_settings
from raysuite.config.resolved import FALLBACK_METHOD, InferenceSettings
from raysuite.config.schema import ATTENTION_METHODS
from raysuite.data.corpus import count_read_characters
from raysuite.data.tokenization import estimate_max_characters
from raysuite.explanations.faithfulness import BaselineCheck
from raysuite.explanations.keyword_metrics import compare_corpora, count_distinct_concept_words
from raysuite.explanations.keywords import resolve_gamma, resolve_smoothing
from raysuite.inference.evaluation import ScoredCorpora
from raysuite.inference.execution import select_executor
from raysuite.inference.executor import ScoringExecutor
from raysuite.inference.summaries import compute_consistency, select_prediction_columns
from raysuite.inference.word_sums import KeywordTableBuilder, rank_keywords
from raysuite.progress import Progress
from raysuite.scoring.assessment import build_corpus_assessment, build_run_assessment
from raysuite.storage.atomic import write_json
from raysuite.storage.filesystem import Location
from raysuite.storage.partitions import PartitionedTable
from raysuite.storage.tables import read_parquet_table, write_tables, write_versioned_parquet


def write_audit(
    output_directory: Location,
    scored: ScoredCorpora,
    has_training_data: bool,
    requested_words: list[str],
    progress: Progress,
    *,
    is_run: bool = False,
    use_occlusion: bool = True,
) -> None:
    """Run the audit's analyses, and write every file except the report.

    `has_training_data` is False if a reference corpus substitutes for the training data.
    `requested_words` are tested as shortcuts in addition to the candidates. `is_run` is True if the
    corpora are the splits on which the model was just trained. `use_occlusion` is False if the user
    set `audit.method`, which then also gives the attributions of the displayed documents.
    """
    model, settings, aggregator = scored.model, scored.settings, scored.aggregator
    summaries, first_corpus = scored.summaries, scored.corpora[0]
    row_counts = {name: corpus_summary["rows"] for name, corpus_summary in summaries.items()}
    quality = (
        build_run_assessment(summaries) if is_run else build_corpus_assessment(summaries, model)
    )
    headline_corpus = "test" if is_run else first_corpus.name
    progress.start_phase("Aggregating")
    output_directory.mkdir(exist_ok=True)
    character_count = count_read_characters([first_corpus], model.settings)
    executor = select_executor(model, character_count, settings, progress, "analysis")
    if not executor.uses_ray and not scored.executor.uses_ray:
        executor = scored.executor  # It has the model loaded.
    with closing(executor):
        executor.start()
        use_first_corpus_counts = not has_training_data and settings.audit.reference is None
        statistics = None if use_first_corpus_counts else scored.training_statistics
        builder = KeywordTableBuilder(aggregator.settings, row_counts, statistics)
        keywords = builder.compute_keywords(scored.word_sums)
        concepts = builder.compute_concepts(
            scored.word_sums, aggregator.document_sums.compute_total()
        )
        duplicates = _find_duplicates(scored, has_training_data=not use_first_corpus_counts)
        _write_corpus_tables(output_directory, scored, keywords, concepts, duplicates)
        comparisons = compare_corpora(keywords, list(summaries), model.labels)
        progress.start_phase("Testing shortcuts")
        sample_summary = _write_sample_analyses(
            output_directory,
            scored,
            keywords,
            requested_words,
            comparisons,
            executor,
            use_occlusion,
            quality["assessment"],
            headline_corpus,
        )
    model.require_unchanged()

    for name, summary in summaries.items():
        corpus_concepts = concepts.filter(pc.field("corpus") == name)
        summary["distinct_concept_words"] = count_distinct_concept_words(corpus_concepts)
    resolved_settings = {
        "gamma": resolve_gamma(aggregator.settings, builder.document_count),
        "smoothing": resolve_smoothing(aggregator.settings.smoothing, len(model.labels)),
    }
    summary = {
        "format_version": AUDIT_FORMAT_VERSION,
        "rows": sum(row_counts.values()),
        **quality,
        "consistency": compute_consistency(aggregator.consistency_sums.compute_total()),
        "task": first_corpus.task,
        "labels": model.labels,
        "model": model.settings.model_dump()
        | {
            "training_rows": scored.training_statistics.document_count,
            "has_training": has_training_data,
        }
        | {"identity": model.compute_fingerprint()},
        "settings": aggregator.settings.model_dump() | resolved_settings,
        "corpora": summaries,
        "fingerprints": {corpus.name: corpus.stats.fingerprint for corpus in scored.corpora},
        "comparisons": comparisons,
        "duplicates": duplicates.summaries,
        **sample_summary,
    }
    write_json(output_directory / SUMMARY_FILE, summary)


def _write_corpus_tables(
    output_directory: Location,
    scored: ScoredCorpora,
    keywords: PartitionedTable,
    concepts: pa.Table,
    duplicates: DuplicateAnalysis,
) -> None:
    """Write the tables that cover every row. Tasks write those that grow with the corpora."""
    prediction_store, model = scored.prediction_store, scored.model
    predictions = prediction_store.select_all_rows().transform(
        partial(
            select_prediction_columns,
            labels=model.labels,
            has_aspects=model.settings.reads_aspects,
            is_audit=True,
        )
    )
    large_tables = {
        "predictions": (
            predictions,
            sum(corpus.stats.total_row_count for corpus in scored.corpora),
        ),
        "keywords": rank_keywords(keywords, prediction_store.corpus_names, model.labels),
        "duplicates": (duplicates.rows, duplicates.row_count),
    }
    for name, (table, row_count) in large_tables.items():
        table.write(output_directory / f"{name}.parquet", row_count, AUDIT_FORMAT_VERSION)
    small_tables = {
        "concepts": concepts,
        "slices": compute_slice_metrics(prediction_store),
        "concept_masks": compute_concept_mask_metrics(prediction_store),
    }
    for name, small_table in small_tables.items():
        _write_audit_table(output_directory / f"{name}.parquet", [small_table])


def _find_duplicates(scored: ScoredCorpora, has_training_data: bool) -> DuplicateAnalysis:
    """Find texts shared between corpora and, if `has_training_data`, with the training data."""
    statistics = scored.training_statistics
    # A corpus that equals the training data would report every row as a duplicate.
    held_out_corpora = [
        name
        for name, summary in scored.summaries.items()
        if not summary["rows"] == summary["seen_in_training"] == statistics.document_count
    ]
    held_out_corpora = held_out_corpora if has_training_data else []
    return find_duplicates(
        scored.prediction_store, statistics.text_hashes, held_out_corpora, statistics.signatures
    )


def _write_sample_analyses(
    output_directory: Location,
    scored: ScoredCorpora,
    keywords: PartitionedTable,
    requested_words: list[str],
    comparisons: list[dict[str, Any]],
    executor: ScoringExecutor,
    use_occlusion: bool,
    assessment: dict[str, Any],
    headline_corpus: str,
) -> dict[str, Any]:
    """Write the outputs that need sampled texts: review queue, shortcuts, gallery and examples.

    Returns the `shortcuts` and `review` entries of summary.json.
    """
    labels, first_corpus, settings = scored.model.labels, scored.corpora[0], scored.settings
    first_summary = scored.summaries[first_corpus.name]
    tokenizer = scored.model.load_tokenizer(settings.data.parser)
    prediction_store = scored.prediction_store
    sample_rows = sample_predictions(prediction_store, first_corpus, tokenizer.max_tokens)
    trained_fraction = first_summary["seen_in_training"] / first_summary["rows"]
    review_queue = label_review.ReviewQueue(labels, sample_rows, trained_fraction, assessment)
    examples = [
        example | {"id": str(example["id"])}
        for example in limit_examples(scored.aggregator.samples)
    ]
    selected_tables = [
        sample_rows,
        review_queue.select_shortlist(
            prediction_store, estimate_max_characters(scored.model.settings)
        ),
        select_distinctive_word_rows(prediction_store, comparisons),
        select_confusion_rows(prediction_store, headline_corpus, scored.summaries[headline_corpus]),
        select_example_rows(prediction_store, examples),
    ]
    sample_texts, shortlist, other_corpus_texts, confusion_texts, example_texts = reload_texts(
        selected_tables, scored.corpora, tokenizer
    )
    sample = CorpusSample.from_tokenized_rows(sample_texts, labels, tokenizer, settings.audit.unit)

    queue = review_queue.rank_rows(shortlist, sample_texts, sample.label_ids, tokenizer)
    review_table = label_review.select_review_columns(truncate_long_texts(queue, tokenizer))
    _write_audit_table(output_directory / "review.parquet", [review_table])
    write_tables([review_table], output_directory / "review.csv", ".csv")
    del sample_texts, shortlist

    explained_labels = report_limits.select_explained_labels(first_summary["predicted"], assessment)
    if not report_limits.is_explainable(assessment) and not requested_words:
        # The shortcuts of a model that does not beat the baseline are noise, so none is tested.
        explained_labels = []
        scored.aggregator.settings = scored.aggregator.settings.model_copy(update={"edits": 0})
    analysis = ShortcutAnalysis(scored, sample, keywords, output_directory / "keywords.parquet")
    shortcuts, shortcut_summary = analysis.find_shortcuts(
        explained_labels, requested_words, tokenizer.max_tokens, executor.predict_probabilities
    )
    _write_audit_table(output_directory / "shortcuts.parquet", [shortcuts])

    is_top_ranked = (pc.field("corpus") == first_corpus.name) & (
        pc.field("rank") <= report_limits.MAX_SHORTCUTS
    )
    tables = {
        name: read_parquet_table(output_directory / f"{name}.parquet", is_top_ranked)
        for name in ("keywords", "concepts", "shortcuts")
    }
    label_ids = {name: labels.index(name) for name in explained_labels}

    def describe_rows(rows: pa.Table) -> list[dict[str, Any]]:
        """Return the prediction, word weights and concepts of each row."""
        return executor.describe_examples(rows, use_occlusion) if len(rows) else []

    documents = build_gallery(
        sample,
        tables,
        label_ids,
        queue,
        other_corpus_texts.rows,
        describe_rows,
        first_summary["token_count"],
    )
    content = {"format_version": AUDIT_FORMAT_VERSION, "documents": documents}
    content["confusions"] = describe_confusion_rows(confusion_texts.rows)
    write_json(output_directory / "documents.json", content, indent=None)
    if use_occlusion:
        examples = update_example_descriptions(examples, example_texts.rows, describe_rows)
    write_json(
        output_directory / "examples.json",
        {"format_version": AUDIT_FORMAT_VERSION, "examples": examples},
    )
    return {"shortcuts": shortcut_summary, "review": review_queue.summarize(queue)}


def _write_audit_table(path: Location, tables: Iterable[pa.Table]) -> None:
    """Write `tables` as one Parquet file that records the audit format version."""
    write_versioned_parquet(tables, path, AUDIT_FORMAT_VERSION)


def score_with_saliency_fallback[AnySettings: InferenceSettings](
    score: Callable[[AnySettings, BaselineCheck | None], ScoredCorpora],
    settings: AnySettings,
    check_corpus_name: str,
    allow_fallback: bool,
    progress: Progress,
) -> ScoredCorpora:
    """Call `score`, and call it again with a saliency method if attention fails its check.

    The baseline check is that of the corpus `check_corpus_name`. The second call needs
    `allow_fallback`, and receives the failed check. The check is part of the first call, so that
    the usual case starts the workers only once.
    """
    scored = score(settings, None)
    baseline_check = scored.summaries[check_corpus_name].get("trust")
    if (
        not allow_fallback
        or not baseline_check
        or baseline_check["method"] not in ATTENTION_METHODS
        or baseline_check["beats_chance"] is not False
    ):
        return scored
    del scored  # This releases a model that the driver has loaded.
    progress.log_info(
        f"On {check_corpus_name}, {baseline_check['method']} is no better than chance: "
        f"using {FALLBACK_METHOD}"
    )
    return score(override_settings(settings, {"audit.method": FALLBACK_METHOD}), baseline_check)
