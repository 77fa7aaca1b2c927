"""Turns the Responses API's items into a chat, with gaps for what stored responses hold."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeGuard, TypeVar

from specfleet.gateway.endpoints.fields import join_texts, tool_call
from specfleet.gateway.endpoints.responses.body import (
    CallItem,
    CallOutputItem,
    Item,
    ItemReference,
    MessageItem,
    ReasoningItem,
)
from specfleet_common.errors import too_large
from specfleet_common.protocol.events import DoneEvent, Json
from specfleet_common.protocol.raw_json import dump_json, join_lists

MAX_RECALLS = 256
_ITEM_ID = re.compile(r"(rs|msg|fc)_([0-9a-f]{32})_([0-9]{1,9})")
_TEXTS = {"reasoning", "content"}

# A JSON list of messages, or a turn of the assistant that its neighbour may yet join.
Piece = bytes | Json
P = TypeVar("P", bound=Piece)


@dataclass(frozen=True)
class Recall:
    """A gap in a conversation, for a stored response: all that it saw and said, or some items."""

    field: str
    name: str  # as the caller gave it
    call_id: str
    item_ids: frozenset[str] | None = None


def split_input(items: Sequence[Item]) -> Iterator[list[Json] | Recall]:
    """Gives runs of messages, and a gap for each run of references to one response."""

    def source(pair: tuple[int, Item]) -> str | None:
        if not isinstance(item := pair[1], ItemReference):
            return None
        return found[2] if (found := _ITEM_ID.fullmatch(item.id)) else item.id

    for count, (call_id, run) in enumerate(groupby(enumerate(items), source)):
        if count > 2 * MAX_RECALLS:
            raise too_large("input", f"refers to the items of over {MAX_RECALLS} responses")
        places, members = zip(*run, strict=True)
        if call_id is None:
            yield _join_turns(_messages(members))
        else:
            ids = [reference.id for reference in members]
            yield Recall(f"input[{places[0]}].id", ids[0], call_id, frozenset(ids))


def flat_name(namespace: str | None, name: str) -> str:
    """Names a function for the model, which knows no namespaces."""
    return f"{namespace}.{name}" if namespace else name


def item_id(kind: str, call_id: str, index: int) -> str:
    prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[kind]
    return f"{prefix}_{call_id}_{index}"


def said(done: DoneEvent, recall: Recall) -> Json | None:
    """Gives what is recalled of a response's output, as a message. None if it lacks an item."""
    has_text = bool(done.text) or (done.finish_reason == "stop" and not done.tool_calls)
    parts: list[tuple[str, object]] = [("reasoning", done.reasoning)] * bool(done.reasoning)
    parts += [("text", done.text)] * has_text + [("call", call) for call in done.tool_calls]
    kept = [
        (kind, part)
        for index, (kind, part) in enumerate(parts)
        if recall.item_ids is None or item_id(kind, recall.call_id, index) in recall.item_ids
    ]
    if recall.item_ids and len(kept) < len(recall.item_ids):
        return None
    texts = dict(kept)
    calls = [part for kind, part in kept if kind == "call"]
    return _turn(texts.get("reasoning"), texts.get("text"), calls)


def as_pieces(messages: list[Json]) -> list[Piece]:
    """Writes a run of messages out, but for an assistant's turn at either end."""
    first = messages[:1] if messages and _is_turn(messages[0]) else []
    rest = messages[len(first) :]
    last = rest[-1:] if rest and _is_turn(rest[-1]) else []
    return [*first, *[dump_json(rest[: len(rest) - len(last)])] * bool(rest), *last]


def join_pieces(pieces: Iterable[Piece]) -> bytes:
    """Gives a conversation as a JSON list."""
    joined = _join_turns(pieces)
    return join_lists(one if isinstance(one, bytes) else dump_json([one]) for one in joined).data


def _messages(items: Iterable[Item]) -> Iterator[Json]:
    for item in items:
        if isinstance(item, CallItem):
            name = flat_name(item.namespace, item.name)
            yield _turn(calls=[tool_call(item.call_id, name, item.arguments)])
        elif isinstance(item, ReasoningItem):
            if text := join_texts(part.text for part in item.content or item.summary):
                yield _turn(reasoning=text)
        elif isinstance(item, CallOutputItem):
            text = join_texts(part.text for part in item.output)
            yield {"role": "tool", "tool_call_id": item.call_id, "content": text}
        elif isinstance(item, MessageItem):
            text = join_texts(part.text for part in item.content)
            role = "system" if item.role == "developer" else item.role
            yield _turn(text=text) if role == "assistant" else {"role": role, "content": text}


def _turn(reasoning: object = None, text: object = None, calls: Iterable[object] = ()) -> Json:
    given = {"reasoning": reasoning, "content": text}
    given = {name: value for name, value in given.items() if value is not None}
    return {"role": "assistant", **given, "tool_calls": list(calls)}


def _is_turn(piece: object) -> TypeGuard[Json]:
    return isinstance(piece, dict) and piece["role"] == "assistant"


def _join_turns(pieces: Iterable[P]) -> list[P]:
    """Reasoning, a message and calls that follow each other are one turn of the assistant."""
    joined: list[P] = []
    for piece in pieces:
        last = joined[-1] if joined else None
        if _is_turn(last) and _is_turn(piece) and not last.keys() & piece.keys() & _TEXTS:
            last["tool_calls"] += piece["tool_calls"]
            last.update({name: piece[name] for name in _TEXTS & piece.keys()})
        else:
            joined.append(piece)
    return joined
