from contextlib import suppress

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chaos.fuzz import fuzz, try_messages
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.grammar.state import GrammarSpec
from specfleet_common.model.reasoning import Reasoning
from specfleet_common.protocol import messages
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Draws, Logprobs, Sampling

HEADER = {"request": "1-0", "owner": "o", "round": 3, "traceparent": "00-ab-cd-01"}
TREE = TokenTree([4, 5], [-1, 0], [-0.5, -1.5], [False, True])
SAMPLING = Sampling(
    300, seed=2**64 - 1, temperature=0.7, end_tokens=(2, 9), logit_bias=((3, -1.5),)
)
GRAMMAR = GrammarSpec("start: /a+/", 300, (2,), reasoning=Reasoning(5, 6, is_open=True))
SETUP = RequestSetup(2, SAMPLING, GRAMMAR, jump=True)
DRAWS = [Draws([4], [5, 6], [0.0, -1.25], [6])]
JOB = HEADER | {"base": 2, "tokens": [7], "setup": SETUP}
ALL = [
    messages.DraftJob(**JOB, limits=TreeLimits.fixed(3, 7, 4)),
    messages.VerifyJob(**JOB, tree=TREE, draws=DRAWS),
    messages.Release(**HEADER),
    messages.Drafted(**HEADER, worker="w", tree=TREE, draws=DRAWS),
    messages.Verified(
        **HEADER, worker="w", path=[0], bonus=8, logprobs=[Logprobs(-0.5, [(8, -0.5)])]
    ),
    messages.Ahead(**HEADER, worker="w", tree=TREE),
    messages.Started(**HEADER, worker="w"),
    messages.Miss(**HEADER, worker="w"),
    messages.Failed(**HEADER, worker="w", reason="why"),
]


def edited(edit):
    body = msgpack.unpackb(messages.encode(ALL))
    edit(body)
    return msgpack.packb(body)


def test_every_message_survives_the_wire():
    assert messages.decode(messages.encode(ALL)) == ALL


def test_a_later_release_may_add_fields():
    def add_fields(body):
        job = body["messages"][1]
        job["new"] = job["setup"]["new"] = job["setup"]["sampling"]["new"] = job["tree"]["new"] = 1

    assert messages.decode(edited(add_fields)) == ALL


def test_another_version_is_named():
    with pytest.raises(messages.MessageError, match="version 2"):
        messages.decode(edited(lambda body: body.update(version=2)))


def test_a_malformed_tree_is_refused_on_arrival():
    with pytest.raises(messages.MessageError, match=r"tree.*before its parent"):
        messages.decode(edited(lambda body: body["messages"][1]["tree"].update(parents=[1, 0])))


@given(st.integers(0, len(messages.encode(ALL)) - 1))
def test_a_cut_off_message_is_an_error(length):
    with pytest.raises(messages.MessageError):
        messages.decode(messages.encode(ALL)[:length])


@given(st.binary(max_size=8), st.integers(0, len(messages.encode(ALL))), st.integers(0, 4))
def test_a_damaged_message_is_an_error_or_survives_the_wire_again(damage, start, length):
    data = messages.encode(ALL)
    with suppress(messages.MessageError):
        decoded = messages.decode(data[:start] + damage + data[start + length :])
        assert len(messages.decode(messages.encode(decoded))) == len(decoded)


def test_a_short_fuzzing_run_finds_no_crash():
    assert fuzz(try_messages, range(1000)).keys() == {"valid", "refused"}
