"""Turns the events of a call's requests into OpenAI's responses, chunks and errors."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from specfleet.gateway.bodies import ChatBody, CompletionBody
from specfleet.gateway.translate import HttpCall, Json
from specfleet_common.errors import RequestError

Event = Mapping[str, Any]

_STATUS = {
    "invalid_request": 400,
    "model_not_found": 404,
    "timeout": 408,  # the deadline is the caller's own, so missing it is no fault of a server
    "too_large": 413,
    "overloaded": 429,
    "unavailable": 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_FIELD = re.compile(r"[\w.\[\]]+(?=: )")


class Answer:
    def __init__(self, call: HttpCall, id: str, model: str, fingerprint: str | None = None) -> None:
        self._call, self._is_chat = call, isinstance(call.body, ChatBody)
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{id}",
            "object": "chat.completion" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint or None,
        }
        self._offsets = [0] * len(call.requests)  # characters of each choice's tokens so far

    def whole(self, dones: Sequence[Event]) -> Json:
        choices = [self._choice(index, done, is_whole=True) for index, done in enumerate(dones)]
        return self._head | {"choices": choices, "usage": self._usage(dones)}

    def chunk(self, index: int, event: Event) -> Json | None:
        """None if the event adds nothing that OpenAI's API shows."""
        if event["type"] == "done":  # it repeats what the pieces held
            event = {"type": "done", "finish_reason": event["finish_reason"]}
        elif event["type"] != "start" and not any(
            event.get(field) for field in ("text", "reasoning", "tool_calls", "logprobs")
        ):
            return None
        return self._chunk([self._choice(index, event, is_whole=False)], None)

    def usage_chunk(self, dones: Sequence[Event]) -> Json:
        return self._chunk([], self._usage(dones))

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._head | {"choices": choices}
        if self._is_chat:
            chunk["object"] = "chat.completion.chunk"
        return chunk | {"usage": usage} if self._call.body.stream_options.include_usage else chunk

    def _choice(self, index: int, event: Event, *, is_whole: bool) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": event.get("finish_reason")}
        is_first, logprobs = is_whole or event["type"] == "start", event.get("logprobs")
        text, body = event.get("text", ""), self._call.body
        # Clients know the reasoning by either name.
        reasoning = dict.fromkeys(("reasoning", "reasoning_content"), event.get("reasoning"))
        extra = reasoning if event.get("reasoning") else {}
        if isinstance(body, CompletionBody):
            if body.echo and is_first:
                text = self._call.requests[index]["prompt"] + text
            if logprobs is not None:
                choice["logprobs"] = self._as_columns(index, logprobs)
            return choice | {"text": text} | extra
        if logprobs is not None:
            choice["logprobs"] = {"content": list(map(_without_id, logprobs)), "refusal": None}
        if calls := event.get("tool_calls"):
            extra["tool_calls"] = calls
        message = {"role": "assistant", "content": "", "refusal": None} if is_first else {}
        if text or (is_whole and calls):
            message["content"] = text or None
        return choice | {"message" if is_whole else "delta": message | extra}

    def _as_columns(self, index: int, logprobs: list[Json]) -> Json:
        offsets, tops = [], []
        for own in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(own["token"])
            tops.append({one["token"]: one["logprob"] for one in [*own["top_logprobs"], own]})
        return {
            "tokens": [own["token"] for own in logprobs],
            "token_logprobs": [own["logprob"] for own in logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _usage(self, dones: Sequence[Event]) -> Json:
        firsts = dones[:: self._call.body.n]  # a prompt counts once, however many choices it has
        prompt = sum(done["usage"]["prompt_tokens"] for done in firsts)
        completion = sum(done["usage"]["completion_tokens"] for done in dones)
        cached = sum(done["stats"].get("cached_tokens", 0) for done in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def error_answer(error: RequestError) -> tuple[int, Json]:
    """The HTTP status and the body."""
    message = str(error).encode(errors="backslashreplace").decode()
    status, code = _STATUS.get(error.code, 500), str(error.code)
    if code == "too_large" and "the context of" in message:
        # By this code clients know to shorten a chat. LangChain looks for it in the message.
        status, code = 400, "context_length_exceeded"
        message += f" ({code})"
    field = _FIELD.match(message) if status < 429 else None
    return status, error_body(status, code, message, field[0] if field else None)


def error_body(status: int, code: str, message: str, field: str | None = None) -> Json:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _without_id(logprob: Json) -> Json:
    kept = {name: logprob[name] for name in ("token", "logprob", "bytes")}
    if "top_logprobs" in logprob:
        kept["top_logprobs"] = list(map(_without_id, logprob["top_logprobs"]))
    return kept
