"""The C kernels. `test_engine.py` compares their decoder with transformers."""

import pytest
import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_workers.engine.backends.native import library
from specfleet_workers.engine.backends.native.decoder import NativeDecoder
from specfleet_workers.engine.backends.native.matrix import Matrix
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.models.fused import FusedModel
from tests.support import models
from tests.support.passes import runner_of

pytestmark = pytest.mark.skipif(not models.has_native_kernels(), reason="needs cc with OpenMP")

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@pytest.fixture(params=["cc", "cc -DLANES=16 -O1", "cc -DLANES=4 -O1"])
def any_width(request, monkeypatch):
    """The layouts of AVX-512 and of Arm, on whatever instructions this machine has."""
    monkeypatch.setenv("CC", request.param)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def logits_after(engine, tokens, tree=None, beside=()):
    sequences = [Sequence(engine.cache) for _ in range(1 + len(beside))]
    for sequence, prompt in zip(sequences, [*beside, tokens], strict=True):
        sequence.commit(0, prompt)
    sequences[-1].tree = tree or TokenTree()
    assert all(sequence.reserve(len(sequence.tree)) for sequence in sequences)
    logits = engine.run([Chunk(sequence, sequence.num_uncached) for sequence in sequences])[-1]
    for sequence in sequences:
        sequence.evict()
    return logits


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_weight_is_kept_exactly_in_the_smallest_format(any_width, dtype):
    weight = random(131, 37) * torch.logspace(-8, 3, 37)
    weight[0, :3] = torch.tensor([-0.0, 2**-24, -65504])
    matrix = Matrix(weight := weight.to(dtype).float(), None)
    assert matrix.format == FORMATS[dtype]
    assert torch.equal(matrix(torch.eye(37)).T, weight)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (64, 300), (1030, 70)])
def test_a_row_is_right_and_the_same_beside_any_others(any_width, inputs, outputs):
    weight, bias, x = (
        random(outputs, inputs).bfloat16().float(),
        random(outputs),
        random(200, inputs),
    )
    matrix = Matrix(weight, bias)
    whole = matrix(x)
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(whole.double(), expected, atol=2e-4, rtol=0)
    for rows in range(18):
        assert torch.equal(matrix(x[:rows]), whole[:rows])


def test_eight_bits_are_within_a_step_of_each_weight(any_width):
    weight = random(70, 80) * torch.logspace(-2, 2, 70)[:, None]
    errors = (Matrix(weight, None, lossy=True)(torch.eye(80)).T - weight).abs()
    steps = errors / weight.abs().amax(1, keepdim=True) * 127
    assert 0.1 < steps.mean() < 0.26
    assert steps.max() < 0.51


@pytest.mark.parametrize("x", [torch.ones(7, 4096), random(7, 4096) ** 9, torch.zeros(1, 4096)])
def test_integer_sums_neither_overflow_nor_lose_small_inputs(any_width, x):
    weight = random(5, 4096).sign()
    weight[0], before = 1, x.clone()
    errors = (Matrix(weight, None, lossy=True)(x) - x @ weight.T).abs()
    assert (errors <= 0.005 * x.abs().amax(1, keepdim=True) + 1e-4 * x.abs().sum(1, True)).all()
    assert torch.equal(x, before)


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_a_node_gets_the_very_logits_of_plain_decoding(any_width, tmp_path, family):
    folder = models.save(models.random_model(family).bfloat16(), tmp_path)
    engine = models.load(folder, kernel="native", prefix_cache=0)
    assert isinstance(engine.decoder, NativeDecoder)
    prompt = list(range(10, 39))
    parents = [ROOT, ROOT, 0, 1, 1, 4, 2, 5, 7, 8, 3, 9]
    tree = TokenTree(list(range(50, 62)), parents, [0.0] * 12, [False] * 12)
    rows = logits_after(engine, prompt, tree, beside=[[5] * 7, [6]])
    for node, row in zip(range(ROOT, len(tree)), rows, strict=True):
        tokens = prompt + tree.path_tokens(node)
        assert torch.equal(row, logits_after(engine, tokens)[0])
        torch.testing.assert_close(row, models.stock_logits(folder, tokens), atol=2e-4, rtol=0)


def test_rows_of_the_wrong_kind_are_refused():
    matrix = Matrix(random(8, 16), None)
    for x in (random(2, 15), random(2, 16).double()):
        with pytest.raises(ValueError, match="float32 rows of 16"):
            matrix(x)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc -no-such-flag"])
def test_without_a_compiler_torch_serves(tiny, monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    engine = models.load(tiny)
    assert isinstance(runner_of(engine), FusedModel)
    assert "native" not in engine.kernel


def test_the_cache_may_be_damaged_or_unusable(tmp_path, monkeypatch):
    def build(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        return library._load.__wrapped__("cc")

    (sources := tmp_path / "sources").mkdir()
    (sources / "decoder.c").write_text("long packed_bytes(void) { return 7; }")
    monkeypatch.setattr(library, "_SOURCES", sources)
    assert build(tmp_path / "first").packed_bytes() == 7
    (built,) = (tmp_path / "first/specfleet").iterdir()
    (tmp_path / "second/specfleet").mkdir(parents=True)
    (tmp_path / "second/specfleet" / built.name).write_text("cut")
    assert build(tmp_path / "second").packed_bytes() == 7
    assert build(sources / "decoder.c").packed_bytes() == 7  # a file, where a folder should be
