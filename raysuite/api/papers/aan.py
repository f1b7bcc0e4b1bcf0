"""The tables and figures of the AAN paper, in the format of `summary.json`."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import pyarrow.compute as pc

from raysuite.api.audits import audit as run_audit
from raysuite.api.papers.reproduction import (
    PaperReproduction,
    Row,
    build_score_table,
    compute_mean_test_metric,
)
from raysuite.api.training import run
from raysuite.audits.comparison import StoredAudit
from raysuite.config import report_limits
from raysuite.config.loader import flatten_overrides, split_section
from raysuite.config.schema import TINY_ENCODER, ModelSettings
from raysuite.data.readers.discovery import find_split_files
from raysuite.report.rendering import format_head_name
from raysuite.report.sweep_charts import group_rows
from raysuite.storage.atomic import read_json

_AAN_BASELINE_ENCODERS = ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"]
_AAN_AUDITED_SETTINGS = {"model.concepts": 10, "model.concept_dropout": 0.02}
_AAN_SMALL_SCALE_SETTINGS = {"model.max_length": 128, "audit.gamma": None}
_CONSISTENCY_METRIC_TITLES = {
    "consistency": "CS",
    "error_when_inconsistent": "NCP",
    "error_when_consistent": "CP",
}


def build_aan_tables(reproduction: PaperReproduction) -> list[Row]:
    """Run the AAN paper's experiments, and return its Tables 2 to 9 and Figures 2 and 3."""
    sweep_section, other_config = split_section(reproduction.config, "sweep")
    base_config = flatten_overrides(other_config)
    space = sweep_section["space"]
    baseline_encoders = _AAN_BASELINE_ENCODERS
    base_config["iega.fraction"] = 0  # an opinions column would otherwise enable IEGA
    if reproduction.is_small_scale:
        reproduction.use_samples()
        reproduction.notes.append("Small encoders read 128 pieces, at raysuite's own rates and γ.")
        base_config = {
            key: value for key, value in base_config.items() if not key.startswith("train.")
        } | _AAN_SMALL_SCALE_SETTINGS
        space = space | {"model.encoder": [TINY_ENCODER]}
        baseline_encoders = [ModelSettings().encoder]
    vectors_path = reproduction.settings.pop("model.vectors", None)
    if user_encoder := reproduction.settings.pop("model.encoder", None):
        space, baseline_encoders = space | {"model.encoder": [user_encoder]}, []

    grid_trials = reproduction.run_sweep(
        "grid", base_config | {"sweep.space": space}, objective="accuracy"
    )
    baseline_trials = [trial for trial in grid_trials if trial["head"] == "san"]
    if baseline_encoders:
        config = base_config | {
            "model.head": "san",
            "sweep.space": {"model.encoder": baseline_encoders},
        }
        baseline_trials += reproduction.run_sweep("encoders", config)
    if vectors_path:
        config = base_config | {"model": {"vectors": vectors_path, "freeze_encoder": False}}
        baseline_trials[:0] = reproduction.run_sweep(
            "vectors", config | {"sweep.space": {"model.head": ["cnn", "san"]}}
        )
    else:
        reproduction.notes.append(
            "The CNN and the LSTM were not run: they need model.vectors=FILE."
        )

    reproduction.notes.append(
        "Keywords and concepts are of the training split, unless it says otherwise."
    )
    encoder = space["model.encoder"][0]
    audited_config = (
        base_config
        | _AAN_AUDITED_SETTINGS
        | {"model.encoder": encoder, "model.head": "aan", "audit.edits": 0}
    )
    audits = {
        name: _train_and_audit(reproduction, name, name, audited_config)
        for name in reproduction.dataset_directories
    }
    news_dataset = max(
        reproduction.dataset_directories,
        key=lambda name: len(reproduction.splits[name]["train"].stats.label_counts),
    )
    no_dropout_audit = _train_and_audit(
        reproduction,
        news_dataset,
        f"{news_dataset}-no-dropout",
        audited_config | {"model.concept_dropout": 0},
    )
    first_topic, second_topic = _select_topics(audits[news_dataset])
    return [
        build_score_table(
            "Table 2: accuracy",
            group_rows(baseline_trials, _format_aan_model_name),
            reproduction.dataset_directories,
            {"accuracy": ""},
        ),
        _build_grid_search_table(
            grid_trials, list(reproduction.dataset_directories), space["model.encoder"]
        ),
        *_build_document_example(audits[news_dataset], first_topic),
        _build_keyword_table(audits),
        *(
            _build_keyword_chart(
                f"Figure 3: the keywords of {label} in the splits of {name}", label, audit
            )
            for name, audit in audits.items()
            for label in _select_topics(audit)
        ),
        *_build_cross_dataset_charts(reproduction, audits),
        _build_concept_table(
            f"Table 6: the concepts of {first_topic}", audits[news_dataset], first_topic
        ),
        _build_concept_table(
            f"Table 7: the concepts of {second_topic}", audits[news_dataset], second_topic
        ),
        _build_consistency_table(
            [trial for trial in grid_trials if trial["encoder"] == grid_trials[0]["encoder"]],
            reproduction,
        ),
        _build_concept_table(
            f"Table 9: the concepts of {second_topic}, without dropout",
            no_dropout_audit,
            second_topic,
        ),
    ]


