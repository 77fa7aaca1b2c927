"""A call and its result in each dialect, through workers, for each newer format of tool calls."""

import json

import anthropic
import openai
import pytest

from tests.support import models
from tests.support.fleet import Fleet
from tests.support.gateway import gateway
from tests.support.templates import MODELS
from tests.support.tools import tokenizer_for, tool

pytestmark = pytest.mark.slow

PAINT = tool("paint", colour={"enum": ["red", "blue"]}, coats={"enum": [1, 2]})["function"]
VALID = [{"colour": colour, "coats": coats} for colour in ("red", "blue") for coats in (1, 2)]
ASK = [{"role": "user", "content": "?"}]
ENDS_OF_THOUGHT = ("</think>", "[/THINK]", "<channel|>", "<|end|>")


@pytest.fixture(scope="module", params=MODELS)
def served(request, any_redis, tmp_path_factory):
    """A fleet with a drafter and a gateway. Its `options` keep a random model's thoughts short."""
    tokenizer = tokenizer_for(request.param)
    model = models.random_model(vocab_size=len(tokenizer), max_position_embeddings=2048)
    folder = models.save(model, tmp_path_factory.mktemp("formats"), tokenizer)
    added = tokenizer.get_added_vocab()
    bias = {str(added[end]): 6 for end in ENDS_OF_THOUGHT if end in added}
    with (
        Fleet(any_redis, folder, steady_costs=True, drain_s=0) as fleet,
        gateway(any_redis, fleet.namespace) as fleet.url,
    ):
        fleet.options = {"seed": 1, "logit_bias": bias}
        fleet.model = folder
        yield fleet.start(folder)


def test_speculation_and_jumps_give_the_call_of_plain_decoding(served):
    call = {"tool_choice": "required", "parallel_tool_calls": False}
    result = served.both(messages=ASK, tools=[{"function": PAINT}], **call, **served.options)
    (made,) = json.loads(result["tool_calls"])
    assert json.loads(made["function"]["arguments"]) in VALID
    assert result["finish_reason"] == "tool_calls"
    assert result["stats"]["forced_tokens"] > 10


def test_chat(served):
    ask = {"model": served.model, "tools": [{"type": "function", "function": PAINT}]}
    ask |= {"extra_body": served.options, "parallel_tool_calls": False}
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
        choice = client.chat.completions.create(
            messages=ASK, tool_choice="required", **ask
        ).choices[0]
        (call,) = choice.message.tool_calls
        assert json.loads(call.function.arguments) in VALID
        result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
        history = [*ASK, choice.message, result, *ASK]
        again = client.chat.completions.create(messages=history, tool_choice="required", **ask)
    assert (choice.finish_reason, again.choices[0].finish_reason) == ("tool_calls",) * 2


def test_responses(served):
    ask = {"model": served.model, "tools": [{"type": "function"} | PAINT]}
    ask |= {"extra_body": served.options, "tool_choice": {"type": "function", "name": "paint"}}
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
        with client.responses.stream(input="?", **ask) as stream:
            first = stream.get_final_response()
        call = first.output[-1]
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
        again = client.responses.create(input=[result], previous_response_id=first.id, **ask)
    assert json.loads(call.arguments) in VALID
    assert json.loads(again.output[-1].arguments) in VALID


def test_messages(served):
    ask = {"model": served.model, "tools": [{"name": "paint", "input_schema": PAINT["parameters"]}]}
    ask |= {"extra_body": served.options, "tool_choice": {"type": "tool", "name": "paint"}}
    with anthropic.Anthropic(base_url=served.url, api_key="unused") as client:
        with client.messages.stream(messages=ASK, max_tokens=1000, **ask) as stream:
            first = stream.get_final_message()
        call = first.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "done"}
        history = [*ASK, {"role": "assistant", "content": first.content}]
        history.append({"role": "user", "content": [result, {"type": "text", "text": "?"}]})
        again = client.messages.create(messages=history, max_tokens=1000, **ask)
    assert (first.stop_reason, again.stop_reason) == ("tool_use", "tool_use")
    assert call.input in VALID
    assert again.content[-1].input in VALID
