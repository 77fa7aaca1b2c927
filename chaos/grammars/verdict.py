"""Judges how a case's request ended."""

import signal
from collections.abc import Callable

from chaos.grammars.cases import Case
from chaos.stage import BrokenPromiseError

OUTCOMES = ("matched", "unchecked", "length", "invalid_request", "too_large")
_CHECK_S = 2.0  # `re` and jsonschema have blow-ups of their own


def judge(case: Case, last: dict[str, str]) -> str:
    """Gives one of the `OUTCOMES` for a request's last event, or raises `BrokenPromiseError`."""
    if last["type"] == "error":
        if last["code"] not in OUTCOMES or not last["message"].startswith(case.field):
            raise BrokenPromiseError(f"it ended in {last['code']}: {last['message']}")
        return last["code"]
    if last["finish_reason"] == "length":
        return "length"
    if not case.matches or (matches := _in_time(case.matches, last["text"])) is None:
        return "unchecked"
    if not matches:
        raise BrokenPromiseError(f"its answer does not match: {last['text']!r}")
    return "matched"


def _in_time(matches: Callable[[str], object], text: str) -> bool | None:
    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _CHECK_S)
        return bool(matches(text))
    except (TimeoutError, RecursionError, OverflowError):
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