def _train_and_audit(
    reproduction: PaperReproduction, dataset: str, name: str, config: dict[str, Any]
) -> StoredAudit:
    """Call `run` on `dataset` unless the run `name` is finished, and return its audit."""
    split_paths = find_split_files(reproduction.dataset_directories[dataset])
    train_path = split_paths.pop("data.train")
    settings = config | reproduction.settings | split_paths
    return StoredAudit.open(
        reproduction.run_if_missing(f"run-{name.replace('/', '-')}", run, train_path, settings)
    )


def _format_aan_model_name(trial: Row) -> str:
    """Return a trial's display name: its encoder and head, or only the head for word vectors."""
    encoder, head = trial["encoder"].rpartition("/")[2], format_head_name(trial["head"])
    return head if encoder == "vectors" else f"{encoder}, {head}"


def _select_topics(audit: StoredAudit) -> list[str]:
    """Return up to two labels, preferring the paper's business and sports to the first ones."""
    labels = audit.summary["labels"]
    return sorted(labels, key=lambda label: not label.lower().startswith(("business", "sport")))[:2]


def _build_grid_search_table(
    grid_trials: list[Row], datasets: list[str], encoders: list[str]
) -> Row:
    """Return AAN Table 3: test accuracy by concept count and concept dropout."""

    def format_variant_name(trial: Row) -> str:
        """Return "SAN", or "AAN" with the trial's concept count and concept dropout."""
        hyperparameters = trial.get("model.concepts"), trial.get("model.concept_dropout")
        return (
            "SAN" if trial["head"] == "san" else "AAN + C({}) + Drop({:g})".format(*hyperparameters)
        )

    column_keys = [(dataset, encoder) for dataset in datasets for encoder in encoders]
    return {
        "title": "Table 3: accuracy by concepts and dropout",
        "columns": [
            "Model",
            *(f"{name}, {encoder.rpartition('/')[2]}" for name, encoder in column_keys),
        ],
        "rows": [
            [
                name,
                *(
                    compute_mean_test_metric(
                        trials, "accuracy", dataset=dataset, **{"model.encoder": encoder}
                    )
                    for dataset, encoder in column_keys
                ),
            ]
            for name, trials in group_rows(grid_trials, format_variant_name).items()
        ],
    }


def _build_document_example(audit: StoredAudit, label: str) -> list[Row]:
    """Return AAN Figure 2 and Table 4: one document's heat map and its concepts.

    A correctly classified test document with the true label `label` is preferred.
    """
    examples = read_json(audit.directory / "examples.json")["examples"]
    document = min(
        examples,
        key=lambda example: (
            example["corpus"] != "test",
            example["mistake"],
            example["gold"] != label,
        ),
    )
    rows = [
        [
            str(concept["concept"]),
            f"{concept['weight']:.3f}",
            ", ".join(f"{word['word']} ({word['weight']:.2f})" for word in concept["words"]),
        ]
        for concept in document["concepts"]
    ]
    return [
        {"title": f"Figure 2: a document predicted {document['prediction']}", "document": document},
        {"title": "Table 4: its concepts", "columns": ["Concept", "Weight", "Words"], "rows": rows},
    ]


def _read_top_rows(audit: StoredAudit, table_name: str, label: str, top_k: int) -> list[Row]:
    """Return the rows of an audit table for `label` on the train split, up to rank `top_k`."""
    row_filter = (pc.field("corpus") == "train") & (pc.field("label") == label)
    return audit.read_rows(table_name, row_filter & (pc.field("rank") <= top_k))


