"""Plays a model's reply through admission, the grammar and the events, with no model."""

import json
from functools import cache
from itertools import chain

from specfleet_common.model.card import ModelCard, ModelIdentity
from specfleet_common.protocol.events import encode_event
from specfleet_common.settings import Settings
from specfleet_orchestrator.events import done_event, tokens_event
from specfleet_orchestrator.prompt.admission import Admission
from tests.support.admission import prepare
from tests.support.models import EOS
from tests.support.tools import tokenizer_for, tool

TOOLS = [tool("say", text={"type": "string"}), tool("add", a={"type": "integer"}), tool("now")]
ASK = [{"role": "user", "content": "?"}]


@cache
def admission(form, template=None):
    tokenizer = tokenizer_for(form)
    tokenizer.chat_template = template or tokenizer.chat_template
    identity = ModelIdentity("tiny", "", "")
    card = ModelCard(identity, None, tokenizer, len(tokenizer), 4096, (EOS,), {})
    return Admission(card, Settings())


def admit(form, template=None, entry_id="1-0", **fields):
    admitting = admission(form, template)
    prepared = prepare(admitting, {"messages": ASK, "tools": TOOLS} | fields)
    return admitting.admit(prepared, entry_id, 4096)


def encode(form, text):
    return admission(form).card.tokenizer.encode(text)


def prompt(form, template=None, **fields):
    return admission(form).card.tokenizer.decode(admit(form, template, **fields).tokens)


def accepts(state, tokens):
    return bool(state.grammar.after_all(tokens).mask >> EOS & 1)


def play(form, state, tokens, size=1):
    """The text, reasoning, calls and finish reason, once the pieces are known to add up to them."""
    detokenizer, pieces = admission(form).detokenizer, []
    for start in range(0, len(tokens), size):
        state.commit(tokens[start : start + size], "model")
        pieces.append(encode_event(tokens_event(state.take(), detokenizer, "")))
    done, calls = encode_event(done_event(state, pieces)), []
    for part in chain(*(json.loads(piece.get("tool_calls", "[]")) for piece in pieces)):
        if (index := part.pop("index")) == len(calls):
            calls.append(part)
        else:
            assert (list(part), list(part["function"])) == (["function"], ["arguments"])
            calls[index]["function"]["arguments"] += part["function"]["arguments"]
    assert calls == json.loads(done.get("tool_calls", "[]"))
    assert len({call["id"] for call in calls}) == len(calls)
    for field in ("text", "reasoning"):
        assert "".join(piece.get(field, "") for piece in pieces) == done.get(field, "")
    made = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    return done["text"], done.get("reasoning"), made, done["finish_reason"]


def answer(form, text, **fields):
    state, tokens = admit(form, **fields), encode(form, text)
    assert accepts(state, tokens)
    return play(form, state, [*tokens, EOS])
