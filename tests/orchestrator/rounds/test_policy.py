"""Which workers a request uses, and the rows that it gets. All times here are made up."""

from types import SimpleNamespace

import pytest

from specfleet_common.drafting.costs import CostCurve
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.model.card import ModelIdentity
from specfleet_common.protocol.member import Member
from specfleet_common.settings import OrchestratorSettings
from specfleet_orchestrator.rounds.budget import Guesser
from specfleet_orchestrator.rounds.policy import FixedPolicy, MeasuredPolicy, choose_policy
from specfleet_orchestrator.routing.load import Average, Load
from specfleet_orchestrator.routing.router import Router

CPU = CostCurve((1, 6, 12), (0.12, 0.13, 0.25))
SLOW = CostCurve((1, 8), (1.0, 1.0))
MODEL = ModelIdentity("m", "tokens", "config")


def router_of(tree_rows=0, **costs):
    router = Router(MODEL)
    room = {"max_context": 9999, "prefix_tokens": 2048, "tree_rows": tree_rows}
    router.update(
        [Member(name=n, role="target", model=MODEL, costs=c, **room) for n, c in costs.items()]
    )
    return router


def policy_for(router, tokens, salt="", max_depth=99):
    state = SimpleNamespace(
        tokens=tokens,
        num_remaining=99,
        max_depth=max_depth,
        setup=SimpleNamespace(cache_salt=salt, kind=()),
        request=SimpleNamespace(speculation="auto"),
    )
    return choose_policy(SimpleNamespace(router=router, settings=OrchestratorSettings()), state)


def chosen(router, tokens, salt=""):
    return policy_for(router, tokens, salt).choose(router.able("target", 0))


def test_the_policy_is_measured_unless_the_targets_state_their_rows():
    assert isinstance(policy_for(router_of(a=CPU), [5]), MeasuredPolicy)
    assert isinstance(policy_for(router_of(8, a=CPU), [5]), FixedPolicy)


def test_a_fixed_policy_shares_its_rows():
    router = router_of(8, a=CPU)
    (target,) = router.able("target", 0)

    def limits(load, max_depth=99):
        target.others = load
        return policy_for(router, [5], max_depth=max_depth).limits(target, None, 0)

    assert [limits(load).max_nodes for load in (1, 2, 4, 5, 64)] == [23, 11, 5, 0, 0]
    assert limits(2) == TreeLimits.fixed(3, 11, 99)
    assert limits(1, max_depth=0).max_nodes == 0


def test_only_a_measured_policy_heeds_a_targets_speed():
    for rows, name in ((0, "quick"), (8, "slow")):
        assert chosen(router_of(rows, slow=SLOW, quick=CPU), [5]).member.name == name


def test_a_request_goes_to_its_prefix_unless_that_target_is_far_busier():
    router, prefix = router_of(a=CPU, b=CPU), list(range(1000))
    holder = chosen(router, prefix)
    holder.prefixes.add(prefix, "")
    holder.requests.add("one")
    assert chosen(router, [*prefix, 5]) is holder
    assert chosen(router, [5, *prefix]) is not holder
    assert chosen(router, prefix, "salt") is not holder
    holder.requests.update(map(str, range(20)))
    assert chosen(router, prefix) is not holder


@pytest.mark.parametrize(
    ("costs", "length", "leaves"), [(CPU, 9, False), (SLOW, 9, True), (SLOW, 5000, False)]
)
def test_a_request_leaves_a_slow_target_if_rebuilding_pays(costs, length, leaves):
    router = router_of(a=costs, b=CPU)
    targets = router.able("target", 0)
    targets[0].requests.add("this one")
    assert policy_for(router, [5] * length).should_leave(targets[0], targets) == leaves


def head_pays(step_s, hit_rate, block=0, rival=None, joint=0.0):
    """Whether it is asked once it has had its trial."""

    def guesser(step_s, hit_rate, block=0):
        return Guesser(Load(CostCurve((1, 8), (step_s, step_s)), 1, 0.0), hit_rate, block)

    router = router_of(a=CPU)
    (target,) = router.able("target", 0)
    target.joint_hit_rates[()] = Average(joint, weight=1, decay=1)
    assert target.take_trial(3600)
    head = guesser(step_s, hit_rate, block)
    return policy_for(router, [5]).head_pays(head, target, rival and guesser(*rival))


def test_a_head_must_guess_well_enough_for_its_steps():
    assert head_pays(0.01, 0.6)
    assert not head_pays(0.01, 0.05)
    assert not head_pays(0.15, 0.8)
    assert head_pays(0.15, 0.8, block=8)


def test_beside_a_drafter_a_head_must_be_better_or_know_something_else():
    assert head_pays(0.005, 0.8, rival=(0.005, 0.6))
    assert not head_pays(0.005, 0.6, rival=(0.005, 0.8), joint=0.81)
    assert head_pays(0.005, 0.6, rival=(0.005, 0.8), joint=0.95)
