"""Where a run's record goes: the terminal, a file, a picture."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import structlog

from specfleet.bench.record import Record
from specfleet.bench.report.summary import summarise
from specfleet.bench.report.tables import print_report
from specfleet.console.files import fatal_on_os_error
from specfleet.console.plotting import check_plot
from specfleet_common.errors import FatalError, quote

log = structlog.get_logger()


@dataclass(frozen=True)
class Reporter:
    """Saves, prints and draws records, as the flags ask."""

    as_json: bool
    file: Path | None
    plot: Path | None

    def __post_init__(self) -> None:
        """Checks the paths now, rather than after an hour of measuring."""
        if self.plot:
            check_plot(self.plot)
        if file := self.file:
            if file.exists() and not file.is_file():
                raise FatalError(f"--save: {quote(str(file))} is not a plain file")
            with fatal_on_os_error(f"--save: cannot write {quote(str(file))}"):
                _beside(file).touch()
                _beside(file).unlink()

    def save(self, record: Record) -> None:
        """Replaces the file in one step. A full disk does not end the run."""
        if file := self.file:
            try:
                _beside(file).write_text(_to_json(record) + "\n")
                _beside(file).replace(file)
            except OSError as error:
                log.warning("cannot save the run", cause=error.strerror)

    def show(self, runs: list[tuple[str, Record]]) -> None:
        for _, record in runs:
            if self.as_json:
                print(_to_json(record))
            else:
                print_report(record, summarise(record))
        if self.plot:
            from specfleet.bench.report.plot import write_plot

            write_plot(runs, self.plot)


def _beside(file: Path) -> Path:
    return file.with_name(f".{file.name}.partial")


def _to_json(record: Record) -> str:
    return json.dumps(asdict(summarise(record)) | record.model_dump())
