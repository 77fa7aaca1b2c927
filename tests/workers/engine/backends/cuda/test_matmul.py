"""The Triton matmul against sums in doubles, for every layout, and against itself in any batch."""

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_workers.engine.backends.cuda.graphs import capturer
from specfleet_workers.engine.backends.cuda.matrix import Matmuls
from specfleet_workers.engine.weights.cutting import cut_columns
from specfleet_workers.engine.weights.gguf.blocks import LAYOUTS, unpack
from specfleet_workers.engine.weights.quantised import Blocks, Factors, QuantisedMatrix
from tests.support.blocks import matrices, matrix_of
from tests.support.gguf_files import random_blocks

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def packed(parts, device, dtype=torch.float32, bias=None, for_logits=False):
    matmuls = Matmuls()
    kernel = matmuls.linear_kernel(takes_dense=True)
    bias = None if bias is None else bias.to(device, dtype)
    matrix = kernel.pack_parts(parts, bias, torch.device(device), dtype)
    matmuls.switch_on(torch.device(device))
    return kernel.for_logits(matrix) if for_logits else matrix


def assert_product(actual, x, weight, bias=0):
    """Allows float32's rounding in the weights and the sums, and one more to the result's dtype."""
    x, weight = x.cpu().double(), weight.double()
    expected = x @ weight.T + bias
    allowed = 1e-5 * (x.abs() @ weight.abs().T) + torch.finfo(actual.dtype).eps * expected.abs()
    # A card takes an offset from a product that it has not rounded, which shows where they cancel.
    allowed += 2**-22 * weight.abs().max() * x.abs().sum(-1, keepdim=True)
    assert actual.shape == expected.shape
    assert ((actual.cpu() - expected).abs() <= allowed + 1e-6).all()


def from_gguf(kind, shape):
    blocks = random_blocks(shape, kind, spread=None if kind == Kind.MXFP4 else 0.1)
    if kind == Kind.MXFP4:  # whose blocks of 17 bytes begin with a power of two
        blocks[:, ::17] = 120 + blocks[:, ::17] % 4
    return matrix_of(unpack(blocks, kind)), torch.from_numpy(gguf.dequantize(blocks, kind))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("inputs", [40, 600])
def test_dense_parts_are_one_launch_that_gives_their_product(device, dtype, inputs):
    torch.manual_seed(0)
    parts = [torch.randn(outputs, inputs).to(dtype) for outputs in (50, 21)]
    bias = torch.randn(71).to(dtype)
    x = torch.randn(1, 3, inputs).to(device, dtype)
    matrix = packed(parts, device, dtype, bias)
    assert len(matrix.kernels) == 1
    product = matrix(x)
    assert product.dtype == dtype
    assert_product(product, x, torch.cat(parts), bias)
    assert matrix(x[:, :0]).shape == (1, 0, 71)


def test_logits_are_never_rounded_to_16_bits(device):
    torch.manual_seed(0)
    weight = torch.randn(30, 64).bfloat16()
    x = torch.randn(2, 64).to(device, torch.bfloat16)
    logits = packed([weight], device, torch.bfloat16, for_logits=True)(x)
    assert logits.dtype == torch.float32
    assert_product(logits, x, weight)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAYOUTS, ids=lambda kind: kind.name)
def test_each_gguf_type_gives_the_product_of_the_weights_that_gguf_reads(device, kind):
    part, weight = from_gguf(kind, (9, 768))
    x = torch.randn(2, 768, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    product = packed([part], device, torch.bfloat16, for_logits=True)(x)
    assert_product(product, x, weight.bfloat16())


@pytest.mark.slow
@pytest.mark.timeout(900)  # a card compiles for each example
@settings(max_examples=40, deadline=None)
@given(st.data(), st.sampled_from([1, 20, 64, 96, 200, 256]), st.integers(1, 3))
def test_any_parts_give_their_own_weights_and_products(device, data, inputs, rows):
    torch.manual_seed(inputs)
    dense = torch.randn(2, inputs).half()
    parts = data.draw(st.lists(matrices(inputs), min_size=1, max_size=2))
    parts.append(
        QuantisedMatrix((2, inputs), "F16", lambda a, b: dense[a:b], torch.randperm(inputs))
    )
    weight = torch.cat([part.dense() for part in parts])
    bias = torch.randn(len(weight))
    x = torch.randn(rows, inputs).to(device)
    matrix = packed(parts, device, bias=bias)
    assert_product(matrix(x), x, weight, bias)
    assert_product(matrix.widened(x), x, weight, bias)
    tokens = torch.randperm(len(weight))
    assert torch.equal(matrix.look_up(tokens.to(device)).cpu(), weight[tokens])


def test_every_float8_is_read_exactly(device):
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn)
    codes = codes.view(torch.uint8)[codes.float().isfinite(), None].view(codes.dtype)
    matrix = packed([matrix_of(Blocks(codes, 8, 1, Factors(torch.ones(254, 1))))], device)
    assert torch.equal(matrix(torch.ones(1, 1, device=device)).cpu(), codes.float().T)


