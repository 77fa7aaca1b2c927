"""`specfleet batch`: a file of requests in, a file of answers out."""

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
        Argument(metavar="IN.jsonl", help="A request or OpenAI batch line a line; - is stdin."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", readable=False, help="A file, or - for standard output.")
    ] = Path("-"),
    schema: Annotated[Path | None, Option(help="A JSON Schema file for every answer.")] = None,
    max_tokens: Annotated[int | None, Option(help="For lines that give none.")] = None,
    temperature: Annotated[float | None, Option(help="For lines that give none.")] = None,
    window: Annotated[int, Option(min=1, max=4096, help="Requests out at once.")] = 256,
    drop_stale: Annotated[
        bool,
        Option("--drop-stale", help="Drop the output's answers that this run does not ask for."),
    ] = False,
    drafts: flags.PrivateDrafts = 1,
) -> None:
    """Answer a file of requests, in order. Run again, it does only what is missing."""
    from specfleet.batch.input_table import open_input_table
    from specfleet.batch.lines import read_lines
    from specfleet.batch.output import open_output
    from specfleet.batch.run import BatchRun

    source, target = (None if str(path) == "-" else path for path in (file, output))
    shared = {
        "response_format": read_response_format(schema) if schema else None,
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    with (
        open_input_table(read_lines(source, shared)) as lines,
        open_output(target, source) as out,
    ):
        work = BatchRun(settings, lines, out, window=window, drop_stale=drop_stale)
        num_failed = signals.run(work.run(num_drafts=drafts))
    if num_failed:
        raise typer.Exit(_SOME_FAILED)
