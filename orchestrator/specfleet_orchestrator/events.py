"""The events of a result stream, as text fields."""

import json
from dataclasses import asdict

from specfleet_common.errors import RequestError
from specfleet_orchestrator.output.detokenizer import Detokenizer
from specfleet_orchestrator.output.tool_calls import ToolCallDelta
from specfleet_orchestrator.state import OutputDelta, RequestState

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


def tokens(piece: OutputDelta, detokenizer: Detokenizer) -> Event:
    return {"type": "tokens", **_output(piece, detokenizer, is_whole=False)}


def done(state: RequestState, detokenizer: Detokenizer) -> Event:
    usage = {
        "prompt_tokens": state.num_prompt_tokens,
        "completion_tokens": state.num_output_tokens,
        "total_tokens": len(state.tokens),
    }
    return {
        "type": "done",
        "finish_reason": str(state.finish_reason),
        **_output(state.sent(), detokenizer, is_whole=True),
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


def _output(piece: OutputDelta, detokenizer: Detokenizer, *, is_whole: bool) -> Event:
    def describe(token: int, logprob: float) -> dict[str, object]:
        """In the shape of OpenAI's chat API."""
        data = detokenizer.shown(token)
        text = data.decode(errors="replace")
        return {"token": text, "token_id": token, "logprob": logprob, "bytes": list(data)}

    fields = {"text": piece.text, "token_ids": _compact(piece.tokens)}
    if piece.reasoning:
        fields["reasoning"] = piece.reasoning
    if piece.tool_calls:
        fields["tool_calls"] = _compact([_call(call, is_whole) for call in piece.tool_calls])
    if piece.logprobs is not None:
        fields["logprobs"] = _compact(
            [
                describe(token, own.chosen) | {"top_logprobs": [describe(*top) for top in own.top]}
                for token, own in zip(piece.tokens, piece.logprobs, strict=True)
            ]
        )
    return fields


def _call(call: ToolCallDelta, is_whole: bool) -> dict[str, object]:
    """As in OpenAI's messages and deltas."""
    fields: dict[str, object] = {} if is_whole else {"index": call.index}
    function = {"arguments": call.arguments}
    if call.name is not None:
        fields |= {"id": call.id, "type": "function"}
        function = {"name": call.name} | function
    return fields | {"function": function}


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
