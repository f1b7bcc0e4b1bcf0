"""Terminal output of messages and tables, with control characters removed."""

import re
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def replace_control_characters(text: str) -> str:
    """Replace control characters with U+FFFD, so that data cannot inject escape sequences.

    Tabs and newlines are kept.
    """
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


def print_message(content: str | Text | Table) -> None:
    """Print to standard output. A string is sanitized, and is not parsed as Rich markup."""
    renderable = Text(replace_control_characters(content)) if isinstance(content, str) else content
    Console(highlight=False).print(renderable, soft_wrap=isinstance(content, str))


def print_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print `rows` under `header`, with cells formatted and control characters replaced."""
    table = Table(
        *(Column(Text(replace_control_characters(name))) for name in header),
        box=box.SIMPLE_HEAD,
        show_edge=False,
    )
    for row in rows:
        table.add_row(*(Text(replace_control_characters(format_cell(value))) for value in row))
    print_message(table)


def format_cell(value: Any) -> str:
    """Format a float with three decimals, an integer with separators, and None as a dash."""
    if isinstance(value, float):
        return f"{value:.3f}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
