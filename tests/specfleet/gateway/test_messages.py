"""The Messages API: what its bodies become, and its messages, events and errors."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent

from specfleet.gateway import response
from tests.support.gateway import named_events, strictly
from tests.support.played import START, error, events_of

PATH = "/v1/messages"
ASK = {"model": "m", "max_tokens": 50, "messages": [{"role": "user", "content": "?"}]}
LOOK = {"name": "look", "input_schema": {"type": "object"}}
RICH = [{"reasoning": "Let me "}, {"reasoning": "see.", "text": "One\u2028"}, {"text": "moment"}]
RICH += [{"call": ("look", '{"at": ')}, {"call": (None, '"é"}')}, {"call": ("rest", "{}")}]


def text(value, **more):
    return {"type": "text", "text": value} | more


def request_for(played, **fields):
    return played.play(PATH, ASK | fields, events_of())[0]


def without_nulls(messages):
    return [{name: value for name, value in one.items() if value} for one in messages]


def test_a_coding_agents_body_becomes_a_chat_that_keeps_its_prefix(played):
    cached = {"cache_control": {"type": "ephemeral"}}
    use = {"type": "tool_use", "id": "t1", "name": "look", "input": {"at": 1}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("no")], "is_error": True}
    thought = {"type": "thinking", "thinking": "hm", "signature": "theirs"}
    request = request_for(
        played,
        system=[text("x-anthropic-billing-header: cch=1a;"), text("Be"), text("brief", **cached)],
        messages=[
            {"role": "user", "content": "a"},
            {"role": "user", "content": [text("b")], "id": 7},
            {"role": "assistant", "content": [thought, text("c"), use]},
            {"role": "user", "content": [text("d"), result | cached]},
            {"role": "system", "content": "e"},
        ],
        tools=[LOOK | cached | {"defer_loading": True}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "high"},
        context_management={"edits": []},
        metadata={"user_id": "u"},
        mcp_servers=[],
    )
    call = {"id": "t1", "type": "function", "function": {"name": "look", "arguments": {"at": 1}}}
    assert without_nulls(request["messages"]) == [
        {"role": "system", "content": "Be\nbrief"},
        {"role": "user", "content": "a\nb"},
        {"role": "assistant", "content": "c", "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "t1", "content": "Error: no"},
        {"role": "user", "content": "d"},
        {"role": "system", "content": "e"},
    ]
    assert (request["tool_choice"], request["parallel_tool_calls"]) == ("required", False)
    assert request["chat_template_kwargs"] == {"reasoning_effort": "high", "enable_thinking": True}
    assert "continue_final_message" not in request


@pytest.mark.parametrize(("prefill", "num_messages"), [("1, 2,", 2), ("", 1)])
def test_a_last_message_of_the_assistant_is_continued(played, prefill, num_messages):
    messages = [*ASK["messages"], {"role": "assistant", "content": prefill}]
    request = request_for(played, messages=messages)
    assert len(request["messages"]) == num_messages
    assert request.get("continue_final_message", False) == bool(prefill)


def test_the_whole_and_the_stream_are_the_same_message_in_the_sdks_types(played):
    events = events_of(*RICH, finish_reason="tool_calls")
    whole = strictly(Message, played.play(PATH, ASK, events)[1].json())
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (whole.content[0].thinking, whole.content[1].text) == ("Let me see.", "One\u2028moment")
    assert whole.content[0].signature
    assert [block.input for block in whole.content[2:]] == [{"at": "é"}, {}]
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (1, 8)
    assert whole.stop_reason == "tool_use"

    lines = played.play(PATH, ASK | {"stream": True}, events)[1].text.splitlines()
    kinds = [strictly(RawMessageStreamEvent, event).type for event in named_events(lines)]
    block = ["content_block_start", "content_block_stop"]
    others = [kind for kind in kinds if kind != "content_block_delta"]
    assert others == ["message_start", *block * 4, "message_delta", "message_stop"]

    def read():
        with anthropic.Anthropic(base_url=played.url, api_key="a").messages.stream(**ASK) as stream:
            return stream.get_final_message()

    streamed = played.threads.submit(read)
    played.write(played.request()["id"], *events)
    dump = {"exclude": {"id"}, "exclude_none": True, "warnings": False}
    assert streamed.result().model_dump(**dump) == whole.model_dump(**dump)


@pytest.mark.parametrize(
    ("max_tokens", "ending", "reason", "sequence"),
    [
        (9, {}, "end_turn", None),
        (9, {"stop_string": "END"}, "stop_sequence", "END"),
        (1, {"finish_reason": "length"}, "max_tokens", None),
        (9, {"finish_reason": "length"}, "model_context_window_exceeded", None),
        (0, {"finish_reason": "length"}, "max_tokens", None),
    ],
)
def test_each_ending_has_its_reason(played, max_tokens, ending, reason, sequence):
    body = ASK | {"max_tokens": max_tokens}
    message = strictly(
        Message, played.play(PATH, body, events_of({"text": "a"}, **ending))[1].json()
    )
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)
    assert len(message.content) == message.usage.output_tokens == min(1, max_tokens)


@pytest.mark.parametrize(("arguments", "given"), [('{"a": 1, "b": "x', {"a": 1}), ("", {})])
def test_a_call_that_was_cut_short_still_has_an_object(played, arguments, given):
    events = events_of({"call": ("look", arguments)}, finish_reason="length")
    assert strictly(Message, played.play(PATH, ASK, events)[1].json()).content[0].input == given


@pytest.mark.parametrize(
    ("failure", "status", "kind"),
    [
        (error("overloaded"), 529, "overloaded_error"),
        (error("timeout"), 408, "timeout_error"),
        (error("model_not_found"), 404, "not_found_error"),
        (error("internal"), 500, "api_error"),
    ],
)
def test_a_failure_has_anthropics_shape_before_a_stream_and_in_it(played, failure, status, kind):
    _, answer = played.play(PATH, ASK | {"stream": True}, [failure])
    assert (answer.status_code, strictly(ErrorResponse, answer.json()).error.type) == (status, kind)
    _, answer = played.play(PATH, ASK | {"stream": True}, [START, failure])
    *_, last = named_events(answer.text.splitlines())
    assert strictly(ErrorResponse, last).error.type == kind


PREFILLED = {"messages": [*ASK["messages"], {"role": "assistant", "content": "{"}]}


def turn(*blocks):
    return {"messages": [{"role": "user", "content": [text("a"), *blocks]}]}


@pytest.mark.parametrize(
    ("fields", "opening"),
    [
        (turn({"type": "image", "source": {}}), "messages[0].content[1]: the type 'image' is not"),
        (turn({"type": "text"}), "messages[0].content[1].text: is required"),
        (
            turn({"type": "tool_result", "tool_use_id": "t", "content": [{"type": "image"}]}),
            "messages[0].content[1].content[0]: the type 'image'",
        ),
        (
            turn({"type": "tool_use", "id": "t", "name": "f", "input": {}}),
            "messages[0].content[1]: the type 'tool_use'",
        ),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0]: the type 'web_search_20250305'"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema: is required"),
        ({"tools": [LOOK], "tool_choice": {"type": "tool", "name": "lok"}}, "tool_choice: no tool"),
        (
            PREFILLED | {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
            "messages: a last",
        ),
        ({"max_tokens": None}, "max_tokens: is required"),
        ({"stop_sequence": ["a"]}, "stop_sequence: unknown field; did you mean 'stop_sequences'"),
        ({"mcp_servers": [{}]}, "mcp_servers: is not supported"),
        ({"temperature": "hot"}, "temperature: "),
    ],
)
def test_a_refusal_names_the_field(played, fields, opening):
    answer = played.http.post(PATH, json=ASK | fields)
    refusal = strictly(ErrorResponse, answer.json()).error
    assert (answer.status_code, refusal.type) == (400, "invalid_request_error")
    assert refusal.message.startswith(opening)


def test_the_fleets_refusals_name_the_callers_fields(played):
    field = "tools[0].function.parameters"
    failure = error("invalid_request") | {"field": field, "message": f"{field}: why"}
    _, answer = played.play(PATH, ASK | {"tools": [LOOK]}, [failure])
    assert answer.json()["error"]["message"] == "tools[0].input_schema: why"
    failure = error("too_large") | {"field": "", "limit": "context"}
    _, answer = played.play(PATH, ASK, [failure])
    assert (answer.status_code, answer.json()["error"]["message"]) == (
        400,
        "prompt is too long: why",
    )


def test_keys_and_unknown_routes_are_refused_in_this_dialect(played):
    for path in (PATH, f"{PATH}/count_tokens"):
        answer = played.http.post(path, json=ASK, headers={"x-api-key": "wrong"})
        assert strictly(ErrorResponse, answer.json()).error.type == "authentication_error"
    answer = played.http.post(f"{PATH}/batches", json={})
    assert strictly(ErrorResponse, answer.json()).error.type == "not_found_error"


def test_the_sdk_lists_the_model(played):
    listed = played.http.get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()
    assert [strictly(ModelInfo, model).id for model in listed["data"]] == ["m"]
    models = anthropic.Anthropic(base_url=played.url, api_key="a").models
    assert [model.max_input_tokens for model in models.list()] == [8192]


def test_a_silent_stream_is_pinged(played, monkeypatch):
    monkeypatch.setattr(response, "KEEP_ALIVE_S", 0.01)
    played.threads.submit(lambda: played.write(played.request()["id"], START))
    with played.http.stream("POST", PATH, content=json.dumps(ASK | {"stream": True})) as stream:
        events = named_events(stream.iter_lines())
        assert [next(events)["type"] for _ in "ab"] == ["message_start", "ping"]
