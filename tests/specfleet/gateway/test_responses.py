"""The Responses API: what its bodies become, its responses and events, and what is stored."""

import json
import random
from contextlib import closing
from http.client import HTTPConnection

import httpx
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from chaos.proxy import Proxy
from specfleet.gateway.stored import routes
from tests.support.fleet import wait_until
from tests.support.gateway import gateway, named_events, strictly
from tests.support.played import START, error, events_of

PATH = "/v1/responses"
ASK = {"model": "m", "input": "?"}
LOOK = {"type": "function", "name": "look", "parameters": {"type": "object"}}
GROUP = {"type": "namespace", "name": "goals", "description": "d", "tools": [LOOK]}
RICH = [{"reasoning": "Let me "}, {"reasoning": "see.", "text": "One\u2028"}, {"text": "moment"}]
RICH += [{"call": ("look", '{"at": ')}, {"call": (None, '"é"}')}, {"call": ("goals.look", "{}")}]
STORY = "Once upon a time,\n\n    " + "很久很久以前" * 5 + " the end"
ANNS = {"gateway.api_keys": "ann=a"}
BOB = {"x-api-key": "b"}


@pytest.fixture(autouse=True)
def _no_wait_for_admission(monkeypatch):
    monkeypatch.setattr(routes, "_ADMISSION_S", 0.01)


def events_in(answer):
    events = list(named_events(answer.text.splitlines()))
    for event in events:
        strictly(ResponseStreamEvent, event)
    return events


def said(request):
    return [{key: value for key, value in one.items() if value} for one in request["messages"]]


def in_background(played, **fields):
    created = played.http.post(PATH, json=ASK | {"background": True} | fields).json()
    return f"{PATH}/{created['id']}", played.request()["id"]


def test_items_become_a_chat(played):
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": t} for t in "ab"]},
        {"type": "message", "role": "user", "content": "c", "id": "theirs", "mine": 1},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "d", "annotations": []}]},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call", "call_id": "2", "name": "look", "namespace": "goals"}
        | {"arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "e"},
    ]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [LOOK]}
    body = {
        "input": items,
        "instructions": "Be brief",
        "tools": [LOOK, GROUP],
        "tool_choice": choice,
    }
    body |= {"include": ["reasoning.encrypted_content"], "client_metadata": {}, "store": False}
    request, answer = played.play(PATH, body | {"reasoning": {"effort": "none"}}, events_of())
    strictly(Response, answer.json())
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for id, name in (("1", "look"), ("2", "goals.look"))
    ]
    assert said(request) == [
        {"role": "system", "content": "Be brief"},
        {"role": "system", "content": "a\nb"},
        {"role": "user", "content": "c"},
        {"role": "assistant", "content": "d", "reasoning": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "e"},
    ]
    assert [tool["function"]["name"] for tool in request["tools"]] == ["look", "goals.look"]
    assert request["tool_choice"]["allowed_tools"]["mode"] == "required"
    assert request["chat_template_kwargs"]["enable_thinking"] is False
    assert played.http.get(f"{PATH}/{answer.json()['id']}").status_code == 404


def test_every_event_comes_in_order_and_the_last_holds_what_is_stored(played):
    body = ASK | {"tools": [LOOK, GROUP], "metadata": {"a": "b"}}
    result = events_of(*RICH, finish_reason="tool_calls")
    events = events_in(played.play(PATH, body | {"stream": True}, result)[1])

    def item(*kinds):
        return ["output_item.added", *kinds, "output_item.done"]

    def content(name):
        return item(
            "content_part.added", *[f"{name}.delta"] * 2, f"{name}.done", "content_part.done"
        )

    call = "function_call_arguments"
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", *content("reasoning_text"), *content("output_text")),
        *item(f"{call}.delta", f"{call}.delta", f"{call}.done"),
        *item(f"{call}.delta", f"{call}.done"),
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    last = events[-1]["response"]
    assert [one["item"] for one in events if one["type"].endswith("item.done")] == last["output"]
    path = f"{PATH}/{last['id']}"
    assert played.http.get(path).json() == last
    assert events_in(played.http.get(path, params={"stream": True})) == events

    whole = strictly(Response, played.play(PATH, body, result)[1].json())
    assert (whole.output_text, whole.output[0].content[0].text) == (
        "One\u2028moment",
        "Let me see.",
    )
    calls = [(one.namespace, one.name, one.arguments) for one in whole.output[2:]]
    assert calls == [(None, "look", '{"at": "é"}'), ("goals", "look", "{}")]
    assert (whole.usage.input_tokens_details.cached_tokens, whole.metadata) == (8, {"a": "b"})


