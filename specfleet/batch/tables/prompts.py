"""Makes a request of each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import structlog

from specfleet.batch.lines import InputLine
from specfleet.batch.records import OutputRecord
from specfleet.batch.tables.answers import AnswerColumns
from specfleet.batch.tables.header import place_of
from specfleet.batch.tables.table import Table
from specfleet.batch.tables.template import Template
from specfleet_common.errors import RequestError, quote
from specfleet_common.protocol.events import DoneEvent, StartEvent

log = structlog.get_logger()


class RowLine(InputLine):
    """The request of a table's row. An answer that cannot fill the columns is an error."""

    unit = "row"

    def answer(self, starts: list[StartEvent], dones: list[DoneEvent]) -> OutputRecord:
        columns = AnswerColumns(self.value.get("response_format"))
        if problem := columns.problem_with(dones[0].text, dones[0].finish_reason):
            return self.refusal(RequestError("invalid_request", problem))
        return super().answer(starts, dones)


@dataclass(frozen=True)
class Prompts:
    """What the flags say of every row's request."""

    template: Template
    shared: dict[str, Any]
    system: str | None = None
    is_raw: bool = False

    def lines(self, table: Table) -> Iterator[RowLine]:
        places = {name: place_of(name, table.header, table.name) for name in self.template.columns}
        num_blank = first_blank = 0
        for row in table.rows():
            if unread := next((name for name, n in places.items() if n in row.problems), None):
                yield RowLine(row.number, problem=f"{quote(unread)} {row.problems[places[unread]]}")
                continue
            texts = {**dict(enumerate(row.cells)), **row.merged}
            cells = {name: texts.get(n, "") for name, n in places.items()}
            if not "".join(cells.values()).strip():
                num_blank += 1
                first_blank = first_blank or row.number
            yield RowLine(row.number, self.shared | self._input(self.template.fill(cells)))
        if num_blank:
            message = "some rows are asked with nothing in the template's columns"
            log.warning(message, rows=num_blank, first=first_blank)

    def _input(self, text: str) -> dict[str, Any]:
        if self.is_raw:
            return {"prompt": text}
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return {"messages": [*system, {"role": "user", "content": text}]}
