import math

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_orchestrator.rounds.ahead import reroot


def test_a_tree_drafted_ahead_is_used_unless_waiting_would_pay():
    chances = [math.log(chance) for chance in (0.9, 0.1, 0.5, 0.9, 0.3, 0.01)]
    ahead = TokenTree([5, 6, 7, 8, 9, 4], [ROOT, ROOT, 0, 2, 3, 2], chances, [False] * 6)
    limits = TreeLimits.fixed(7, 7, 9)
    assert reroot(ahead, [5, 7], limits, wait_price=0.5).tokens == [8, 9]
    assert reroot(ahead, [5, 7], limits, wait_price=0.1) is None
    assert reroot(ahead, [6], limits, 0.5) is reroot(ahead, [5, 3], limits, 0.5) is None
