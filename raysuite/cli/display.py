"""Human-readable terminal output for the result of each command."""

from collections.abc import Callable
from typing import Any

from rich.text import Text

from raysuite.cli.terminal import (
    format_cell,
    print_message,
    print_table,
    replace_control_characters,
)
from raysuite.config.report_limits import is_explainable
from raysuite.report.findings import (
    describe_baseline_check,
    describe_errors,
    describe_inputs,
    describe_score,
    describe_word_changes,
)
from raysuite.report.heat_maps import TextSegment, build_shaded_segments, summarize_evidence

Result = dict[str, Any]

_SOFTWARE_NAMES = {"python": "Python", "ray": "Ray", "cuda": "CUDA", "deepspeed": "DeepSpeed"}
_WORKLOAD_NAMES = {"fine_tuning": "fine-tuning", "iega": "IEGA"}

_MAX_LISTED_WORDS = 8
_MIN_VISIBLE_SHADE = 0.05

_MAX_LISTED_SHORTCUT_RANK = 3
_TOP_K_METRICS = (
    "hit_rate",
    "aopc",
    "flip_rate",
    "comprehensiveness",
    "post_hoc_accuracy",
    "sufficiency",
)


def print_check(result: Result) -> None:
    """Print the result of `raysuite check`: nodes, training, scaling, throughput and failures."""
    for print_section in (
        _print_nodes,
        _print_training_and_audit,
        _print_worker_comparison,
        _print_throughput,
    ):
        print_section(result)
        print_message("")
    for failure in result["failures"]:
        print_message(f"FAILED: {failure}")
    if result["passed"]:
        print_message("The check passed.")


def _print_nodes(result: Result) -> None:
    """Print each node's resources and software versions."""
    nodes = result["nodes"]
    gpu_count = sum(node["gpus"] for node in nodes)
    print_message(f"{_format_count(len(nodes), 'node')} with {_format_count(gpu_count, 'GPU')}")
    for node in nodes:
        gpu_models = f" ({', '.join(node['gpu_models'])})" if node["gpu_models"] else ""
        resources = f"{_format_count(node['cpus'], 'core')}, {_format_count(node['gpus'], 'GPU')}"
        print_message(f"  {node['name']}: {resources}{gpu_models}")
        versions = (
            f"{_SOFTWARE_NAMES.get(name, name)} {version or 'none'}"
            for name, version in node["versions"].items()
        )
        print_message(f"    {', '.join(versions)}")


def _print_training_and_audit(result: Result) -> None:
    """Print what `raysuite check` trained and audited, with the kernels that it used."""
    training, audit = result["training"], result["audit"]
    print_message(
        f"Training: {result['steps']} steps on {_format_count(result['workers'], 'worker')} on "
        f"{_format_count(training['node_count'], 'node')} over {result['backend']}, with "
        f"{result['annotated_rows']:,} annotated rows. It resumed after step "
        f"{training['resumed_after_step']}, and skipped {training['skipped_steps']}."
    )
    _print_kernels([training["kernels"]])
    scorers = audit["scorers"]
    unit = "GPU" if scorers[0]["device"] == "cuda" else "CPU worker"
    agreement = f" Their scores differ by at most {audit['largest_difference']:.1e}."
    print_message(
        f"Audit: {audit['rows']:,} rows by {audit['method']} on "
        f"{_format_count(len(scorers), unit)}.{agreement * (len(scorers) > 1)}"
    )
    _print_kernels([scorer["kernels"] for scorer in scorers])


def _print_kernels(kernel_records: list[Result]) -> None:
    """Print the precision, enabled kernels and fallbacks of each distinct kernel record."""
    for index, kernels in enumerate(kernel_records):
        if kernels not in kernel_records[:index]:
            enabled = [name for name, value in kernels.items() if value is True]
            print_message(f"  Kernels: {', '.join([kernels['precision'], *enabled])}")
            for cause in kernels["fallbacks"]:
                print_message(f"  Fallback: {cause}")


