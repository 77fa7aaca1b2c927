"""Lays out a pass's walks as one table of steps, for the delta net's kernels.

A sequence's steps are its tokens, and then each path from its last token to a new leaf. A node is
there once for each path through it. So a step follows either the one before it or the last token,
and a kernel needs no more than two copies of a state, whatever the tree.

Sequences keep their states and inputs in tensors of their own, so the table holds addresses.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from specfleet_common.model.layer_states import RecurrentState
from specfleet_workers.engine.cache.recurrence import NO_ROW, Walk
from specfleet_workers.engine.transfer import upload

# A step is: its parent; its row in the pass, or NO_ROW; the address of its inputs for the first
# layer, which a row writes and any other step reads; the numbers from there to the next layer's;
# and the address of a stop to write after it. An address of 0 is none.
STEP_SIZE = 5
# A sequence is: its first step, the end of its tokens, the end of its steps, its state's address.
SEQUENCE_SIZE = 4

_Step = tuple[int, int, int, int]  # without its parent


@dataclass(frozen=True)
class Steps:
    """The table of a pass, on the device. It is valid for as long as its walks are held."""

    numbers: Tensor  # the sequences, their steps, and then each state's window as more steps
    num_sequences: int
    num_steps: int  # without the windows


def lay_out(walks: list[Walk], shape: RecurrentState, device: torch.device) -> Steps:
    paths = [_paths_of(walk) for walk in walks]
    num_steps = sum(walk.num_tokens for walk in walks) + sum(len(p) for of in paths for p in of)
    sequences: list[int] = []
    steps: list[int] = []
    windows: list[int] = []
    for walk, walk_paths in zip(walks, paths, strict=True):
        described = [
            (row, inputs, shape.num_inputs, stop) for row, inputs, stop in walk.addresses()
        ]
        first = len(steps) // STEP_SIZE
        before = _add_chain(windows, num_steps, _window_of(walk, shape), parent=0)
        last_token = _add_chain(steps, 0, described[: walk.num_tokens], before)
        for path in walk_paths:
            _add_chain(steps, 0, [described[node] for node in path], last_token)
        sequences += first, first + walk.num_tokens, len(steps) // STEP_SIZE, walk.state.data_ptr()
    return Steps(upload(sequences + steps + windows, device), len(walks), num_steps)


def _add_chain(table: list[int], start: int, chain: list[_Step], parent: int) -> int:
    """Adds a chain of steps to a table whose first has the index `start`. Gives its last index."""
    for step in chain:
        table += parent, *step
        parent = start + len(table) // STEP_SIZE - 1
    return parent


def _window_of(walk: Walk, shape: RecurrentState) -> list[_Step]:
    """Gives the inputs that the state holds for the convolution, the oldest first."""
    end = walk.state.data_ptr() + shape.size * walk.state.itemsize
    size = shape.num_channels * walk.state.itemsize
    return [(NO_ROW, end - back * size, shape.size, 0) for back in range(shape.num_taps - 1, 0, -1)]


def _paths_of(walk: Walk) -> list[list[int]]:
    """Gives the nodes on the way to each new leaf. Other branches have no part in this pass."""
    new_nodes = range(max(walk.num_tokens, len(walk.replayed)), len(walk.parents))
    paths = []
    for leaf in sorted(set(new_nodes) - set(walk.parents)):
        path = [leaf]
        while walk.parents[path[-1]] >= walk.num_tokens:
            path.append(walk.parents[path[-1]])
        paths.append(path[::-1])
    return paths
