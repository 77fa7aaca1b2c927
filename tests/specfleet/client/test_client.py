import asyncio
import multiprocessing
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

import specfleet
from specfleet import AsyncClient, Client, FleetError, ParseError
from specfleet.client.fields import Fields
from specfleet_common.protocol.request import Request
from tests.support import models
from tests.support.fleet import Fleet

GREEDY = {"temperature": 0, "max_tokens": 8}


class Size(BaseModel):
    unit: Literal["cm", "in"]


class Part(BaseModel):
    in_stock: bool
    size: Size


@pytest.fixture(scope="module")
def fleet(any_redis, tiny):
    with Fleet(any_redis, tiny) as fleet:
        fleet.address = {"redis_url": any_redis, "namespace": fleet.namespace}
        yield fleet.start()


@pytest.fixture
def client(fleet):
    with Client(**fleet.address) as client:
        yield client


def test_importing_the_clients_loads_no_model_library():
    code = (
        "import sys; from specfleet import *; "
        "print({'torch', 'transformers', 'fastapi'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_programs_own_modules_hide_none_of_ours(tmp_path):
    for name in ("common", "orchestrator", "workers"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}')")
    command = [sys.executable, "-c", "from specfleet import Client; print(Client.__name__)"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "Client\n"


def test_a_client_reads_only_its_own_two_settings(fleet, monkeypatch):
    monkeypatch.setenv("SPECFLEET_REDIS_URL", fleet.address["redis_url"])
    monkeypatch.setenv("SPECFLEET_NAMESPACE", fleet.namespace)
    monkeypatch.setenv("SPECFLEET_TARGET_MODLE_NAME", "misspelt")
    monkeypatch.setenv("SPECFLEET_DRAIN_S", "soon")
    monkeypatch.setenv("SPECFLEET_TARGET", "{")
    with Client() as client:
        assert len(client.generate(prompt="red", max_tokens=2, ignore_eos=True).token_ids) == 2


def test_a_wrong_setting_of_a_client_is_named_with_its_source(monkeypatch):
    with pytest.raises(ValueError, match=r"^wrong setting redis_url: should start with redis://"):
        Client("localhost")
    monkeypatch.setenv("SPECFLEET_NAMESPACE", "two words")
    with pytest.raises(ValueError, match=r"namespace \(from SPECFLEET_NAMESPACE\)"):
        Client()


def test_the_typed_fields_are_those_of_a_request():
    assert Fields.__annotations__.keys() == Request.model_fields.keys()


def test_generate_gives_what_transformers_would_and_a_stream_joins_to_it(client, tiny):
    result = client.generate(prompt="red", logprobs=True, metadata={"n": 1}, **GREEDY)
    assert result.token_ids == models.stock_greedy(tiny, models.tokenizer_of(tiny).encode("red"), 8)
    assert (result.model, result.metadata, len(result.logprobs)) == (tiny, {"n": 1}, 8)
    with client.stream(prompt="red", **GREEDY) as stream:
        assert "".join(piece.text for piece in stream) == stream.result().text == result.text
    assert client.resume(stream.id).result() == stream.result()


def test_a_string_is_a_users_message(client):
    messages = [{"role": "user", "content": "red"}]
    results = [client.generate(chat, **GREEDY) for chat in ("red", messages)]
    assert results[0].token_ids == results[1].token_ids


def test_parse_gives_a_nested_model_or_says_why_not(client):
    class Picky(Part):
        @field_validator("size")
        @classmethod
        def refuse(cls, _):
            raise ValueError("no size will do")

    assert client.parse(Part, "red").size.unit in ("cm", "in")
    with pytest.raises(ParseError, match="raise max_tokens") as cut:
        client.parse(Part, "red", max_tokens=3)
    assert len(cut.value.result.token_ids) == 3
    with pytest.raises(ParseError, match="size: no size will do"):
        client.parse(Picky, "red")


def test_a_refusal_is_raised_with_its_code(client):
    with pytest.raises(FleetError, match="did you mean 'max_tokens'") as raised:
        client.generate("red", max_token=1)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.code, error.retryable) == ("invalid_request", False)
    with pytest.raises(FleetError, match="too_large"):
        list(client.stream("red", max_tokens=10_000))


def test_an_absent_redis_or_fleet_is_an_error_and_not_a_wait(fleet):
    with (
        Client(fleet.address["redis_url"], namespace="empty", connect_timeout_s=0) as client,
        pytest.raises(FleetError, match="no fleet is running in the namespace 'empty'"),
    ):
        client.generate("red")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(FleetError, match="cannot reach Redis") as raised:
            Client(f"redis://:secret@127.0.0.1:{deaf.getsockname()[1]}").generate("red")
    assert raised.value.retryable
    assert "secret" not in str(raised.value)


def test_leaving_a_stream_cancels_it_unless_its_id_was_chosen(fleet, client):
    with fleet.target.frozen():
        with client.stream("red", id="named", **GREEDY), client.stream("red", **GREEDY) as left:
            pass
        dropped_id = client.stream("red", **GREEDY).id
        with client.stream("red", id="unwanted", **GREEDY) as unwanted:
            client.cancel("unwanted")
            assert unwanted.result().finish_reason == "cancelled"
        with Client(**fleet.address) as other:
            still_open = other.stream("red", **GREEDY)
        for request_id in (left.id, dropped_id, still_open.id):
            assert client.resume(request_id).result().finish_reason == "cancelled"
    assert client.resume("named").result().finish_reason == "length"


async def test_the_blocking_client_works_under_a_running_loop_and_from_threads(client):
    def ask(seed):
        return client.generate("red", seed=seed, max_tokens=4).token_ids

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(8))) == list(map(ask, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_its_parents_client(client):
    expected = client.generate("red", **GREEDY).text
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(client.generate("red", **GREEDY).text != expected)
    )
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.slow
def test_the_async_client_carries_many_requests_and_outlives_a_loop(fleet, client):
    shared = AsyncClient(**fleet.address)

    async def ask_many():
        async with shared:
            asked = (shared.generate("red", seed=seed, max_tokens=2) for seed in range(100))
            results = await asyncio.gather(*asked)
            pieces = [piece.text async for piece in shared.resume(results[0].id)]
            assert "".join(pieces) == results[0].text
            assert isinstance(await shared.parse(Part, "red"), Part)
        return [(result.seed, result.token_ids) for result in results]

    first, second = asyncio.run(ask_many()), asyncio.run(ask_many())
    assert first == second
    assert first[99] == (99, client.generate("red", seed=99, max_tokens=2).token_ids)


def test_every_public_name_is_documented():
    page = (Path(__file__).parents[3] / "docs/client.md").read_text()
    assert [name for name in specfleet.__all__ if f"`{name}" not in page] == []
