"""A streamed answer, as a terminal's screen holds it in the end."""

import io

import pyte
import pytest
from rich.console import Console
from rich.markdown import Markdown

from specfleet.chat.markdown import AnswerView
from tests.support.terminal import Screen

CODE = "".join(f"x{number} = {number}\n" for number in range(12))  # taller than the screen
ANSWER = f"""# Title

Some **bold** words that go on for long enough to be folded at the edge.

1. one

2. two
   - inner

```python
{CODE}
y = 1
```

| a | b |
|---|---|
| 1 | a wider cell |

The end."""


def screen_after(draw):
    file = io.StringIO()
    options = {"force_terminal": True, "width": 40, "height": 8, "_environ": {"TERM": "xterm"}}
    draw(Console(file=file, **options))
    pyte.Stream(screen := Screen(40, 8)).feed(file.getvalue().replace("\n", "\r\n"))
    return screen


def streamed(text, size, reasoning=""):
    def draw(console):
        with AnswerView(console) as view:
            for start in range(0, len(reasoning), size):
                view.add(reasoning[start : start + size], "")
            for start in range(0, len(text), size):
                view.add("", text[start : start + size])

    return screen_after(draw)


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 23, 1000])
def test_it_ends_as_if_it_were_printed_whole(size):
    screen = streamed(ANSWER, size)
    whole = screen_after(lambda console: console.print(Markdown(ANSWER)))
    assert screen.text() == whole.text()
    assert "bold" in screen.text("bold")


@pytest.mark.parametrize("size", [1, 1000])
def test_reasoning_is_dim_and_is_not_markdown(size):
    screen = streamed("Four.", size, reasoning="\nLet *me* see.\n\n2 + 2 is [b]4\n")
    assert screen.text() == "Let *me* see.\n\n2 + 2 is [b]4\n\nFour."
    assert screen.text("blink") == "Let *me* see.\n\n2 + 2 is [b]4"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Use <div> or List<int>.", None),
        ("<p>\nHi\n</p>", None),
        ("Roses are red,\nviolets [blue] :smile:", None),
        ("[1]: a.example", None),
        ("[here](http://a.example)", "here (http://a.example)"),
        ("a\x1b[2Jb\x07", r"a\x1b[2Jb\x07"),
    ],
)
def test_nothing_is_hidden_and_nothing_commands_the_terminal(text, shown):
    assert streamed(text, 4).text() == (shown or text)
