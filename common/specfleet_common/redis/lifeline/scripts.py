"""The Lua that reads and writes lifelines."""

from functools import cache
from importlib.resources import files
from typing import Any

from specfleet_common.redis.streams import Streams


@cache
def source(name: str) -> str:
    return (files(__package__) / f"{name}.lua").read_text()


def with_rules(script: str) -> str:
    """Gives a script the functions of `rules.lua`."""
    return source("rules") + script


async def run_with_rules(
    streams: Streams, script: str, keys: list[str], *arguments: str | int
) -> Any:
    keys = [streams.keys.lifeline(""), *keys]
    return await streams.run_script(with_rules(script), keys, *arguments)
