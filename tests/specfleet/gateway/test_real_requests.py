"""Chat and text completions as real clients write them, and as evaluation harnesses read them."""

import json

import pytest
import torch

from specfleet.gateway.endpoints.choices.columns import Columns
from tests.support import models
from tests.support.tools import named, tool

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": [{"role": "user", "content": "red"}], "max_tokens": 60, "seed": 1}
TEMPLATES_END = 5  # tokens after the last message
TOOLS = [tool("pick", colour={"enum": ["red", "blue"]}), tool("mcp/docs/lookup"), tool("rest")]


def post(http, path, **body):
    answer = http.post(path, json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


@torch.no_grad()
def logits_of(fleet, prompt):
    return models.stock_model(fleet.folder)(torch.tensor([prompt])).logits[0]


def called(answer):
    return [call["function"]["name"] for call in answer["choices"][0]["message"]["tool_calls"]]


def test_clients_own_keys_in_messages_calls_and_tools_change_nothing(http):
    def body(**mine):
        call = {"id": "1", "function": {"name": "pick", "arguments": "{}", **mine}, **mine}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "red", **mine}], **mine},
            {"role": "assistant", "tool_calls": [call], **mine},
            {"role": "tool", "tool_call_id": "1", "content": "blue", **mine},
        ]
        tools = [{"function": {"name": "pick", **mine}, **mine}]
        return ASK | {"messages": messages, "tools": tools, "max_tokens": 6}

    plain, marked = (post(http, CHAT, **one) for one in (body(), body(opts={"a": 1}, index=0)))
    assert plain["choices"] == marked["choices"]