@pytest.mark.parametrize(
    ("last", "kind", "status"),
    [
        (events_of({"text": "a"}, finish_reason="length")[-1], "incomplete", "incomplete"),
        (events_of({"text": "a"}, finish_reason="cancelled")[-1], "incomplete", "cancelled"),
        (error("internal"), "failed", "failed"),
    ],
)
@pytest.mark.parametrize("background", [False, True])
def test_an_answer_that_is_cut_short_says_so(played, last, kind, status, background):
    result = [*events_of({"text": "a"})[:-1], last]
    body = ASK | {"stream": True, "background": background}
    *_, event = events_in(played.play(PATH, body, result)[1])
    assert (event["type"], event["response"]["status"]) == (f"response.{kind}", status)
    assert event["response"]["output"][0]["status"] == "incomplete"
    assert played.http.get(f"{PATH}/{event['response']['id']}").json() == event["response"]


def test_log_probabilities_come_when_they_are_included(played):
    row = {"token": "a", "token_id": 1, "logprob": -0.5, "bytes": [97]}
    piece = {"text": "a", "logprobs": json.dumps([row | {"top_logprobs": [row]}])}
    body = ASK | {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    request, answer = played.play(PATH, body, events_of(piece, piece))
    assert (request["logprobs"], request["top_logprobs"]) == (True, 1)
    (part,) = strictly(Response, answer.json()).output[0].content
    assert [one.top_logprobs[0].bytes for one in part.logprobs] == [[97], [97]]
    events = events_in(played.play(PATH, body | {"stream": True}, events_of(piece, piece))[1])
    assert [len(event["logprobs"]) for event in events if "logprobs" in event] == [1, 1, 2]


def test_a_response_goes_on_from_the_previous_ones_but_for_their_instructions(played):
    result = events_of(*RICH[:5], finish_reason="tool_calls")
    first = played.play(PATH, ASK | {"instructions": "old"}, result)[1].json()
    output = [{"type": "function_call_output", "call_id": "call_0", "output": "seen"}]
    body = {"previous_response_id": first["id"], "input": output}
    by_id, second = played.play(PATH, body, events_of({"text": "So."}))
    history = [{"role": "user", "content": "?"}]
    by_items, _ = played.play(PATH, {"input": [*history, *first["output"], *output]}, events_of())
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    by_reference, _ = played.play(PATH, {"input": [*history, *references, *output]}, events_of())
    assert said(by_id) == said(by_items) == said(by_reference)
    for mixed in (
        [references[0], *first["output"][1:]],
        [first["output"][0], references[1], first["output"][2]],
    ):
        assert said(
            played.play(PATH, {"input": [*history, *mixed, *output]}, events_of())[0]
        ) == said(by_id)
    assert [one["role"] for one in said(by_id)] == ["user", "assistant", "tool"]

    assert played.http.delete(f"{PATH}/{first['id']}").json()["deleted"]
    body = {"previous_response_id": second.json()["id"], "instructions": "new"}
    third, _ = played.play(PATH, body, events_of())
    system, answer = {"role": "system", "content": "new"}, {"role": "assistant", "content": "So."}
    assert said(third) == [system, *said(by_id), answer]


def test_a_background_stream_has_the_same_events_however_redis_splits_it(played):
    streams = []
    for size in (1, 7, 100):
        path, request_id = in_background(played)
        pieces = [{"text": STORY[at : at + size]} for at in range(0, len(STORY), size)]
        played.write(request_id, *events_of(*pieces))
        events = events_in(played.http.get(path, params={"stream": True}))
        streams.append([(one["sequence_number"], one["type"], one.get("delta")) for one in events])
    assert streams[0] == streams[1] == streams[2]
    assert "".join(delta or "" for *_, delta in streams[0]) == STORY
    for after in (0, 6, len(events) - 1, 999):
        rest = played.http.get(path, params={"stream": True, "starting_after": after})
        assert events_in(rest) == events[after + 1 :]


def test_a_background_response_outlives_its_caller_and_its_gateway(played, any_redis):
    result = events_of({"text": "one two "}, {"text": "three"})
    body = ASK | {"background": True, "stream": True}
    with httpx.Client(headers={"x-api-key": "a"}, verify=False) as http:
        with gateway(any_redis, played.namespace, **ANNS) as url:
            stream = http.send(http.build_request("POST", url + PATH, json=body), stream=True)
            reader = named_events(stream.iter_lines())
            played.write(request_id := played.request()["id"], *result[:2])
            seen = [next(reader) for _ in range(7)]
        (parting,) = reader
    assert strictly(ResponseStreamEvent, parting).type == "error"
    assert parting["sequence_number"] == seen[-1]["sequence_number"]
    path = f"{PATH}/{seen[0]['response']['id']}"
    assert strictly(Response, played.http.get(path).json()).status == "in_progress"
    played.write(request_id, *result[2:])
    rest = played.http.get(path, params={"stream": True, "starting_after": 6})
    assert seen + events_in(rest) == events_in(played.http.get(path, params={"stream": True}))
    assert request_id not in played.cancelled()

    client = openai.OpenAI(base_url=f"{played.url}/v1", api_key="a")
    with client.responses.stream(response_id=seen[0]["response"]["id"], starting_after=6) as again:
        assert again.get_final_response().output_text == "one two three"


def test_only_a_background_response_is_cancelled_and_a_second_time_does_no_harm(played):
    path, request_id = in_background(played)
    assert strictly(Response, played.http.get(path).json()).status == "queued"
    later = played.http.post(PATH, json={"previous_response_id": path.rpartition("/")[2]})
    assert (later.status_code, later.json()["error"]["param"]) == (400, "previous_response_id")
    answer = played.threads.submit(played.http.post, f"{path}/cancel")
    wait_until(lambda: request_id in played.cancelled())
    played.write(request_id, *events_of(finish_reason="cancelled"))
    assert strictly(Response, answer.result().json()).status == "cancelled"
    assert played.http.post(f"{path}/cancel").json() == answer.result().json()
    plain = played.play(PATH, ASK, events_of())[1].json()
    assert played.http.post(f"{PATH}/{plain['id']}/cancel").status_code == 400


def test_a_background_call_that_the_fleet_refuses_at_once_gets_the_status(played, monkeypatch):
    monkeypatch.setattr(routes, "_ADMISSION_S", 60)
    failure = error("too_large") | {"field": "messages", "limit": "context"}
    _, answer = played.play(PATH, ASK | {"background": True}, [failure])
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "input")


