"""Output for a terminal, in which names, ids and answers stay text."""

import re
import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table

# A pipe has no width, and a folded line would hide from grep.
_PIPE_WIDTH = 400
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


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


def harmless(text: str) -> str:
    """As `printable`, for an answer: its lines, tabs, spaces and joined emoji stay."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))
