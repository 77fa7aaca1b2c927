"""Answers that wait for their turn in the output. They are on disk, so they outlive a kill."""

import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from specfleet.batch.records import OutputRecord
from specfleet_common.errors import FatalError

# One process has it, so the log needs no shared memory, and works on a network disk too.
_SET_UP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -256;
CREATE TABLE IF NOT EXISTS run (token TEXT);
CREATE TABLE IF NOT EXISTS records (digest TEXT PRIMARY KEY, failed INT, data BLOB);
CREATE TABLE IF NOT EXISTS written (start INTEGER PRIMARY KEY, data BLOB);
DELETE FROM records WHERE failed;
"""
_CUT_LAST = """
UPDATE written SET data = substr(data, 1, :end - start)
WHERE start = (SELECT max(start) FROM written) AND start + length(data) > :end
"""


class PendingRecords:
    """The records that are not in the output yet, in its `.resume` file.

    Without a path they last only for this run. For a table, it also has what was written.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            self._database = sqlite3.connect(path or "")
            self._database.executescript(_SET_UP)
        except sqlite3.Error as error:
            raise FatalError(f"cannot use the batch's working file {path}: {error}") from None

    def start_run(self) -> str:
        """Returns a token for the requests' ids: that of a run that was cut short, if any."""
        with self._database as database:
            if not (row := database.execute("SELECT token FROM run").fetchone()):
                database.execute("INSERT INTO run VALUES (?)", row := [secrets.token_hex(6)])
        return str(row[0])

    def put(self, records: Iterable[OutputRecord]) -> None:
        rows = ((record.digest, bool(record.error), record.encode()) for record in records)
        with self._database as database:
            database.executemany("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", rows)

    def get(self, digest: str) -> OutputRecord | None:
        query = "SELECT data FROM records WHERE digest = ?"
        row = self._database.execute(query, [digest]).fetchone()
        return OutputRecord.parse(row[0]) if row else None

    def remove(self, digest: str) -> None:
        with self._database as database:
            database.execute("DELETE FROM records WHERE digest = ?", [digest])

    def __iter__(self) -> Iterator[OutputRecord]:
        rows = self._database.execute("SELECT data FROM records")
        return filter(None, (OutputRecord.parse(data) for (data,) in rows))

    def note_written(self, start: int, data: bytes) -> None:
        """Notes a table's bytes from `start` on, in place of any that were there."""
        with self._database as database:
            database.execute("DELETE FROM written WHERE start >= ?", [start])
            database.execute(_CUT_LAST, {"end": start})
            database.execute("INSERT INTO written VALUES (?, ?)", [start, data])

    def written(self) -> Iterator[bytes]:
        return (
            data for (data,) in self._database.execute("SELECT data FROM written ORDER BY start")
        )

    def end_run(self) -> None:
        self._database.executescript("DELETE FROM run")

    def sync(self) -> None:
        self._database.execute("PRAGMA wal_checkpoint").fetchall()

    def clear(self) -> None:
        self._database.executescript("DELETE FROM records; DELETE FROM run; DELETE FROM written;")

    def close(self) -> None:
        queries = (f"SELECT 1 FROM {table} LIMIT 1" for table in ("run", "records", "written"))
        is_in_use = any(self._database.execute(query).fetchall() for query in queries)
        self._database.close()
        if self._path and not is_in_use:
            self._path.unlink(missing_ok=True)
