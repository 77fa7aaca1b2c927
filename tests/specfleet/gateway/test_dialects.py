"""The three dialects and the routes beside them, on a fleet that runs a model."""

import json

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from specfleet import __version__
from tests.support import models
from tests.support.fleet import wait_until
from tests.support.gateway import KEY

SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}}
SCHEMA["required"] = ["colour"]
ASKED = [{"role": "user", "content": "red green"}]


class Answer(BaseModel):
    is_red: bool


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=60) as client:
        yield client


def tokens_of(fleet, answer):
    assert answer.status_code == 200, answer.text
    result = fleet.result(answer.headers["x-request-id"])
    return result["usage"]["prompt_tokens"], result["token_ids"]


def bodies(system="a b"):
    """One conversation with a tool's call and result, in each dialect."""
    arguments = {"colour": "red"}
    called = {"name": "pick", "arguments": json.dumps(arguments)}
    described = {"name": "pick", "description": "d"}
    chat = {
        "messages": [
            {"role": "system", "content": system},
            *ASKED,
            {"role": "assistant", "content": "a", "tool_calls": [{"id": "1", "function": called}]},
            {"role": "tool", "tool_call_id": "1", "content": "blue"},
        ],
        "tools": [{"type": "function", "function": described | {"parameters": SCHEMA}}],
        "max_tokens": 24,
    }
    responses = {
        "instructions": system,
        "input": [
            *ASKED,
            {"role": "assistant", "content": "a"},
            {"type": "function_call", "call_id": "1"} | called,
            {"type": "function_call_output", "call_id": "1", "output": "blue"},
        ],
        "tools": [{"type": "function", "parameters": SCHEMA} | described],
        "max_output_tokens": 24,
    }
    use = {"type": "tool_use", "id": "1", "name": "pick", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "blue"}
    messages = {
        "system": system,
        "messages": [
            *ASKED,
            {"role": "assistant", "content": [{"type": "text", "text": "a"}, use]},
            {"role": "user", "content": [result]},
        ],
        "tools": [described | {"input_schema": SCHEMA}],
        "max_tokens": 24,
    }
    return {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}


@pytest.mark.parametrize(
    "padding", ["", pytest.param("x" * 40_000, marks=pytest.mark.slow)], ids=len
)
def test_the_three_dialects_give_the_same_tokens_and_count_them_alike(fleet, http, padding):
    asked = bodies()
    for body in asked.values():  # a large body is read in another process
        body["tools"][0]["padding"] = padding
    answers = [http.post(path, json=body | {"seed": 4}) for path, body in asked.items()]
    first, *others = (tokens_of(fleet, answer) for answer in answers)
    assert others == [first, first]
    counted = http.post("/v1/messages/count_tokens", json=asked["/v1/messages"])
    chat = {name: asked["/v1/chat/completions"][name] for name in ("messages", "tools")}
    assert counted.json() == {"input_tokens": first[0]}
    assert http.post("/tokenize", json=chat).json()["count"] == first[0]


def test_on_the_new_routes_max_tokens_is_only_a_ceiling(client, claude):
    ask = {"model": "tiny", "extra_body": {"ignore_eos": True}}
    long = [{"role": "user", "content": "@" * 2030}]
    response = client.responses.create(**ask, input=long, max_output_tokens=32_000)
    assert (response.status, response.usage.total_tokens) == ("incomplete", 2048)
    message = claude.messages.create(**ask, messages=long, max_tokens=10**30)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.output_tokens == response.usage.output_tokens
    too_long = [{"role": "user", "content": "@" * 5000}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**ask, messages=too_long, max_tokens=1)
    assert claude.messages.count_tokens(model="tiny", messages=too_long).input_tokens > 5000


def test_the_sdks_get_typed_results_and_calls(client, claude):
    parsed = client.responses.parse(model="tiny", input="red", text_format=Answer)
    assert isinstance(parsed.output_parsed, Answer)
    ask = {"model": "tiny", "messages": ASKED, "max_tokens": 200}
    assert isinstance(claude.messages.parse(**ask, output_format=Answer).parsed_output, Answer)
    tools = [{"name": "mcp/pick one", "input_schema": SCHEMA}]
    choice = {"type": "tool", "name": "mcp/pick one"}
    with claude.beta.messages.stream(**ask, tools=tools, tool_choice=choice, betas=["a"]) as stream:
        (use,) = stream.get_final_message().content
    assert (use.name, use.input["colour"] in ("red", "blue")) == ("mcp/pick one", True)


