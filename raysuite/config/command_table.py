"""The command table: the positional arguments, options and exit rule of every command.

`raysuite.cli.main` builds the Typer application from this table, and `raysuite.submission.command`
uses it to find the input paths in a command line. Each command calls the public function of the
same name.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

from raysuite.config.traits import PathType
from raysuite.errors import UserError

InputType = PathType | Literal["audit"]


@dataclass(frozen=True)
class PathArgument:
    """A positional argument that may be interleaved with `KEY=VALUE` overrides."""

    name: str  # `NAME...` takes one or more paths, and `[NAME]` is optional
    input_type: InputType | None  # None if the value is not a path

    @property
    def is_variadic(self) -> bool:
        return self.name.endswith("...")


@dataclass(frozen=True)
class Parameter:
    """An option or argument whose value is passed to the public function as the keyword `name`."""

    name: str
    help: str | None
    value_type: Any = str  # an option of type `bool` takes no value
    default: Any = ...  # `...` makes the parameter required
    metavar: str | None = None
    is_positional: bool = False

    @property
    def flag(self) -> str:
        """Return the command-line spelling of `name`, with hyphens and a leading `--`."""
        return f"--{self.name.replace('_', '-')}"


@dataclass(frozen=True)
class Command:
    """The grammar of one command. Every command also takes `--json`."""

    help: str
    paths: tuple[PathArgument, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    usage: str | None = None  # replaces the generated usage of the positional arguments
    success_key: str | None = None  # the exit code is 1 if this key of the result is false
    is_resumable: bool = False
    manages_jobs: bool = False  # takes no paths or overrides, and cannot itself be submitted
    follows_job: bool = False  # exits with the job's exit code

    def match_paths(self, paths: list[str]) -> list[PathArgument]:
        """Return the argument to which each of `paths` belongs.

        Raises `UserError` if there are too few or too many paths.
        """
        names = [argument.name for argument in self.paths]
        required_names = [name for name in names if not name.startswith("[")]
        if len(paths) < len(required_names):
            missing_name = required_names[len(paths)]
            raise UserError(f"{missing_name} is missing. This command takes {' '.join(names)}.")
        variadic_count = len(paths) - len(names) + 1
        arguments = [
            argument
            for argument in self.paths
            for _ in range(variadic_count if argument.is_variadic else 1)
        ]
        if len(paths) > len(arguments):
            raise UserError(
                f"Unexpected argument {paths[len(arguments)]!r}. A setting has the form "
                "section.name=value, and a glob needs quotes around it."
            )
        return arguments[: len(paths)]

    def bind_paths(self, paths: list[str]) -> list[Any]:
        """Return the public function's positional arguments, with a list for a variadic one."""
        values: list[Any] = []
        previous_argument = None
        for path, argument in zip(paths, self.match_paths(paths), strict=True):
            if argument.is_variadic and argument is previous_argument:
                values[-1].append(path)
            else:
                values.append([path] if argument.is_variadic else path)
            previous_argument = argument
        return values


CONFIG_ARGUMENT = PathArgument("[CONFIG.yaml]", "file")
_MODEL = PathArgument("MODEL", "model")
_DATA = PathArgument("DATA", "data")
_AUDIT = PathArgument("AUDIT", "audit")

_OUT = Parameter("out", "The output directory.", metavar="DIR")
_OVERWRITE = Parameter("overwrite", "Replace an earlier result.", bool, False)
_QUIET = Parameter("quiet", "Show no progress.", bool, False)
_HTML_OUT = Parameter("out", "Also write this HTML file.", default=None)
_TABLE_OUT = Parameter("out", "A .parquet, .csv or .jsonl file, or a directory.")
_CONFIG = Parameter("config", "A YAML file of settings.", default=None)
_TEXT = Parameter("text", "The document to explain.")
_ASPECT = Parameter("aspect", "For an aspect model: the term.", default=None)
_OCCURRENCE = Parameter("occurrence", "The 1-based occurrence of a repeated --aspect.", int, None)
_TWIN = Parameter("twin", "Run at a small scale.", bool, False)
_ARTICLES = Parameter("articles", "The maximum number of articles per topic.", int, 10_000)
_FAIL_UNDER = Parameter(
    "fail_under",
    "Exit 1 if a test's macro-F1 is lower. NAME is a test, a metric (accuracy, recall:LABEL), "
    "TEST:METRIC or ars.",
    list[str],
    default=None,
    metavar="[NAME=]FRACTION",
)
_MAX_DROP = replace(
    _FAIL_UNDER,
    name="max_drop",
    help="Exit 1 if a test lowers macro-F1 by more. NAME is a test, a metric or both.",
)
_ADDRESS = Parameter("address", "Ray's dashboard, such as http://127.0.0.1:8265.", metavar="URL")
_DETACH = Parameter("detach", "Exit after submission.", bool, False)
_JOB = Parameter("job", "The ID from `submit` or `jobs`.", metavar="JOB", is_positional=True)
_COMMAND = Parameter("command", None, list[str], metavar="-- COMMAND...", is_positional=True)

