"""Where a run's record goes: the terminal, a file, a picture."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import structlog

from specfleet.bench.findings import cautions, problems
from specfleet.bench.plot import write_plot
from specfleet.bench.record import Record
from specfleet.bench.summary import summarise
from specfleet.bench.tables import print_report
from specfleet.console.plotting import check_plot
from specfleet_common.errors import FatalError, quote

log = structlog.get_logger()


@dataclass(frozen=True)
class Output:
    as_json: bool
    file: Path | None
    plot: Path | None

    def check(self) -> None:
        """Fails now rather than after an hour of measuring."""
        if self.plot:
            check_plot(self.plot)
        if file := self.file:
            if file.exists() and not file.is_file():
                raise FatalError(f"--save: {quote(str(file))} is not a plain file")
            try:
                _beside(file).touch()
                _beside(file).unlink()
            except OSError as error:
                raise FatalError(
                    f"--save: cannot write {quote(str(file))}: {error.strerror}"
                ) from None

    def save(self, record: Record) -> None:
        """The file is whole at every moment, and a full disk does not end the run."""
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
            write_plot(runs, self.plot)


def _beside(file: Path) -> Path:
    return file.with_name(f".{file.name}.partial")


def _to_json(record: Record) -> str:
    summary = summarise(record)
    findings = {"cautions": cautions(record, summary), "problems": problems(record, summary)}
    return json.dumps(asdict(summary) | findings | record.model_dump())
