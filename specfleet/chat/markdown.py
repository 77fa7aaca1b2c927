"""Draws an answer on a terminal as it grows."""

from types import TracebackType
from typing import Self

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines
from rich.text import Text

from specfleet.console.terminal import harmless

# rich's own parser reads HTML, which it then leaves out.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable("reference")  # a definition would vanish too, while its link is in another block


class AnswerView:
    """Shows reasoning dimmed, and the answer as Markdown.

    What has scrolled off a terminal cannot be drawn again. So a block is printed for good once the
    next has begun, and only the open block is redrawn, as much of its end as the screen holds.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._reasoning = ""  # its open line
        self._text = ""  # its open block
        self._needs_gap = False
        self._live = Live(self, console=console, transient=True, auto_refresh=False)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, _: object, __: object, ___: TracebackType | None) -> None:
        self._close_reasoning()
        self._close_text(len(self._text))
        self._live.stop()

    def add(self, reasoning: str, text: str) -> None:
        if reasoning:
            self._close_text(len(self._text))
            done, newline, self._reasoning = (self._reasoning + reasoning).rpartition("\n")
            if newline and (self._needs_gap or done.strip()):
                self._print(_dimmed(done + "\n" if self._needs_gap else done.lstrip() + "\n"))
        if text:
            self._close_reasoning()
            self._text += text
            if "\n" in text:
                self._close_text(_last_block_start(self._text))
        self._live.refresh()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        lines = self._block(self._text) if self._text else self._lines(_dimmed(self._reasoning))
        for number, line in enumerate(lines[-max(1, console.height - 2) :]):
            yield from [Segment.line(), *line] if number else line

    def _close_reasoning(self) -> None:
        line, self._reasoning = self._reasoning, ""
        if line.strip():
            self._print(_dimmed(line + "\n"))

    def _close_text(self, end: int) -> None:
        lines = self._block(self._text[:end])
        self._text = self._text[end:]
        if lines:
            self._print(SegmentLines(lines, new_lines=True))

    def _print(self, finished: RenderableType) -> None:
        self._console.print(finished, end="")
        self._needs_gap = True

    def _block(self, text: str) -> list[list[Segment]]:
        lines = self._lines(_markdown(text))
        while lines and not lines[0]:
            del lines[0]
        return [[], *lines] if lines and self._needs_gap else lines

    def _lines(self, renderable: RenderableType) -> list[list[Segment]]:
        options = self._console.options.update(height=None)
        lines = self._console.render_lines(renderable, options, pad=False)
        return [line if Segment.get_line_length(line) else [] for line in lines]


def _dimmed(text: str) -> Text:
    return Text(harmless(text), style="dim", end="")


def _markdown(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)  # so that a link's address is seen
    markdown.parsed = _PARSER.parse(harmless(text))
    for token in markdown.parsed:
        for child in token.children or ():
            if child.type == "softbreak":  # or a poem would be one line
                child.type = "hardbreak"
    return markdown


def _last_block_start(text: str) -> int:
    """Judges by whole lines, since the start of a list's next item can look like a paragraph."""
    lines = text.split("\n")[:-1]
    tokens = _PARSER.parse(harmless("\n".join(lines) + "\n"))
    first_line = max((token.map[0] for token in tokens if token.map and not token.level), default=0)
    return sum(len(line) + 1 for line in lines[:first_line])
