"""Makes a request's events from its state."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from specfleet_common.model.detokenizer import Detokenizer
from specfleet_common.protocol.events import DoneEvent, Json, TokensEvent
from specfleet_common.protocol.raw_json import RawJson, join_lists
from specfleet_common.sampling import Logprobs
from specfleet_orchestrator.output.origins import TokenOrigin
from specfleet_orchestrator.output.tool_calls import ToolCallDelta
from specfleet_orchestrator.state import OutputDelta, RequestState

_PUBLIC_SOURCES = {"bonus": "target", "forced": "grammar"}


def tokens_event(delta: OutputDelta, detokenizer: Detokenizer, checkpoint: str) -> TokensEvent:
    def describe(token: int, logprob: float | None) -> Json:
        data = detokenizer.shown(token)
        text = data.decode(errors="replace")
        return {"token": text, "token_id": token, "logprob": logprob, "bytes": list(data)}

    def item(token: int, row: Logprobs | None) -> Json:
        tops = [describe(*top) for top in row.top] if row else []
        flags = {} if detokenizer(token) else {"special": True}
        return describe(token, row.chosen if row else None) | flags | {"top_logprobs": tops}

    logprobs = None
    if delta.logprobs is not None:
        logprobs = [item(*pair) for pair in zip(delta.tokens, delta.logprobs, strict=True)]
    scored = [item(token, row) | {"rank": row.rank if row else None} for token, row in delta.scored]
    return TokensEvent(
        **_generated(delta, is_whole=False),
        logprobs=logprobs,
        prompt_logprobs=scored or None,
        origins=None if delta.origins is None else list(map(_origin, delta.origins)),
        checkpoint=checkpoint,
    )


def done_event(state: RequestState, earlier: Sequence[Mapping[str, str]]) -> DoneEvent:
    """Its log-probabilities and origins are those of the `earlier` events, encoded already."""

    def joined(name: str) -> RawJson:
        return join_lists(event[name].encode() for event in earlier if name in event)

    return DoneEvent(
        **_generated(state.sent(), is_whole=True),
        logprobs=None if state.sampling.top_logprobs is None else joined("logprobs"),
        prompt_logprobs=None if state.prompt_logprobs is None else joined("prompt_logprobs"),
        origins=joined("origins") if state.request.return_origins else None,
        finish_reason=str(state.finish_reason),
        stop_string=state.stop_string,
        usage=_usage(state),
        stats=asdict(state.stats),
    )


def _usage(state: RequestState) -> Json:
    usage: Json = {
        "prompt_tokens": state.num_prompt_tokens,
        "completion_tokens": state.num_output_tokens,
        "total_tokens": len(state.tokens),
    }
    if prediction := state.prediction:
        usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": prediction.num_accepted,
            "rejected_prediction_tokens": prediction.num_rejected,
        }
    return usage


def _generated(delta: OutputDelta, *, is_whole: bool) -> Json:
    fields: Json = {"text": delta.text, "token_ids": delta.tokens, "reasoning": delta.reasoning}
    return fields | {"tool_calls": [_tool_call(call, is_whole) for call in delta.tool_calls]}


def _origin(origin: TokenOrigin) -> Json:
    source = _PUBLIC_SOURCES.get(origin.source, origin.source)
    lengths = {"text_length": origin.text_length, "reasoning_length": origin.reasoning_length}
    nonzero = {name: length for name, length in lengths.items() if length}
    return {"source": source, "pass": origin.target_pass} | nonzero


def _tool_call(call: ToolCallDelta, is_whole: bool) -> Json:
    """Writes a call as OpenAI's messages do, or a part of one as their deltas do."""
    fields: Json = {} if is_whole else {"index": call.index}
    function = {"arguments": call.arguments}
    if call.name is not None:
        fields |= {"id": call.id, "type": "function"}
        function = {"name": call.name} | function
    return fields | {"function": function}
