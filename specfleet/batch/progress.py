"""Tells how far a batch is: a bar on a terminal, and elsewhere a log line now and then."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Never

import structlog
from tqdm import tqdm

from specfleet.batch.records import OutputRecord
from specfleet.batch.resume import ResumePoint
from specfleet.console.terminal import printable

_MAX_ERRORS_SHOWN = 5

log = structlog.get_logger()


class BatchProgress:
    """Counts the lines that are done, failed or kept from earlier runs, and shows them."""

    def __init__(self, total: int, unit: str, resume: ResumePoint) -> None:
        self.num_failed = resume.num_failed
        self.num_done = resume.num_in_place
        self._total = total
        self._unit = unit
        self._num_kept = self.num_done - self.num_failed
        self._first_failure = resume.first_failure
        self._num_errors_shown = 0
        self._started_at = time.monotonic()
        self._bar: tqdm[Never] | None = None

    @contextmanager
    def bar(self, *, wanted: bool) -> Iterator[None]:
        if wanted and sys.stderr.isatty():
            self._bar = tqdm(
                total=self._total, initial=self.num_done, unit=self._unit, smoothing=0, leave=False
            )
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def add(self, number: int, record: OutputRecord, *, is_kept: bool = False) -> None:
        self.num_done += 1
        self._num_kept += is_kept
        if record.error:
            self.num_failed += 1
            failure = (number, record.error)
            self._first_failure = min(self._first_failure or failure, failure)
            self._num_errors_shown += 1
            if self._num_errors_shown <= _MAX_ERRORS_SHOWN:
                self.warn(printable(record.error))
        if self._bar is not None:
            if self.num_failed:
                self._bar.set_postfix(failed=self.num_failed, refresh=False)
            self._bar.initial += is_kept  # or the rate would count it
            self._bar.update()

    def warn(self, message: str, **fields: object) -> None:
        with tqdm.external_write_mode(sys.stderr):
            log.warning(message, **fields)

    def tick(self) -> None:
        if self._bar is None:
            self.report("working")
        else:
            self._bar.refresh()

    def report(self, state: str) -> None:
        """Logs the counts. A closing line adds the failure that comes first in the input."""
        first = self._first_failure
        log.info(
            state,
            **{f"{self._unit}s": f"{self.num_done}/{self._total}"},
            failed=self.num_failed,
            from_earlier_runs=self._num_kept,
            seconds=round(time.monotonic() - self._started_at, 1),
            **({"first_failure": printable(first[1])} if first and state != "working" else {}),
        )