def _print_worker_comparison(result: Result) -> None:
    """Print the weight difference and scaling efficiency of all workers against one worker."""
    if result["comparison_passed"] is None:
        print_message(
            "There is only one worker, so the comparison of several with one was skipped."
        )
        return
    tokens_per_second, workers_text = result["tokens_per_second"], f"{result['workers']} workers"
    verb = "learn" if result["comparison_passed"] else "DO NOT learn"
    print_message(
        f"In float32, {workers_text} {verb} what one learns. After {result['steps']} steps, their "
        f"weights differ by {result['relative_difference']:.3%} of the total update, and "
        f"by at most {result['largest_difference']:.1e}."
    )
    print_message(
        f"Tokens per second: {tokens_per_second['one']:,.0f} on one worker, "
        f"{tokens_per_second['all']:,.0f} on {workers_text}"
    )
    print_message(f"Scaling efficiency: {result['efficiency']:.0%}")


def _print_throughput(result: Result) -> None:
    """Print a table of single-worker tokens per second for raysuite and for transformers."""
    throughput, rows = result["throughput"], []
    for workload, throughputs in throughput["tokens_per_second"].items():
        tokens_per_second = throughputs["raysuite"]
        baseline_throughput = throughputs["transformers"]
        ratio = baseline_throughput and f"{tokens_per_second / baseline_throughput:.1f}x"
        baseline_throughput = baseline_throughput and round(baseline_throughput)
        rows.append(
            [_WORKLOAD_NAMES[workload], round(tokens_per_second), baseline_throughput, ratio]
        )
    print_message(
        f"Tokens per second on one worker, in batches of {throughput['batch_size']} rows:"
    )
    precision = throughput["precision"]
    column_titles = (
        f"raysuite ({precision['raysuite']})",
        f"transformers ({precision['transformers']})",
    )
    print_table(["", *column_titles, "ratio"], rows)
    if throughput["transformers_error"]:
        print_message(f"The transformers loop failed: {throughput['transformers_error']}")


def _format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def print_explanation(result: dict[str, Any]) -> None:
    """Print the result of `raysuite explain`: prediction, heat map, top words and concepts."""
    aspect = result["aspect"]
    prefix = f"{result['text'][aspect['start'] : aspect['end']]}: " if aspect else ""
    print_message(f"{prefix}{result['prediction']} ({result['confidence']:.3f})\n")
    segments = build_shaded_segments(result)
    print_message(
        Text.assemble(
            *(
                (replace_control_characters(segment.text), _get_segment_style(segment))
                for segment in segments
            )
        )
    )
    if result["truncated"]:
        print_message(
            f"The model read only the {'part around the aspect' if aspect else 'beginning'}."
        )
    evidence = summarize_evidence(result)
    if evidence and result["occlusion"]:
        print_message(
            f"\nChange in the probability of {result['prediction']} if a word is deleted, in points"
        )
        for title, words in (("Supporting", evidence.supporting), ("Opposing", evidence.opposing)):
            print_message(
                f"{title}: {'  '.join(f'{word} ({change})' for word, change in words) or 'none'}"
            )
    else:
        top_words = sorted(result["words"], key=lambda word: -word["weight"])[:_MAX_LISTED_WORDS]
        print_message(
            f"\nTop-ranked words, by {result['method']}: {_format_word_weights(top_words)}"
        )
    print_message(f"{evidence.caption}\n" if evidence and evidence.caption else "")
    if concepts := result["concepts"]:
        rows = (
            [row["concept"], row["weight"], _format_word_weights(row["words"])] for row in concepts
        )
        print_table(["concept", "weight", "words it attends to"], rows)
    if result["trust"] and result["trust"]["beats_chance"] is False:
        print_message(describe_baseline_check(result["trust"]))


def _get_segment_style(segment: TextSegment) -> str:
    """Return a Rich style: orange if `segment` supports the prediction, blue if it opposes it."""
    shade = segment.shade
    green, min_channel = round(255 - 115 * shade), round(255 - 225 * shade)
    color = f"{min_channel},{green},255" if segment.is_opposing else f"255,{green},{min_channel}"
    style = f"black on rgb({color})" if shade > _MIN_VISIBLE_SHADE else ""
    return f"bold underline {style}" if segment.is_aspect else style


def _format_word_weights(words: list[dict[str, Any]]) -> str:
    return "  ".join(f"{word['word']} ({word['weight']:.2f})" for word in words)