# `--help` lists the commands in this order.
COMMANDS = {
    "run": Command(
        "Train, evaluate, audit and write a report. Repeat an interrupted run to resume it.",
        (PathArgument("[DATA]", "data"),),
        (_OUT, _CONFIG, _OVERWRITE, _QUIET),
        is_resumable=True,
    ),
    "inspect": Command("Show how a file, directory or glob is read.", (_DATA,)),
    "train": Command(
        "Train a model on data.train, or repair one. Repeat an interrupted run to resume it.",
        (CONFIG_ARGUMENT,),
        (_OUT, _OVERWRITE, _QUIET),
        is_resumable=True,
    ),
    "sweep": Command(
        "Search sweep.space and select the best configuration on dev. Repeat it to resume.",
        (CONFIG_ARGUMENT,),
        (_OUT, _OVERWRITE, _QUIET),
        is_resumable=True,
    ),
    "evaluate": Command("Score a run's model on labelled data.", (_MODEL, _DATA), (_QUIET,)),
    "predict": Command(
        "Write a prediction and its top words for every row.",
        (_MODEL, _DATA),
        (_TABLE_OUT, _OVERWRITE, _QUIET),
        is_resumable=True,
    ),
    "explain": Command(
        "Show one document's heat map and concept table.",
        (_MODEL,),
        (_TEXT, _ASPECT, _OCCURRENCE, _HTML_OUT, _OVERWRITE),
    ),
    "audit": Command(
        "Find a model's keywords, concepts and shortcuts in corpora, and write a report.",
        (_MODEL, PathArgument("CORPUS...", "data")),
        (_OUT, _OVERWRITE, _QUIET),
        is_resumable=True,
    ),
    "compare": Command(
        "Show two audits side by side, such as before and after a repair.",
        (_AUDIT, _AUDIT),
        (_HTML_OUT, _OVERWRITE),
        usage="AUDIT AUDIT",
    ),
    "robustness": Command(
        "Perturb labelled data with TextFlint, and score the models on each perturbation.",
        (PathArgument("MODEL...", "model"), _DATA),
        (_OUT, _FAIL_UNDER, _MAX_DROP, _OVERWRITE, _QUIET),
        success_key="passed",
    ),
    "setup": Command(
        "Install TextFlint for robustness tests, in a separate virtual environment.",
        parameters=(_QUIET,),
    ),
    "doctor": Command("Show what is installed, what is missing, and the fix.", success_key="ok"),
    "demo": Command(
        "Run on generated reviews with one planted shortcut word.",
        parameters=(_OUT, _OVERWRITE, _QUIET),
    ),
    "reproduce": Command(
        "Make a paper's tables and figures from your datasets. Repeat it to resume.",
        (PathArgument("PAPER", None), PathArgument("DIR...", "dataset")),
        (_OUT, _TWIN, _OVERWRITE, _QUIET),
        usage="aan|iega DIR... [KEY=VALUE]...",
        is_resumable=True,
    ),
    "newsroom": Command(
        "Make a dataset of five topics from your copy of Newsroom.",
        (_DATA,),
        (_OUT, _ARTICLES, _OVERWRITE, _QUIET),
    ),
    "submit": Command(
        "Run any command as a job on a Ray cluster, and exit with its code.",
        parameters=(_COMMAND, _ADDRESS, _DETACH, _QUIET),
        manages_jobs=True,
        follows_job=True,
    ),
    "follow": Command(
        "Show a job's output until it ends, and exit with its code.",
        parameters=(_JOB, _ADDRESS),
        manages_jobs=True,
        follows_job=True,
    ),
    "jobs": Command("List the submitted jobs.", parameters=(_ADDRESS,), manages_jobs=True),
    "stop": Command(
        "End a job. Submit its command again to resume it.",
        parameters=(_JOB, _ADDRESS),
        manages_jobs=True,
    ),
    "check": Command(
        "Check a GPU or a cluster: train, resume and audit on all workers, and measure the speed.",
        parameters=(_OUT, _OVERWRITE, _QUIET),
        success_key="passed",
    ),
}
