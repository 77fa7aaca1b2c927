"""`specfleet batch`: a file of requests or a table in, its answers out."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from specfleet.cli import flags
from specfleet.console.files import read_response_format
from specfleet.local import signals
from specfleet_common.settings import Settings

_SOME_FAILED = 3


@flags.with_settings(flags.FLEET)
def batch(
    settings: Settings,
    file: Annotated[
        Path,
        Argument(metavar="IN", help="JSONL, or a CSV, TSV or xlsx table; - is stdin."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", readable=False, help="A file, or - for standard output.")
    ] = Path("-"),
    template: Annotated[
        str | None, Option(help="The prompt for each row of a table, with {column} for a cell.")
    ] = None,
    schema: Annotated[
        Path | None, Option(help="A JSON Schema file. A table gets a column for each property.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message for each row.")] = None,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template for each row.")] = False,
    sheet: Annotated[str | None, Option(help="The workbook's sheet, if several would do.")] = None,
    encoding: Annotated[
        str | None, Option(help="That of a file that is not Unicode, such as cp1252.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="For lines that give none.")] = None,
    temperature: Annotated[float | None, Option(help="For lines that give none.")] = None,
    tenant: Annotated[str | None, Option(help="For lines that give none.")] = None,
    priority: Annotated[int | None, Option(help="For lines that give none.")] = None,
    window: Annotated[int, Option(min=1, max=4096, help="Requests out at once.")] = 256,
    drop_stale: Annotated[
        bool,
        Option("--drop-stale", help="Drop the output's answers that this run does not ask for."),
    ] = False,
    drafts: flags.PrivateDrafts = 1,
) -> None:
    """Answer requests or a table's rows, in order. Run again, it does only what is missing."""
    from specfleet.batch.lines import shared_fields
    from specfleet.batch.opening import TableFlags, open_batch
    from specfleet.batch.run import BatchRun

    source, target = (None if str(path) == "-" else path for path in (file, output))
    shared = {
        "response_format": read_response_format(schema) if schema else None,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "tenant": tenant,
        "priority": priority,
    }
    table = TableFlags(template=template, system=system, raw=raw, sheet=sheet)
    with open_batch(source, target, shared_fields(shared), encoding, table) as (lines, out):
        work = BatchRun(settings, lines, out, window=window, drop_stale=drop_stale)
        num_failed = signals.run(work.run(num_drafts=drafts))
    if num_failed:
        raise typer.Exit(_SOME_FAILED)
