"""The failures that users are told about, and the wording they share."""

import difflib
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pydantic_core import ErrorDetails

ErrorCode = Literal[
    "invalid_request",
    "too_large",
    "model_not_found",
    "overloaded",
    "unavailable",
    "timeout",
    "internal",
]


@dataclass(eq=False)
class RequestError(Exception):
    """A failure that ends one request with an `error` event.

    Callers act on `code`, `field` and `limit`. The wording of `detail` is only for people.
    """

    code: ErrorCode
    detail: str
    field: str | None = None  # the path of the request's field that is at fault
    limit: Literal["context"] | None = None  # what it is too large for, if clients can mend that

    def __str__(self) -> str:
        return self.detail if self.field is None else f"{self.field}: {self.detail}"

    @property
    def retryable(self) -> bool:
        return self.code in ("overloaded", "unavailable", "timeout")


def invalid(field: str, detail: str) -> RequestError:
    """Refuses a field. Its name may be the user's own, and so is cut short."""
    return RequestError("invalid_request", detail, field[:80])


def too_large(field: str, detail: str) -> RequestError:
    """Refuses a field that passes a limit."""
    return RequestError("too_large", detail, field[:80])


class FatalError(Exception):
    """A failure that ends a command, with one line and no traceback."""

    exit_code = 1


class DrafterRefusedError(FatalError):
    """A drafter does not fit the target. Its own exit code lets a launcher go on without it."""

    exit_code = 4


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
_short.maxlevel = 2


def quote(value: object) -> str:
    """Shows a user's value, escaped and cut to fit a message."""
    return _short.repr(value)


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.5) -> str:
    by_lower = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name[:100].lower(), by_lower, n=1, cutoff=likeness)
    return f"; did you mean '{by_lower[nearest[0]]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def ending_of(returncode: int) -> str:
    """Says how a process ended, in words that follow its name."""
    if returncode < 0:
        return f"was killed by signal {-returncode}"
    return f"ended with code {returncode}"


def field_path(detail: ErrorDetails) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in detail["loc"])
    return "".join(steps).removeprefix(".")


def cause(detail: ErrorDetails) -> str:
    """Says why pydantic refused a value. Our own validators word their whole message."""
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    if detail["type"] == "missing":
        return "is required"
    message = detail["msg"].removeprefix("Input ")
    return f"{message[0].lower()}{message[1:]}, got {quote(detail['input'])}"
