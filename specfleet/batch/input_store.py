"""The input, read once into a temporary database: memory stays flat, and a pipe can be re-read."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from specfleet.batch.lines import InputLine, OpenAILine
from specfleet_common.errors import FatalError

_TABLE = """
PRAGMA cache_size = -256;
CREATE TABLE lines (number INTEGER PRIMARY KEY, digest TEXT UNIQUE, is_openai INT, content TEXT);
CREATE TABLE counts (identity TEXT PRIMARY KEY, count INT) WITHOUT ROWID;
"""
_COUNT = "INSERT INTO counts VALUES (?, 1) ON CONFLICT (identity) DO UPDATE SET count = count + 1"


class InputStore:
    """The input's lines in SQLite, each with the digest that names it in the output."""

    def __init__(
        self, database: sqlite3.Connection, lines: Iterable[InputLine], kind: type[InputLine]
    ) -> None:
        self.kind = kind  # of the lines that are not OpenAI's
        self._database = database
        self._is_openai: bool | None = None  # by the first readable line
        database.executescript(_TABLE)
        for line in lines:
            self._add(line)

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM lines").fetchone()[0])

    def __contains__(self, digest: str) -> bool:
        return any(self._database.execute("SELECT 1 FROM lines WHERE digest = ?", [digest]))

    def lines(self, skip: int = 0) -> Iterator[InputLine]:
        rows = self._database.execute("SELECT * FROM lines ORDER BY 1 LIMIT -1 OFFSET ?", [skip])
        for number, digest, is_openai, content in rows:
            value, problem = json.loads(content)
            kind = OpenAILine if (is_openai if value else self._is_openai) else self.kind
            yield kind(number, value, problem, digest)

    def places(self, skip: int = 0) -> Iterator[tuple[int, str]]:
        """Yields the number and digest of each line."""
        query = "SELECT number, digest FROM lines ORDER BY 1 LIMIT -1 OFFSET ?"
        return self._database.execute(query, [skip])

    def _add(self, line: InputLine) -> None:
        execute = self._database.execute
        is_openai = isinstance(line, OpenAILine)
        if self._is_openai is None and line.value:
            self._is_openai = is_openai
        # Equal lines each get an answer of their own: that is how people draw several samples.
        execute(_COUNT, [identity := line.identity()])
        (count,) = execute("SELECT count FROM counts WHERE identity = ?", [identity]).fetchone()
        digest = identity if count == 1 else f"{identity}-{count}"
        row = [line.number, digest, is_openai, json.dumps([line.value, line.problem])]
        execute("INSERT INTO lines VALUES (?, ?, ?, ?)", row)


@contextmanager
def open_input_store(
    lines: Iterable[InputLine], kind: type[InputLine] = InputLine
) -> Iterator[InputStore]:
    try:
        with closing(sqlite3.connect("")) as database:  # on disk, and gone when we are
            yield InputStore(database, lines, kind)
    except sqlite3.Error as error:
        raise FatalError(f"cannot keep the batch's working files: {error}") from None