@pytest.mark.parametrize("how", ["another's", "deleted", "expired", "unknown", "no id"])
def test_a_response_that_is_not_the_callers_to_see_is_a_404_everywhere(played, how):
    path, request_id = in_background(played)
    played.write(request_id, *events_of({"text": "a"}))
    assert played.http.get(path).status_code == 200
    if how == "deleted":
        played.http.delete(path)
    elif how == "expired":
        played.redis.delete(f"{played.namespace}:results:{request_id}")
        key = f"{played.namespace}:requests"
        played.redis.xdel(key, played.redis.xrevrange(key, count=1)[0][0])
        played._num_given -= 1
    name = {"unknown": f"resp_{'0' * 32}", "no id": "é*"}.get(how, f"resp_{request_id}")
    path, headers = f"{PATH}/{name}", BOB if how == "another's" else {}
    item = {"type": "item_reference", "id": name.replace("resp", "msg") + "_0"}
    answers = [
        played.http.get(path, headers=headers),
        played.http.get(path, headers=headers, params={"stream": True}),
        played.http.post(f"{path}/cancel", headers=headers),
        played.http.delete(path, headers=headers),
        played.http.post(PATH, headers=headers, json=ASK | {"previous_response_id": name}),
        played.http.post(PATH, headers=headers, json={"input": [item]}),
    ]
    assert [answer.status_code for answer in answers] == [404] * 6
    fields = [answer.json()["error"]["param"] for answer in answers]
    assert fields == [*["response_id"] * 4, "previous_response_id", "input[0].id"]
    assert request_id not in played.cancelled()


