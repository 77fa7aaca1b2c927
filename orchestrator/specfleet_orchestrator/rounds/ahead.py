"""Finds the next round's tree in what the drafter grew while the target verified."""

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT, TokenTree

# About the part of a leaf's reach that more steps would turn into tokens.
_YIELD = 0.8


def reroot(
    ahead: TokenTree, committed: list[int], limits: TreeLimits, wait_price: float
) -> TokenTree | None:
    """Gives the nodes under `committed` that are worth a row, or None if waiting would pay."""
    path = ahead.follow(committed)
    if not path or len(path) < len(committed):
        return None
    tree, _ = ahead.under(path[-1])
    reach = {ROOT: 1.0}
    for node, parent in enumerate(tree.parents):
        reach[node] = reach[parent] * tree.chance(node)
    best = limits.worth_a_row({node: reach[node] for node in range(len(tree))})
    open_reach = sum(reach[node] for node in {ROOT, *best} - set(tree.parents))
    if not best or (len(best) < limits.max_nodes and _YIELD * open_reach > wait_price):
        return None
    return tree.subtree(best)
