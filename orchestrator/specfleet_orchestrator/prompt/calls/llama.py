"""The spellings of a call that Llama writes besides its template's, which must not pass for text.

They have other whitespace, `"type": "function"` before the name, or `arguments` for `parameters`.
"""

from collections.abc import Iterable

from specfleet_common.model.tool_formats import MAX_SPACES, ToolFormat
from specfleet_orchestrator.prompt.calls.terms import ANY_TEXT, literal, one_of

_SPACE = rf"/[ \t\n]{{0,{MAX_SPACES}}}/"


def _spaced(*parts: str) -> str:
    return " ".join(f"{_SPACE} {literal(part)}" for part in parts)


def _head(names: Iterable[str]) -> str:
    """Gives the terminal for a call up to the colon before its arguments, in any spelling."""
    kind = _spaced('"type"', ":", '"function"', ",")
    start = f"{_spaced('{')} ({kind})? " + _spaced('"name"', ":")
    name = one_of(literal(f'"{name}"') for name in names)
    key = one_of(map(literal, ('"parameters"', '"arguments"')))
    return f"{start} {_SPACE} {name} {_spaced(',')} {_SPACE} {key} {_spaced(':')}"


def opens_no_call(names: Iterable[str]) -> str:
    """Gives the terminal for texts that start with no call of these tools."""
    return f"~({_head(names)} {ANY_TEXT})"


def loose_call(
    form: ToolFormat, place: int, name: str, arguments: str
) -> tuple[str, dict[str, str]]:
    """Gives the term for a call in the other spellings, and the terminals that it needs."""
    usual = literal(form.head(name).rstrip())
    terminals = {f"HEAD{place}": f"({_head([name])}) & ~{usual}", "END": _spaced("}")}
    return f'HEAD{place} " "? {arguments} END', terminals
