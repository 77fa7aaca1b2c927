"""A line of the input: what it asks of the fleet, and the record that answers it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from specfleet.batch.records import OPENAI_ID, OutputRecord
from specfleet.client.session import check
from specfleet.console.files import read_json_lines
from specfleet.gateway.endpoints import read_call
from specfleet.gateway.endpoints.base import Endpoint
from specfleet.gateway.endpoints.choices.chat import ChatEndpoint
from specfleet.gateway.endpoints.choices.completions import CompletionsEndpoint
from specfleet.gateway.endpoints.errors import HttpError
from specfleet.gateway.endpoints.fields import whole_number
from specfleet_common.errors import FatalError, RequestError, invalid, quote
from specfleet_common.protocol.entry import NUMBER_FIELDS, number_from_text
from specfleet_common.protocol.events import (
    DoneEvent,
    ErrorEvent,
    Json,
    StartEvent,
    TokensEvent,
    as_json,
)
from specfleet_common.protocol.request import digest_of

_OPENAI_FIELDS = {"custom_id", "method", "url", "body"}
_NUMBERS = {*NUMBER_FIELDS, "n", "max_completion_tokens", "logprobs"}
_OPENAI_URLS = (ChatEndpoint.path, CompletionsEndpoint.path)
# The one problem that a line can have though its value was read. Its wording is part of such a
# line's digest.
_TWO_SCHEMAS = invalid("response_format", "the line has its own, and --schema gives another")


@dataclass
class InputLine:
    """A line that holds a request in our form. Its `id` is only a label, and may repeat."""

    unit: ClassVar[str] = "line"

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

    def answer(self, starts: list[StartEvent], dones: list[DoneEvent]) -> OutputRecord:
        start = as_json(starts[0])
        names = ("model", "seed", "prompt_token_ids", "prompt_text")
        return self._record(as_json(dones[0]) | {n: start[n] for n in names if n in start})

    def refusal(self, error: RequestError) -> OutputRecord:
        event = {"type": ErrorEvent.type, "code": error.code, "retryable": error.retryable}
        event["message"] = f"{self.unit} {self.number}: {error}"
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

    def answer(self, starts: list[StartEvent], dones: list[DoneEvent]) -> OutputRecord:
        answer = self._call.answer(self.digest, {})
        for index, (start, done) in enumerate(zip(starts, dones, strict=True)):
            tokens = TokensEvent(
                text=done.text,
                token_ids=done.token_ids,
                logprobs=done.logprobs,
                prompt_logprobs=done.prompt_logprobs,
                origins=done.origins,
            )
            answer.note(index, start)
            answer.note(index, tokens)
        return self._response(200, json.loads(answer.encode_whole(dones)))

    def refusal(self, error: RequestError) -> OutputRecord:
        if not isinstance(self.requests, RequestError):
            error = self._call.reword(error)
        status, body = HttpError.of(error).for_openai()
        body["error"]["message"] = f"line {self.number}: {body['error']['message']}"
        return self._response(status, body)

    @cached_property
    def _call(self) -> Endpoint[Any]:
        return read_call(self.value.get("url"), self.value.get("body"), _OPENAI_URLS)

    def _read(self) -> list[dict[str, Any]]:
        self._check_label("custom_id")
        if unknown := self.value.keys() - _OPENAI_FIELDS:
            raise invalid(min(unknown), "unknown field; the request goes in body")
        if (method := self.value.get("method")) not in (None, "POST", "post"):
            raise invalid("method", f"should be POST, got {quote(method)}")
        return self._call.requests

    def _response(self, status: int, body: object) -> OutputRecord:
        """OpenAI's `error` is for a failure that has no HTTP status, and ours all have one."""
        response = {"status_code": status, "request_id": self.digest, "body": body}
        head = {"id": OPENAI_ID + self.digest, "custom_id": self._label("custom_id")}
        return OutputRecord(head | {"response": response, "error": None})


def shared_fields(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the fields that flags give to every line, and drops those that were not given."""
    shared = _without_nulls(flags)
    if isinstance(refusal := check({"prompt": "", **shared}, compiles=True), RequestError):
        raise FatalError(str(refusal))
    return shared


def read_lines(
    file: Path | None, shared: dict[str, Any], encoding: str | None
) -> Iterator[InputLine]:
    for number, value in read_json_lines(file, encoding):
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
    body = shared | _without_nulls({name: _as_meant(name, value) for name, value in body.items()})
    if "response_format" in shared and body["response_format"] != shared["response_format"]:
        return body, str(_TWO_SCHEMAS)
    return body, None


def _as_meant(name: str, value: object) -> object:
    """Reads "16" as a flat entry would, and the 16.0 that pandas writes in a column with gaps."""
    if name in _NUMBERS and isinstance(value, str):
        value = number_from_text(value)
    return whole_number(value)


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
