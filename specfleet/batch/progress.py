"""Tells how far a batch is: a bar on a terminal, and elsewhere a log line now and then."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Never

import structlog
from tqdm import tqdm

from specfleet.batch.records import OutputRecord
from specfleet.console.terminal import printable

_MAX_ERRORS_SHOWN = 5

log = structlog.get_logger()


class BatchProgress:
    """Counts the lines that are done, failed or kept from earlier runs, and shows them."""

    def __init__(self, total: int, num_done: int, num_failed: int) -> None:
        self.num_failed = num_failed
        self._total = total
        self._num_done = num_done
        self._num_kept = num_done - num_failed
        self._num_errors_shown = 0
        self._started_at = time.monotonic()
        self._bar: tqdm[Never] | None = None

    @contextmanager
    def bar(self, *, wanted: bool) -> Iterator[None]:
        if wanted and sys.stderr.isatty():
            self._bar = tqdm(
                total=self._total, initial=self._num_done, unit="line", smoothing=0, leave=False
            )
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def add(self, record: OutputRecord, *, is_kept: bool = False) -> None:
        self._num_done += 1
        self._num_kept += is_kept
        if record.error:
            self.num_failed += 1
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
        log.info(
            state,
            lines=f"{self._num_done}/{self._total}",
            failed=self.num_failed,
            from_earlier_runs=self._num_kept,
            seconds=round(time.monotonic() - self._started_at, 1),
        )
