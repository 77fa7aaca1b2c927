"""The Triton kernel against the portable attention: interpreted on a CPU, compiled on a GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.model.layer_states import PagedState
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.engine.backends.cuda.layout import HEADER_SIZE, BatchLayout
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.backends.torch.attention import attend
from specfleet_workers.engine.batch import Batch, Chunk
from specfleet_workers.engine.cache.kv_cache import KVCache, KVShape
from specfleet_workers.engine.cache.pages import Pages, pages_for, slot_of
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support.compiling import SHARED_BYTES, compiled
from tests.support.passes import trees

NUM_PAGES = 88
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


def compare(batch, num_heads, softcap, spare_programs, has_sinks=False):
    shape, device = batch.cache.shape, batch.cache.device
    num_kv_heads, dim = shape.paged[0].slot_shape
    query, key, value = (
        torch.randn(len(batch.tokens), heads, dim).to(device, shape.dtype).movedim(0, 1)
        for heads in (num_heads, num_kv_heads, num_kv_heads)
    )
    paged = PagedDecoder(None, batch.cache, num_heads)
    paged.spare_programs = spare_programs
    sinks = (3 * torch.randn(num_heads)).to(device, shape.dtype) if has_sinks else None
    arguments = 0, query, key, value, 2 * dim**-0.5, softcap, sinks
    output = paged.unpadded(batch)[1](*arguments)
    tolerance = TOLERANCES[shape.dtype]
    torch.testing.assert_close(output, attend(batch, *arguments), atol=tolerance, rtol=tolerance)


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(requests(), min_size=1, max_size=3),
    st.permutations(range(NUM_PAGES)),
    st.sampled_from(SHAPES),
    st.sampled_from([None, 1, 3, 8, 70]),
    st.booleans(),
    st.sampled_from([None, 2.0]),
    st.booleans(),
    st.sampled_from([0, 6]),
    st.sampled_from(list(TOLERANCES)),
)
def test_it_equals_the_portable_path_on_random_trees_and_pages(
    device, requests, pages, heads, window, is_chunked, softcap, has_sinks, spare_programs, dtype
):
    torch.manual_seed(0)
    state = PagedState(*heads[1:], window, is_chunked and window is not None)
    batch = batch_of(requests, pages, state, dtype, device)
    compare(batch, heads[0], softcap, spare_programs, has_sinks)


@pytest.mark.parametrize("window", [None, 100])
def test_the_largest_tree_in_the_most_parts(device, window):
    torch.manual_seed(0)
    tree = TokenTree()
    for node in range(MAX_TREE_NODES):
        tree.add(max(ROOT, node - 2), node)  # two chains, each deeper than the window
    pages = range(NUM_PAGES)[::-1]
    requests = [(1000, 1000, 0, tree, MAX_TREE_NODES - 6), (3, 2, 1, TokenTree(), 0)]
    batch = batch_of(requests, pages, PagedState(1, 64, window), torch.float32, device)
    compare(batch, 2, None, spare_programs=99)


def attend_along_a_text(text, requests, state, spare_programs, device, seed):
    """Gives the output of each row that lies on `text`, by its position. All else is random.

    `text` has queries, keys and values by position. Nodes with the token 1 go on along it.
    """
    torch.manual_seed(seed)
    batch = batch_of(requests, torch.randperm(NUM_PAGES).tolist(), state, text[0].dtype, device)
    segment, (*_, tree, _) = batch.segments[-1], requests[-1]
    nodes = [n for n in range(len(segment.parents)) if set(tree.path_tokens(n)) == {1}]
    keys = [*range(segment.num_tokens), *(segment.num_tokens + node for node in nodes)]
    slots = [slot_of(segment.pages, key) for key in keys]
    rows = {slots.index(slot): row for row, slot in enumerate(batch.slots) if slot in slots}
    inputs = [torch.randn_like(part[:, : len(batch.tokens)]) for part in text]
    for part, of_rows in zip(text, inputs, strict=True):
        of_rows[:, list(rows.values())] = part[:, list(rows)]
    for part, pool in zip(text[1:], batch.cache.pools[0], strict=True):
        pool[:, slots] = part[:, : len(slots)]
    paged = PagedDecoder(None, batch.cache, len(text[0]))
    paged.spare_programs = spare_programs
    output = paged.unpadded(batch)[1](0, *inputs, 0.3, None, None)
    return {position: output[row] for position, row in rows.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "length", "window", "dtype"),
    [
        ((2, 1, 16), 1022, None, torch.float32),  # where the first part gets its second span
        ((7, 1, 128), 125, None, torch.bfloat16),
        ((4, 2, 128), 190, 70, torch.float32),
    ],
)
def test_a_row_has_the_same_bits_in_any_tree_batch_and_chunk(device, heads, length, window, dtype):
    torch.manual_seed(0)
    num_heads, num_kv_heads, dim = heads
    state = PagedState(num_kv_heads, dim, window)
    sizes = num_heads, num_kv_heads, num_kv_heads
    text = [torch.randn(size, length + 50, dim).to(device, dtype) for size in sizes]
    tree, none = TokenTree(), TokenTree()
    last = ROOT
    for depth in range(5):
        tree.add(tree.add(last, 2), 2)
        last = tree.add(last, 1)
        tree.add(last, 3 + depth)
    plain = {}
    for end in range(length, length + 6):
        plain |= attend_along_a_text(text, [(end, end - 1, 1, none, 0)], state, 99, device, end)
    neighbour = 20, 17, 3, tree, 0
    ways = [
        ([(length, length - 1, 1, tree, 0)], 99),
        ([neighbour, (length, length - 3, 3, tree, 0)], 0),
        ([(length + 2, length + 2, 0, tree, 5)], 0),  # a draft step
        ([neighbour, (length + 40, length - 7, 20, none, 0)], 0),  # a chunk of prefill
    ]
    for seed, (requests, spare_programs) in enumerate(ways):
        rows = attend_along_a_text(text, requests, state, spare_programs, device, seed)
        assert len(shared := rows.keys() & plain.keys()) >= 2
        assert [p for p in shared if not torch.equal(rows[p], plain[p])] == [], seed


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
    cases = [
        (80, "bfloat16", 14, 2, 64, None),  # Qwen2.5 0.5B
        (90, "bfloat16", 28, 4, 128, None),  # Qwen2.5 7B
        (86, "bfloat16", 16, 8, 256, 50.0),  # Gemma 2 9B
        (75, "float16", 32, 32, 96, None),  # Phi-3 mini
        (86, "bfloat16", 8, 1, 512, None),  # Gemma 4's full layers
        (90, "bfloat16", 64, 8, 64, None, True),  # gpt-oss, with sinks
    ]
    for (capability, *_), built in zip(cases, compiled("attention", cases, tmp_path), strict=True):
        assert [(one["variants"], one["binaries"]) for one in built.values()] == [(1, True)] * 2
        assert max(one["shared"] for one in built.values()) <= SHARED_BYTES[capability]
        assert built["_attend_to_parts"]["tensor_cores"] or capability < 80
