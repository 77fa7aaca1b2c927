"""A command on a pseudo-terminal, and the screen that a person would see."""

import os
import sys
import time
from contextlib import suppress

import pexpect
import pyte

from tests.support.fleet import PATIENCE_S


class Screen(pyte.HistoryScreen):
    """pyte knows no dim text, so this shows it as blinking, which nothing else uses."""

    def __init__(self, columns, rows):
        super().__init__(columns, rows, history=10_000)

    def select_graphic_rendition(self, *codes, **options):
        is_colour = 38 in codes or 48 in codes
        codes = codes if is_colour else [5 if code == 2 else code for code in codes]
        super().select_graphic_rendition(*codes, **options)

    def cells(self):
        rows = [*self.history.top, *(self.buffer[number] for number in range(self.lines))]
        return [[row[column] for column in range(self.columns)] for row in rows]

    def text(self, style=None):
        """With what has scrolled off. Given a style, only the characters that have it."""
        lines = (
            "".join(cell.data for cell in row if not style or getattr(cell, style)).rstrip()
            for row in self.cells()
        )
        return "\n".join(lines).strip("\n")


class Terminal:
    def __init__(self, *arguments, columns=60, rows=12, **variables):
        self.screen = Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"} | variables
        for name in ("NO_COLOR", "COLUMNS", "LINES"):
            environment.pop(name, None)
        command = ["-m", "specfleet", *map(str, arguments)]
        self.child = pexpect.spawn(
            sys.executable, command, env=environment, dimensions=(rows, columns)
        )
        self.screen.write_process_input = self.child.send  # it asks where the cursor is

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.close(force=True)

    def until(self, holds):
        deadline = time.monotonic() + PATIENCE_S
        while not holds(text := self.screen.text()):
            assert time.monotonic() < deadline, text
            with suppress(pexpect.TIMEOUT):
                self._stream.feed(self.child.read_nonblocking(2**16, 0.05))
        return text

    def see(self, wanted):
        return self.until(lambda text: wanted in text)

    def type(self, keys):
        """Waits for an empty prompt first."""
        self.until(lambda text: text.endswith("\n>"))
        self.child.send(keys)

    def exit_code(self):
        with suppress(pexpect.EOF):
            self.until(lambda _: False)
        self.child.close()
        return self.child.exitstatus
