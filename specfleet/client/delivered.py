"""Keeps a reader from getting any part of a result twice, when that has to be read again."""

from collections import Counter
from dataclasses import replace
from typing import Any

from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import DoneEvent, Event, Json, StartEvent, TokensEvent


class Delivered:
    """How much of a result its reader has had.

    It counts tokens and characters, not events: a result written again may split otherwise.
    """

    def __init__(self) -> None:
        self.start: StartEvent | None = None
        self._token_ids: list[int] = []
        self._given: Counter[object] = Counter()  # how much of each field the reader has
        self._read: Counter[object] = Counter()  # and how much of it this reading has passed

    def rewind(self) -> None:
        self._read.clear()

    def news(self, event: Event) -> Event | None:
        """Gives what is new in `event`, if anything is."""
        if isinstance(event, StartEvent):
            if self.start:
                return None
            self.start = event
        elif isinstance(event, TokensEvent):
            return self._new_piece(event)
        elif isinstance(event, DoneEvent):
            self._check(self._token_ids, event.token_ids[: len(self._token_ids)])
        return event

    def _new_piece(self, event: TokensEvent) -> TokensEvent | None:
        at = self._read["token_ids"]
        ids = event.token_ids
        known = self._token_ids[at : at + len(ids)]
        self._check(known, ids[: len(known)])
        self._token_ids += ids[len(known) :]
        names = ("token_ids", "logprobs", "prompt_logprobs", "origins", "text", "reasoning")
        piece = {name: self._rest(name, part) for name in names if (part := getattr(event, name))}
        piece["tool_calls"] = list(filter(None, map(self._new_call, event.tool_calls)))
        return replace(event, **piece) if any(piece.values()) else None

    def _new_call(self, call: Json) -> Json | None:
        """Gives what is new in a call. Only its first piece has its id and name."""
        index = call["index"]
        function = call.get("function", {})
        is_new = index not in self._given
        arguments = self._rest(index, function.get("arguments", ""))
        if is_new:
            return call
        return {"index": index, "function": {"arguments": arguments}} if arguments else None

    def _rest(self, name: object, part: Any) -> Any:
        num_known = self._given[name] - self._read[name]
        self._read[name] += len(part)
        self._given[name] = max(self._given[name], self._read[name])
        return part[num_known:]

    @staticmethod
    def _check(delivered: list[int], written: list[int]) -> None:
        if delivered != written:
            raise RequestError(
                "unavailable",
                "Redis lost part of this result, and it came out otherwise the second time; "
                "send the request again under a new id",
            )
