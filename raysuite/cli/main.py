"""The Typer application, which is built from `raysuite.config.command_table`."""

import inspect
import json
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any, NoReturn

import typer

import raysuite
from raysuite.config.command_table import COMMANDS, Parameter
from raysuite.errors import JobError, UserError

_JSON = Parameter("json", "Print one JSON object on standard output.", bool, False)


def _build_app() -> typer.Typer:
    """Return a Typer application with one command for each entry of `COMMANDS`."""
    typer_app = typer.Typer(
        help="Train text classifiers and explain them across whole corpora. "
        "Every command also takes settings, such as train.epochs=2.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for name, command in COMMANDS.items():
        typer_app.command(name, help=command.help)(_build_callback(name))
    return typer_app


def _build_callback(name: str) -> Callable[..., None]:
    """Return the Typer callback of the command `name`, whose signature declares its grammar."""

    def run_callback(context: typer.Context, **values: Any) -> None:
        if name == "submit":
            _validate_submitted_options(context, *values["command"])
        _execute_command(name, values.pop(_JSON.name), values)

    command = COMMANDS[name]
    parameters = [*command.parameters, _JSON]
    if not command.manages_jobs:
        names = [*(argument.name for argument in command.paths), "[KEY=VALUE]..."]
        usage = command.usage or " ".join(names)
        parameters.append(Parameter("arguments", None, list[str], None, usage, is_positional=True))
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    signature = inspect.Signature([context, *map(_to_typer_parameter, parameters)])
    run_callback.__signature__ = signature  # type: ignore[attr-defined]
    return run_callback


def _to_typer_parameter(parameter: Parameter) -> inspect.Parameter:
    """Return the signature parameter from which Typer builds an argument or an option."""
    display: dict[str, Any] = {"help": parameter.help, "metavar": parameter.metavar}
    if parameter.is_positional:
        declaration = typer.Argument(parameter.default, **display)
    else:
        declaration = typer.Option(parameter.default, parameter.flag, **display)
    kind, annotation = inspect.Parameter.KEYWORD_ONLY, parameter.value_type
    return inspect.Parameter(parameter.name, kind, default=declaration, annotation=annotation)


def _validate_submitted_options(context: typer.Context, name: str, *arguments: str) -> None:
    """Parse a command locally, so that Typer reports an invalid option before submission."""
    root_context = context.find_root()
    if subcommand := getattr(root_context.command, "commands", {}).get(name):
        subcommand.make_context(name, list(arguments), parent=root_context)


def _execute_command(name: str, as_json: bool, values: dict[str, Any]) -> None:
    """Call the public function `name`, print its result as text or JSON, and set the exit code."""
    from raysuite.cli.display import RESULT_PRINTERS

    command = COMMANDS[name]
    try:
        with redirect_stdout(sys.stderr):  # keep library output out of the --json output
            result = _call_public_function(name, **values)
    except (UserError, JobError, OSError, KeyboardInterrupt) as error:
        _exit_with_error(name, error, as_json)
    if as_json:
        print(json.dumps(result))
    else:
        RESULT_PRINTERS[name](result)
    if command.follows_job:
        if result.get("result") and not as_json:  # the submitted command had --json
            print(json.dumps(result["result"]))
        raise typer.Exit(result["exit_code"] or 0)
    if command.success_key and not result[command.success_key]:
        raise typer.Exit(1)


def _call_public_function(name: str, arguments: list[str] | None = None, **options: Any) -> Any:
    """Call the public function `name`. `arguments` mixes paths with `KEY=VALUE` overrides."""
    from raysuite.config.loader import split_paths_and_overrides

    paths, settings = split_paths_and_overrides(arguments or [])
    positional_values = COMMANDS[name].bind_paths(paths)
    if not COMMANDS[name].manages_jobs:
        options["settings"] = settings
    return getattr(raysuite, name)(*positional_values, **options)


def _exit_with_error(name: str, error: BaseException, as_json: bool) -> NoReturn:
    """Print `error`, and exit with 2 for a `UserError`, 130 for an interrupt and otherwise 1."""
    from raysuite.cli.terminal import replace_control_characters

    message, prefix, exit_code = str(error), "Error: ", 2 if isinstance(error, UserError) else 1
    if isinstance(error, KeyboardInterrupt):
        message, prefix, exit_code = "Interrupted.", "", 130
        if COMMANDS[name].is_resumable:
            message += " Repeat the command to resume."
        elif COMMANDS[name].follows_job:
            message += " A submitted job keeps running: see `raysuite jobs`."
    print(replace_control_characters(prefix + message), file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    raise typer.Exit(exit_code) from None


app = _build_app()


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line `arguments`, by default `sys.argv`, and exit with its code."""
    # SIGTERM and SIGHUP raise KeyboardInterrupt, to get the same cleanup as Ctrl-C.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, signal.default_int_handler)
    app(arguments, prog_name="raysuite")
