"""The gateway against a fleet that the test plays by hand, to control when each event comes."""

import asyncio
import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from specfleet.gateway import relay
from specfleet.gateway.server import listen
from specfleet_common.errors import FatalError
from specfleet_common.redis.streams import MAX_CONNECTIONS
from tests.support.fleet import PATIENCE_S, wait_until
from tests.support.gateway import gateway
from tests.support.played import DONE, PIECE, START, Played, error

ASK = {"model": "m", "messages": [{"role": "user", "content": "?"}]}


@pytest.fixture
def fleet(any_redis):
    fleet = Played(any_redis, f"test-{uuid.uuid4().hex[:8]}")
    fleet.announce(ready=True)
    with fleet.redis, ThreadPoolExecutor(1) as thread, gateway(any_redis, fleet.namespace) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
        fleet.url = url
        fleet.ask = lambda **fields: thread.submit(client.chat.completions.create, **ASK, **fields)
        yield fleet


def request_bytes(**fields):
    body = json.dumps(ASK | fields).encode()
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: h\r\nconnection: close\r\ncontent-length:"
    return f"{head} {len(body)}\r\n\r\n".encode() + body


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"message": "seed: over the context of 9", "field": ""}, 413, None),
        ({"message": "a: in any words", "field": "a", "limit": "context"}, 400, "a"),
    ],
)
def test_an_errors_fields_choose_its_status_and_its_wording_does_not(fleet, fields, status, param):
    answer = fleet.ask()
    fleet.write(*fleet.received(1), error("too_large") | fields)
    assert (answer.exception().status_code, answer.exception().param) == (status, param)


def test_an_error_of_format_1_keeps_its_status_and_the_callers_name_for_its_field(fleet):
    message = "max_tokens: 99 and the prompt's 9 tokens do not fit the context of 50"
    answer = fleet.ask(max_completion_tokens=99)
    fleet.write(*fleet.received(1), error("too_large") | {"message": message})
    failure = answer.exception()
    assert (failure.status_code, failure.code) == (400, "context_length_exceeded")
    assert failure.param == failure.body["message"].partition(":")[0] == "max_completion_tokens"


def test_reasoning_and_cached_tokens_are_reported(fleet):
    answer = fleet.ask()
    fleet.write(*fleet.received(1), START, {"type": "of a later release"}, PIECE, DONE)
    message = answer.result().choices[0].message
    assert (message.content, message.reasoning, message.reasoning_content) == ("a", "hm", "hm")
    assert answer.result().usage.prompt_tokens_details.cached_tokens == 8
    assert not fleet.cancelled()


@pytest.mark.parametrize(
    ("code", "kind", "status"),
    [
        ("overloaded", openai.RateLimitError, 429),
        ("unavailable", openai.InternalServerError, 503),
        ("timeout", openai.APIStatusError, 408),
        ("internal", openai.InternalServerError, 500),
    ],
)
def test_no_200_goes_out_until_every_choice_has_started(fleet, code, kind, status):
    answer = fleet.ask(stream=True, n=2)
    first, second = fleet.received(2)
    fleet.write(first, START, PIECE)
    fleet.write(second, error(code))
    assert isinstance(failure := answer.exception(), kind)
    assert (failure.status_code, failure.code) == (status, code)
    assert ("retry-after" in failure.response.headers) == (status != 500)
    assert wait_until(fleet.cancelled) == {first}


def test_choices_open_in_order_whichever_starts_first(fleet, monkeypatch):
    seen, next_event = [], relay.Relay.next_event

    async def watched(self):
        seen.append(await next_event(self))
        return seen[-1]

    monkeypatch.setattr(relay.Relay, "next_event", watched)
    answer = fleet.ask(stream=True, n=2)
    first, second = fleet.received(2)
    fleet.write(second, START, PIECE, DONE)
    wait_until(lambda: seen)
    fleet.write(first, START, PIECE, DONE)
    choices = [chunk.choices[0] for chunk in answer.result()]
    assert [own.index for own in choices if own.delta.role] == [0, 1]
    assert [own.delta.content for own in choices if own.index == 1] == ["", "a", None]


def test_choices_cannot_multiply_a_large_body(fleet):
    failure = fleet.ask(n=100, extra_body={"regex": "a" * 10**6})
    assert (failure.exception().status_code, fleet.redis.exists(f"{fleet.namespace}:requests")) == (
        413,
        0,
    )
    assert "choices would queue" in failure.exception().message


def test_a_later_failure_ends_the_stream_with_an_error(fleet):
    answer = fleet.ask(stream=True)
    fleet.write(*fleet.received(1), START, PIECE, error("internal"))
    chunks = iter(answer.result())
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", "a"]
    with pytest.raises(openai.APIError, match="why"):
        next(chunks)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("has_started", [False, True])
def test_a_closed_connection_cancels_every_choice(fleet, stream, has_started):
    with socket.create_connection(("127.0.0.1", httpx.URL(fleet.url).port)) as connection:
        connection.sendall(request_bytes(stream=stream, n=2))
        ids = fleet.received(2)
        for request_id in ids if has_started else ():
            fleet.write(request_id, START, PIECE)
        if stream and has_started:
            assert connection.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: fleet.cancelled() == set(ids))


def test_without_a_fleet_calls_get_503_and_are_not_queued(fleet):
    fleet.announce(ready=False)
    assert "no target" in fleet.ask().exception().message
    fleet.redis.delete(f"{fleet.namespace}:fleet")
    assert fleet.ask().exception().status_code == 503
    assert httpx.get(f"{fleet.url}/health").status_code == 503
    assert not fleet.received(0)


def test_a_call_gives_up_on_a_fleet_that_stays_away(fleet, monkeypatch):
    monkeypatch.setattr(relay, "PATIENCE_S", 0.1)
    answer = fleet.ask()
    ids = fleet.received(1)
    fleet.announce(ready=False)
    assert answer.exception().status_code == 503
    assert wait_until(fleet.cancelled) == set(ids)


def test_a_gateway_that_stops_cancels_what_is_open(any_redis, fleet):
    with gateway(any_redis, fleet.namespace) as url:
        connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port))
        connection.sendall(request_bytes())
        ids = fleet.received(1)
    with connection:
        assert connection.recv(12) == b"HTTP/1.1 503"
    assert fleet.cancelled() == set(ids)


@pytest.mark.slow
async def test_hundreds_of_streams_are_open_at_once(fleet):
    port, number = httpx.URL(fleet.url).port, 10 * MAX_CONNECTIONS
    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(number)]
    for _, writer in streams:
        writer.write(request_bytes(stream=True))
    ids = await asyncio.to_thread(fleet.received, number)
    for events, ending in (([START, PIECE], b'"content":"a"'), ([DONE], b"data: [DONE]")):
        for request_id in ids:
            fleet.write(request_id, *events)
        async with asyncio.timeout(PATIENCE_S):
            for reader, _ in streams:
                await reader.readuntil(ending)
    for _, writer in streams:
        writer.close()


def test_a_port_in_use_is_named():
    with listen("127.0.0.1", 0) as taken, pytest.raises(FatalError, match="already in use"):
        listen(*taken.getsockname())
