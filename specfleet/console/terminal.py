"""Tables for a terminal, in which names and ids stay text."""

import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

# A pipe has no width, and a folded line would hide from grep.
_PIPE_WIDTH = 400


def plain_console() -> Console:
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(markup=False, highlight=False, emoji=False, width=width)


def plain_table(*headings: str) -> Table:
    """Makes a table. A heading that starts with `>` is that of a column of numbers."""
    columns = [
        Column(heading[1:], justify="right", no_wrap=True)
        if heading.startswith(">")
        else Column(heading, overflow="fold")
        for heading in headings
    ]
    return Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def printable(text: str) -> str:
    """Escapes the characters that could command a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
