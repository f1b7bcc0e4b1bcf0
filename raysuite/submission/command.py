"""Parse a command line for submission, and rewrite the file paths in it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from raysuite.config.command_settings import INPUT_PATHS, SPLIT_KEYS
from raysuite.config.command_table import COMMANDS, CONFIG_ARGUMENT, InputType
from raysuite.config.loader import (
    Overrides,
    read_config,
    resolve_config_path,
    split_paths_and_overrides,
)
from raysuite.config.schema import split_names
from raysuite.errors import UserError, format_suggestion
from raysuite.storage.filesystem import is_uri, reject_credentials

PathMapper = Callable[[str, InputType], str]

SUBMITTABLE_COMMANDS = [name for name, command in COMMANDS.items() if not command.manages_jobs]
_SETTING_INPUT_TYPES = {key: path.type for key, path in INPUT_PATHS.items()}
_LIST_SETTINGS = ("sweep.datasets", "robustness.tests")
CONFIG_FILENAME = "config.yaml"


@dataclass(frozen=True)
class CommandLine:
    """A parsed raysuite command: its name, positional paths, setting overrides and options."""

    name: str
    paths: list[str]
    settings: dict[str, Any]
    options: list[tuple[str, ...]]  # each a flag, or a name and its value
    # The contents of a local config file, which is sent to the cluster as `CONFIG_FILENAME`.
    config: Overrides | None = None

    @classmethod
    def parse(cls, args: Sequence[str]) -> "CommandLine":
        """Parse `args`, with or without a leading `raysuite`, and load a local config file."""
        name, *remaining_args = [*args[args[:1] == ["raysuite"] :]] or [""]
        if name not in SUBMITTABLE_COMMANDS:
            raise UserError(
                f"After `--`, give a command such as `train` or `audit`, and not {name!r}."
                + format_suggestion(name, SUBMITTABLE_COMMANDS)
            )
        parameters = COMMANDS[name].parameters
        value_flags = [option.flag for option in parameters if option.value_type is not bool]
        positional_args, options = list[str](), list[tuple[str, ...]]()
        while remaining_args:
            argument = remaining_args.pop(0)
            if not argument.startswith("--"):
                positional_args.append(argument)
            elif argument in value_flags and remaining_args:
                options.append((argument, remaining_args.pop(0)))
            else:
                options.append(tuple(argument.split("=", 1)))
        command = cls(name, *split_paths_and_overrides(positional_args), options)
        for option in ("--out", "--config"):
            reject_credentials(command.get_option(option) or "")
        return command._load_config_file()

    def get_option(self, name: str) -> str | None:
        """Return the last value given for the option `name`, or None."""
        return next(
            (option[1] for option in self.options[::-1] if option[0] == name and option[1:]), None
        )

    def with_option(self, name: str, value: str) -> "CommandLine":
        """Return a copy in which the option `name` is set to `value`."""
        other_options = [option for option in self.options if option[0] != name]
        return replace(self, options=[*other_options, (name, value)])

    def map_paths(self, map_path: PathMapper) -> "CommandLine":
        """Return a copy with each input path replaced by `map_path(path, input_type)`."""
        arguments = COMMANDS[self.name].match_paths(self.paths)
        paths = [
            path
            if argument.input_type is None or (path == CONFIG_FILENAME and self.config is not None)
            else map_path(path, argument.input_type)
            for path, argument in zip(self.paths, arguments, strict=True)
        ]
        settings = _map_setting_paths(self.settings, "", map_path)
        config = self.config and _map_setting_paths(self._drop_overridden_paths(), "", map_path)
        return replace(self, paths=paths, settings=settings, config=config)

    def to_args(self) -> list[str]:
        """Return the arguments in order: command name, paths, settings and options."""
        settings = [
            f"{key}={_format_setting_value(key, value)}" for key, value in self.settings.items()
        ]
        return [self.name, *self.paths, *settings, *("=".join(option) for option in self.options)]

    def _load_config_file(self) -> "CommandLine":
        """Return a copy that holds the contents of the config file, if that is a local file."""
        is_positional = CONFIG_ARGUMENT in COMMANDS[self.name].paths and self.paths
        config_path = self.paths[0] if is_positional else self.get_option("--config")
        if (
            config_path is None
            or is_uri(config_path)
            or not resolve_config_path(config_path).is_file()
        ):
            return self
        loaded_command = replace(self, config=read_config(config_path))
        if is_positional:
            return replace(loaded_command, paths=[CONFIG_FILENAME, *self.paths[1:]])
        return loaded_command.with_option("--config", CONFIG_FILENAME)

    def _drop_overridden_paths(self) -> dict[str, Any]:
        """Return the config without paths that the command line overrides, which need not exist."""
        has_data = self.name == "run" and self.paths
        overridden_keys = set(self.settings) | ({"data.train"} if has_data else set())
        if "sweep.datasets" in overridden_keys:
            overridden_keys |= {*SPLIT_KEYS}
        elif "data.train" in overridden_keys:
            overridden_keys.add("sweep.datasets")

        def filter_section(section: Overrides, key_prefix: str) -> dict[str, Any]:
            """Recursively copy `section` without the overridden path settings."""
            return {
                name: filter_section(value, f"{key_prefix}{name}.")
                if isinstance(value, Mapping)
                else value
                for name, value in section.items()
                if f"{key_prefix}{name}" not in overridden_keys & _SETTING_INPUT_TYPES.keys()
            }

        return filter_section(self.config or {}, "")


def _map_setting_paths(value: Any, key: str, map_path: PathMapper) -> Any:
    """Recursively apply `map_path` to the paths in `value`, the setting or section at `key`."""
    is_swept = key.startswith("sweep.space")
    input_type = _SETTING_INPUT_TYPES.get(key.removeprefix("sweep.space."))
    if isinstance(value, str) and (key == "sweep.space" or (is_swept and input_type)):
        return _map_search_space_paths(value, key, map_path)
    if isinstance(value, Mapping):
        return {
            child_key: _map_setting_paths(child_value, f"{key}.{child_key}".lstrip("."), map_path)
            for child_key, child_value in value.items()
        }
    if input_type and isinstance(value, str):
        value = split_names(value) if key in _LIST_SETTINGS else value
    if input_type and isinstance(value, list):
        return [
            map_path(element, input_type) if isinstance(element, str) else element
            for element in value
        ]
    return map_path(value, input_type) if input_type and isinstance(value, str) else value


def _map_search_space_paths(text: str, key: str, map_path: PathMapper) -> Any:
    """Parse a search space in YAML flow style, and apply `map_path` to its paths.

    Return invalid `text` unchanged, so that the job reports the error.
    """
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    return _map_setting_paths(value, key, map_path) if isinstance(value, list | Mapping) else text


def _format_setting_value(key: str, value: Any) -> str:
    """Format `value` as the right side of a `key=value` argument."""
    if isinstance(value, str):
        return value
    return ",".join(value) if key in _LIST_SETTINGS and value else json.dumps(value)
