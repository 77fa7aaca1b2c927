"""Events in the form that docs/protocol.md gives them."""

import pytest

from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import (
    DoneEvent,
    ErrorEvent,
    StartEvent,
    TokensEvent,
    decode_event,
    encode_event,
)
from specfleet_common.protocol.keys import EntryKey, Lane

WRITTEN = [
    (
        StartEvent(seed=0, prompt_tokens=3, trace_id="ab", model="7", fingerprint=""),
        {"seed": "0", "prompt_tokens": "3", "trace_id": "ab", "model": "7", "fingerprint": ""},
    ),
    (TokensEvent(text="", token_ids=[]), {"text": "", "token_ids": "[]"}),
    (
        TokensEvent(text="[1]", token_ids=[1, 2], reasoning="hm", logprobs=[]),
        {"text": "[1]", "token_ids": "[1,2]", "reasoning": "hm", "logprobs": "[]"},
    ),
    (
        DoneEvent(text="", token_ids=[], finish_reason="stop", usage={}, stats={}, metadata=""),
        {"text": "", "token_ids": "[]", "finish_reason": "stop", "usage": "{}", "stats": "{}"}
        | {"metadata": ""},
    ),
    (
        ErrorEvent.of(RequestError("too_large", "no room", "prompt", "context")),
        {"code": "too_large", "retryable": "false", "message": "prompt: no room"}
        | {"field": "prompt", "limit": "context"},
    ),
]


@pytest.mark.parametrize(("event", "texts"), WRITTEN)
def test_an_event_is_text_in_redis_and_is_read_back(event, texts):
    texts = {"type": event.type} | texts
    assert encode_event(event) == texts
    assert decode_event(texts | {"crc": "0", "of_a_later_release": "{"}) == event


def test_an_event_of_an_unknown_type_is_skipped():
    assert decode_event({"type": "of a later release", "usage": "{"}) is None


@pytest.mark.parametrize("field", [None, "messages[0].content", "a: b"])
def test_an_error_keeps_its_field_whatever_its_wording(field):
    error = ErrorEvent.of(RequestError("timeout", "None: seed: late", field)).as_error()
    assert (error.code, error.field, error.detail) == ("timeout", field, "None: seed: late")


def test_an_entry_key_has_the_bulk_lane_in_its_text():
    assert EntryKey.parse("batch:17-2") == EntryKey(Lane.BULK, "17-2")
    assert [str(EntryKey(lane, "17-2")) for lane in Lane] == ["17-2", "batch:17-2"]
    assert EntryKey.parse("batch:mine") is EntryKey.parse("17-2\n") is None
