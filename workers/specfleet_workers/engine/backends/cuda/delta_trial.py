"""Compares the delta net's kernels with the portable path, on a layer of the served model."""

from typing import Any

import torch
from torch import Tensor

from specfleet_common.drafting.tree import ROOT
from specfleet_workers.engine.backends.cuda.checks import check_errors
from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.cache.recurrence import Recurrence, Walk
from specfleet_workers.engine.cache.states import States
from specfleet_workers.engine.models.delta_net import Mix, mix_in_torch

_NUM_TOKENS = PAGE_SIZE + 3  # so that a state is written, and the next pass replays from it
_PARENTS = [ROOT, ROOT, 0, 1, 3, 3, 5]
_PATH = [1, 3, 5, 6]
_TOLERANCE = 1e-3  # of the largest value. Both sum in float32


def check_delta_net(mix: Mix, net: Any, states: States, dtype: torch.dtype) -> None:
    """Raises if a prompt, or a tree after it, gets other outputs or leaves another state."""
    inputs = _random_inputs(states, dtype)
    found = _prompt_and_tree(mix, net, states, inputs)
    expected = _prompt_and_tree(mix_in_torch, net, states, inputs)
    for one, other in zip(found, expected, strict=True):
        tolerance = max(_TOLERANCE, 2 * torch.finfo(one.dtype).eps)
        size = other.abs().max().clamp_min(1e-9)
        check_errors((one.float() - other).abs() / size, tolerance)


def check_delta_order(mix: Mix, net: Any, states: States, dtype: torch.dtype) -> None:
    """Raises unless a path through a tree gets the bits that it would get in the prompt."""
    inputs = _random_inputs(states, dtype)
    *_, nodes = _prompt_and_tree(mix, net, states, inputs)
    text = torch.cat([inputs[:_NUM_TOKENS], inputs[_NUM_TOKENS:][_PATH]])
    walk = Recurrence(states).walk(len(text), [], slice(0, len(text)))
    if not torch.equal(mix(net, 0, text, [walk])[_NUM_TOKENS:], nodes[_PATH]):
        raise ValueError("a recurrent layer's sums differ between a tree and a prompt")


def _random_inputs(states: States, dtype: torch.dtype) -> Tensor:
    shape = _NUM_TOKENS + len(_PARENTS), states.shape.num_inputs
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return inputs.to(states.empty.state.device, dtype)


def _prompt_and_tree(mix: Mix, net: Any, states: States, inputs: Tensor) -> list[Tensor]:
    """Gives the tokens' outputs, what they leave behind, and the nodes' outputs in a next pass."""
    recurrence = Recurrence(states)

    def run(rows: Tensor, parents: list[int]) -> tuple[Walk, Tensor]:
        walk = recurrence.walk(_NUM_TOKENS, parents, slice(0, len(rows)))
        output = mix(net, 0, rows.clone(), [walk])
        recurrence.advance(walk)
        return walk, output

    walk, tokens = run(inputs[:_NUM_TOKENS], [])
    _, nodes = run(inputs[_NUM_TOKENS:], _PARENTS)
    return [tokens, walk.stops[PAGE_SIZE][0], walk.inputs[:, 0], nodes]
