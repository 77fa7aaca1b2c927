"""Tool calls through workers, which follow the grammar on their own."""

import json

import pytest

from tests.support import models
from tests.support.fleet import Fleet
from tests.support.tools import tokenizer_for, tool

TOOLS = [tool("f", a={"enum": ["red", "blue"]}), tool("g")]
ASK = {"messages": [{"role": "user", "content": "?"}], "tools": TOOLS}
ASK["chat_template_kwargs"] = {"enable_thinking": False}


@pytest.fixture(scope="module", params=["hermes", "list", "llama3"])
def form(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(any_redis, tmp_path_factory, form):
    tokenizer = tokenizer_for(form)
    model = models.random_model(vocab_size=len(tokenizer), max_position_embeddings=1024)
    folder = models.save(model, tmp_path_factory.mktemp("tools"), tokenizer)
    with Fleet(any_redis, folder, steady_costs=True) as fleet:
        yield fleet.start(folder)


def calls_of(result):
    return [call["function"] for call in json.loads(result["tool_calls"])]


def test_calls_equal_those_of_plain_decoding_and_jump_forward(fleet):
    options = ASK | {"tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    result = fleet.both(**options)
    assert result["stats"]["forced_tokens"] > result["usage"]["completion_tokens"] / 2
    for one in (result, fleet.generate(**options, jump_forward="respell")):
        (call,) = calls_of(one)
        assert (one["text"], one["finish_reason"]) == ("", "tool_calls")
        assert call["name"] + call["arguments"] in ('f{"a": "red"}', 'f{"a": "blue"}', "g{}")


def test_a_model_that_is_free_to_choose_is_held_once_it_opens_a_call(fleet, form):
    tokenizer = tokenizer_for(form)
    opener = tokenizer.encode("<|python_tag|>" if form == "llama3" else "<tool_call>")
    options = ASK | {"parallel_tool_calls": False, "temperature": 0}
    text = fleet.both(**options, max_tokens=8, logit_bias={str(tokenizer.encode("a")[0]): 100})
    assert (text["text"], "tool_calls" in text.events[-1]) == ("a" * 8, False)
    if len(opener) == 1:  # no bias can spell a longer one
        assert calls_of(fleet.both(**options, logit_bias={str(opener[0]): 100}))


def test_flat_fields_name_a_tool(fleet):
    choice = {"type": "function", "function": {"name": "g"}}
    fields = ASK | {"tool_choice": choice}
    entry_id = fleet.add(**{k: json.dumps(v) for k, v in fields.items()}, parallel_tool_calls=0)
    assert calls_of(fleet.result(entry_id)) == [{"name": "g", "arguments": "{}"}]
