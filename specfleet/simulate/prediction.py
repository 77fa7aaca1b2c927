"""Tokens a pass and speed-up, for the given shape and for others to compare it with."""

import math

import torch
from torch import Tensor

from specfleet.simulate.costs import Costs
from specfleet.simulate.options import Rule
from specfleet.simulate.pair import tuned
from specfleet.simulate.results import Prediction
from specfleet.simulate.rounds import Start, run_rounds
from specfleet.simulate.shape import Shape, chain_tokens
from specfleet_common.settings import MAX_TREE_NODES


def sweep_shapes(given: Shape, max_depth: int) -> list[Shape]:
    """Chains of every depth, and the given tree cut at every level."""
    # A measured chain stands for trees with side branches, whose rows are taken to grow with it.
    nodes_per_level = given.nodes / given.depth if given.is_chain else 1
    chains = [Shape.chain(depth, depth * nodes_per_level) for depth in range(1, max_depth + 1)]
    cuts = [Shape.tree(given.widths[:depth]) for depth in range(1, len(given.widths) + 1)]
    others = [chain for chain in chains if chain.nodes <= MAX_TREE_NODES]
    others += [cut for cut in cuts if not cut.is_chain]
    shapes = [given, *(shape for shape in others if shape.name != given.name)]
    return sorted(shapes, key=lambda shape: (not shape.is_chain, shape.depth))


def predict(
    shapes: list[Shape], acceptance: float, costs: Costs, rule: Rule, num_rounds: int, seed: int
) -> list[Prediction]:
    """A shape that is the top of a deeper one shares its rounds, so luck hardly ranks them."""
    pair = tuned(acceptance, rule)
    runs: dict[tuple[int, ...], Tensor] = {}
    predictions = []
    for shape in shapes:
        deeper = (other.widths for other in shapes if _is_top(shape.widths, other.widths))
        widths = max(deeper, key=len)
        if widths not in runs:
            starts = [Start(number * (len(widths) + 1), 0) for number in range(num_rounds)]
            lengths = [len(tokens) for tokens in run_rounds(pair, widths, starts, rule, seed)]
            runs[widths] = torch.tensor(lengths, dtype=torch.float64)
        # The walk never looks below where it is, so cutting the tree only cuts the path. A
        # fractional depth counts the last level by the share of rounds that have it.
        tokens = runs[widths].clamp_max(shape.depth + 1)
        predictions.append(_price(shape, tokens, acceptance, costs))
    return predictions


def _is_top(widths: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return other[: len(widths)] == widths


def _price(shape: Shape, tokens: Tensor, acceptance: float, costs: Costs) -> Prediction:
    mean, round_ms = float(tokens.mean()), costs.round_ms(shape)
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
