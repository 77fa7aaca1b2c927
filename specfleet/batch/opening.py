"""Opens a batch's input and output, as JSON lines or as tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from specfleet.batch.input_store import InputStore, open_input_store
from specfleet.batch.lines import read_lines
from specfleet.batch.output import OutputFile, open_output
from specfleet.batch.tables.answers import AnswerColumns
from specfleet.batch.tables.formats import is_json_lines, is_table, open_table, writer_for
from specfleet.batch.tables.output import TableOutput
from specfleet.batch.tables.prompts import Prompts, RowLine
from specfleet.batch.tables.template import Template
from specfleet_common.errors import FatalError, quote


@dataclass(frozen=True)
class TableFlags:
    """The flags that only a table takes, by their names."""

    template: str | None
    system: str | None
    raw: bool
    sheet: str | None


@contextmanager
def open_batch(
    source: Path | None,
    target: Path | None,
    shared: dict[str, Any],
    encoding: str | None,
    flags: TableFlags,
) -> Iterator[tuple[InputStore, OutputFile]]:
    """Reads the whole input, so that a fault in it shows before the output is touched.

    With a template the input is a table, and so is the output unless its name says JSON.
    """
    _check_flags(source, target, encoding, flags)
    if flags.template is None:
        with (
            open_input_store(read_lines(source, shared, encoding)) as lines,
            open_output(target, source) as output,
        ):
            yield lines, output
        return
    prompts = Prompts(Template(flags.template), shared, flags.system, flags.raw)
    with (
        open_table(source, prompts.template.columns, encoding, flags.sheet) as table,
        open_input_store(prompts.lines(table), RowLine) as lines,
    ):
        kind: Callable[..., OutputFile] = OutputFile
        if not is_json_lines(target):
            columns = AnswerColumns(shared.get("response_format"))
            writer = writer_for(table, source, target)
            kind = partial(TableOutput, table=table, columns=columns, writer=writer)
        with open_output(target, source, kind) as output:
            yield lines, output


def _check_flags(
    source: Path | None, target: Path | None, encoding: str | None, flags: TableFlags
) -> None:
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise FatalError(
            f"--encoding: {quote(encoding)} is unknown; common ones are cp1252, cp1251, "
            "shift_jis and gb18030"
        ) from None
    if flags.raw and flags.system is not None:
        raise FatalError("--system needs the chat template, which --raw skips")
    if flags.template is not None:
        if is_json_lines(source):
            raise FatalError(f"--template is for a CSV, TSV or xlsx table, and {source} is JSON")
    elif is_table(source):
        raise FatalError(
            f"{source} is a table; give its prompt, as in --template 'Sum up: {{text}}'"
        )
    elif given := next((name for name, value in asdict(flags).items() if value), None):
        raise FatalError(f"--{given} is for a table, and needs --template")
    elif is_table(target):
        raise FatalError(f"{target} names a table, but JSON lines are answered with JSON lines")
