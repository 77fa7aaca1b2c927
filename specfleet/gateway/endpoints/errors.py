"""An error's status and body, in OpenAI's shape and in Anthropic's."""

from dataclasses import dataclass
from typing import Self

from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import ErrorEvent, Json

_STATUS = {
    "invalid_request": 400,
    "model_not_found": 404,
    "timeout": 408,  # the deadline is the caller's own, so missing it is no fault of a server
    "too_large": 413,
    "overloaded": 429,
    "unavailable": 503,
}
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_STATUS = {429: 529}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    529: "overloaded_error",
}
# Clients know by these words to shorten a chat: LangChain by the first, Claude Code by the second.
_TOO_LONG, _ANTHROPIC_TOO_LONG = "context_length_exceeded", "prompt is too long"


@dataclass(eq=False)
class HttpError(Exception):
    """A refusal of a call, with OpenAI's status and code."""

    status: int
    code: str
    message: str
    field: str | None = None

    @classmethod
    def of(cls, error: RequestError) -> Self:
        event = ErrorEvent.of(error)
        if error.limit == "context":
            return cls(400, _TOO_LONG, event.message, event.field or None)
        status = _STATUS.get(error.code, 500)
        return cls(status, error.code, event.message, event.field or None if status < 429 else None)

    def for_openai(self) -> tuple[int, Json]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        error = {
            "message": self.message + f" ({_TOO_LONG})" * (self.code == _TOO_LONG),
            "type": _OPENAI_TYPES.get(self.status, usual),
            "param": self.field,
            "code": self.code,
        }
        return self.status, {"error": error}

    def for_anthropic(self) -> tuple[int, Json]:
        status = _ANTHROPIC_STATUS.get(self.status, self.status)
        usual = "invalid_request_error" if status < 500 else "api_error"
        message = f"{_ANTHROPIC_TOO_LONG}: " * (self.code == _TOO_LONG) + self.message
        error = {"type": _ANTHROPIC_TYPES.get(status, usual), "message": message}
        return status, {"type": "error", "error": error}
