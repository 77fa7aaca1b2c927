import asyncio
import json

import pytest

from specfleet.gateway import parsing
from specfleet.gateway.endpoints import base
from specfleet_common.errors import RequestError
from specfleet_common.sandbox.sized import SMALL_BYTES


@pytest.mark.slow
async def test_large_bodies_wait_in_bounded_memory_and_leave_room_for_smaller_ones(monkeypatch):
    async def no_fleet():
        await asyncio.sleep(0)

    async def outcome(length):
        try:
            call = await parser.parse(
                "/v1/completions", json.dumps({"prompt": "a" * length}).encode()
            )
        except RequestError as error:
            return error.code
        return len(call.requests[0]["prompt"])

    large = 4 * SMALL_BYTES
    monkeypatch.setattr(parsing, "MAX_WAITING_BYTES", 10 * large)
    parser = parsing.BodyParser(no_fleet)
    outcomes = await asyncio.gather(*map(outcome, [large, large, large, SMALL_BYTES]))
    assert outcomes == [large, large, "overloaded", SMALL_BYTES]
    assert await outcome(large) == large


async def test_what_many_prompts_share_is_checked_once_and_each_prompt_too(monkeypatch):
    checked, check = [], base.read_request
    monkeypatch.setattr(base, "read_request", lambda one: checked.append(one) or check(one))
    body = {"prompt": [[1], [2], [-3]], "logit_bias": {"7": 1}}
    with pytest.raises(RequestError, match="-3"):
        await parsing.BodyParser(None).parse("/v1/completions", json.dumps(body).encode())
    assert ["logit_bias" in one for one in checked] == [True, False, False]


@pytest.mark.parametrize(
    ("path", "field", "length"),
    [
        ("/v1/responses", "input", 2000),
        ("/v1/messages", "messages", 2000),
        ("/detokenize", "tokens", 140_000),
    ],
)
def test_a_list_that_cannot_fit_is_refused_before_its_items_are_read(path, field, length):
    with pytest.raises(RequestError) as refusal:
        parsing._parse(path, json.dumps({field: ["wrong"] * length}).encode(), 1500)
    assert (refusal.value.field, refusal.value.limit) == (field, "context")
