"""A line of the input: what it asks of the fleet, and the record that answers it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from specfleet.batch.records import OPENAI_ID, OutputRecord
from specfleet.client.session import check
from specfleet.console.files import read_json_lines
from specfleet.gateway.answers import Answer, error_answer
from specfleet.gateway.endpoints import read_call
from specfleet.gateway.endpoints.base import Endpoint
from specfleet_common.errors import FatalError, RequestError, invalid, quote
from specfleet_common.protocol.events import DoneEvent, ErrorEvent, Json, StartEvent, as_json
from specfleet_common.protocol.request import digest_of

_OPENAI_FIELDS = {"custom_id", "method", "url", "body"}
# The one problem that a line can have though its value was read. Its wording is part of such a
# line's digest.
_TWO_SCHEMAS = invalid("response_format", "the line has its own, and --schema gives another")


@dataclass
class InputLine:
    """A line that holds a request in our form. Its `id` is only a label, and may repeat."""

    number: int
    value: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it could not be read
    digest: str = ""  # of its value, and of how often that came before

    @cached_property
    def requests(self) -> list[dict[str, Any]] | RequestError:
        if self.problem:
            return _TWO_SCHEMAS if self.value else RequestError("invalid_request", self.problem)
        try:
            return self._read()
        except RequestError as error:
            return error

    def identity(self) -> str:
        """Digests the line. Outputs hold the result, so it must not change between releases."""
        return digest_of({**_ordered(self.value), "": self.problem})

    def answer(self, start: StartEvent, dones: list[DoneEvent]) -> OutputRecord:
        return self._record(as_json(dones[0]) | {"model": start.model, "seed": start.seed})

    def refusal(self, error: RequestError) -> OutputRecord:
        event = {"type": ErrorEvent.type, "code": error.code, "retryable": error.retryable}
        event["message"] = f"line {self.number}: {error}"
        if (metadata := self.value.get("metadata")) is not None and _is_writable(metadata):
            event["metadata"] = metadata
        return self._record(event)

    def _read(self) -> list[dict[str, Any]]:
        self._check_label("id")
        request = self.value | {"id": None}
        if isinstance(refusal := check(request), RequestError):
            raise refusal
        return [request]

    def _record(self, event: Json) -> OutputRecord:
        label = self._label("id")
        head = {"line": self.number, "id": self.digest if label is None else label}
        return OutputRecord(head | event | {"digest": self.digest})

    def _label(self, name: str) -> str | int | None:
        label = self.value.get(name)
        return label if type(label) in (str, int) else None

    def _check_label(self, name: str) -> None:
        if self._label(name) is None and (label := self.value.get(name)) is not None:
            raise invalid(name, f"should be text or a whole number, got {quote(label)}")


class OpenAILine(InputLine):
    """A line of OpenAI's batch format. It needs a request for each of its `n` choices."""

    def identity(self) -> str:
        if not isinstance(body := self.value.get("body"), dict):
            return super().identity()
        return digest_of(self.value | {"body": digest_of(_ordered(body))})

    def answer(self, start: StartEvent, dones: list[DoneEvent]) -> OutputRecord:
        answer = Answer(self._call, self.digest, start)
        return self._response(200, answer.whole(dones), None)

    def refusal(self, error: RequestError) -> OutputRecord:
        if not isinstance(self.requests, RequestError):
            error = self._call.reword(error)
        status, body = error_answer(error)
        message = f"line {self.number}: {body['error']['message']}"
        return self._response(status, body, {"code": body["error"]["code"], "message": message})

    @cached_property
    def _call(self) -> Endpoint[Any]:
        return read_call(self.value.get("url"), self.value.get("body"))

    def _read(self) -> list[dict[str, Any]]:
        self._check_label("custom_id")
        if unknown := self.value.keys() - _OPENAI_FIELDS:
            raise invalid(min(unknown), "unknown field; the request goes in body")
        if (method := self.value.get("method")) not in (None, "POST", "post"):
            raise invalid("method", f"should be POST, got {quote(method)}")
        return self._call.requests

    def _response(self, status: int, body: object, error: object) -> OutputRecord:
        response = {"status_code": status, "request_id": self.digest, "body": body}
        head = {"id": OPENAI_ID + self.digest, "custom_id": self._label("custom_id")}
        return OutputRecord(head | {"response": response, "error": error})


def read_lines(file: Path | None, shared: Mapping[str, Any]) -> Iterator[InputLine]:
    """Yields the input's lines. `shared` holds the fields that flags give to every line."""
    shared = _without_nulls(shared)
    if isinstance(refusal := check({"prompt": "", **shared}, compiles=True), RequestError):
        raise FatalError(str(refusal))
    for number, value in read_json_lines(file):
        if isinstance(value, ValueError):
            yield InputLine(number, problem=str(value))
        elif not isinstance(value, dict):
            example = '{"prompt": "..."}'
            yield InputLine(
                number, problem=f"should be an object like {example}, got {quote(value)}"
            )
        elif value.keys().isdisjoint(("custom_id", "body")):
            yield InputLine(number, *_with_shared(value, shared))
        elif isinstance(value.get("body"), dict):
            body, problem = _with_shared(value["body"], shared)
            yield OpenAILine(number, value | {"body": body}, problem)
        else:
            yield OpenAILine(number, value)


def _with_shared(body: dict[str, Any], shared: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    # pandas writes 16 as 16.0 in a column that has gaps.
    whole = {k: int(v) for k, v in body.items() if isinstance(v, float) and v.is_integer()}
    body = shared | _without_nulls(body | whole)
    if "response_format" in shared and body["response_format"] != shared["response_format"]:
        return body, str(_TWO_SCHEMAS)
    return body, None


def _ordered(body: dict[str, Any]) -> dict[str, Any]:
    """Turns schemas into text: a digest sorts keys, but the order of properties has meaning."""
    schemas = body.keys() & {"response_format", "structured_outputs", "tools"}
    return body | {name: json.dumps(body[name]) for name in schemas}


def _without_nulls(body: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if value is not None}


def _is_writable(value: object) -> bool:
    with suppress(ValueError, RecursionError):
        json.dumps(value, allow_nan=False)
        return True
    return False
