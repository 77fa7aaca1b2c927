"""Inputs that could hurt their neighbours, each made for a model with a given context.

A call is a body for the gateway. `Hostile.requests` gives the same work as entries for Redis.
"""

import json
import random
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Body = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """What the inputs need to know of the served model."""

    context: int
    vocab_size: int


@dataclass(frozen=True)
class Hostile:
    """Calls that one caller makes at once. Some would run for long, so cancel what is left."""

    calls: list[Body]
    is_bulk: bool = False  # they go through the bulk lane, which the gateway does not use

    def requests(self) -> list[Body]:
        """Gives a request for each choice, under new ids of the gateway's form."""
        requests = []
        for call in self.calls:
            call_id = uuid.uuid4().hex
            request = {name: value for name, value in call.items() if name != "n"}
            for index in range(call.get("n", 1)):
                requests.append(request | {"id": f"{call_id}.{index}" if index else call_id})
        return requests


def _chat(text: str = "Go on.", **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 8} | fields


def _endless(model: Model, **fields: Any) -> Body:
    return _chat(max_tokens=max(model.context - 192, model.context // 4), ignore_eos=True, **fields)


def _tool_turn(number: int, arguments: Body) -> list[Body]:
    function = {"name": "look_up", "arguments": json.dumps(arguments)}
    call = {"id": f"call-{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "found"},
    ]


def _with_history(history: list[Body]) -> Hostile:
    call = _chat(tools=[{"type": "function", "function": {"name": "look_up"}}])
    return Hostile([call | {"messages": call["messages"] + history}])


def _random_prompt(model: Model, length: int, **fields: Any) -> Hostile:
    """Makes a prompt that no prefix cache holds."""
    tokens = random.choices(range(model.vocab_size // 2, model.vocab_size), k=length)
    return Hostile([{"prompt_token_ids": tokens, "max_tokens": 1} | fields])


def looping_mask(_: Model) -> Hostile:
    grammar = 'start: NAME " = " DIGIT\nNAME: /[xy] */\nDIGIT: /[0-9]/'
    return Hostile([_chat("Set x to 1.", grammar=grammar, temperature=0, jump_forward="off")])


def fine_multiple(_: Model) -> Hostile:
    wrapper = {"name": "number", "schema": {"type": "integer", "multipleOf": 0.123456789}}
    return Hostile([_chat(response_format={"type": "json_schema", "json_schema": wrapper})])


def wide_intersection(_: Model) -> Hostile:
    parts = " & ".join(f"/.*abc{number}.*/" for number in range(1500))
    return Hostile([_chat(grammar=f"start: ALL\nALL: {parts}")])


def long_rule_chain(_: Model) -> Hostile:
    rules = [f'rule{number} ::= "a" rule{number + 1}' for number in range(2000)]
    return Hostile([_chat(grammar="\n".join(["root ::= rule0", *rules, 'rule2000 ::= "z"']))])


def folded_classes(_: Model) -> Hostile:
    classes = "[ -\U0010ffff]" * 5000
    return Hostile([_chat(regex=f"(?i){classes}{number}") for number in range(8)])


def long_tool_history(_: Model) -> Hostile:
    return _with_history([one for number in range(6000) for one in _tool_turn(number, {})])


def huge_arguments(_: Model) -> Hostile:
    return _with_history(_tool_turn(0, {"text": "many words " * 640_000}))


def many_messages(_: Model) -> Hostile:
    turn = [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Well."}]
    call = _chat()
    return Hostile([call | {"messages": call["messages"] + turn * 40_000}])


def long_prompt(model: Model) -> Hostile:
    return _random_prompt(model, min(2000, model.context - 1))


def full_context(model: Model) -> Hostile:
    return _random_prompt(model, model.context - 1)


def many_choices(model: Model) -> Hostile:
    return Hostile([_endless(model, n=64)])


def many_calls(model: Model) -> Hostile:
    return Hostile([_endless(model) for _ in range(100)])


def big_batch(_: Model) -> Hostile:
    lines = [_chat(f"Line {number}.", max_tokens=32, ignore_eos=True) for number in range(256)]
    return Hostile(lines, is_bulk=True)


def burst(_: Model) -> Hostile:
    return Hostile([{"prompt": f"Item {number}", "max_tokens": 2} for number in range(2000)])


def wide_bias(model: Model) -> Hostile:
    bias = {str(token): 0.5 for token in range(min(49_000, model.vocab_size))}
    return Hostile([_chat(logit_bias=bias, max_tokens=32, ignore_eos=True)])


def many_logprobs(model: Model) -> Hostile:
    return Hostile([_endless(model, logprobs=True, top_logprobs=20)])


def scored_context(model: Model) -> Hostile:
    return _random_prompt(model, model.context - 1, prompt_logprobs=20)


def first_grammar(_: Model) -> Hostile:
    """It is costly only as the first grammar that a process sees, with a large tokenizer."""
    return Hostile([_chat(choice=["yes", "no"])])


INPUTS: dict[str, Callable[[Model], Hostile]] = {
    make.__name__: make
    for make in (
        *(first_grammar, looping_mask, fine_multiple, wide_intersection, long_rule_chain),
        *(folded_classes, long_tool_history, huge_arguments, many_messages),
        *(long_prompt, full_context, many_choices, many_calls, big_batch, burst),
        *(wide_bias, many_logprobs, scored_context),
    )
}
