"""What the endpoints share: from a body to one request for each choice. It does no I/O."""

import json
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

from specfleet.gateway.endpoints.bodies import HARMLESS, NEUTRAL, REPLACED, Body
from specfleet_common.errors import RequestError, did_you_mean, invalid, too_large
from specfleet_common.protocol.entry import read_request
from specfleet_common.protocol.events import Generated, Json
from specfleet_common.protocol.request import Request
from specfleet_common.validation import validate

# Every choice is an entry of its own in Redis.
MAX_CALL_BYTES = 64 * 2**20
_NOT_OVER_HTTP = {"id", "reply_to", "prompt", "prompt_token_ids", "messages"}

B = TypeVar("B", bound=Body)


class Endpoint(ABC, Generic[B]):
    """A dialect of the API. An instance is one call, whose body has passed every check."""

    path: ClassVar[str]
    operation: ClassVar[str]  # its name in /openapi.json
    body_type: type[B]
    absent_fields: ClassVar[tuple[str, ...]] = ()  # of our request, which make no sense here
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, data: Json) -> None:
        translated, shared = self._sort_fields(data)
        self.body = body = validate(self.body_type, translated)
        self.renamed: dict[str | None, str] = {}  # from a field of ours to the caller's
        if body.structured_outputs:
            ((name, value),) = body.structured_outputs.request_fields().items()
            if shared.get(name, {"type": "text"}) != {"type": "text"}:
                raise invalid("structured_outputs", f"give either it or {name}")
            shared[name] = value
            self.renamed[name] = "structured_outputs"
        prompts = self.prompt_requests(shared)
        if (size := body.n * sum(len(json.dumps(one)) for one in prompts)) > MAX_CALL_BYTES:
            problem = f"its choices would queue {size} bytes, and the limit is {MAX_CALL_BYTES}"
            raise too_large("n", problem)
        for request in prompts:
            if isinstance(refusal := _check(request), RequestError):
                raise self.reword(refusal)
        self.requests = [_seeded(one, index) for one in prompts for index in range(body.n)]

    @abstractmethod
    def prompt_requests(self, shared: Json) -> list[Json]:
        """Makes a request for each prompt of the body. `shared` has the fields that pass on."""

    @abstractmethod
    def choice(self, index: int, part: Generated, *, is_first: bool, is_whole: bool) -> Json:
        """Gives the dialect's own fields of a choice, for a whole answer or for a chunk."""

    def reword(self, error: RequestError) -> RequestError:
        """Gives the error with its field named as the caller wrote it."""
        return replace(error, field=self.renamed.get(error.field, error.field))

    @classmethod
    def passed_fields(cls) -> set[str]:
        """Names the fields of our request that a body may hold as they are."""
        absent = {*_NOT_OVER_HTTP, *cls.absent_fields, *cls.body_type.model_fields}
        return Request.model_fields.keys() - absent

    def _sort_fields(self, data: Json) -> tuple[Json, Json]:
        """Splits a body into the fields to translate and those to pass on."""
        translated = self.body_type.model_fields
        passed = self.passed_fields()
        theirs, shared = {}, {}
        for name, value in data.items():
            if value is None or name in HARMLESS:
                continue
            if name in translated:
                theirs[name] = value
            elif name in passed:
                shared[name] = value
            elif name in NEUTRAL:
                if value != NEUTRAL[name]:
                    raise invalid(name, f"only {json.dumps(NEUTRAL[name])} is supported")
            elif name in REPLACED:
                raise invalid(name, f"is not supported; use {REPLACED[name]}")
            elif name in Request.model_fields:
                raise invalid(name, f"does not apply to {self.path}")
            else:
                raise invalid(name, f"unknown field{did_you_mean(name, [*translated, *passed])}")
        if shared.get("stop") == "":
            del shared["stop"]
        if shared.get("top_p") == 0:  # OpenAI takes it for the likeliest token alone
            shared |= {"top_p": 1, "top_k": 1}
        return theirs, shared


def reasoning_fields(part: Generated) -> Json:
    """Gives the reasoning, if there is any, under both names that clients know it by."""
    names = ("reasoning", "reasoning_content") if part.reasoning else ()
    return dict.fromkeys(names, part.reasoning)


def _check(request: Json) -> Request | RequestError:
    try:
        return read_request(request).request
    except RecursionError:
        return too_large("body", "is nested too deeply")


def _seeded(request: Json, index: int) -> Json:
    """Gives each choice a seed of its own. With one seed, they would all be the same."""
    if index and "seed" in request:
        return request | {"seed": (request["seed"] + index) % 2**64}
    return request
