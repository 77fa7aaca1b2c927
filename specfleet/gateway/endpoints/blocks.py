"""Follows an answer as a row of blocks, as the Responses and Messages APIs both show it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from specfleet_common.protocol.events import DoneEvent, Generated, Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """The reasoning, the text, or one tool call. A call's text is its arguments."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_open: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """Opens, grows and closes one block at a time. A dialect says which events each step makes."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grew(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    def add(self, part: Generated) -> Iterator[Json]:
        texts: dict[Kind, str] = {"reasoning": part.reasoning, "text": part.text}
        for kind, piece in texts.items():
            if piece and not (self.blocks and self.blocks[-1].kind == kind):
                yield from self._open(Block(kind, len(self.blocks)))
            yield from self._grow(piece)
        for call in part.tool_calls:
            function = call["function"]
            if "id" in call:
                yield from self._open(Block("call", len(self.blocks), call["id"], function["name"]))
            yield from self._grow(function["arguments"])

    def finish(self, done: DoneEvent) -> Iterator[Json]:
        """Closes the last block. If the model said nothing, clients still expect a text."""
        if done.finish_reason == "stop" and not (done.text or done.tool_calls):
            yield from self._open(Block("text", len(self.blocks)))
        yield from self._close()

    def _open(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(block)
        yield from self.opened(block)

    def _grow(self, piece: str) -> Iterator[Json]:
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from self.grew(self.blocks[-1], piece)

    def _close(self) -> Iterator[Json]:
        if self.blocks and self.blocks[-1].is_open:
            self.blocks[-1].is_open = False
            yield from self.closed(self.blocks[-1])
