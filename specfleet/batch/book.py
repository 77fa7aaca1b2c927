"""The input, read once into a temporary database: memory stays flat, and a pipe can be re-read."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from specfleet.batch.lines import Line, OpenAILine
from specfleet_common.errors import FatalError

_TABLE = """
CREATE TABLE lines (number INTEGER PRIMARY KEY, digest TEXT UNIQUE, is_openai INT, content TEXT);
CREATE TABLE counts (identity TEXT PRIMARY KEY, count INT) WITHOUT ROWID;
"""
_COUNT = "INSERT INTO counts VALUES (?, 1) ON CONFLICT (identity) DO UPDATE SET count = count + 1"


class Book:
    def __init__(self, database: sqlite3.Connection, lines: Iterable[Line]) -> None:
        self._database = database
        self._size = 0
        self._is_openai: bool | None = None  # by the first readable line
        database.executescript(_TABLE)
        for line in lines:
            self._add(line)

    def __len__(self) -> int:
        return self._size

    def __contains__(self, digest: str) -> bool:
        return any(self._database.execute("SELECT 1 FROM lines WHERE digest = ?", [digest]))

    def lines(self, skip: int = 0) -> Iterator[Line]:
        rows = self._database.execute("SELECT * FROM lines ORDER BY 1 LIMIT -1 OFFSET ?", [skip])
        for number, digest, is_openai, content in rows:
            value, problem = json.loads(content)
            kind = OpenAILine if (is_openai if value else self._is_openai) else Line
            yield kind(number, value, problem, digest)

    def places(self, skip: int = 0) -> Iterator[tuple[int, str]]:
        """The number and digest of each line."""
        query = "SELECT number, digest FROM lines ORDER BY 1 LIMIT -1 OFFSET ?"
        return self._database.execute(query, [skip])

    def _add(self, line: Line) -> None:
        is_openai, execute = isinstance(line, OpenAILine), self._database.execute
        if self._is_openai is None and line.value:
            self._is_openai = is_openai
        # Equal lines each get an answer of their own: that is how people draw several samples.
        execute(_COUNT, [identity := line.identity()])
        (count,) = execute("SELECT count FROM counts WHERE identity = ?", [identity]).fetchone()
        digest = identity if count == 1 else f"{identity}-{count}"
        row = [line.number, digest, is_openai, json.dumps([line.value, line.problem])]
        execute("INSERT INTO lines VALUES (?, ?, ?, ?)", row)
        self._size += 1


@contextmanager
def open_book(lines: Iterable[Line]) -> Iterator[Book]:
    try:
        with closing(sqlite3.connect("")) as database:  # on disk, and gone when we are
            yield Book(database, lines)
    except sqlite3.Error as error:
        raise FatalError(f"cannot keep the batch's working files: {error}") from None
