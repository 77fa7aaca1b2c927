"""The launches and transfers of a round, which neither requests nor settings may add to."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import Sampling
from specfleet_workers.cost_model import CostModel
from specfleet_workers.draft import Drafter
from specfleet_workers.head_drafter import HeadDrafter
from specfleet_workers.target import Target
from tests.support.on_device import HEADS, LIMITS, harness_on, target_and_head, with_sampling
from tests.support.scheduling import draft, verify
from tests.support.traffic import Traffic, count_cuda_waits

pytestmark = pytest.mark.slow

TREE = TokenTree([7, 8, 9], [ROOT, ROOT, 1], [0.0] * 3, [False] * 3)
SAMPLINGS = [
    Sampling(300),
    Sampling(300, 1, 0.8, top_p=0.9),
    Sampling(300, 2, 0.7, top_k=20, top_p=0.8, min_p=0.05, repetition_penalty=1.05),
    Sampling(300, 3, 1.0, presence_penalty=1, logit_bias=((4, 2.0),)),
    Sampling(300, min_tokens=9, end_tokens=(2,)),
]
# Bytes of 1 make results in which every row is reached, and every token is 0.
ONES = 1


@pytest.fixture
def traffic(interpreter):
    with (counter := Traffic()).without_kernels():
        yield counter


def begin_round(harness, role, num_requests, depth, has_head=False):
    limits = replace(LIMITS, max_depth=depth)
    for number, sampling in enumerate(SAMPLINGS[:num_requests]):
        name, tokens = str(number), [5, number]
        if role is Drafter:
            harness.receive(with_sampling(draft(name, tokens), sampling, limits=limits))
        else:
            job = verify(name, tokens, tree=TREE)
            harness.receive(with_sampling(job, sampling, head_limits=limits if has_head else None))
    harness.engine.cache.move([1], [0])  # as after a verdict


def replies_of(harness):
    replies = harness.scheduler.take_replies()
    assert not [reply.reason for reply in replies if hasattr(reply, "reason")]
    return replies


@pytest.mark.parametrize("num_requests", [1, 5])
@pytest.mark.parametrize(("role", "depth"), [(Target, 1), (Drafter, 1), (Drafter, 2), (Drafter, 7)])
def test_a_pass_has_fixed_counts_and_a_level_adds_one_graph(
    traffic, tiny, role, depth, num_requests
):
    harness = harness_on("meta", tiny, role, capture=traffic.capture, graph_rows=32)
    begin_round(harness, role, num_requests, depth)
    levels = depth - 1
    assert traffic.of_step(harness, ONES) == {
        "waits": 1,
        "uploads": 3 + levels,  # the moves, the layout and the settings
        "graphs": 2 + levels,  # the model and sampling
        "launches": 11 + levels,
    }
    assert len(replies_of(harness)) == num_requests


@pytest.mark.parametrize("kind", HEADS)
def test_a_heads_tree_adds_one_wait_to_the_verdicts(traffic, kind, tiny, tmp_path):
    folder, head = target_and_head(kind, tiny, tmp_path)
    with patch.object(HeadDrafter, "_probe", return_value=CostModel({1: 1.0, 2: 1.0})):
        target = harness_on(
            "meta", folder, Target, capture=traffic.capture, head=head, graph_rows=16
        )
    begin_round(target, Target, 3, depth=4, has_head=True)
    with patch.object(target.engine.head, "step", wraps=target.engine.head.step) as step:
        assert traffic.of_step(target, ONES)["waits"] == 2
    assert step.call_count == 4
    assert all(verdict.next_tree for verdict in replies_of(target))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["drafter", "target", *HEADS])
def test_cuda_itself_counts_as_many_waits(kind, tiny, tmp_path):
    folder, head = target_and_head(kind, tiny, tmp_path) if kind in HEADS else (tiny, None)
    role = Drafter if kind == "drafter" else Target
    harness = harness_on("cuda", folder, role, head=head, graph_rows=32)
    assert harness.engine.tuning.draft_loop == (kind != "target")
    begin_round(harness, role, 5, depth=4, has_head=bool(head))
    assert count_cuda_waits(harness.scheduler.step) == 1 + bool(head)
    assert len(replies_of(harness)) == 5
