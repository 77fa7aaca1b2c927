"""What the endpoints share: from a body to one request for each choice. It does no I/O."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

from specfleet.gateway.endpoints.answer import Answer
from specfleet.gateway.endpoints.fields import HARMLESS, NEUTRAL, UNSUPPORTED, whole_number
from specfleet_common.errors import RequestError, did_you_mean, invalid, too_large
from specfleet_common.protocol.entry import read_request
from specfleet_common.protocol.events import Json
from specfleet_common.protocol.request import Request
from specfleet_common.validation import Strict, validate

# Every choice is an entry of its own in Redis.
MAX_CALL_BYTES = 64 * 2**20
_PROMPT_FIELDS = {"prompt", "prompt_token_ids", "messages"}
_NOT_OVER_HTTP = {"id", "reply_to", "return_prompt", "tokenize_only", *_PROMPT_FIELDS}
# The fields of our request that no dialect has its own way to write, but for the first few.
EXTENSIONS = frozenset(
    (
        *("model", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
        *("chat_template_kwargs", "json_whitespace", "speculation", "jump_forward", "verification"),
        *("timeout_s", "tenant", "priority", "cache_salt", "prediction", "store"),
    )
)

B = TypeVar("B", bound=Strict)


class Endpoint(ABC, Generic[B]):
    """A dialect of the API. An instance is one call, whose body has passed every check."""

    path: ClassVar[str]
    operation: ClassVar[str]  # its name in /openapi.json
    body_type: type[B]
    # The fields of our request that a body may hold as they are, unless `body_type` has the name.
    request_fields: ClassVar[frozenset[str]] = frozenset(Request.model_fields) - _NOT_OVER_HTTP
    harmless: ClassVar[frozenset[str]] = HARMLESS
    # Fields that other servers have, each with what to use in its place, if anything.
    unsupported: ClassVar[Mapping[str, str]] = UNSUPPORTED
    only_tokenizes: ClassVar[bool] = False  # so its input may pass the context

    def __init__(self, data: Json) -> None:
        translated, shared = self._sort_fields(data)
        body = validate(self.body_type, translated)
        self.is_stream = getattr(body, "stream", False)
        self.num_choices = getattr(body, "n", 1)  # for each prompt
        self.renamed: dict[str, str] = {}  # from a field of ours to the caller's
        prompts = self.translate(body, shared)
        size = self.num_choices * sum(len(json.dumps(one)) for one in prompts)
        if size > MAX_CALL_BYTES:
            problem = f"its choices would queue {size} bytes, and the limit is {MAX_CALL_BYTES}"
            raise too_large("n", problem)
        first, *others = prompts
        # What the others share with the first is checked once.
        rests = ({k: v for k, v in one.items() if k in _PROMPT_FIELDS} for one in others)
        for request in (first, *rests):
            if isinstance(refusal := _check(request), RequestError):
                raise self.reword(refusal)
        self.requests = [_seeded(one, n) for one in prompts for n in range(self.num_choices)]

    @abstractmethod
    def translate(self, body: B, shared: Json) -> list[Json]:
        """Makes a request for each prompt of the body. `shared` has the fields that pass on.

        It keeps what the answer needs of the body, which must be little: a large body is read in
        another process, and this object comes back from there.
        """

    @abstractmethod
    def answer(self, call_id: str, fleet: Json) -> Answer:
        """Makes the writer of this call's answer. `fleet` is the fleet's public record."""

    def reword(self, error: RequestError) -> RequestError:
        """Gives the error with its field, or one that holds it, named as the caller wrote it."""
        field = error.field or ""
        holders = [
            name for name in self.renamed if f"{field}.".startswith((f"{name}.", f"{name}["))
        ]
        return replace(error, field=self.renamed[max(holders, key=len)]) if holders else error

    @classmethod
    def passed_fields(cls) -> frozenset[str]:
        return cls.request_fields.difference(cls.body_type.model_fields)

    def _sort_fields(self, data: Json) -> tuple[Json, Json]:
        """Splits a body into the fields to translate and those to pass on."""
        translated = self.body_type.model_fields
        passed = self.passed_fields()
        theirs, shared = {}, {}
        for name, value in data.items():
            if value is None:
                continue
            if name in translated:
                theirs[name] = whole_number(value)
            elif name in passed:
                shared[name] = value if name == "metadata" else whole_number(value)
            elif name not in self.harmless:
                self._check_unserved(name, value, [*translated, *sorted(passed)])
        if not _is_priority(shared.get("priority", 0)):  # other servers' forms are harmless
            del shared["priority"]
        if shared.get("store") is True:
            del shared["store"]
        if shared.get("stop") == "":
            del shared["stop"]
        if shared.get("top_p") == 0:  # OpenAI takes it for the likeliest token alone
            shared |= {"top_p": 1, "top_k": 1}
        return theirs, shared

    def _check_unserved(self, name: str, value: object, known: list[str]) -> None:
        """Refuses a field that is not served, unless it asks for what we do anyway."""
        if name in NEUTRAL:
            if value != NEUTRAL[name]:
                raise invalid(name, f"only {json.dumps(NEUTRAL[name])} is supported")
        elif name in self.unsupported:
            other = self.unsupported[name]
            if value != []:
                raise invalid(name, "is not supported" + f"; use {other}" * (other in known))
        elif name in Request.model_fields:
            raise invalid(name, f"does not apply to {self.path}")
        else:
            # Only a slip gets a hint. Another server's field is often half like one of ours.
            hint = did_you_mean(name, known, likeness=0.8)
            raise invalid(name, f"unknown field{hint or ', or one that is not supported'}")


def _is_priority(value: object) -> bool:
    return type(value) is int and value.bit_length() < 64


def _check(request: Json) -> Request | RequestError:
    try:
        return read_request(request).request
    except RecursionError:
        return too_large("body", "is nested too deeply")


def _seeded(request: Json, index: int) -> Json:
    """Copies a request for a choice, with a seed of its own. With one, all would be the same."""
    if index and "seed" in request:
        return request | {"seed": (request["seed"] + index) % 2**64}
    return dict(request)