def test_a_record_that_a_failover_lost_is_written_again(played, real_redis):
    proxy = Proxy(httpx.URL(real_redis).port)
    with gateway(f"redis://127.0.0.1:{proxy.port}", played.namespace, **ANNS) as url:
        answer = played.threads.submit(played.http.post, url + PATH, json=ASK)
        played.write(request_id := played.request()["id"], START)
        wait_until(lambda: played.redis.delete(f"{played.namespace}:attachment:{request_id}"))
        links = list(proxy._links)
        proxy.cut(random.Random(), 1, 0)
        wait_until(lambda: not set(links) & set(proxy._links))
        played.write(request_id, *events_of({"text": "a"})[1:])
        assert played.http.get(f"{PATH}/{answer.result().json()['id']}").status_code == 200


def test_a_background_call_that_hangs_up_before_it_has_the_id_is_cancelled(played, monkeypatch):
    monkeypatch.setattr(routes, "_ADMISSION_S", 60)
    with closing(HTTPConnection("127.0.0.1", httpx.URL(played.url).port)) as connection:
        connection.request("POST", PATH, json.dumps(ASK | {"background": True}), {"x-api-key": "a"})
        request_id = played.request()["id"]
    assert wait_until(lambda: request_id in played.cancelled())


@pytest.mark.parametrize("more", [{}, {"namespace": "goals"}])
def test_a_function_in_a_namespace_is_chosen_by_its_own_name(played, more):
    choice = {"type": "function", "name": "look"} | more
    request, answer = played.play(
        PATH, ASK | {"tools": [GROUP], "tool_choice": choice}, events_of()
    )
    assert request["tool_choice"]["function"]["name"] == "goals.look"
    strictly(Response, answer.json())


@pytest.mark.parametrize("value", ["1e999", "NaN", "[Infinity]"])
def test_a_number_that_could_not_be_echoed_is_refused(played, value):
    answer = played.http.post(PATH, content=f'{{"input": "?", "top_p": {value}}}')
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "top_p")


IMAGE = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": IMAGE}, "input[0].content[0]", "'input_image' is not supported"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "'web_search_call' is not"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "required"),
        ({"input": 5}, "input", "list"),
        ({"tools": [LOOK, {"type": "web_search"}]}, "tools[1]", "'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search' is not"),
        ({"tool_choice": "always"}, "tool_choice", "'always'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"background": True, "store": False}, "store", "must be true"),
        ({"max_tokens": 5}, "max_tokens", "use max_output_tokens"),
        ({"conversation": "c"}, "conversation", "use previous_response_id"),
        ({"instruction": "a"}, "instruction", "did you mean 'instructions'"),
    ],
)
def test_a_refusal_names_the_field(played, fields, param, words):
    answer = played.http.post(PATH, json=ASK | fields)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, param)
    assert words in answer.json()["error"]["message"]


@pytest.mark.parametrize("name", ["stream", "starting_after"])
def test_a_wrong_query_is_named(played, name):
    answer = played.http.get(f"{PATH}/resp_1", params={name: "x"})
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, name)