def test_a_stop_sequence_is_named_and_a_prefill_is_continued(fleet, http, claude):
    ask = {"model": "tiny", "messages": ASKED, "max_tokens": 12, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**ask).content[0].text
    stop = next(letter for letter in whole[2:] if letter not in whole[:2] + "\ufffd")
    cut = claude.messages.create(**ask, stop_sequences=["unsaid", stop])
    assert (cut.content[0].text, cut.stop_sequence) == (whole.partition(stop)[0], stop)

    prefilled = [*ASKED, {"role": "assistant", "content": "the quick"}]
    body = {"messages": prefilled, "max_tokens": 8, "temperature": 0}
    template = models.tokenizer_of(fleet.folder).apply_chat_template
    prompt = template(ASKED, tokenize=False, add_generation_prompt=True) + "the quick"
    raw = http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 8, "temperature": 0})
    vllms = {"continue_final_message": True, "add_generation_prompt": False}
    assert tokens_of(fleet, http.post("/v1/messages", json=body)) == tokens_of(fleet, raw)
    assert tokens_of(fleet, http.post("/v1/chat/completions", json=body | vllms)) == tokens_of(
        fleet, raw
    )


def test_a_stored_response_expires_with_its_result_and_a_delete_takes_both(fleet, client):
    ask = {"model": "tiny", "input": "red", "background": True, "extra_body": {"ignore_eos": True}}
    response = client.responses.create(**ask, max_output_tokens=3)
    request_id = response.id.removeprefix("resp_")
    fleet.result(request_id)
    keys = [f"{fleet.namespace}:{kind}:{request_id}" for kind in ("attachment", "results")]
    assert 0 < fleet.redis.ttl(keys[0]) == pytest.approx(fleet.redis.ttl(keys[1]), abs=2)
    assert client.responses.retrieve(response.id).usage.output_tokens == 3
    client.responses.delete(response.id)
    assert not fleet.redis.exists(*keys)


def test_a_running_response_is_cancelled_by_cancel_and_by_delete(fleet, client):
    ask = {"model": "tiny", "input": "red", "background": True, "extra_body": {"ignore_eos": True}}
    cancelled = client.responses.cancel(client.responses.create(**ask).id)
    assert cancelled.status == "cancelled"
    client.responses.delete(name := client.responses.create(**ask).id)
    assert fleet.result(name.removeprefix("resp_"))["finish_reason"] == "cancelled"
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(name)


@pytest.mark.parametrize("text", ["", " red 歪🌶<|im_end|>\r\n", "a " * 3000], ids=len)
def test_tokenize_and_detokenize_equal_the_tokenizer_and_leave_nothing(fleet, http, text):
    answer = http.post("/tokenize", json={"model": "tiny", "prompt": text})
    tokens = models.tokenizer_of(fleet.folder).encode(text)
    assert answer.json() == {"count": len(tokens), "max_model_len": 2048, "tokens": tokens}
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    wait_until(lambda: not fleet.entries(answer.headers["x-request-id"]))


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/detokenize", {"tokens": [10**9]}, 400, "tokens"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens[0]"),
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "model"),
    ],
)
def test_a_wrong_token_or_text_is_named(http, path, body, status, param):
    answer = http.post(path, json=body)
    assert (answer.status_code, answer.json()["error"]["param"]) == (status, param)


def test_the_key_guards_each_route_with_a_body_and_not_the_version_or_metrics(http):
    nobody = {"x-api-key": ""}
    paths = http.get("/openapi.json", headers=nobody).json()["paths"]
    calls = [
        (verb, path.replace("{", "").replace("}", "")) for path in paths for verb in paths[path]
    ]
    is_open = {
        path: http.request(verb, path, headers=nobody).status_code != 401 for verb, path in calls
    }
    assert {path for path in is_open if is_open[path]} == {"/health", "/version", "/metrics"}
    assert http.get("/version").json() == {"version": __version__}
    families = text_string_to_metric_families(http.get("/metrics").text)
    (counts,) = [family for family in families if family.name == "specfleet_http_requests"]
    assert {"route": "/tokenize", "status": "401"} in [sample.labels for sample in counts.samples]
