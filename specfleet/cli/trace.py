"""`specfleet trace`: a trace file as a list, a timeline or an export."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from specfleet.cli.flags import with_settings
from specfleet_common.errors import FatalError
from specfleet_common.settings import Settings


class Format(StrEnum):
    """What `--format` may name."""

    TIMELINE = "timeline"
    JSON = "json"
    CSV = "csv"
    PROMETHEUS = "prometheus"


_BY_SUFFIX = {".json": Format.JSON, ".csv": Format.CSV, ".prom": Format.PROMETHEUS}


@with_settings({})
def trace(
    settings: Settings,
    file: Annotated[Path | None, Argument(help="Default: the setting trace_file.")] = None,
    wanted: Annotated[
        str | None, Argument(metavar="[ID]", help="A request's id, or the start of a trace id.")
    ] = None,
    form: Annotated[
        Format | None, Option("--format", help="Default: by the output's name, else timeline.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write to this file.")] = None,
) -> None:
    """List a trace file's requests or one's timeline, with what limited them; or export it."""
    from specfleet.trace import exports, reading, timeline

    if not (file := file or settings.trace_file):
        raise FatalError("name a trace file; roles write one when given --trace-file")
    file = file.expanduser()
    form = form or (_BY_SUFFIX.get(output.suffix.lower()) if output else Format.TIMELINE)
    if form is None or (output and form == Format.TIMELINE):
        raise FatalError("--output needs --format json, csv or prometheus")
    if output and output.exists() and file.exists() and output.samefile(file):
        raise FatalError(f"--output would overwrite the trace file {file}")
    reading.check(file)
    if form == Format.TIMELINE:
        timeline.print_timeline(file, wanted)
        return
    spans = reading.spans(file) if wanted is None else reading.trace_of(file, wanted)
    write = {"json": exports.as_json, "csv": exports.as_csv, "prometheus": exports.as_prometheus}
    if output is None:
        write[form](spans, sys.stdout)
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("w", encoding="utf-8", newline="") as stream:
        write[form](spans, stream)
