"""Turns the body of an OpenAI call into our requests, one for each choice. It does no I/O."""

import json
from dataclasses import dataclass
from typing import Any

from specfleet.gateway.bodies import HARMLESS, NEUTRAL, REPLACED, Body, ChatBody, CompletionBody
from specfleet_common.errors import RequestError, did_you_mean, quote
from specfleet_common.protocol.entry import read_entry
from specfleet_common.protocol.request import Request
from specfleet_common.validation import validate

Json = dict[str, Any]

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES: dict[str, type[Body]] = {CHAT: ChatBody, COMPLETIONS: CompletionBody}

_NOT_OVER_HTTP = {"id", "reply_to", "prompt", "prompt_token_ids", "messages"}
_ONLY_IN_CHAT = {"chat_template_kwargs", "tools", "tool_choice", "parallel_tool_calls"}
_DEFAULT_COMPLETION_TOKENS = 16
# Every choice is an entry of its own in Redis.
MAX_CALL_BYTES = 64 * 2**20


@dataclass(frozen=True)
class HttpCall:
    body: Body
    requests: list[Json]  # in the order of the choices
    renamed: dict[str, str]  # from a field of ours to the one in which the caller gave it

    def reword(self, error: RequestError) -> RequestError:
        """The error, naming the field as the caller wrote it."""
        return _reword(error, self.renamed)


def own_fields(path: str) -> set[str]:
    """The fields of our request that a body may hold as they are."""
    absent = _NOT_OVER_HTTP if path == CHAT else {*_NOT_OVER_HTTP, *_ONLY_IN_CHAT, "top_logprobs"}
    return Request.model_fields.keys() - absent - BODIES[path].model_fields.keys()


def read_call(path: object, data: object) -> HttpCall:
    """Makes every check that needs no model."""
    if not isinstance(path, str) or path not in BODIES:
        raise _invalid("url", f"should be {' or '.join(BODIES)}, got {quote(path)}")
    if not isinstance(data, dict):
        raise _invalid("body", f"should be a JSON object, got {quote(data)}")
    theirs, shared = _sort_fields(path, data)
    body, renamed = validate(BODIES[path], theirs), {}
    if body.structured_outputs:
        ((name, value),) = body.structured_outputs.own_fields().items()
        if shared.get(name, {"type": "text"}) != {"type": "text"}:
            raise _invalid("structured_outputs", f"give either it or {name}")
        shared[name], renamed[name] = value, "structured_outputs"
    if isinstance(body, ChatBody):
        prompts = [_chat_fields(body, shared)]
        if body.max_completion_tokens:
            renamed["max_tokens"] = "max_completion_tokens"
    else:
        assert isinstance(body, CompletionBody)
        prompts = [_completion_fields(body, shared, prompt) for prompt in body.prompt]
        renamed["prompt_token_ids"] = "prompt"
    if (size := body.n * sum(len(json.dumps(one)) for one in prompts)) > MAX_CALL_BYTES:
        problem = f"its choices would queue {size} bytes, and the limit is {MAX_CALL_BYTES}"
        raise RequestError("too_large", f"n: {problem}")
    for request in prompts:
        if isinstance(refusal := _check(request), RequestError):
            raise _reword(refusal, renamed)
    return HttpCall(
        body, [_choice(one, index) for one in prompts for index in range(body.n)], renamed
    )


def _sort_fields(path: str, data: Json) -> tuple[Json, Json]:
    """Those to translate, and those to pass on."""
    translated, passed = BODIES[path].model_fields, own_fields(path)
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
                raise _invalid(name, f"only {json.dumps(NEUTRAL[name])} is supported")
        elif name in REPLACED:
            raise _invalid(name, f"is not supported; use {REPLACED[name]}")
        elif name in Request.model_fields:
            raise _invalid(name, f"does not apply to {path}")
        else:
            raise _invalid(name, f"unknown field{did_you_mean(name, [*translated, *passed])}")
    if shared.get("stop") == "":
        del shared["stop"]
    if shared.get("top_p") == 0:  # OpenAI takes it for the likeliest token alone
        shared |= {"top_p": 1, "top_k": 1}
    return theirs, shared


def _chat_fields(body: ChatBody, shared: Json) -> Json:
    request = shared | {"messages": [message.own_fields() for message in body.messages]}
    if body.max_completion_tokens:
        request["max_tokens"] = body.max_completion_tokens
    variables = request.get("chat_template_kwargs", {})
    if (effort := body.reasoning_effort) and isinstance(variables, dict):
        wanted = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        request["chat_template_kwargs"] = wanted | variables
    return request


def _completion_fields(body: CompletionBody, shared: Json, prompt: str | list[int]) -> Json:
    request = {"max_tokens": _DEFAULT_COMPLETION_TOKENS} | shared
    request["prompt" if isinstance(prompt, str) else "prompt_token_ids"] = prompt
    if body.logprobs is not None:
        request |= {"logprobs": True, "top_logprobs": body.logprobs}
    return request


def _check(request: Json) -> Request | RequestError:
    try:
        entry = json.dumps(request, ensure_ascii=False).encode(errors="backslashreplace")
    except RecursionError:
        return RequestError("too_large", "body: is nested too deeply")
    return read_entry([(b"json", entry)]).request


def _choice(request: Json, index: int) -> Json:
    """With one seed, every choice would be the same."""
    if index and "seed" in request:
        return request | {"seed": (request["seed"] + index) % 2**64}
    return request


def _reword(error: RequestError, renamed: dict[str, str]) -> RequestError:
    name, colon, cause = str(error).partition(":")
    return RequestError(error.code, f"{renamed.get(name, name)}{colon}{cause}")


def _invalid(name: str, problem: str) -> RequestError:
    return RequestError("invalid_request", f"{name[:80]}: {problem}")