def _print_skipped_rows(skipped: dict[str, int], corpus_name: str = "") -> None:
    """Print the number of skipped rows for each skip reason."""
    for reason, row_count in skipped.items():
        print_message(f"Left out{corpus_name and ' of '}{corpus_name}: {row_count:,} with {reason}")


def _print_warnings(result: Result) -> None:
    for warning in result.get("warnings", ()):
        print_message(f"Warning ({warning['code']}): {warning['message']}")


def _print_scores(summaries: dict[str, Result], primary_corpus_name: str, result: Result) -> None:
    """Print each corpus's classification metrics, and then its word ranking metrics.

    The ranking metrics are omitted if the model does not beat the majority-class baseline.
    """
    keys = ["rows", "accuracy", "macro_f1", "truncated"]
    print_table(
        ["", *keys],
        ([name, *(summary[key] for key in keys)] for name, summary in summaries.items()),
    )
    for name, summary in summaries.items():
        _print_skipped_rows(summary["skipped"], name)
        if unknown_labels := summary["unknown_labels"]:
            print_message(
                f"{name} has no accuracy: the model lacks its labels {unknown_labels[:5]}."
            )
    print_message(describe_score(summaries[primary_corpus_name], primary_corpus_name))
    for sentence in describe_errors(summaries[primary_corpus_name]):
        print_message(sentence)
    _print_warnings(result)
    if not is_explainable(result.get("assessment")):
        print_message("Keywords, concepts and label errors are not reported for such a model.")
        return
    for name, summary in summaries.items():
        if "aopc" in summary:
            _print_ranking_metrics(name, summary)
        elif "flip_rate" in summary:
            flip_rates = ", ".join(
                f"k={k}: {flip_rate:.3f}" for k, flip_rate in summary["flip_rate"].items()
            )
            print_message(
                f"Predictions on {name} that change without their k top-ranked words: {flip_rates}"
            )
        if summary.get("edited_rows", summary["rows"]) < summary["rows"]:
            print_message(f"Those metrics are of a sample of {summary['edited_rows']:,} rows.")
    if baseline_checks := [
        summary["trust"] for summary in summaries.values() if "trust" in summary
    ]:
        print_message(describe_baseline_check(baseline_checks[-1]))


def _print_ranking_metrics(corpus_name: str, summary: Result) -> None:
    """Print a table of MRR and the top-k metrics, with a column per attribution method."""
    metrics_by_method = {summary["method"]: summary, **summary.get("compared", {})}
    rows = (
        [["mrr", "", *(metrics["mrr"] for metrics in metrics_by_method.values())]]
        if "mrr" in summary
        else []
    )
    rows += [
        [metric, k, *(metrics[metric][k] for metrics in metrics_by_method.values())]
        for metric in _TOP_K_METRICS
        for k in summary.get(metric, ())
    ]
    print_message(f"\nWord rankings on {corpus_name}")
    print_table(["", "k", *metrics_by_method], rows)


def _print_run(result: Result) -> None:
    """Print the metrics and the output path of `raysuite run` or `raysuite train`."""
    _print_scores(result["splits"], result["split"], result)
    print_message(
        f"Report: {result['report']}" if "report" in result else f"Model: {result['out']}"
    )


def _print_sweep(result: Result) -> None:
    """Print a sweep's trial counts, and the settings and metrics of each selected trial."""
    status_counts = (
        f"{trial_count:,} {status.replace('_', ' ')}"
        for status, trial_count in result["trials"].items()
    )
    print_message(f"Trials: {', '.join(status_counts)}")
    if result["unrun_points"]:
        print_message(f"The budget left {result['unrun_points']:,} of the grid's points out.")
    for choice in result["choices"]:
        dataset_clause = f" on {choice['dataset']}" if choice["dataset"] else ""
        settings = " ".join(f"{key}={value}" for key, value in choice["settings"].items())
        print_message(f"\nChosen{dataset_clause}: trial {choice['trial']}, {settings}")
        if choice["lacks"]:
            print_message(f"No point had {choice['lacks']}, so it could not decide.")
        test_metrics = choice["test"] or {}
        print_table(
            ["", "dev", "test"],
            (
                [name, dev_value, test_metrics.get(name)]
                for name, dev_value in choice["dev"].items()
            ),
        )
        print_message(describe_baseline_check(choice["trust"]))
        print_message(f"Model: {result['out']}/{choice['folder']}")
    print_message(f"Report: {result['report']}")


