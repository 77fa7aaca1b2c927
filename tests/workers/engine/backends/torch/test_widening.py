import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from specfleet_workers.engine.backends.cuda.graphs import capturer
from specfleet_workers.engine.backends.torch.widening import WideningMatrix
from specfleet_workers.engine.weights.quantised import Blocks, Factors, QuantisedMatrix
from tests.support.blocks import matrices, matrix_of

CPU = torch.device("cpu")


class NoHostReads(TorchDispatchMode):
    """Fails on an operation whose result, or the shape of it, the host has to wait for."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_mask = operation == torch.ops.aten.index.Tensor and args[1][0].dtype == torch.bool
        assert not is_mask
        if operation != torch.ops.aten.index.Tensor:
            assert torch.Tag.dynamic_output_shape not in operation.tags
            assert torch.Tag.data_dependent_output not in operation.tags
        return operation(*args, **kwargs or {})


def assert_product(actual, x, weight, bias=0):
    error = actual - (x.double() @ weight.double().T + bias)
    assert (error.abs() <= 1e-5 * (x.abs() @ weight.abs().T + 1)).all()


@settings(max_examples=60, deadline=None)
@given(st.data(), st.integers(1, 100), st.integers(0, 3))
def test_any_parts_give_their_own_weights_and_products(data, inputs, rows):
    torch.manual_seed(inputs)
    dense = torch.randn(2, inputs).half()
    parts = data.draw(st.lists(matrices(inputs), min_size=1, max_size=3))
    parts.append(
        QuantisedMatrix((2, inputs), "F16", lambda a, b: dense[a:b], torch.randperm(inputs))
    )
    weight = torch.cat([*(part.dense() for part in parts), dense])
    bias = torch.randn(len(weight))
    x = torch.randn(1, rows, inputs)
    tokens = torch.randperm(len(weight))[None]
    matrix = WideningMatrix([*parts, dense], bias, CPU, torch.float32)
    with NoHostReads():
        product = matrix(x)
        looked_up = matrix.look_up(tokens)
    assert_product(product, x, weight, bias)
    assert torch.equal(looked_up, weight[tokens])


def test_a_matrix_of_many_slabs_stays_as_small_as_its_file():
    codes = torch.randint(16, (2100, 1024), dtype=torch.uint8)
    zeros = torch.randint(-8, 8, (2100, 32), dtype=torch.int8)
    factors = Factors(torch.randn(2100, 4).half(), zeros.flip(0), 8)
    part = matrix_of(Blocks(codes, 4, 32, factors, zeros, factors))
    with torch.profiler.profile(profile_memory=True) as profile:
        matrix = WideningMatrix([part], None, CPU, torch.float32)
    held = sum(event.self_cpu_memory_usage for event in profile.events())
    assert 4 < 8 * held / part.numel() < 5
    x = torch.randn(3, 1024)
    assert_product(matrix(x), x, part.dense())


@settings(max_examples=30, deadline=None)
@given(matrices(64))
def test_a_narrow_dtype_gives_the_nearest_weights(part):
    matrix = WideningMatrix([part], None, CPU, torch.bfloat16)
    with NoHostReads():
        weights = matrix(torch.eye(64).bfloat16()).T
    largest = float(part.dense().abs().max())
    torch.testing.assert_close(weights.float(), part.dense(), rtol=2**-8, atol=largest * 2**-22)


@pytest.mark.gpu
@settings(max_examples=30, deadline=None)
@given(matrices(96))
def test_a_graph_captures_products_and_look_ups(part):
    device = torch.device("cuda")
    matrix = WideningMatrix([part], None, device, torch.float32)
    tokens = torch.zeros(3, dtype=torch.long, device=device)
    replay = capturer(device)(lambda: matrix(matrix.look_up(tokens)))
    tokens += torch.randint(len(part), (3,), device=device)
    assert_product(replay().cpu(), part.dense()[tokens.cpu()], part.dense())
