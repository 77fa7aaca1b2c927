"""The openai package and LangChain against a gateway and a fleet."""

from typing import Literal

import httpx
import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from tests.support.gateway import KEY
from tests.support.tools import named, tool

# Both come from within the clients.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "red green"}]}
PICK = tool("pick", colour={"enum": ["red", "blue"]})


class Place(BaseModel):
    city: Literal["Oslo", "Rome"]
    is_far: bool


class Trip(BaseModel):
    stops: list[Place] = Field(min_length=1, max_length=2)
    days: int = Field(ge=1, le=9)


def test_a_chat_equals_the_same_request_over_redis(fleet, client):
    options = {"seed": 3, "logprobs": True, "top_logprobs": 2}
    own = fleet.generate(
        messages=[{"role": "system", "content": "a\nb"}], max_tokens=8, top_k=5, **options
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    answer = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "developer", "content": parts}],
        max_completion_tokens=8,
        **{"user": "u", "store": False, "stop": None, "tools": None, "modalities": ["text"]},
        extra_body={"top_k": 5, "speculation": "off", "cache_salt": "mine", "priority": "high"},
        **options,
    )
    (choice,) = type(answer).model_validate(answer.to_dict()).choices
    assert (choice.message.content, choice.finish_reason) == (own["text"], own["finish_reason"])
    assert answer.usage.to_dict() == own["usage"] | {"prompt_tokens_details": {"cached_tokens": 0}}
    for one, expected in zip(choice.logprobs.content, own["logprobs"], strict=True):
        assert (one.bytes, len(one.top_logprobs)) == (expected["bytes"], 2)
        assert one.logprob == pytest.approx(expected["logprob"], abs=1e-4)
    assert fleet.result(answer.id.removeprefix("chatcmpl-"))["token_ids"] == own["token_ids"]


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 12, "logprobs": True},
        {"tools": [PICK, tool("rest")], "tool_choice": "required"},
    ],
)
def test_streamed_equals_whole(client, options):
    def summary(choice):
        calls = choice.message.tool_calls or ()
        return (
            choice.message.content or None,
            [(call.id, call.function.name, call.function.arguments) for call in calls],
            [one.bytes for one in choice.logprobs.content] if choice.logprobs else None,
            choice.finish_reason,
        )

    options = ASK | options | {"n": 3, "seed": 0}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(
        **options, stream_options={"include_usage": True}
    ) as stream:
        for event in stream:
            if event.type == "chunk":
                type(event.chunk).model_validate(event.chunk.to_dict())
        streamed = stream.current_completion_snapshot
    summaries = list(map(summary, whole.choices))
    assert summaries == list(map(summary, streamed.choices))
    assert summaries[0] != summaries[1] != summaries[2]
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_completions_take_several_prompts_and_stream(fleet, client):
    options = {"model": "tiny", "prompt": ["red", "blue"], "n": 2, "seed": 5, "logprobs": 1}
    whole = client.completions.create(**options)
    own = [
        fleet.generate(prompt=prompt, seed=seed, max_tokens=16)
        for prompt in options["prompt"]
        for seed in (5, 6)
    ]
    assert [choice.text for choice in whole.choices] == [result["text"] for result in own]
    assert whole.usage.prompt_tokens == sum(one["usage"]["prompt_tokens"] for one in own[::2])
    texts, offsets = [""] * 4, [[] for _ in own]
    for chunk in client.completions.create(**options, stream=True):
        (choice,) = chunk.choices
        texts[choice.index] += choice.text
        offsets[choice.index] += choice.logprobs.text_offset if choice.logprobs else []
    assert texts == [choice.text for choice in whole.choices]
    assert offsets == [choice.logprobs.text_offset for choice in whole.choices]
    echoed = client.completions.create(model="tiny", prompt="red", seed=5, echo=True)
    assert echoed.choices[0].text == "red" + texts[0]
    by_ids = client.completions.create(model="tiny", prompt=[5, 6], max_tokens=1)
    assert by_ids.usage.prompt_tokens == 2


def test_parse_gives_a_nested_model(client):
    answer = client.chat.completions.parse(**ASK, response_format=Trip)
    assert isinstance(answer.choices[0].message.parsed.stops[0], Place)


