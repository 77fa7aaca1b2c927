"""The steps that Redis must do all at once or not at all, as Lua scripts."""

from functools import cache
from importlib.resources import files


@cache
def source(*names: str) -> str:
    return "".join((files(__name__) / f"{name}.lua").read_text() for name in names)
