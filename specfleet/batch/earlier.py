"""What earlier runs left in the output and on its shelf, and how much of it serves this run."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from specfleet.batch.book import Book
from specfleet.batch.lines import Line
from specfleet.batch.output import Output
from specfleet.batch.records import Record
from specfleet_common.errors import FatalError, RequestError


class Earlier:
    """Changes nothing until `settle`. An answer serves if its request and model are this run's."""

    def __init__(self, book: Book, output: Output, model: str | None, *, drop_stale: bool) -> None:
        self.model = model  # if the fleet has not said yet, that of the earlier answers
        self.num_in_place = self.num_failed = 0  # of the lines that are right as they stand
        self._book, self._output = book, output
        self._end = 0
        lines, is_in_step = book.lines(), True
        for end, record in chain(output.records(), ((None, one) for one in output.shelf)):
            if not record.error and (why := self._why_stale(record)):
                if not drop_stale:
                    raise FatalError(
                        f"{output.name} is left as it is: it holds answers {why}. Choose another "
                        "output, or pass --drop-stale to keep only the answers that still apply"
                    )
                is_in_step = False
            if is_in_step and end and _stands(record, next(lines, None)):
                self._end, self.num_in_place = end, self.num_in_place + 1
                self.num_failed += bool(record.error)
            else:
                is_in_step = False
        if not (is_in_step or drop_stale):
            digests = Counter(record.digest for _, record in output.records() if not record.error)
            if max(digests.values(), default=0) > 1:
                raise FatalError(
                    f"{output.name} is left as it is: it holds two answers to one request. Choose "
                    "another output, or pass --drop-stale to keep only one"
                )

    def settle(self) -> None:
        """Copies the answers that are out of place to the shelf, to be written again in turn."""
        shelf = self._output.shelf
        for digest in [record.digest for record in shelf if self._why_stale(record)]:
            shelf.remove(digest)
        shelf.put(self._displaced())
        self._output.keep_until(self._end)

    def _displaced(self) -> Iterator[Record]:
        for _, record in self._output.records(self._end):
            if not record.error and not self._why_stale(record):
                yield record

    def _why_stale(self, answer: Record) -> str | None:
        if answer.digest not in self._book:
            return "to other requests (another input, a changed line or other flags)"
        self.model = self.model or answer.model
        return None if answer.model == self.model else f"of {answer.model}, not {self.model}"


def _stands(record: Record, line: Line | None) -> bool:
    """An error from the fleet never does, since the fleet may have changed."""
    if line is None or record.digest != line.digest:
        return False
    if not record.error:
        return record == record.at(line.number)
    return isinstance(line.requests, RequestError) and record == line.refusal(line.requests)
