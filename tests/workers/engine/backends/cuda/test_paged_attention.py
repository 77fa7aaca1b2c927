"""The Triton kernel against the portable attention: interpreted on a CPU, compiled on a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.model.families import PagedState
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.engine.backends.cuda.layout import HEADER_SIZE, BatchLayout
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.backends.torch.attention import attend
from specfleet_workers.engine.batch import Batch, Chunk
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.pages import Pages, pages_for, slot_of
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support.passes import trees

NUM_PAGES = 72
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Heads, KV heads and their width: groups of 1, 2, 7 and more than a block, and an odd width.
SHAPES = [(2, 2, 16), (4, 2, 64), (7, 1, 128), (3, 1, 24), (20, 1, 256)]


@st.composite
def requests(draw):
    """A chunk of prefill, a round's new tokens and tree, or a draft step below cached nodes."""
    length, tree = draw(st.sampled_from([1, 2, 15, 16, 17, 40, 90, 150])), draw(trees())
    if tree and draw(st.booleans()):
        return length, length, 0, tree, draw(st.integers(0, len(tree) - 1))
    num_cached = draw(st.integers(max(0, length - 40), length - 1))
    is_last = draw(st.booleans())
    num_new = length - num_cached if is_last else draw(st.integers(1, length - num_cached))
    return length, num_cached, num_new, tree, 0


def batch_of(requests, pages, state, dtype, device):
    """Its cache holds NaN wherever the batch has no key, so that no stray read goes unseen."""
    cache = KVCache(KVShape([state], dtype, False), Pages(NUM_PAGES, 0), torch.device(device))
    batch = Batch(cache)
    pages = iter(pages)
    for pool in cache.pools[0]:
        pool.fill_(torch.nan)
    for length, num_cached, num_new, tree, num_cached_nodes in requests:
        sequence = Sequence(cache)
        sequence.tokens, sequence.tree = [0] * length, tree
        sequence.num_cached, sequence.num_cached_nodes = num_cached, num_cached_nodes
        sequence.pages = [next(pages) for _ in range(pages_for(length + len(tree)))]
        slots = [slot_of(sequence.pages, key) for key in range(num_cached + num_cached_nodes)]
        for pool in cache.pools[0]:
            pool[:, slots] = torch.randn_like(pool[:, slots])
        batch.add(Chunk(sequence, num_new))
    return batch


def compare(batch, num_heads, softcap, spare_programs):
    shape, device = batch.cache.shape, batch.cache.device
    num_kv_heads, dim = shape.slot_shape
    query, key, value = (
        torch.randn(len(batch.tokens), heads, dim).to(device, shape.dtype).movedim(0, 1)
        for heads in (num_heads, num_kv_heads, num_kv_heads)
    )
    paged = PagedDecoder(None, batch.cache, num_heads // num_kv_heads)
    paged.spare_programs = spare_programs
    arguments = 0, query, key, value, 2 * dim**-0.5, softcap
    output = paged.unpadded(batch)[1](*arguments)
    tolerance = TOLERANCES[shape.dtype]
    torch.testing.assert_close(output, attend(batch, *arguments), atol=tolerance, rtol=tolerance)


@settings(max_examples=40)
@given(
    st.lists(requests(), min_size=1, max_size=3),
    st.permutations(range(NUM_PAGES)),
    st.sampled_from(SHAPES),
    st.sampled_from([None, 1, 3, 8, 70]),
    st.sampled_from([None, 2.0]),
    st.sampled_from([0, 6]),
    st.sampled_from(list(TOLERANCES)),
)
def test_it_equals_the_portable_path_on_random_trees_and_pages(
    device, requests, pages, heads, window, softcap, spare_programs, dtype
):
    torch.manual_seed(0)
    if device == "cpu" and dtype == torch.bfloat16:
        dtype = torch.float16  # the interpreter computes with NumPy, which has no bfloat16
    batch = batch_of(requests, pages, PagedState(*heads[1:], window), dtype, device)
    compare(batch, heads[0], softcap, spare_programs)


@pytest.mark.parametrize("window", [None, 100])
def test_the_largest_tree_in_the_most_parts(device, window):
    torch.manual_seed(0)
    tree = TokenTree()
    for node in range(MAX_TREE_NODES):
        tree.add(max(ROOT, node - 2), node)  # two chains, each deeper than the window
    pages = range(NUM_PAGES)[::-1]
    requests = [(800, 800, 0, tree, MAX_TREE_NODES - 6), (3, 2, 1, TokenTree(), 0)]
    batch = batch_of(requests, pages, PagedState(1, 64, window), torch.float32, device)
    compare(batch, 2, None, spare_programs=99)


@given(st.lists(requests(), min_size=1, max_size=6), st.integers(1, 64), st.integers(0, 140))
def test_any_batch_fits_the_room_that_its_width_gives(requests, tile_rows, spare_programs):
    batch = batch_of(requests, range(NUM_PAGES), PagedState(1, 1, None), torch.half, "cpu")
    layout = BatchLayout(
        width := len(batch.tokens), len(batch.logit_rows), tile_rows, spare_programs
    )
    numbers = layout.write(batch)
    assert numbers[1] <= layout.max_programs
    assert numbers[HEADER_SIZE + width] <= layout.max_results
    assert len(numbers) <= layout.max_size(150)
    assert layout.tensors(numbers).slots.tolist() == batch.slots


@pytest.mark.slow
def test_it_compiles_once_for_a_model_and_fits_each_card(interpreter, tmp_path):
    shared_kb = {90: 227, 86: 99, 75: 64}  # the most that a program may take
    cases = [
        (90, "bfloat16", 28, 4, 128, None),  # Qwen2.5 7B
        (86, "bfloat16", 16, 8, 256, 50.0),  # Gemma 2 9B
        (75, "float16", 32, 32, 96, None),  # Phi-3 mini
    ]
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_kernels", json.dumps(cases)],
        cwd=Path(__file__).parents[5],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
    )
    for (capability, *_), built in zip(cases, json.loads(printed), strict=True):
        assert (built["variants"], built["binaries"]) == (2, True)
        assert built["shared"] <= 1024 * shared_kb[capability]
        assert built["tensor_cores"] or capability < 80
