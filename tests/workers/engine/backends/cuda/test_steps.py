"""The fused kernels against torch's operations: interpreted on a CPU, compiled on a GPU."""

from collections import Counter

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from specfleet_common.model.layer_states import PagedState
from specfleet_workers.engine.batch import Batch, Chunk, Tensors
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.pages import Pages
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.models.steps import PortableSteps
from tests.support import models
from tests.support.compiling import SHARED_BYTES, compiled
from tests.support.recording import recorded

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
NUM_ROWS = 67  # more than the interpreter's block
# Its cosines and sines have a factor.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
# Heads, KV heads and their width, then the model's width and its inner one.
SHAPES = [(7, 1, 128, 896, 1100), (4, 2, 24, 50, 32)]


class Steps:
    """Random inputs for all three steps, and both ways to take them."""

    def __init__(self, device, dtype, shape, has_head_norms):
        from specfleet_workers.engine.backends.cuda.steps import TritonSteps

        heads, kv_heads, dim, width, inner = shape
        rope = YARN | {"original_max_position_embeddings": 512}
        rotary = LlamaRotaryEmbedding(LlamaConfig(head_dim=dim, rope_parameters=rope)).to(device)
        assert rotary.attention_scaling > 1
        kv_shape = KVShape([PagedState(kv_heads, dim, None)], dtype, False)
        self.cache = KVCache(kv_shape, Pages(8, 0), torch.device(device))
        self.portable = PortableSteps(heads, kv_heads, dim, 0.05, rotary)
        self.tuned = TritonSteps(self.portable, self.cache)

        def random(*size):
            return torch.randn(size).to(device, dtype)

        torch.manual_seed(0)
        self.x, self.more = random(NUM_ROWS, width), random(NUM_ROWS, width)
        self.weight = random(width)
        self.qkv = random(NUM_ROWS, heads + 2 * kv_heads, dim)
        self.norms = (random(dim), random(dim)) if has_head_norms else None
        self.gate_up = 3 * random(NUM_ROWS, 2 * inner)
        self.positions = torch.randint(100_000, (NUM_ROWS,)).to(device)
        self.slots = torch.randperm(self.cache.capacity)[:NUM_ROWS].to(device)

    def take(self, steps, rows):
        """Gives every output, with its rows first. Keys and values are read from the cache."""
        x, slots = self.x[rows], self.slots[rows]
        for pool in self.cache.pools[0]:
            pool.fill_(torch.nan)
        rotate = steps.rotation(Tensors(None, self.positions[rows], slots, None), x)
        query, *others = rotate(0, self.qkv[rows], self.norms)
        for pool in self.cache.write(0, slots, *others):
            assert int(pool.isfinite().sum()) == pool[:, slots].numel()
        return [
            *steps.add_and_norm(x, None, self.weight),
            *steps.add_and_norm(x, self.more[rows], self.weight),
            *(part.transpose(0, 1) for part in (query, *self.cache.read(0, slots))),
            steps.activate(self.gate_up[rows]),
        ]


@pytest.fixture(params=[(SHAPES[0], False), (SHAPES[1], True)], ids=["qwen2", "qwen3"])
def make_steps(request, device):
    return lambda dtype: Steps(device, dtype, *request.param)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_equals_the_portable_path(make_steps, dtype):
    steps, rows = make_steps(dtype), list(range(NUM_ROWS))
    tolerance = max(4e-6, 4 * torch.finfo(dtype).eps)  # a card's roots and quotients are rough
    pairs = zip(steps.take(steps.tuned, rows), steps.take(steps.portable, rows), strict=True)
    for output, expected in pairs:
        size = float(expected.abs().max())
        torch.testing.assert_close(output, expected, atol=tolerance * size, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_has_the_same_bits_among_any_neighbours(make_steps, dtype):
    steps = make_steps(dtype)
    together = steps.take(steps.tuned, list(range(NUM_ROWS)))
    for rows in [66], [5, 65, 0]:
        for output, expected in zip(steps.take(steps.tuned, rows), together, strict=True):
            assert torch.equal(output, expected[rows])


def launches_of_a_pass(folder):
    engine = models.load(folder, kernel="triton", attention="paged", same_bits=False)
    assert (engine.tuning.fused_layers, engine.kernel) == (True, "triton")
    (sequence := Sequence(engine.cache)).commit(0, [5, 6, 7])
    sequence.reserve(0)
    (batch := Batch(engine.cache)).add(Chunk(sequence, 3))
    arguments = engine.decoder.unpadded(batch)
    with recorded() as recording:
        engine.decoder.model(*arguments)
    return Counter(recording.launches)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_layer_takes_ten_launches(interpreter, family, tmp_path):
    """Qwen2's matrices have a bias, and Qwen3 norms its heads."""
    counts = []
    for depth in (1, 2):
        options = {"num_hidden_layers": depth, "layer_types": ["full_attention"] * depth}
        folder = models.save(models.random_model(family, **options), tmp_path / str(depth))
        counts.append(launches_of_a_pass(folder))
    assert (counts[1] - counts[0]).total() == 10
    # The embedding, the last norm, the choice of the rows with logits, and those.
    assert counts[0].total() == 10 + 4


@pytest.mark.slow
def test_they_compile_once_for_a_model(interpreter, tmp_path):
    cases = [
        (90, "bfloat16", 28, 4, 128, 3584, 18944, False),  # Qwen2.5 7B
        (80, "bfloat16", 16, 8, 128, 1024, 3072, True),  # Qwen3 0.6B
    ]
    for (capability, *_), built in zip(cases, compiled("steps", cases, tmp_path), strict=True):
        variants = {name: one["variants"] for name, one in built.items()}
        # The first norm has nothing to add.
        assert variants == {"_add_and_norm": 2, "_rotate_and_store": 1, "_activate": 1}
        for one in built.values():
            assert one["binaries"]
            assert one["shared"] <= SHARED_BYTES[capability]
            assert not one["rough_angles"]  # which are useless far into a text