def _print_demo(result: Result) -> None:
    """Print the demo's training result and the planted word to look for."""
    _print_run(result)
    print_message(
        f"The reviews are synthetic. Look for the planted word {result['planted_word']!r}."
    )


def _print_audit(result: Result) -> None:
    """Print an audit's metrics, shortcut counts and report path."""
    _print_scores(result["corpora"], next(iter(result["corpora"])), result)
    if (shortcut_summary := result["shortcuts"])["tested"] and is_explainable(result["assessment"]):
        print_message(
            f"The model relies on {shortcut_summary['relied_on']:,} "
            f"of {shortcut_summary['tested']:,} tested words."
        )
    if relied_words := shortcut_summary["asked_relied_on"]:
        print_message(f"Predictions depend on these listed or repaired words: {relied_words[:20]}")
    if absent_words := shortcut_summary["absent"]:
        print_message(f"Not tested, because the sampled documents lack them: {absent_words[:20]}")
    print_message(f"Report: {result['report']}")


def _print_audit_comparison(result: Result) -> None:
    """Print the metrics and top shortcuts of two audits, as pairs of values."""
    _print_warnings(result)

    def format_pair(values: list[Any]) -> str:
        """Join the two audits' values with an arrow."""
        return " → ".join(map(format_cell, values))

    print_message("A: {} → B: {}".format(*result["audits"]))
    for sentence in describe_word_changes(result["shortcuts"]):
        print_message(sentence)
    keys = ["rows", "accuracy", "macro_f1"]
    print_table(
        ["corpus", *keys],
        ([format_pair(corpus[key]) for key in ("names", *keys)] for corpus in result["corpora"]),
    )
    keys = ["z", "deletion", "insertion", "insertion_flips", "substitution"]
    shortcut_rows = (
        [shortcut["label"], shortcut["word"], *(format_pair(shortcut[key]) for key in keys)]
        for shortcut in result["shortcuts"]
        if shortcut["asked"] or min(filter(None, shortcut["rank"])) <= _MAX_LISTED_SHORTCUT_RANK
    )
    print_table(["label", "word", *keys], shortcut_rows)
    print_message(describe_inputs(result["is_same_model"], result["is_same_data"]))
    if "report" in result:
        print_message(f"Report: {result['report']}")


def _print_robustness(result: Result) -> None:
    """Print each model's metrics per robustness test, and the threshold violations."""
    _print_skipped_rows(result["skipped"])
    for model in result["models"]:
        ars = "" if model["ars"] is None else f", ARS {model['ars']:.3f}"
        print_message(
            f"{model['name']}: accuracy {model['accuracy']:.3f} on {result['rows']:,} rows{ars}"
        )
        keys = ["rows", "accuracy_before", "accuracy", "macro_f1", "flip_rate"]
        rows = (
            [name, *map(test.get, keys), sum(test["dropped"].values())]
            for name, test in model["tests"].items()
        )
        print_table(["test", "rows", "before", "after", "macro_f1", "flips", "dropped"], rows)
    for key, prefix in (("not_judged", "Not judged"), ("shortfalls", "FAILED")):
        for entry in result[key]:
            print_message(f"{prefix}: {entry['model']}, {entry['test']}: {entry['message']}")
    print_message(f"Report: {result['report']}")


def _print_reproduction(result: Result) -> None:
    """Print the numeric tables and the notes of a paper reproduction."""
    for table in result["exhibits"]:
        if any(isinstance(value, float) for row in table.get("rows", ()) for value in row):
            print_message(f"\n{table['title']}")
            print_table(table["columns"], table["rows"])
    for note in result["notes"]:
        print_message(note)
    print_message(f"Report: {result['report']}")


def _print_newsroom(result: Result) -> None:
    """Print the label counts, skipped rows and output path of the Newsroom dataset."""
    print_table(["label", "rows"], result["labels"].items())
    _print_skipped_rows(result["skipped"])
    print_message(f"Wrote {result['rows']:,} articles to {result['out']}.")