def _build_keyword_table(audits: dict[str, StoredAudit]) -> Row:
    """Return AAN Table 5: the top training keywords of each dataset and label."""
    rows = [
        [
            dataset,
            label,
            ", ".join(
                row["word"]
                for row in _read_top_rows(audit, "keywords", label, report_limits.MAX_KEYWORDS)
            ),
        ]
        for dataset, audit in audits.items()
        for label in audit.summary["labels"]
    ]
    return {"title": "Table 5: keywords", "columns": ["Dataset", "Label", "Words"], "rows": rows}


def _build_cross_dataset_charts(
    reproduction: PaperReproduction, audits: dict[str, StoredAudit]
) -> Iterator[Row]:
    """Audit each model on the later datasets with the same labels, and yield keyword charts."""
    for (source_name, source_audit), (target_name, target_audit) in combinations(audits.items(), 2):
        if source_audit.summary["labels"] != target_audit.summary["labels"]:
            continue
        split_paths = find_split_files(reproduction.dataset_directories[target_name])
        corpus_path = split_paths.get("data.test", split_paths["data.train"])
        settings = reproduction.get_inference_settings() | {
            "audit.edits": 0,
            "audit.method": source_audit.summary["settings"]["method"],
        }
        arguments = source_audit.directory.parent, corpus_path, settings
        audit_directory = reproduction.run_if_missing(
            f"{source_name}-on-{target_name}".replace("/", "-"), run_audit, *arguments
        )
        transfer_audit = StoredAudit.open(audit_directory)
        (metrics,) = transfer_audit.summary["corpora"].values()
        title_suffix = f"{source_name}, and in {target_name} (accuracy {metrics['accuracy']:.1%})"
        for label in _select_topics(source_audit):
            yield _build_keyword_chart(
                f"Figure 3: the keywords of {label} in {title_suffix}",
                label,
                source_audit,
                {target_name: transfer_audit},
            )


def _build_keyword_chart(
    title: str, label: str, audit: StoredAudit, other_audits: dict[str, StoredAudit] | None = None
) -> Row:
    """Return a bar chart of the scores of the top training keywords of `label`.

    The series are the splits of `audit`, or its train split and `other_audits` if those are given.
    """
    words = [
        row["word"] for row in _read_top_rows(audit, "keywords", label, report_limits.MAX_KEYWORDS)
    ]
    row_filter = (pc.field("label") == label) & pc.field("word").isin([*words, ""])
    scores = {
        (name or row["corpus"], row["word"]): row["scaled_score"]
        for name, stored_audit in [(None, audit), *(other_audits or {}).items()]
        for row in stored_audit.read_rows("keywords", row_filter)
    }
    columns = ["train", *other_audits] if other_audits else list(audit.summary["corpora"])
    bars = [[word, *(scores.get((name, word), 0.0) for name in columns)] for word in words]
    return {"title": title, "columns": ["Word", *columns], "bars": bars}


def _build_concept_table(title: str, audit: StoredAudit, label: str) -> Row:
    """Return a table of the concepts of `label` and their top words, by descending weight."""
    top_rows = _read_top_rows(audit, "concepts", label, report_limits.MAX_CONCEPT_WORDS)
    rows_by_concept = group_rows(
        sorted(top_rows, key=lambda row: -row["concept_share"]), lambda row: row["concept"]
    )
    rows = [
        [
            str(concept_id),
            f"{concept_rows[0]['concept_share']:.3f}",
            ", ".join(row["word"] for row in concept_rows),
        ]
        for concept_id, concept_rows in rows_by_concept.items()
    ]
    return {"title": title, "columns": ["Concept", "Share", "Words"], "rows": rows}


def _build_consistency_table(trials: list[Row], reproduction: PaperReproduction) -> Row:
    """Return AAN Table 8: the consistency metrics of SAN and of the audited AAN configuration."""
    match_flags = (
        all(trial.get(key, value) == value for key, value in _AAN_AUDITED_SETTINGS.items())
        for trial in trials
    )
    selected_trials = [
        trial
        for trial, is_match in zip(trials, match_flags, strict=True)
        if is_match or trial["head"] == "san"
    ]
    return build_score_table(
        "Table 8: consistency",
        group_rows(selected_trials, _format_aan_model_name),
        reproduction.dataset_directories,
        _CONSISTENCY_METRIC_TITLES,
    )
