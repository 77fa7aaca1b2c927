"""The delta net's kernels against the portable path, and against themselves by any other way."""

from types import SimpleNamespace

import pytest
import torch

from specfleet_common.drafting.tree import ROOT
from specfleet_common.model.layer_states import RecurrentState
from specfleet_workers.engine.backends.cuda.delta_steps import lay_out
from specfleet_workers.engine.cache.recurrence import Recurrence
from specfleet_workers.engine.cache.states import States
from specfleet_workers.engine.models.delta_net import mix_in_torch
from tests.support.delta_nets import random_net

SHAPE = RecurrentState(num_key_heads=3, num_value_heads=6, key_dim=12, value_dim=20, num_taps=4)
NUM_LAYERS = 2
TREE = [ROOT, ROOT, 0, 1, 3, 3, 5]


def kernel_for(shape, device):
    from specfleet_workers.engine.backends.cuda.delta_kernel import DeltaKernel

    return DeltaKernel(shape, torch.device(device))


class Layers:
    """Recurrent layers with nothing between them. A row's inputs are those of its token's id."""

    def __init__(self, mix, device, dtype=torch.float32, shape=SHAPE):
        torch.manual_seed(0)
        self._mix = mix
        self._nets = [random_net(shape, device, dtype) for _ in range(NUM_LAYERS)]
        self._inputs = (2 * torch.randn(NUM_LAYERS, 100, shape.num_inputs)).to(device, dtype)
        self._states = States([shape] * NUM_LAYERS, 9, 0, torch.device(device))

    def sequence(self):
        return SimpleNamespace(recurrence=Recurrence(self._states), length=0, parents=[])

    def run(self, *work):
        """Takes each sequence with its new tokens, and its new nodes as (parent, token)."""
        walks, ids = [], []
        for sequence, tokens, nodes in work:
            sequence.length += len(tokens)
            sequence.parents += [parent for parent, _ in nodes]
            rows = slice(len(ids), len(ids := [*ids, *tokens, *(token for _, token in nodes)]))
            walks.append(sequence.recurrence.walk(sequence.length, sequence.parents, rows))
        outputs = [
            self._mix(net, layer, self._inputs[layer, ids], walks)
            for layer, net in enumerate(self._nets)
        ]
        for (sequence, *_), walk in zip(work, walks, strict=True):
            sequence.recurrence.advance(walk)
        return torch.stack(outputs, 1), walks

    def accept(self, sequence, path):
        sequence.recurrence.keep(path, [])
        sequence.length += len(path)
        sequence.parents = []


def rounds(layers):
    """A prompt and a tree beside a short prompt; more nodes alone; then a round after a verdict."""
    first, second = layers.sequence(), layers.sequence()
    tree = [(parent, 50 + node) for node, parent in enumerate(TREE)]
    passes = [layers.run((second, [90], []), (first, range(30), tree))]
    passes.append(layers.run((first, [], [(2, 60), (7, 61), (ROOT, 62)]), (second, [91, 92], [])))
    layers.accept(first, [1, 3, 5, 6])
    passes.append(layers.run((first, [70], tree[:3])))
    return [
        tensor.float()
        for output, walks in passes
        for tensor in (output, *(kept for w in walks for kept in (w.inputs, *w.stops.values())))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_states_and_kept_inputs_equal_the_portable_paths(device, dtype):
    found = rounds(Layers(kernel_for(SHAPE, device).mix, device, dtype))
    expected = rounds(Layers(mix_in_torch, device, dtype))
    assert len(found) == 3 + 5 + 2  # the passes, their walks, and two pages that filled
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=torch.finfo(dtype).eps + 1e-5)


@pytest.mark.slow
def test_a_cards_blocks_give_the_portable_paths_sums(device):
    shape = RecurrentState(num_key_heads=1, num_value_heads=2, key_dim=16, value_dim=12, num_taps=2)
    kernel = kernel_for(shape, device)
    kernel.steps_block, kernel.heads_block, kernel.columns_block = 1, 1, 8
    outputs = []
    for mix in (kernel.mix, mix_in_torch):
        layers = Layers(mix, device, shape=shape)
        outputs.append(layers.run((layers.sequence(), [1, 2], [(ROOT, 3), (ROOT, 4)]))[0])
    torch.testing.assert_close(*outputs, atol=2e-5, rtol=1e-5)


@pytest.mark.slow
def test_a_token_has_the_same_bits_in_a_prompt_a_chunk_a_tree_and_a_replay(device):
    layers = Layers(kernel_for(SHAPE, device).mix, device)
    whole, (walk,) = layers.run((layers.sequence(), range(20), []))

    sequence, neighbour = layers.sequence(), layers.sequence()
    start, _ = layers.run((sequence, range(13), []))
    tree = [(ROOT, 80), (ROOT, 14), (1, 81), (1, 15), (0, 82), (3, 16)]
    beside, _ = layers.run((neighbour, [7, 8], [(ROOT, 9)]), (sequence, [13], tree))
    layers.accept(sequence, [1, 3, 5])
    end, (last_walk,) = layers.run((sequence, range(17, 20), []))
    assert torch.equal(torch.cat([start, beside[[3, 5, 7, 9]], end]), whole)
    assert torch.equal(last_walk.stops[16], walk.stops[16])


def test_a_draft_step_goes_down_only_the_branches_that_it_extends():
    layers = Layers(mix_in_torch, "cpu")
    sequence = layers.sequence()
    _, walks = layers.run((sequence, [1, 2], [(parent, 5) for parent in TREE]))
    assert lay_out(walks, SHAPE, torch.device("cpu")).num_steps == 2 + 2 + 3 + 4
    _, walks = layers.run((sequence, [], [(2, 6)]))
    assert lay_out(walks, SHAPE, torch.device("cpu")).num_steps == 2 + 3
