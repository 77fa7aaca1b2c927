"""The events of a result stream, as text fields."""

import json
from dataclasses import asdict

from common.errors import RequestError
from orchestrator.state import RequestState

Event = dict[str, str]


def start(state: RequestState, model: str, fingerprint: str, trace_id: str) -> Event:
    return {
        "type": "start",
        "seed": str(state.sampling.seed),
        "prompt_tokens": str(state.num_prompt_tokens),
        "trace_id": trace_id,
        "model": model,
        "fingerprint": fingerprint,
    }


def tokens(text: str, token_ids: list[int]) -> Event:
    return {"type": "tokens", "text": text, "token_ids": _compact(token_ids)}


def done(state: RequestState) -> Event:
    usage = {
        "prompt_tokens": state.num_prompt_tokens,
        "completion_tokens": state.num_output_tokens,
        "total_tokens": len(state.tokens),
    }
    return {
        "type": "done",
        "finish_reason": str(state.finish_reason),
        "text": state.text.sent,
        "token_ids": _compact(state.output),
        "usage": _compact(usage),
        "stats": _compact(asdict(state.stats)),
    }


def error(failure: RequestError) -> Event:
    return {
        "type": "error",
        "code": failure.code,
        "retryable": _compact(failure.retryable),
        "message": str(failure).encode(errors="backslashreplace").decode(),
    }


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
