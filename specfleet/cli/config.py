"""`specfleet config`: the settings in force, and where each came from."""

import json
import os
from typing import Any

import typer

from specfleet.cli import flags
from specfleet.console.terminal import plain_console, plain_table, printable
from specfleet_common.redis.connection import without_secrets
from specfleet_common.settings import Settings, flatten, sources_of

_HIDDEN = "(hidden)"


@flags.with_settings(flags.UP)
def config(
    settings: Settings,
    context: typer.Context,
    as_json: flags.AsJson = False,
) -> None:
    """Print the settings in force, and where each came from."""
    sources = sources_of(*flags.given_in(context))
    rows: dict[str, dict[str, Any]] = {
        path: {"value": _shown(path, value), "source": sources.get(path, "default")}
        for path, value in flatten(settings.model_dump(mode="json"))
    }
    for name in sorted(name for name in os.environ if name.startswith("OTEL_")):
        rows[name] = {"value": _shown(name, os.environ[name]), "source": "the environment"}
    if as_json:
        print(json.dumps(rows))
        return
    table = plain_table("setting", "value", "from")
    table.columns[0].no_wrap = True
    for path, row in rows.items():
        text = row["value"] if isinstance(row["value"], str) else json.dumps(row["value"])
        style = None if row["source"] == "default" else "bold"
        table.add_row(path, printable(text), printable(row["source"]), style=style)
    plain_console().print(table)


def _shown(name: str, value: object) -> object:
    """Hides the secrets in a value, since people paste this output into bug reports."""
    if value and (name in ("api_key", "gateway.api_keys") or name.endswith("HEADERS")):
        return _HIDDEN
    if isinstance(value, str) and name.endswith(("redis_url", "ENDPOINT")) and "://" in value:
        try:
            return without_secrets(value)
        except ValueError:
            return _HIDDEN
    return value
