"""What the client gives back: pieces, results and errors."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from specfleet_common.errors import cause, field_path
from specfleet_common.protocol.events import Event, as_json

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True, kw_only=True)
class Piece:
    """Part of an answer. Joined, a stream's pieces equal its result."""

    text: str
    token_ids: list[int] = field(repr=False)
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list, repr=False)
    prompt_logprobs: list[dict[str, Any]] = field(default_factory=list, repr=False)
    origins: list[dict[str, Any]] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class Result(Piece):
    """A whole answer."""

    id: str
    finish_reason: str
    stop_string: str = field(default="", repr=False)
    prompt_token_ids: list[int] | None = field(default=None, repr=False)
    prompt_text: str | None = field(default=None, repr=False)
    usage: dict[str, Any]
    stats: dict[str, Any] = field(repr=False)
    seed: int
    model: str
    trace_id: str = field(repr=False)
    metadata: Any = None


class FleetError(Exception):
    """A request was refused or failed, or the fleet is out of reach."""

    def __init__(self, message: str, code: str, retryable: bool) -> None:
        super().__init__(message, code, retryable)
        self.message = message
        self.code = code
        self.retryable = retryable

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class ParseError(ValueError):
    """An answer was cut short, or the model class refused it."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


PieceOrResult = TypeVar("PieceOrResult", bound=Piece)


def from_events(kind: type[PieceOrResult], *events: Event, **more: Any) -> PieceOrResult:
    """Builds a piece or a result from those of the events' fields that it has."""
    values = {name: value for event in events for name, value in as_json(event).items()} | more
    known = {one.name for one in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in values.items() if name in known})


def to_model(model: type[Model], result: Result) -> Model:
    try:
        if result.finish_reason == "stop":
            return model.model_validate_json(result.text)
    except ValidationError as error:
        detail = error.errors()[0]
        problem = ": ".join(filter(None, (field_path(detail), cause(detail))))
        raise ParseError(f"the answer is no valid {model.__name__}: {problem}", result) from error
    hint = "; raise max_tokens, or bound the fields" if result.finish_reason == "length" else ""
    raise ParseError(f"the answer ended with {result.finish_reason!r}{hint}", result)
