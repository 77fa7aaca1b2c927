"""Fits a draft tree to the grammar: drops what it refuses, and grafts what it forces."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.grammar.state import GrammarState
from specfleet_orchestrator.rounds.planner import JumpPlanner, Skip


def graft(
    draft: TokenTree,
    root: GrammarState,
    before: Sequence[int],
    planner: JumpPlanner,
    limits: TreeLimits,
    mode: Literal["exact", "respell", "off"],
) -> tuple[TokenTree, Counter[Skip]]:
    """Drops the nodes that the grammar refuses, and adds the text that it forces at the leaves.

    The draft takes its rows first, so one that goes on past a jump is kept whole, and no jump
    displaces it. A chain stays a chain, because a forced token has no siblings that the mask
    allows.
    """
    tree, skips = TokenTree(), Counter[Skip]()
    states, reach, moved = {ROOT: root}, {ROOT: 1.0}, {ROOT: ROOT}
    eos_tokens = root.spec.eos_tokens
    root.fetch(draft.states(root))

    for node, token in enumerate(draft.tokens):
        parent = moved.get(draft.parents[node])
        # An EOS node needs no row: its parent's row gives it as the bonus.
        if parent is None or token in eos_tokens or not states[parent].allows(token):
            continue
        state = states[parent]
        if not state.after(token).mask:
            continue  # the matcher fails there, which matters only if the target goes there
        if mode == "respell" and planner.respell(
            state,
            [*before, *tree.path_tokens(parent)],
            token,
            limits.max_depth + 1 - tree.depth(parent),
        ):
            skips["respelling"] += 1  # only a bonus can be respelt, so let it come as one
            continue
        forced = mode != "off" and state.forced is not None
        logprob = 0.0 if forced else draft.logprobs[node]
        moved[node] = kept = tree.add(parent, token, logprob, forced, draft.sources[node])
        states[kept] = state.after(token)
        reach[kept] = reach[parent] * tree.chance(kept)

    leaves = set(range(len(tree))) - set(tree.parents) if mode != "off" else set()
    for leaf in sorted(leaves, key=lambda leaf: (-reach[leaf], leaf)):
        room = limits.max_depth - tree.depth(leaf)
        plan = planner.plan(states[leaf], [*before, *tree.path_tokens(leaf)], room)
        chain = [token for token in plan.tokens if token not in eos_tokens]
        size = len(tree) + len(chain)
        if plan.skip:
            skips[plan.skip] += 1
        elif chain and reach[leaf] < limits.least_reach(size):
            skips["no_room" if size > limits.max_nodes else "unlikely"] += 1
        else:
            for token in chain:
                leaf = tree.add(leaf, token, forced=True)
    return tree, skips
