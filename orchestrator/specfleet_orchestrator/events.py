"""Makes a request's events from its state."""

from dataclasses import asdict

from specfleet_common.protocol.events import DoneEvent, Json, TokensEvent
from specfleet_orchestrator.output.detokenizer import Detokenizer
from specfleet_orchestrator.output.tool_calls import ToolCallDelta
from specfleet_orchestrator.state import OutputDelta, RequestState


def tokens_event(delta: OutputDelta, detokenizer: Detokenizer, checkpoint: str) -> TokensEvent:
    return TokensEvent(**_generated(delta, detokenizer, is_whole=False), checkpoint=checkpoint)


def done_event(state: RequestState, detokenizer: Detokenizer) -> DoneEvent:
    return DoneEvent(
        **_generated(state.sent(), detokenizer, is_whole=True),
        finish_reason=str(state.finish_reason),
        usage={
            "prompt_tokens": state.num_prompt_tokens,
            "completion_tokens": state.num_output_tokens,
            "total_tokens": len(state.tokens),
        },
        stats=asdict(state.stats),
    )


def _generated(delta: OutputDelta, detokenizer: Detokenizer, *, is_whole: bool) -> Json:
    def describe(token: int, logprob: float) -> Json:
        data = detokenizer.shown(token)
        text = data.decode(errors="replace")
        return {"token": text, "token_id": token, "logprob": logprob, "bytes": list(data)}

    fields: Json = {"text": delta.text, "token_ids": delta.tokens, "reasoning": delta.reasoning}
    fields["tool_calls"] = [_tool_call(call, is_whole) for call in delta.tool_calls]
    if delta.logprobs is not None:
        fields["logprobs"] = [
            describe(token, row.chosen) | {"top_logprobs": [describe(*top) for top in row.top]}
            for token, row in zip(delta.tokens, delta.logprobs, strict=True)
        ]
    return fields


def _tool_call(call: ToolCallDelta, is_whole: bool) -> Json:
    """Writes a call as OpenAI's messages do, or a part of one as their deltas do."""
    fields: Json = {} if is_whole else {"index": call.index}
    function = {"arguments": call.arguments}
    if call.name is not None:
        fields |= {"id": call.id, "type": "function"}
        function = {"name": call.name} | function
    return fields | {"function": function}
