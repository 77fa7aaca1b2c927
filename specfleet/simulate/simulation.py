"""One whole simulation: the speed of the given shape and of others, then both rules' check."""

import math
from typing import get_args

import torch
from torch import Tensor

from specfleet.simulate.costs import RoundCosts
from specfleet.simulate.exactness import check_exactness
from specfleet.simulate.options import Rule, Scenario
from specfleet.simulate.pair import pair_with_acceptance
from specfleet.simulate.results import Prediction, Report
from specfleet.simulate.rounds import RoundStart, run_rounds
from specfleet.simulate.shape import TreeShape, chain_tokens
from specfleet_common.settings import MAX_TREE_NODES


def run_simulation(scenario: Scenario) -> Report:
    torch.set_num_threads(1)  # the tensors are tiny, and idle threads spin
    shapes = _sweep_shapes(scenario.shape, scenario.max_depth)
    sweep = _predict(shapes, scenario)
    rules = get_args(Rule) if scenario.num_samples else ()
    return Report(
        seed=scenario.seed,
        rounds=scenario.num_rounds,
        verification=scenario.rule,
        acceptance=scenario.acceptance,
        costs=scenario.costs,
        plain_tokens_per_s=1000 / scenario.costs.plain_ms,
        prediction=sweep[shapes.index(scenario.shape)],
        best=max(sweep, key=lambda prediction: prediction.speedup),
        sweep=sweep,
        exactness=[check_exactness(rule, scenario.num_samples, scenario.seed) for rule in rules],
    )


def _sweep_shapes(given: TreeShape, max_depth: int) -> list[TreeShape]:
    """Lists chains of every depth, and the given tree cut at every level."""
    # A measured chain stands for trees with side branches, whose rows are taken to grow with it.
    nodes_per_level = given.nodes / given.depth if given.is_chain else 1
    chains = [TreeShape.chain(depth, depth * nodes_per_level) for depth in range(1, max_depth + 1)]
    cuts = [TreeShape.tree(given.widths[:depth]) for depth in range(1, len(given.widths) + 1)]
    others = [chain for chain in chains if chain.nodes <= MAX_TREE_NODES]
    others += [cut for cut in cuts if not cut.is_chain]
    shapes = [given, *(shape for shape in others if shape.name != given.name)]
    return sorted(shapes, key=lambda shape: (not shape.is_chain, shape.depth))


def _predict(shapes: list[TreeShape], scenario: Scenario) -> list[Prediction]:
    """Simulates each shape. The top of a deeper one shares its rounds: luck hardly ranks them."""
    pair = pair_with_acceptance(scenario.acceptance, scenario.rule)
    runs: dict[tuple[int, ...], Tensor] = {}
    predictions = []
    for shape in shapes:
        deeper = (one.widths for one in shapes if one.widths[: len(shape.widths)] == shape.widths)
        widths = max(deeper, key=len)
        if widths not in runs:
            starts = [RoundStart(n * (len(widths) + 1), 0) for n in range(scenario.num_rounds)]
            rounds = run_rounds(pair, widths, starts, scenario.rule, scenario.seed)
            runs[widths] = torch.tensor([len(tokens) for tokens in rounds], dtype=torch.float64)
        # The walk never looks below where it is, so cutting the tree only cuts the path. A
        # fractional depth counts the last level by the share of rounds that have it.
        tokens = runs[widths].clamp_max(shape.depth + 1)
        predictions.append(_price(shape, tokens, scenario.acceptance, scenario.costs))
    return predictions


def _price(shape: TreeShape, tokens: Tensor, acceptance: float, costs: RoundCosts) -> Prediction:
    mean = float(tokens.mean())
    round_ms = costs.round_ms(shape)
    return Prediction(
        shape=shape.name,
        is_chain=shape.is_chain,
        depth=shape.depth,
        nodes=shape.nodes,
        tokens_per_pass=mean,
        standard_error=float(tokens.std()) / math.sqrt(len(tokens)),
        closed_form=chain_tokens(acceptance, shape.depth) if shape.is_chain else None,
        draft_ms=costs.draft_ms(shape),
        verify_ms=costs.verify_ms(shape),
        round_ms=round_ms,
        tokens_per_s=1000 * mean / round_ms,
        speedup=mean * costs.plain_ms / round_ms,
        drafters_per_target=costs.draft_ms(shape) / costs.verify_ms(shape),
    )
