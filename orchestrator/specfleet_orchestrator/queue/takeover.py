"""What events record for a later owner, and the replay that brings a request back from them."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, TypeGuard

from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import Event, StartEvent, TokensEvent
from specfleet_common.sampling import Logprobs
from specfleet_orchestrator.state import RequestState, Stats

_OTHER_SETUP = "the next one has another tokenizer, template, generation config or release"


class Checkpoints:
    """What events record besides their tokens: counters and limits, where they have changed."""

    def __init__(self) -> None:
        self._recorded: dict[str, Any] = {}

    def record(self, state: RequestState) -> str:
        now = vars(state.stats) | {"skips": dict(state.stats.skips)}  # `asdict` is slow
        now["accepted_by"] = {name: n for name, n in state.stats.accepted_by.items() if n}
        now |= {"max_tokens": state.max_tokens, "finish": state.finish_reason}
        now["setup"] = self._recorded.get("setup") or _digest_setup(state)
        changed = {
            name: round(value, 3) if isinstance(value, float) else value
            for name, value in now.items()
            if value != self._recorded.get(name, type(value)())
        }
        self._recorded = now
        return json.dumps(changed, separators=(",", ":"))

    def replay(self, state: RequestState, events: Iterable[Event | None]) -> None:
        """Commits an earlier owner's tokens again, which restores all that follows from them."""
        setup = _digest_setup(state)
        recorded = self._recorded = asdict(state.stats) | {"setup": setup}
        for event in events:
            if not (isinstance(event, TokensEvent) or _began_alike(event, state)):
                raise cannot_go_on(_OTHER_SETUP)
            changed = json.loads(event.checkpoint or "{}")
            recorded |= changed
            if recorded["setup"] != setup:
                raise cannot_go_on(_OTHER_SETUP)
            state.max_tokens = recorded.get("max_tokens", state.max_tokens)
            if isinstance(event, TokensEvent) and event.prompt_logprobs:
                # Only their number matters, since `done` repeats the events' own.
                state.commit_scores([None] * len(event.prompt_logprobs))
            elif isinstance(event, TokensEvent):
                # Only a jump counts forced tokens and no pass.
                is_jump = "forced_tokens" in changed and "target_passes" not in changed
                state.commit(event.token_ids, "forced" if is_jump else "bonus", _logprobs(event))
            state.finish_reason = changed.get("finish", state.finish_reason)
            if isinstance(event, TokensEvent) and state.take().text != event.text:
                raise cannot_go_on(_OTHER_SETUP)
        for name in asdict(state.stats):
            setattr(state.stats, name, recorded[name])
        state.stats.accepted_by = _all_sources(state.stats)
        self._recorded = recorded | asdict(state.stats)  # a copy, for counters that are dicts


def cannot_go_on(why: str) -> RequestError:
    advice = "send the request again under a new id"
    return RequestError("unavailable", f"its orchestrator left, and {why}; {advice}")


def _all_sources(stats: Stats) -> dict[str, int]:
    """Fills in the zeros. What an owner of an earlier release accepted counts as the model's."""
    counts = Stats().accepted_by | stats.accepted_by
    counts["model"] += stats.accepted_tokens - sum(counts.values())
    return counts


def _digest_setup(state: RequestState) -> int:
    """Sums up what the model's files add to a request. Every release must give the same number."""
    sampling = state.sampling
    setup = (
        *(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
        sampling.repetition_penalty,
        sorted(sampling.end_tokens),
        state.tokens[: state.num_prompt_tokens],
    )
    return zlib.crc32(json.dumps(setup).encode())


def _began_alike(event: Event | None, state: RequestState) -> TypeGuard[StartEvent]:
    wanted = state.num_prompt_tokens, state.sampling.seed
    return isinstance(event, StartEvent) and (event.prompt_tokens, event.seed) == wanted


def _logprobs(event: TokensEvent) -> list[Logprobs]:
    return [
        Logprobs(row["logprob"], [(top["token_id"], top["logprob"]) for top in row["top_logprobs"]])
        for row in event.logprobs or ()
    ]
