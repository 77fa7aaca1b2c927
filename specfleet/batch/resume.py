"""What earlier runs left in the output and among the pending records, and what of it serves."""

from collections import Counter
from itertools import chain

from specfleet.batch.input_store import InputStore
from specfleet.batch.lines import InputLine
from specfleet.batch.output import OutputFile
from specfleet.batch.records import OutputRecord
from specfleet_common.errors import FatalError, RequestError


class ResumePoint:
    """Where a run goes on: after the output's first lines that are right as they stand.

    An earlier answer serves if its request and model are this run's. No file changes until `apply`.
    """

    def __init__(
        self, store: InputStore, output: OutputFile, model: str | None, *, drop_stale: bool
    ) -> None:
        self.model = model  # if the fleet has not said yet, that of the earlier answers
        self.num_in_place = self.num_failed = 0  # of the lines that are right as they stand
        self.first_failure: tuple[int, str] | None = None  # among those: its line and message
        self._store = store
        self._output = output
        self._end = 0
        lines = store.lines()
        is_in_step = True
        for end, record in chain(output.records(), ((None, one) for one in output.pending)):
            if not record.error and (why := self._why_stale(record)):
                if not drop_stale:
                    raise FatalError(
                        f"{output.name} is left as it is: it holds answers {why}. Choose another "
                        "output, or pass --drop-stale to keep only the answers that still apply"
                    )
                is_in_step = False
            if is_in_step and end and (line := next(lines, None)) and _is_in_place(record, line):
                self._end = end
                self.num_in_place += 1
                if record.error:
                    self.num_failed += 1
                    self.first_failure = self.first_failure or (line.number, record.error)
            else:
                is_in_step = False
        if not (is_in_step or drop_stale):
            digests = Counter(record.digest for _, record in output.records() if not record.error)
            if max(digests.values(), default=0) > 1:
                raise FatalError(
                    f"{output.name} is left as it is: it holds two answers to one request. Choose "
                    "another output, or pass --drop-stale to keep only one"
                )

    def apply(self) -> None:
        """Makes the answers that are out of place pending, to be written again in their turn."""
        pending = self._output.pending
        for digest in [record.digest for record in pending if self._why_stale(record)]:
            pending.remove(digest)
        displaced = (record for _, record in self._output.records(self._end))
        pending.put(one for one in displaced if not one.error and not self._why_stale(one))
        self._output.keep_until(self._end)

    def _why_stale(self, answer: OutputRecord) -> str | None:
        if answer.digest not in self._store:
            return "to other requests (another input, a changed line or other flags)"
        self.model = self.model or answer.model
        return None if answer.model == self.model else f"of {answer.model}, not {self.model}"


def _is_in_place(record: OutputRecord, line: InputLine) -> bool:
    """Whether a record answers this line. An error from the fleet does not: it may not recur."""
    if record.digest != line.digest:
        return False
    if not record.error:
        return record == record.at(line.number)
    return isinstance(line.requests, RequestError) and record == line.refusal(line.requests)
