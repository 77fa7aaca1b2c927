"""What events record for a later owner, and the replay that brings a request back from them."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from specfleet_common.errors import RequestError
from specfleet_common.sampling import Logprobs
from specfleet_orchestrator.events import Event
from specfleet_orchestrator.state import RequestState, Source


class Checkpoints:
    """Each event records what tokens cannot tell, and only where that has changed."""

    def __init__(self) -> None:
        self._recorded: dict[str, Any] = {}

    def add(self, event: Event, state: RequestState) -> Event:
        now = vars(state.stats) | {"skips": dict(state.stats.skips)}  # `asdict` is slow
        now |= {"max_tokens": state.max_tokens, "finish": state.finish_reason}
        changed = {
            name: round(value, 3) if isinstance(value, float) else value
            for name, value in now.items()
            if value != self._recorded.get(name, type(value)())
        }
        self._recorded = now
        return event | {"checkpoint": json.dumps(changed, separators=(",", ":"))}

    def replay(self, state: RequestState, events: Sequence[Event]) -> None:
        """Tokens take the path that they took before, so all that follows from them comes back."""
        start = events[0]
        began_as = {"prompt_tokens": state.num_prompt_tokens, "seed": state.sampling.seed}
        if any(start.get(name) != str(value) for name, value in began_as.items()):
            raise _cannot_go_on()
        recorded = self._recorded = asdict(state.stats)
        for event in events:
            changed = json.loads(event.get("checkpoint", "{}"))
            recorded |= changed
            state.max_tokens = recorded.get("max_tokens", state.max_tokens)
            # Only a jump counts forced tokens and no pass.
            is_jump = "forced_tokens" in changed and "target_passes" not in changed
            source: Source = "forced" if is_jump else "bonus"
            state.commit(json.loads(event.get("token_ids", "[]")), source, _logprobs(event))
            state.finish_reason = changed.get("finish", state.finish_reason)
            if event is not start and state.take().text != event["text"]:
                raise _cannot_go_on()
        for name in asdict(state.stats):
            setattr(state.stats, name, recorded[name])
        self._recorded = recorded | asdict(state.stats)  # a copy, for counters that are dicts


def _logprobs(event: Event) -> list[Logprobs]:
    return [
        Logprobs(own["logprob"], [(top["token_id"], top["logprob"]) for top in own["top_logprobs"]])
        for own in json.loads(event.get("logprobs", "[]"))
    ]


def _cannot_go_on() -> RequestError:
    return RequestError(
        "unavailable",
        "its orchestrator left, and the next one has another tokenizer, template or release; "
        "send the request again under a new id",
    )
