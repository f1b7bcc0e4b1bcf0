"""Print docs/settings.md from the settings schema. `make docs` runs this script."""

import json

from raysuite.config.command_settings import RobustnessSettings, SweepSettings, TextFlintSettings
from raysuite.config.schema import Settings

INTRODUCTION = """\
# Settings

Give settings as `section.name=value` on the command line, as a mapping in Python
(`{"train.epochs": 2}` or `{"train": {"epochs": 2}}`), or in a YAML file for `train`, `sweep` and
`run --config`. The command line overrides the file, and `null` unsets a value. Relative paths
start at the current directory, and `configs/NAME.yaml` also finds the configs that raysuite ships.
A run saves all of its settings, resolved, as `config.yaml`.

The `model.*` settings, except `model.windows`, are fixed once a model is trained.
`audit.*` is saved with the model and can be changed
for any later command; `audit.words`, `audit.edits` and `audit.edited_rows` are not saved.
The last three sections are only for [sweeps](sweeps.md) and
[robustness tests](robustness.md)."""

COMMAND_SECTIONS = {
    "sweep": SweepSettings(),
    "robustness": RobustnessSettings(),
    "textflint": TextFlintSettings(),
}

print(INTRODUCTION)
for section, values in [*Settings(), *COMMAND_SECTIONS.items()]:
    print(f"\n## {section}\n\n| setting | default | meaning |\n|---|---|---|")
    for name, field in type(values).model_fields.items():
        default = field.default if isinstance(field.default, str) else json.dumps(field.default)
        default_cell = "" if field.default in (None, [], {}) else f"`{default}`"
        print(f"| `{section}.{name}` | {default_cell} | {field.description} |")