@pytest.mark.parametrize(
    ("outputs", "texts"),
    [
        ({"choice": ["up", "down"]}, ["up", "down"]),
        ({"regex": "a[bc]"}, ["ab", "ac"]),
        ({"grammar": 'root ::= "x"'}, ["x"]),
        ({"json": {"type": "boolean"}}, ["true", "false"]),
        ({"json": '{"const": 1}'}, ["1"]),
    ],
)
def test_vllms_structured_outputs_constrain(client, outputs, texts):
    answer = client.chat.completions.create(**ASK, extra_body={"structured_outputs": outputs})
    assert answer.choices[0].message.content in texts


def test_a_tool_call_takes_two_turns(fleet, client):
    options = {"model": "tiny", "tools": [openai.pydantic_function_tool(Place)]}
    first = client.chat.completions.parse(**ASK | options, tool_choice=named("Place"))
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (message.content, first.choices[0].finish_reason) == (None, "tool_calls")
    assert isinstance(call.function.parsed_arguments, Place)
    stats = fleet.result(first.id.removeprefix("chatcmpl-"))["stats"]
    assert stats["target_passes"] < first.usage.completion_tokens / 4

    def second(result):
        reply = {"role": "tool", "tool_call_id": call.id, "content": result}
        history = [*ASK["messages"], message, reply]
        return client.chat.completions.create(**options, messages=history, max_tokens=4)

    assert second("@@@@").usage.prompt_tokens == second("@").usage.prompt_tokens + 3


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
@pytest.mark.slow
def test_langchain_gives_structured_output(url, method):
    model = ChatOpenAI(base_url=f"{url}/v1", api_key=KEY, model="tiny", seed=0, max_retries=0)
    structured = model.with_structured_output(Trip, method=method)
    assert list(structured.stream("red"))[-1] == (trip := structured.invoke("red"))
    assert isinstance(trip, Trip)
    with pytest.raises(ContextOverflowError):
        structured.invoke("@" * 3000)


def test_the_model_is_listed(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 2048)
    assert client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "code", "param"),
    [
        ({"temperature": 3}, 400, "invalid_request", "temperature"),
        ({"temprature": 1}, 400, "invalid_request", "temprature"),
        ({"best_of": 2}, 400, "invalid_request", "best_of"),
        ({"id": "mine"}, 400, "invalid_request", "id"),
        ({"messages": IMAGE}, 400, "invalid_request", "messages[0].content"),
        ({"structured_outputs": {"regex": "("}}, 400, "invalid_request", "structured_outputs"),
        ({"max_completion_tokens": 9999}, 400, "context_length_exceeded", "max_completion_tokens"),
        ({"model": "other", "n": 2}, 404, "model_not_found", "model"),
        ({"stop": ["a"] * 300}, 413, "too_large", "stop"),
        ({"user": "u" * 2**23}, 413, "too_large", "body"),
    ],
)
def test_a_refusal_has_its_status_and_names_the_field(client, stream, fields, status, code, param):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**ASK, stream=stream, extra_body=fields)
    error = caught.value
    assert (error.status_code, error.code, error.param) == (status, code, param)
    assert error.type == "invalid_request_error"


def test_the_key_guards_all_but_health(url, client):
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        client.with_options(api_key="wrong").chat.completions.create(**ASK)
    with httpx.Client(base_url=url) as http:
        assert http.get("/v1/models").status_code == 401
        assert http.post("/v1/completions", content="{").status_code == 401
        assert http.get("/v1/models", headers={"authorization": b"Bearer \xff"}).status_code == 401
        assert http.get("/health").status_code == 200
        assert "/v1/embeddings" in http.post("/v1/embeddings").json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"\xff", b"[" * 10_000, b'{"prompt": "a", "temperature": NaN}'),
        *(rb'{"prompt": "\ud800"}', rb'{"prompt": "a", "\ud800": 1}', b'{"prompt": []}'),
    ],
    ids=range(9),
)
def test_an_unreadable_body_is_a_bad_request(url, body):
    headers = {"authorization": f"Bearer {KEY}"}
    response = httpx.post(f"{url}/v1/completions", content=body, headers=headers, verify=False)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")
