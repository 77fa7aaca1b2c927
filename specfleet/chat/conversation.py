"""The turns of a chat, which are sent whole with each new message."""

from collections.abc import Callable
from typing import Any

import structlog

from specfleet.client.session import Session
from specfleet_common.protocol.events import ErrorEvent, LastEvent, TokensEvent

Message = dict[str, str]

log = structlog.get_logger()


class Conversation:
    """Asks a fleet, and remembers each message with as much of its answer as was shown."""

    def __init__(self, session: Session, system: str | None, fields: dict[str, Any]) -> None:
        self._session = session
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._fields = fields
        self._turns: list[tuple[Message, Message]] = []

    def clear(self) -> None:
        self._turns.clear()

    async def ask(self, text: str, show: Callable[[TokensEvent], None]) -> LastEvent:
        """Streams an answer to `show`. Cancelling this stops it; an error leaves no turn.

        If the context is full, the older half of the turns is left out, and so on until it fits.
        """
        question = {"role": "user", "content": text}
        answer = {"role": "assistant", "content": "", "reasoning": ""}
        kept = self._turns
        last: LastEvent | None = None
        try:
            while True:
                last = await self._stream(kept, question, answer, show)
                if not (kept and isinstance(last, ErrorEvent) and last.limit == "context"):
                    return last
                kept = kept[(len(kept) + 1) // 2 :]
                last = None
        finally:
            if answer["content"] and not isinstance(last, ErrorEvent):
                if num_dropped := len(self._turns) - len(kept):
                    log.warning("the context is full; forgot the oldest turns", turns=num_dropped)
                self._turns = [*kept, (question, {key: one for key, one in answer.items() if one})]

    async def _stream(
        self,
        turns: list[tuple[Message, Message]],
        question: Message,
        answer: Message,
        show: Callable[[TokensEvent], None],
    ) -> LastEvent:
        messages = [*self._opening, *(message for turn in turns for message in turn), question]
        with await self._session.send(self._fields | {"messages": messages}) as remote:
            while not isinstance(event := await anext(remote), LastEvent):
                if isinstance(event, TokensEvent):
                    answer["content"] += event.text
                    answer["reasoning"] += event.reasoning
                    show(event)
        return event
