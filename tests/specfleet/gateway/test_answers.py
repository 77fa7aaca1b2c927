import json

import pytest

from specfleet.gateway.endpoints import read_call
from specfleet_common.protocol import events
from specfleet_common.protocol.events import DoneEvent, StartEvent, TokensEvent

START = StartEvent(seed=1, prompt_tokens=1, model="m", fingerprint="f")
ENDING = {"finish_reason": "stop", "stats": {}}
ENDING |= {"usage": {"prompt_tokens": 1, "completion_tokens": 1}}


def row(token):
    scored = {"token": token, "token_id": 1, "logprob": -0.5, "bytes": list(token.encode())}
    return scored | {"top_logprobs": [scored | {"token": "]"}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "?"}], "logprobs": True},
        ),
        ("/v1/completions", {"prompt": "?", "logprobs": 1}),
    ],
)
def test_a_whole_answer_is_made_of_its_pieces_and_never_decodes_them_again(path, body):
    choices = [[["é", '"'], [], ["[]"]], [], [["b"]]]
    by_pieces, at_once = (read_call(path, body | {"n": 3}).answer("x", {}) for _ in "ab")
    dones = []
    for index, pieces in enumerate(choices):
        for answer in (by_pieces, at_once):
            answer.note(index, START)
        for piece in pieces:
            by_pieces.note(index, TokensEvent(text="", token_ids=[], logprobs=[*map(row, piece)]))
        rows = [row(token) for piece in pieces for token in piece]
        at_once.note(index, TokensEvent(text="", token_ids=[], logprobs=rows))
        dones.append(DoneEvent(text="a", token_ids=[1], logprobs=rows, **ENDING))
    read = [events.decode_event(events.encode_event(done)) for done in dones]
    read[0] = events.decode_event(events.encode_event(dones[0]) | {"logprobs": "not even JSON"})
    read = [events.with_metadata(done, {"a": 1}) for done in read]

    answer = json.loads(by_pieces.encode_whole(read))
    assert answer["choices"] == json.loads(at_once.encode_whole(dones))["choices"]
    lengths = [len(next(iter(choice["logprobs"].values()))) for choice in answer["choices"]]
    assert lengths == [3, 0, 1]
    assert read[2].logprobs == events.as_json(read[2])["logprobs"] == [row("b")]
