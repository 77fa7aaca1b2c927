"""Fits a chat to a template that is strict about its turns, as agents' chats seldom are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, Self

Json = dict[str, Any]

# Stands for a turn that the template needs and the chat lacks. Some refuse an empty one.
_FILLER = "..."
_CALL = {"id": "probe0001", "type": "function", "function": {"name": "f", "arguments": {}}}


@dataclass(frozen=True)
class TurnRules:
    """What a template shows. One that refuses a message, or drops it, does not show it."""

    has_system: bool  # as the first message
    keeps_system: bool  # also when the last message is not the user's
    has_later_system: bool
    has_runs: bool  # of two users' messages
    has_assistant_runs: bool
    has_greeting: bool  # by the assistant, before the user has spoken
    has_empty_reply: bool
    has_user_after_results: bool
    has_thought_blocks: bool  # as the only way to show reasoning

    @classmethod
    def probe(cls, render: Callable[[list[Json]], str]) -> Self:
        """`render` gives an empty text where the template raises."""

        def shows(*turns: str | Json) -> bool:
            """A role stands for a message whose text must be shown."""
            texts = {n: f"probe-{n}" for n, turn in enumerate(turns) if isinstance(turn, str)}
            prompt = render(
                [
                    {"role": turn, "content": texts[n]} if isinstance(turn, str) else turn
                    for n, turn in enumerate(turns)
                ]
            )
            return all(text in prompt for text in texts.values())

        def shows_in_thought(key: str) -> bool:
            thought = {"type": "thinking", "thinking": "?"} | {key: "probe-thought"}
            reply = {"role": "assistant", "content": [thought, {"type": "text", "text": "?"}]}
            return "probe-thought" in render([{"role": "user", "content": "?"}, reply])

        empty = {"role": "assistant", "content": ""}
        result = {"role": "tool", "content": "?", "tool_call_id": _CALL["id"]}
        called = ("user", empty | {"tool_calls": [_CALL]}, result)
        has_replies = shows("user", "assistant", "user")  # if not, no change would help
        return cls(
            has_system=shows("system", "user"),
            keeps_system=shows("system", "user", "assistant") or not has_replies,
            has_later_system=shows("system", "system", "user") and shows("user", "system"),
            has_runs=shows("user", "user"),
            has_assistant_runs=shows("user", "assistant", "assistant") or not has_replies,
            has_greeting=shows("assistant", "user") or not has_replies,
            has_empty_reply=shows("user", empty, "user") or not has_replies,
            has_user_after_results=shows(*called, "user")
            or not shows(*called, "assistant", "user"),
            # A template that knows no such block may print all of it.
            has_thought_blocks=shows_in_thought("thinking") and not shows_in_thought("other"),
        )

    def fit(self, messages: list[Json]) -> list[Json]:
        """Changes only what would not be shown, and never an earlier turn for a later one."""
        if not self.has_later_system:
            opening = list(takewhile(lambda one: one["role"] == "system", messages))
            opening = opening if self.has_system else []
            rest = messages[len(opening) :]
            messages = _joined(opening)
            messages += [one | {"role": "user"} if one["role"] == "system" else one for one in rest]
        if not self.has_runs:
            messages = _runs_joined(messages, lambda one: one["role"] == "user")
        if not self.has_assistant_runs:
            messages = _runs_joined(messages, is_reply)
        messages = self._with_fillers(messages)
        if self.has_system and not self.keeps_system:
            messages = _with_system_shown(messages)
        return list(map(_in_blocks, messages)) if self.has_thought_blocks else messages

    def _with_fillers(self, messages: list[Json]) -> list[Json]:
        filled: list[Json] = []
        last_role = None  # calls and results aside, as templates count turns
        for place, message in enumerate(messages):
            role = message["role"]
            after_calls = filled and (filled[-1]["role"] == "tool" or "tool_calls" in filled[-1])
            if after_calls and role == last_role == "user" and not self.has_user_after_results:
                filled.append({"role": "assistant", "content": _FILLER})
            if role == "assistant" and not (last_role or self.has_greeting):
                filled.append({"role": "user", "content": _FILLER})
                last_role = "user"
            is_empty = is_reply(message) and not message["content"] and place < len(messages) - 1
            if is_empty and not self.has_empty_reply:
                message = message | {"content": _FILLER}
            if is_reply(message) and last_role == role and not self.has_user_after_results:
                filled.append({"role": "user", "content": _FILLER})
            filled.append(message)
            last_role = role if role == "user" or is_reply(message) else last_role
        return filled


def is_reply(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _runs_joined(messages: list[Json], belongs: Callable[[Json], bool]) -> list[Json]:
    runs = groupby(messages, belongs)
    return [one for is_run, run in runs for one in (_joined if is_run else list)(run)]


def _joined(run: Iterable[Json]) -> list[Json]:
    messages = list(run)
    text = "\n\n".join(message["content"] for message in messages)
    return [first | {"content": text} for first in messages[:1]]


def _with_system_shown(messages: list[Json]) -> list[Json]:
    """Puts the system's text before the user's last, as such a template does while that is last."""
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if messages[0]["role"] != "system" or not users or users[-1] == len(messages) - 1:
        return messages
    last = users[-1]
    text = f"{messages[0]['content']}\n\n{messages[last]['content']}"
    return [*messages[1:last], messages[last] | {"content": text}, *messages[last + 1 :]]


def _in_blocks(message: Json) -> Json:
    if not message.get("reasoning"):
        return message
    thought = {"type": "thinking", "thinking": message["reasoning"]}
    return message | {"content": [thought, {"type": "text", "text": message["content"]}]}
