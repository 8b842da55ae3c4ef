"""Printing for the commands: results go to standard output, and messages to standard error."""

import json
import sys
from collections.abc import Iterable, Sequence

from orbitquant.errors import escaped
from orbitquant.runtime.support.options import Settings
from orbitquant.runtime.support.progress import note

__all__ = ["ThinkingPrinter", "limit_flag", "note", "print_json", "print_piece", "print_table"]


def limit_flag(settings: Settings, tokens: int) -> str:
    """The flag whose limit cut a reply off after so many tokens."""
    return "--max-new-tokens" if settings.reaches_token_limit(tokens) else "--max-length"


def print_piece(text: str) -> None:
    """Prints part of a reply. A terminal gets control characters escaped, and a pipe gets them as they are."""
    if sys.stdout.isatty():
        text = escaped(text.replace("\r", ""))
    print(text, end="", flush=True)


class ThinkingPrinter:
    """Prints a reply's thinking on standard error, and ends its last line before the answer begins."""

    def __init__(self) -> None:
        self._is_within_line = False

    def __call__(self, text: str) -> None:
        self._is_within_line = True
        print(escaped(text.replace("\r", "")), end="", file=sys.stderr, flush=True)

    def end(self) -> None:
        """Ends the thinking with a blank line, if any has been printed since the last call."""
        if self._is_within_line:
            self._is_within_line = False
            note("\n")


def print_json(content: object) -> None:
    print(json.dumps(content, ensure_ascii=False, allow_nan=False))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. With no `columns` it has no header, which suits a list of names and values."""
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, title=title, title_justify="left", box=None, show_header=bool(columns))
    for row in rows:
        table.add_row(*map(_cell, row))
    for column in table.columns:
        column.overflow = "fold"
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    console.print(table)
    console.print()


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "-" if value is None else escaped(str(value))
