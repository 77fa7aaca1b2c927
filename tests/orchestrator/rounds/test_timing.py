"""The estimated gain, beside the same text decoded plainly on a clock that the test moves."""

import random
from types import SimpleNamespace

import pytest

from specfleet_common.drafting.costs import CostCurve
from specfleet_common.telemetry.profile import Setup
from specfleet_orchestrator.rounds.timing import RoundTimes, account
from specfleet_orchestrator.rounds.traffic import LatestJob, Traffic
from specfleet_orchestrator.telemetry.profiler import RecentProfile, RequestProfiler

COSTS = CostCurve((1, 6, 12), (0.1, 0.11, 0.23))
NUM_TOKENS = 600


def decode(*, nodes, forced=0, draft_s=0.0, head_s=0.0, **fleet):
    """Gives one request's time after its first pass, and its profile."""
    neighbours, others = fleet.get("neighbours", 0), fleet.get("others", 0)
    slowness, hop_s = fleet.get("slowness", 1), fleet.get("hop_s", 0.002)
    chance, clock, traffic = random.Random(0), SimpleNamespace(now=0.0), Traffic()
    profiler = RequestProfiler(RecentProfile(Setup(), 10), lambda: clock.now)
    profiler.sent({"forced": forced})  # an opening, which is no part of the decode rate
    profiler.passed({}, COSTS(1 + neighbours) + hop_s)
    profiler.sent({"target": 1})
    num_left, num_pending = NUM_TOKENS, 0
    prompts_at = list(range(0, NUM_TOKENS, 50)) if fleet.get("has_prompts") else []
    while num_left:
        rows = [num_pending + 1 + nodes, *(1 + chance.randint(0, nodes) for _ in range(neighbours))]
        traffic.jobs = {str(n): LatestJob(count, 100) for n, count in enumerate(rows)}
        num_prompt_rows = 0
        if prompts_at and num_left <= prompts_at[-1]:
            prompts_at.pop()
            traffic.jobs["new"], num_prompt_rows = LatestJob(0, 100), 100
        pass_s = slowness * COSTS(sum(rows)) + 0.02 * num_prompt_rows
        turn_s = slowness * COSTS(others * (1 + nodes)) - draft_s if others else hop_s
        times = RoundTimes(draft_s, pass_s + head_s + turn_s, pass_s, pass_s, head_s)
        clock.now += times.draft_s + times.verify_s
        shared = traffic.shared_pass(0.0)
        profiler.passed(*account(times, shared, COSTS, usual_hop_s=hop_s, num_others=others))
        num_accepted = min(num_left - 1, chance.randint(0, nodes))
        profiler.sent({"model": num_accepted, "target": 1})
        num_pending = min(num_left - num_accepted - 1, forced)
        profiler.sent({"forced": num_pending})
        num_left -= num_accepted + 1 + num_pending
    return clock.now, profiler.profile


@pytest.mark.parametrize(
    "fleet",
    [
        {},
        {"slowness": 3},
        {"hop_s": 0.2},
        {"neighbours": 3},
        {"neighbours": 15},
        {"neighbours": 3, "has_prompts": True},
        {"others": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "guessing",
    [
        {"nodes": 5, "draft_s": 0.03},
        {"nodes": 3, "head_s": 0.03},
        {"nodes": 0, "forced": 4},
        {"nodes": 4, "forced": 9, "draft_s": 0.01},
    ],
    ids=str,
)
def test_the_estimate_is_the_ratio_of_the_two_times(fleet, guessing):
    plain_s, plain = decode(nodes=0, **fleet)
    guessed_s, profile = decode(**guessing, **fleet)
    assert plain.gain == pytest.approx(1)
    assert profile.gain == pytest.approx(plain_s / guessed_s, rel=1e-6)


def test_a_drafter_that_is_too_slow_shows_as_a_loss():
    assert decode(nodes=1, draft_s=0.2)[1].gain < 0.6


def test_a_heads_time_and_other_requests_prompts_are_told_from_verifying():
    _, profile = decode(nodes=3, head_s=0.03, has_prompts=True)
    assert profile.draft_s == pytest.approx(0.03 * profile.rounds)
    assert profile.others_prompts_s == pytest.approx(11 * 2.0)


@pytest.mark.parametrize(("neighbours", "is_full"), [(0, False), (2, False), (15, True)])
def test_a_target_is_full_once_its_passes_grow_with_its_requests(neighbours, is_full):
    _, profile = decode(nodes=0, neighbours=neighbours)
    assert profile.full_rounds == is_full * profile.rounds


@pytest.mark.parametrize(
    ("lengths", "free", "others", "is_short"),
    [
        ([600, 600], 400, 0, True),
        ([600], 400, 1, True),
        ([600], 400, 0, False),
        ([300] * 8, 500, 0, False),  # they share a prefix
    ],
)
def test_kv_is_short_when_requests_need_more_than_there_is(lengths, free, others, is_short):
    traffic = Traffic()
    traffic.jobs = {str(n): LatestJob(1, length) for n, length in enumerate(lengths)}
    member = SimpleNamespace(kv_tokens=1000, free_kv_tokens=free)
    assert traffic.outgrows(SimpleNamespace(member=member, others=others), lengths[0]) == is_short
