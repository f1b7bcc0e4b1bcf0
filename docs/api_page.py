"""Print docs/python-api.md from the docstrings and result schemas. `make docs` runs this script."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, is_typeddict

import raysuite
import raysuite.results
from raysuite.api.inference import LoadedModel

INTRODUCTION = """\
# Python API

`make docs` generates this page from the docstrings and the result schemas.

Every function except `load`, `session` and `show` is also a command of the same name, whose
`--json` option prints the function's result. Results are plain dictionaries. Their `TypedDict`
schemas are in `raysuite.results`, which imports neither torch nor Ray. Scores are fractions from 0
to 1, and None where they do not apply.

```python
import raysuite

result = raysuite.run("reviews.csv", {"train.epochs": 2}, out="runs/reviews")
print(result["accuracy"], result["report"])
```

The signatures use three type aliases:

| type | accepted values |
|---|---|
| `PathLike` | A string or an `os.PathLike` object. A string may be a storage URI. |
| `DataSource` | A file, directory, glob, dataset name or data frame. See [data](data.md). |
| `Overrides` | A mapping of [settings](settings.md), with dotted keys or nested sections. |"""

ERRORS = [raysuite.UserError, raysuite.JobError]
FUNCTIONS = {
    name: getattr(raysuite, name)
    for name in raysuite.__all__
    if getattr(raysuite, name) not in ERRORS
}
METHODS = {f"LoadedModel.{name}": getattr(LoadedModel, name) for name in ("predict", "explain")}
SCHEMAS = {
    name: value
    for module in iter_modules(raysuite.results.__path__)
    for name, value in vars(import_module(f"raysuite.results.{module.name}")).items()
    if is_typeddict(value)
}


def parse_docstring(documented: Any) -> tuple[str, dict[str, str]]:
    """Return the description of a Google-style docstring, and its sections by title."""
    description, *parts = re.split(r"\n\n(\w+):\n", inspect.getdoc(documented))
    return description, dict(zip(parts[::2], map(textwrap.dedent, parts[1::2]), strict=True))


def parse_entries(section: str) -> dict[str, str]:
    """Return the `name: description` entries of a docstring section."""
    entries = re.findall(r"^(\w+): (.*(?:\n +.*)*)", section, re.MULTILINE)
    return {name: " ".join(description.split()) for name, description in entries}


def parse_definition(definition: Any) -> tuple[Any, list[str]]:
    """Return the syntax tree and source lines of a function or class, with its type aliases."""
    source = textwrap.dedent(inspect.getsource(definition))
    return ast.parse(source).body[0], source.splitlines()


def iter_schema_keys(schema: type) -> Iterator[tuple[str, str, str]]:
    """Yield the name, type and `#:` comment of each key that `schema` itself declares."""
    node, lines = parse_definition(schema)
    for field in node.body:
        if isinstance(field, ast.AnnAssign):
            annotation = field.annotation
            source = annotation.value if isinstance(annotation, ast.Constant) else None
            type_text = re.sub(r"^NotRequired\[(.*)\]$", r"\1", source or ast.unparse(annotation))
            yield field.target.id, type_text, lines[field.end_lineno - 1].partition("#: ")[2]


def format_link(name: str) -> str:
    return f"[`{name}`](#{name.lower().replace('.', '')})"


def format_type(type_text: str) -> str:
    """Return `type_text` as code, in which the names of schemas are links."""
    parts = re.split(rf"\b({'|'.join([*SCHEMAS, 'LoadedModel'])})\b", type_text)
    return "".join(
        format_link(part) if index % 2 else f"`{part}`" for index, part in enumerate(parts) if part
    )


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(cell.replace("|", r"\|") for cell in row), "|")


def print_function(name: str, function: Callable[..., Any]) -> None:
    """Print the signature, parameters, result and errors of `function`."""
    node, _ = parse_definition(function)
    description, sections = parse_docstring(function)
    types = {}
    for argument in [*node.args.args, *node.args.kwonlyargs]:
        if argument.annotation:
            types[argument.arg], argument.annotation = ast.unparse(argument.annotation), None
    prefix = "raysuite." if name in FUNCTIONS else ""
    signature = f"{prefix}{name}({ast.unparse(node.args).removeprefix('self, ')})"
    print(f"\n### {name}\n\n```python\n{signature}\n```\n\n{description}")
    parameters = parse_entries(sections["Args"])
    rows = [[f"`{key}`", format_type(types[key]), text] for key, text in parameters.items()]
    print_table(["parameter", "type", "description"], rows)
    if "Returns" in sections:
        print(f"\n**Returns** {format_type(ast.unparse(node.returns))}: {sections['Returns']}")
    print("\n**Raises**\n")
    for error, condition in parse_entries(sections["Raises"]).items():
        print(f"- {format_link(error)}: {condition}")


def print_schema(schema: type) -> None:
    """Print the description, base schemas and keys of `schema`."""
    name = schema.__name__
    print(f"\n### {name}\n\n`{schema.__module__}.{name}`\n\n{inspect.getdoc(schema)}")
    if bases := [
        format_link(base.__name__) for base in schema.__orig_bases__ if is_typeddict(base)
    ]:
        print(f"\nThis schema has all keys of {' and '.join(bases)}.")
    rows = [
        [f"`{key}`" + " (optional)" * (key in schema.__optional_keys__), format_type(type_), text]
        for key, type_, text in iter_schema_keys(schema)
    ]
    if rows:
        print_table(["key", "type", "description"], rows)


def print_page() -> None:
    print(INTRODUCTION, "\n## Functions", sep="\n")
    rows = [
        [format_link(name), inspect.getdoc(function).splitlines()[0]]
        for name, function in FUNCTIONS.items()
    ]
    print_table(["function", "purpose"], rows)
    for name, function in FUNCTIONS.items():
        print_function(name, function)
    description, sections = parse_docstring(LoadedModel)
    print(f"\n## LoadedModel\n\n{description}")
    rows = [[f"`{name}`", text] for name, text in parse_entries(sections["Attributes"]).items()]
    print_table(["attribute", "description"], rows)
    for name, method in METHODS.items():
        print_function(name, method)
    print("\n## Errors")
    for error in ERRORS:
        print(f"\n### {error.__name__}\n\n{inspect.getdoc(error)}")
    print("\n## Result schemas")
    for name in sorted(SCHEMAS):
        print_schema(SCHEMAS[name])


if __name__ == "__main__":
    print_page()
