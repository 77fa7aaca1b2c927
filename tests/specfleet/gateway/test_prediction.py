"""Predictions, as OpenAI's client sends them and reads their counts."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from specfleet.gateway.fleets import Fleet
from tests.support import models

TEXT = "the quick brown fox jumps over the lazy dog"
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "red"}]}
ASK = CHAT | {"extra_body": {"regex": TEXT}, "n": 2}
PARTS = [{"type": "text", "text": text} for text in (TEXT[:12], TEXT[12:], "0123")]


@pytest.mark.slow
def test_usage_counts_the_predictions_tokens_of_every_choice(client, fleet):
    request = ASK | {"prediction": {"type": "content", "content": PARTS}}
    whole = client.chat.completions.create(**request)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = client.chat.completions.create(**request, **options)
    encode = models.tokenizer_of(fleet.folder).encode
    for answer in (whole, last):
        details = answer.usage.completion_tokens_details
        assert details.accepted_prediction_tokens == 2 * len(encode(TEXT))
        assert details.rejected_prediction_tokens == 2 * len(encode("0123"))
    assert client.chat.completions.create(**ASK).usage.completion_tokens_details is None


@pytest.mark.parametrize(
    ("prediction", "field", "cause"),
    [
        (5, "prediction", "should be a text or"),
        ({"type": "file", "content": "a"}, "prediction.type", "'content'"),
        ({"type": "content"}, "prediction.content", "required"),
        ({"type": "content", "content": 5}, "prediction.content", "a list of text parts"),
        ({"type": "content", "content": [{"type": "a"}]}, "prediction.content[0].type", "'text'"),
    ],
)
def test_a_wrong_prediction_is_refused_by_name(http, prediction, field, cause):
    answer = http.post("/v1/chat/completions", json=CHAT | {"prediction": prediction})
    error = answer.json()["error"]
    assert (answer.status_code, error["param"]) == (400, field)
    assert cause in error["message"]


@pytest.mark.parametrize("is_known", [True, False])
async def test_an_orchestrator_of_the_last_release_is_sent_none(is_known):
    async def members():
        return [SimpleNamespace(role="orchestrator", knows_prediction=k) for k in (True, is_known)]

    fleet = Fleet(Mock())
    fleet._registry = SimpleNamespace(members=members)
    await fleet.suit(requests := [{"prediction": "a", "prompt": "red"} for _ in range(2)])
    assert ["prediction" in request for request in requests] == [is_known] * 2