def test_a_ranks_part_may_cut_through_a_block(device):
    whole, weight = from_gguf(Kind.Q4_K, (5, 768))
    x = torch.randn(2, 192, generator=torch.Generator().manual_seed(0)).to(device)
    assert_product(packed([cut_columns(whole, 1, 4)], device)(x), x, weight[:, 192:384])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "most_bits"),
    [("Q2_K", 3.2), ("Q3_K", 3.6), ("Q4_0", 4.5), ("Q4_K", 4.7), ("Q5_K", 5.7), ("Q6_K", 6.6)],
)
def test_a_matrix_stays_about_as_small_as_its_file(kind, most_bits):
    part, _ = from_gguf(Kind[kind], (256, 1024))
    kernel = Matmuls().linear_kernel(takes_dense=False)
    with torch.profiler.profile(profile_memory=True) as profile:
        matrix = kernel.pack_parts([part], None, torch.device("cpu"), torch.bfloat16)
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    assert int(kind[1]) < 8 * held / part.numel() < most_bits + 0.01
    assert matrix.num_inputs == 1024


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, Kind.Q4_K], ids=["dense", "Q4_K"])
def test_a_row_has_the_same_bits_in_any_tile_and_beside_any_rows(device, kind):
    from specfleet_workers.engine.backends.cuda.matmul import CARD_TILES

    torch.manual_seed(0)
    part, weight = from_gguf(kind, (70, 768)) if kind else [torch.randn(70, 768).bfloat16()] * 2
    matrix = packed([part], device, torch.bfloat16, for_logits=True)
    (kernel,) = matrix.kernels
    if device == "cpu":
        kernel.tiles = CARD_TILES
    assert kernel.num_spans == 3
    x = torch.randn(260, 768).to(device, torch.bfloat16)
    widest = matrix(x)  # one program goes through all the spans
    assert_product(widest, x, weight.bfloat16())
    for width in (1, 17, 65):  # each has a program of its own
        rows = torch.randperm(len(x))[:width]
        assert torch.equal(matrix(x[rows]), widest[rows])
    x[1] = torch.nan
    assert torch.equal(matrix(x[:3])[::2], widest[:3:2])


@pytest.mark.slow
@pytest.mark.usefixtures("interpreter")
def test_whichever_program_ends_last_adds_the_spans_in_one_order(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    torch.manual_seed(0)
    matrix = packed([torch.randn(70, 768)], "cpu")
    x = torch.randn(3, 768)
    expected = matrix(x)
    place = builder.set_grid_idx
    for order in [2, 1, 0], [0, 2, 1]:
        monkeypatch.setattr(builder, "set_grid_idx", lambda a, b, c, by=order: place(a, by[b], c))
        assert torch.equal(matrix(-x), -expected)
        assert torch.equal(matrix(x), expected)


@pytest.mark.gpu
def test_a_graph_replays_a_product_of_many_programs_with_the_same_bits():
    """Programs end in any order on a card, and the last must see all the others' sums."""
    torch.manual_seed(0)
    weight = torch.randn(3584, 3584).bfloat16()
    matrix = packed([weight], "cuda", torch.bfloat16, for_logits=True)
    rows = torch.randn(300, 3584).to("cuda", torch.bfloat16)
    expected = matrix(rows)
    assert_product(expected, rows, weight)
    x = rows[:8].clone()
    replay = capturer(x.device)(lambda: matrix(x))
    for first in range(len(rows) - 8):
        x.copy_(rows[first : first + 8])
        assert torch.equal(replay(), expected[first : first + 8])