@pytest.mark.parametrize(
    "choice",
    [
        named("mcp/docs/lookup"),
        {"type": "function", "name": "mcp/docs/lookup"},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:2]}},
        {"type": "allowed_tools", "mode": "required", "tools": [{"name": "mcp/docs/lookup"}]},
    ],
)
def test_each_spelling_of_a_choice_calls_the_tool_with_a_slash(http, choice):
    answer = post(http, CHAT, **ASK, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    assert called(answer) == ["mcp/docs/lookup"]


def test_a_change_of_tool_choice_keeps_the_prefix(http):
    body = ASK | {"tools": TOOLS, "max_tokens": 1, "cache_salt": "choices"}
    length = post(http, CHAT, **body)["usage"]["prompt_tokens"]
    for choice in (named("pick"), "none", "required"):
        usage = post(http, CHAT, **body | {"tool_choice": choice, "max_tokens": 70})["usage"]
        assert length - usage["prompt_tokens_details"]["cached_tokens"] <= 16 + TEMPLATES_END


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_schema_beside_the_type_is_enforced(http, kind):
    wanted = {"type": kind, "schema": {"const": {"yes": True}}}
    answer = post(http, CHAT, **ASK, response_format=wanted)
    assert json.loads(answer["choices"][0]["message"]["content"]) == {"yes": True}


def test_max_completion_tokens_limits_a_completion(http):
    answer = post(http, TEXT, prompt="red", max_tokens=9, max_completion_tokens=1, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("name", ["truncate_prompt_tokens", "bad_words", "audio", "n_keep"])
def test_another_servers_field_is_not_taken_for_a_misspelling(http, name):
    error = http.post(CHAT, json=ASK | {name: 5}).json()["error"]
    assert error["message"] == f"{name}: is not supported"


@pytest.mark.parametrize("name", ["logprob_token_ids", "stop_regex", "min_keep", "response_fields"])
def test_nor_is_one_that_we_have_never_heard_of(http, name):
    error = http.post(CHAT, json=ASK | {name: 5}).json()["error"]
    assert error["message"] == f"{name}: unknown field, or one that is not supported"


def test_a_whole_float_is_an_integer(http):
    answer = post(http, TEXT, prompt="red", max_tokens=2.0, n=1.0, seed=1e3, ignore_eos=True)
    assert answer["usage"]["completion_tokens"] == 2


def test_token_ids_are_returned_whole_and_streamed(fleet, http):
    body = {"prompt": "red green", "seed": 1, "return_token_ids": True, "ignore_eos": True}
    (choice,) = post(http, TEXT, **body)["choices"]
    assert choice["prompt_token_ids"] == models.tokenizer_of(fleet.folder).encode("red green")
    lines = http.post(TEXT, json=body | {"stream": True}).text.split("data: ")[1:-1]
    streamed = [token for line in lines for token in json.loads(line)["choices"][0]["token_ids"]]
    assert len(streamed) == 16
    assert streamed == choice["token_ids"]
    chat = post(http, CHAT, **ASK, return_token_ids=True)
    assert len(chat["prompt_token_ids"]) == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("stop", "num_tokens"), [("<|im_start|>", 1), ("<|im_start|><|im_start|>", 2), ("im_start", 4)]
)
def test_a_stop_string_may_name_a_special_token(http, stop, num_tokens):
    answer = post(http, TEXT, prompt="red", stop=stop, logit_bias={"1": 100}, max_tokens=4)
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == ("", num_tokens)


def test_parts_of_characters_have_names_of_their_own_and_true_offsets(http):
    body = {"prompt": "歪 red", "regex": "🦊 dog", "logprobs": 1, "echo": True}
    (choice,) = post(http, TEXT, **body)["choices"]
    columns = choice["logprobs"]
    assert columns["tokens"][:3] == [r"bytes:\xe6", r"bytes:\xad", r"bytes:\xaa"]
    assert columns["text_offset"][:4] == [0, 0, 0, 1]
    for name, offset in zip(columns["tokens"][:-1], columns["text_offset"], strict=False):
        assert choice["text"][offset:].startswith(("歪", "🦊") if "bytes:" in name else name)
    assert columns["text_offset"][-1] == len(choice["text"]) == len("歪 red🦊 dog")
    tops = post(http, TEXT, prompt="歪", logprobs=20, temperature=0)["choices"][0]["logprobs"]
    assert {len(top) for top in tops["top_logprobs"]} == {20}


def test_a_special_token_in_the_output_takes_no_room_in_its_text(http):
    answer = post(http, TEXT, prompt="red", logprobs=0, logit_bias={"1": 100}, max_tokens=3)
    assert answer["choices"][0]["logprobs"]["text_offset"] == [0, 0, 0]


def test_an_added_bos_and_space_take_no_room_and_twins_keep_their_places():
    def row(token, token_id, *tops):
        scored = {"token": token, "token_id": token_id, "bytes": list(token.encode())}
        return scored | {"logprob": -token_id, "top_logprobs": list(tops)}

    rows = [row("<s>", 1), row(" a", 2), row(" b", 3, row(" b", 4))]
    columns = Columns("a b", 1).add(rows, [row("c", 5)])
    assert columns["text_offset"] == [0, 0, 1, 3]
    assert columns["top_logprobs"][2] == {" b": -3, "token_id:4": -4}


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_prompt_as_transformers_does(fleet, http, max_tokens):
    prompts = [[5, 60, 70, 80, 90], [7]]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 1}
    choices = post(http, TEXT, **body)["choices"]
    for prompt, choice in zip(prompts, choices, strict=True):
        scores = torch.log_softmax(logits_of(fleet, prompt), -1)
        expected = [scores[at, token].item() for at, token in enumerate(prompt[1:])]
        first, *others = choice["logprobs"]["token_logprobs"]
        assert (first, len(others)) == (None, len(expected) + max_tokens)
        assert others[: len(expected)] == pytest.approx(expected, abs=1e-4)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1 : len(prompt)]]
        assert best == pytest.approx(scores.max(-1).values[:-1].tolist(), abs=1e-4)
        assert choice["text"].startswith(models.tokenizer_of(fleet.folder).decode(prompt))
    lines = http.post(TEXT, json=body | {"prompt": prompts[0], "stream": True}).text.split("data: ")
    parts = [json.loads(line)["choices"][0] for line in lines[1:-1]]
    offsets = [at for part in parts if part["logprobs"] for at in part["logprobs"]["text_offset"]]
    assert "".join(part["text"] for part in parts) == choices[0]["text"]
    assert offsets == choices[0]["logprobs"]["text_offset"]


def test_an_echo_alone_generates_nothing(http):
    answer = post(http, TEXT, prompt="red", echo=True, max_tokens=0)
    assert (answer["choices"][0]["text"], answer["usage"]["completion_tokens"]) == ("red", 0)


def test_prompt_logprobs_have_vllms_shape(fleet, http):
    prompt = [5, 60, 70]
    (choice,) = post(http, TEXT, prompt=prompt, prompt_logprobs=2, max_tokens=0)["choices"]
    first, *rows = choice["prompt_logprobs"]
    order = logits_of(fleet, prompt).argsort(descending=True).tolist()
    assert (first, choice["logprobs"]) == (None, None)
    for token, row, ranked in zip(prompt[1:], rows, order, strict=False):
        wanted = {str(one): ranked.index(one) + 1 for one in (token, *ranked[:2])}
        assert {name: entry["rank"] for name, entry in row.items()} == wanted
    chat = post(http, CHAT, **ASK | {"max_tokens": 1}, prompt_logprobs=0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
