"""`--template`: the text that a row's cells are put into."""

import re
import unicodedata
from collections.abc import Mapping

from specfleet_common.errors import FatalError

# Not `str.format`, to which a dot, a colon or a number in a column's name would mean something.
_PART = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    """Text with `{column}` for a cell, and `{{` and `}}` for braces."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = list(dict.fromkeys(filter(None, _PART.findall(text))))
        if not self.columns:
            raise FatalError(
                "--template names no column; put one in single braces, as in 'Sum up: {text}'"
            )

    def fill(self, cells: Mapping[str, str]) -> str:
        return _PART.sub(lambda part: _tidy(cells[part[1]]) if part[1] else part[0][0], self._text)


def _tidy(cell: str) -> str:
    """Evens out what nobody sees in a cell, so that the prompt does not depend on who saved it."""
    text = re.sub("[\u00a0\u202f]", " ", cell.strip())
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text))
