from dataclasses import replace

from specfleet_common.drafting.calibration import Calibration, Guess
from specfleet_common.drafting.growth import TreeBuilder
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.lookup import Lookup
from specfleet_common.drafting.tree import ROOT
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling


def grow(confidences, max_nodes=7, max_depth=9, end_tokens=(), calibration=None, **options):
    """Every node gets the same guesses, token 0 first."""
    guesses = [Guess(rank, rank, confidence) for rank, confidence in enumerate(confidences)]
    limits = TreeLimits.fixed(options.pop("cheap_nodes", max_nodes), max_nodes, max_depth)
    limits = replace(limits, step_price=options.pop("step_price", limits.step_price))
    setup = RequestSetup(1, Sampling(99, end_tokens=end_tokens))
    growth = TreeBuilder(limits, setup, calibration or Calibration(), **options)
    while frontier := growth.next_step():
        for node in frontier:
            growth.extend(node, guesses)
    return growth


def test_a_sure_drafter_grows_a_chain():
    assert grow([0.98, 0.01]).tree().parents == [ROOT, 0, 1, 2, 3, 4, 5]


def test_an_unsure_drafter_branches_and_keeps_the_likeliest_nodes():
    tree = grow([0.6, 0.35], max_nodes=4, step_price=0.001).tree()
    paths = {tuple(tree.tokens[n] for n in tree.path(node)) for node in range(len(tree))}
    assert paths == {(0,), (1,), (0, 0), (0, 0, 0)}


def test_a_costly_drafter_stops_sooner():
    sizes = [len(grow([0.8], step_price=price).tree()) for price in (0.05, 0.3, 0.9)]
    assert sizes[0] > sizes[1] > sizes[2] == 0


def test_growth_ends_at_the_depth_limit_and_at_an_end_token():
    assert len(grow([0.98], max_depth=3).tree()) == 3
    assert len(grow([0.98], end_tokens=(0,)).tree()) == 1
    assert len(grow([0.98], max_nodes=0).tree()) == 0


def test_outcomes_overrule_the_drafters_own_confidence():
    modest, boastful = Calibration(), Calibration()
    assert len(grow([0.02], calibration=modest).tree()) == 1
    for _ in range(20):
        grow([0.02], calibration=modest).learn([0] * 8)
        grow([0.98], calibration=boastful).learn([5])
    assert len(grow([0.02], calibration=modest).tree()) == 7
    assert len(grow([0.98], calibration=boastful).tree()) == 1


def test_only_likely_nodes_go_beyond_the_cheap_rows():
    assert len(grow([0.98], cheap_nodes=2).tree()) == 7
    assert len(grow([0.7], cheap_nodes=2).tree()) == 2


def test_lookup_and_the_drafter_share_one_tree():
    tree = grow([0.5], lookup=Lookup([*range(10, 30), *range(10, 20)])).tree()
    paths = [tree.path_tokens(node) for node in range(len(tree))]
    assert [0] in paths
    assert [20, 21] in paths


def test_lookup_prefers_the_longest_match_then_the_latest_that_is_allowed():
    lookup = Lookup([1, 2, 3, 9, 2, 4, 9, 2, 5, 1])
    assert lookup.guess([2], lambda token: True) == (3, 2)
    assert lookup.guess([2], lambda token: token != 3) == (5, 1)
    assert lookup.guess([7], lambda token: True) is None


def test_a_lookup_index_does_not_read_the_context_again():
    class Counted(int):
        uses = 0

        def __hash__(self):
            Counted.uses += 1
            return int(self)

    uses = []
    for length in (40, 2000):
        lookup = Lookup([Counted(token) for token in range(length)])
        Counted.uses = 0
        lookup.extend([Counted(5)])
        assert lookup.guess([], lambda token: True) == (6, 1)
        uses.append(Counted.uses)
    assert uses[0] == uses[1]