def _print_setup(result: Result) -> None:
    """Print the version and directory of the installed TextFlint, and its node count."""
    nodes = f", on {len(result['nodes'])} node(s)" if result["nodes"] else ""
    print_message(f"TextFlint {result['textflint']} is ready in {result['home']}{nodes}.")


def _print_evaluation(result: Result) -> None:
    """Print the per-label and overall metrics of `raysuite evaluate`."""
    keys = ["rows", "precision", "recall", "f1"]
    rows = (
        [label, *(metrics[key] for key in keys)] for label, metrics in result["per_label"].items()
    )
    print_table(["label", *keys], rows)
    _print_scores({"data": result}, "data", result)


def _print_inspection(result: Result) -> None:
    """Print the columns, label counts and example rows that `raysuite inspect` found."""
    columns = ", ".join(f"{role} from {name!r}" for role, name in result["columns"].items() if name)
    unit = "aspects" if result["task"] == "aspect" else "documents"
    print_message(
        f"{result['rows']:,} {unit} in {result['files']:,} file(s), {result['format']}; {columns}"
    )
    span_roles = [role for role in ("aspect", "opinions") if role in result["columns"]]
    if span_roles:
        print_message(
            f"{result['annotated']:,} have opinion words, {result['parsed']:,} have a parse"
        )
    for role, name in result["unread_columns"].items():
        print_message(
            f"{name!r} holds few words of the texts. To read it anyway, pass data.{role}=NAME."
        )
    if result["unplaced_opinions"]:
        print_message(f"{result['unplaced_opinions']:,} opinion term(s) are not in their text")
    _print_skipped_rows(result["skipped"])
    if result["labels"]:
        print_table(["label", "rows"], result["labels"].items())
    else:
        print_message(
            f"No labels: this can be predicted and audited. {result['without_labels'] or ''}"
        )
    header = ["label", *span_roles, "text"]
    examples = (
        example | {"opinions": "; ".join(example["opinions"])} for example in result["examples"]
    )
    print_table(header, ([example[name] for name in header] for example in examples))


def _print_prediction_summary(result: Result) -> None:
    print_message(
        f"Wrote {result['rows']:,} rows to {result['out']}; {result['truncated']:,} were truncated."
    )
    for reason, row_count in result["skipped"].items():
        print_message(f"No prediction for {row_count:,} with {reason}")
    _print_warnings(result)


def _print_doctor(result: Result) -> None:
    """Print a table of the installation checks, and then the fixes."""
    checks = result["checks"]
    statuses = [
        "FAULT" if not check["ok"] else "note" if check["fix"] else "ok" for check in checks
    ]
    rows = (
        [status, check["name"], check["found"]]
        for status, check in zip(statuses, checks, strict=True)
    )
    print_table(["", "", "found"], rows)
    for check in checks:
        if check["fix"]:
            print_message(f"To fix {check['name']}: {check['fix']}")


def _print_job_status(result: Result) -> None:
    """Print a job's status, unless its JSON result must be the only standard output."""
    if not result.get("result"):
        print_message(f"{result['job']}: {result['status']}")


def _print_job_list(result: Result) -> None:
    keys = ["job", "status", "exit_code", "started", "command"]
    print_table(keys, ([job[key] for key in keys] for job in result["jobs"]))


RESULT_PRINTERS: dict[str, Callable[[Result], None]] = {
    "run": _print_run,
    "train": _print_run,
    "sweep": _print_sweep,
    "demo": _print_demo,
    "audit": _print_audit,
    "compare": _print_audit_comparison,
    "robustness": _print_robustness,
    "reproduce": _print_reproduction,
    "newsroom": _print_newsroom,
    "setup": _print_setup,
    "evaluate": _print_evaluation,
    "inspect": _print_inspection,
    "predict": _print_prediction_summary,
    "explain": print_explanation,
    "doctor": _print_doctor,
    "check": print_check,
    "submit": _print_job_status,
    "follow": _print_job_status,
    "stop": _print_job_status,
    "jobs": _print_job_list,
}
