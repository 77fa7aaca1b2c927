"""The orchestrator's side of a head, which the test plays on top of a real target's verdicts."""

import math
from collections import defaultdict

import pytest

from specfleet_common.drafting.costs import CostCurve
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_orchestrator.routing.route import Route
from specfleet_orchestrator.routing.router import Router
from tests.support.fleet import PLAIN, Fleet

pytestmark = pytest.mark.slow

ASK = {"prompt": "red", "seed": 2, "max_tokens": 60, "ignore_eos": True}
GRAMMAR = ASK | {"regex": "([a-z]{2}: the quick brown fox, ){9}"}
HEAD = {"head": "scripted", "head_costs": CostCurve((1, 8), (0.05, 0.05))}
HEAD_S = 1e-4


def chain(tokens, logprob=-0.01, forced=False):
    size = len(tokens)
    return TokenTree(tokens, list(range(ROOT, size - 1)), [logprob] * size, [forced] * size)


class Head:
    """Its `guess` makes a tree of the tokens that really follow the bonus."""

    def __init__(self):
        self.answer = []
        self.guess = lambda truth: chain(truth[:4])
        self.limits = []  # of each job

    def run(self, fleet, request):
        self.answer = fleet.generate(**request | PLAIN)["token_ids"]
        assert self.limits == [None] * len(self.answer)
        self.limits.clear()
        result = fleet.generate(**request)
        assert result["token_ids"] == self.answer
        assert sum(result["stats"]["accepted_by"].values()) == result["stats"]["accepted_tokens"]
        return result["stats"]

    def add_to(self, verdict, job, num_output_tokens):
        self.limits.append(job.head_limits)
        if job.head_limits is None:
            return verdict
        tree = self.guess(self.answer[num_output_tokens + len(verdict.path) + 1 :])
        first = tree.tokens[0] if tree else None
        return verdict.model_copy(
            update={"next_tree": tree, "first_guess": first, "head_s": HEAD_S}
        )


@pytest.fixture
def head(monkeypatch):
    head, jobs = Head(), defaultdict(list)
    update, ask, answer = Router.update, Route.ask, Route.answer

    def with_heads(router, members, *more):
        members = [one.model_copy(update=HEAD) if one.role == "target" else one for one in members]
        return update(router, members, *more)

    def ask_without_head(route, make_job, **options):
        def make(**context):
            jobs[route].append(job := make_job(**context))
            return job.model_copy(update={"head_limits": None}) if job.type == "verify" else job

        ask(route, make, **options)

    async def answer_with_head(route, timeout_s):
        reply = await answer(route, timeout_s)
        if reply is None or reply.type != "verified":
            return reply
        return head.add_to(reply, jobs[route][-1], route._run.state.num_output_tokens)

    monkeypatch.setattr(Router, "update", with_heads)
    monkeypatch.setattr(Route, "ask", ask_without_head)
    monkeypatch.setattr(Route, "answer", answer_with_head)
    return head


@pytest.fixture
def fleet(any_redis, tiny, head):
    with Fleet(any_redis, tiny, steady_costs=True, **{"orchestrator.lookup": False}) as fleet:
        yield fleet.start()


def test_a_good_head_is_always_asked_at_the_price_of_its_steps(fleet, head):
    stats = head.run(fleet, ASK)
    assert stats["target_passes"] == 1 + math.ceil(59 / 5)
    assert stats["accepted_by"]["head"] == stats["accepted_tokens"]
    assert stats["draft_ms"] >= 1e3 * HEAD_S * stats["timed_rounds"]
    # A step is a twentieth of a pass, and a pass brings from one token to five.
    assert all(0.045 < limits.step_price < 0.25 for limits in head.limits)


@pytest.mark.parametrize("mode", ["exact", "respell"])
def test_its_tree_is_rerooted_below_forced_text(fleet, head, mode):
    head.guess = lambda truth: chain(truth[:1])  # which is often forced, and leaves nothing
    short = head.run(fleet, GRAMMAR)["accepted_by"]["head"]
    head.guess = lambda truth: chain(truth[:20])
    head.limits.clear()
    assert head.run(fleet, GRAMMAR)["accepted_by"]["head"] > short
    request = GRAMMAR | {"jump_forward": mode}
    assert fleet.generate(**request)["text"] == fleet.generate(**request, speculation="off")["text"]


def test_a_useless_head_is_soon_left_alone(fleet, head):
    head.guess = lambda truth: chain([(token + 1) % 300 for token in truth[:4]])
    head.run(fleet, ASK | {"max_tokens": 110})
    assert 0 < sum(map(bool, head.limits)) < 55
    assert sum(map(bool, head.limits[55:])) <= 2


def test_a_fixed_policy_asks_even_a_useless_head(any_redis, tiny, head):
    head.guess = lambda truth: None
    with Fleet(any_redis, tiny, **{"target.tree_rows": 8}) as fleet:
        head.run(fleet.start(), ASK)
    assert all(head.limits[:-2])


@pytest.mark.parametrize(
    "guess",
    [
        pytest.param(lambda truth: chain([*truth[:1], 10**9, 5]), id="vocabulary"),
        pytest.param(lambda truth: chain([*truth, *[5] * 5000], 9.0), id="size"),
        pytest.param(lambda truth: chain(truth[:4], math.nan, forced=True), id="flags"),
    ],
)
def test_a_wrong_tree_costs_no_token(fleet, head, guess):
    head.guess = guess
    stats = head.run(fleet, ASK)
    assert stats["forced_tokens"] == 0 < stats["accepted_by"]["head"]


def test_a_head_and_a_drafter_share_a_tree(any_redis, tiny, fair, head):
    head.guess = lambda truth: chain(truth[:1])
    with Fleet(
        any_redis, tiny, **{"target.tree_rows": 8, "orchestrator.draft_timeout_s": 60}
    ) as fleet:
        by_source = head.run(fleet.start(fair), ASK)["accepted_by"]
    assert by_source["head"] > 0
    assert by_source["model"] > 0
