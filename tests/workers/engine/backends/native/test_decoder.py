"""The C kernels. `test_engine.py` compares their decoder with transformers."""

import pytest
import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.model.families import FAMILIES
from specfleet_workers.engine.backends.native import library
from specfleet_workers.engine.backends.native.decoder import NativeDecoder
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.models.fused import FusedModel
from tests.support import gguf_files, models
from tests.support.passes import runner_of

OTHER_FAMILIES = [
    *((name, {}) for name, row in FAMILIES.items() if row.is_native and not row.is_llama_shaped),
    ("gemma4_text", models.GEMMA4_MIXTURE),
]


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


def branching_tree():
    parents = [ROOT, ROOT, 0, 1, 1, 4, 2, 5, 7, 8, 3, 9]
    return TokenTree(list(range(50, 62)), parents, [0.0] * 12, [False] * 12)


def checked_rows(engine, prompt):
    """Gives each row of a tree with its tokens, having checked it against plain decoding."""
    assert isinstance(engine.decoder, NativeDecoder)
    tree = branching_tree()
    rows = logits_after(engine, prompt, tree, beside=[[5] * 7, [6]])
    texts = [prompt + tree.path_tokens(node) for node in range(ROOT, len(tree))]
    for tokens, row in zip(texts, rows, strict=True):
        assert torch.equal(row, logits_after(engine, tokens)[0])
        assert torch.equal(row, logits_one_by_one(engine, tokens, len(prompt) - 2))
    return zip(texts, rows, strict=True)


def logits_one_by_one(engine, tokens, start):
    sequence = Sequence(engine.cache)
    for end in range(start, len(tokens) + 1):
        sequence.commit(0, tokens[:end])
        assert sequence.reserve(0)
        (logits,) = engine.run([Chunk(sequence, sequence.num_uncached)])
    sequence.evict()
    return logits[0]


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("auto", 2e-4), ("float16", 3e-2)])
@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_a_node_gets_the_very_logits_of_plain_decoding(tmp_path, family, kv_dtype, tolerance):
    folder = models.save(models.random_model(family).bfloat16(), tmp_path)
    engine = models.load(folder, kernel="native", prefix_cache=0, kv_dtype=kv_dtype)
    for tokens, row in checked_rows(engine, list(range(10, 103))):
        expected = models.stock_logits(folder, tokens)
        torch.testing.assert_close(row, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("quantize", [None, pytest.param("int4", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "options"), OTHER_FAMILIES)
def test_that_holds_for_every_family(tmp_path, family, options, quantize):
    folder = models.save(models.random_model(family, **options).bfloat16(), tmp_path)
    engine = models.load(folder, kernel="native", prefix_cache=0, quantize=quantize)
    assert (
        len({row.numpy().tobytes() for _, row in checked_rows(engine, list(range(10, 38)))}) == 13
    )


def test_a_tie_goes_to_the_first_experts_and_no_other_is_read(tmp_path):
    model = models.random_model("mixtral")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.gate.weight.zero_()
            layer.mlp.experts.down_proj[2:] = torch.nan
    engine = models.load(models.save(model, tmp_path), kernel="native")
    with torch.no_grad():
        for layer in model.model.layers:  # any router now gives the first two equal shares
            layer.mlp.gate.weight.data = layer.mlp.gate.weight[:2]
        expected = model(torch.tensor([[5, 6, 7]])).logits[0, -1]
    torch.testing.assert_close(logits_after(engine, [5, 6, 7])[0], expected, atol=2e-4, rtol=0)


def test_the_keys_of_another_family_change_nothing(tmp_path):
    stray = {"final_logit_softcapping": 2.0, "hidden_activation": "gelu_pytorch_tanh"}
    folder = models.save(models.random_model(**stray, hidden_size_per_layer_input=16), tmp_path)
    (logits,) = logits_after(models.load(folder, kernel="native"), [5, 6, 7])
    torch.testing.assert_close(logits, models.stock_logits(folder, [5, 6, 7]), atol=2e-4, rtol=0)


def test_a_soft_cap_leaves_the_logits_that_were_not_wanted_alone(tmp_path):
    folder = models.save(models.random_model("gemma2"), tmp_path)
    engine = models.load(folder, drafter=True, kernel="native")
    sequence = Sequence(engine.cache)
    sequence.commit(0, [7, 8])
    sequence.reserve(0)
    sequence.wanted_tokens = 1
    ((row,),) = engine.run([Chunk(sequence, 2)])
    assert row[0].isfinite()
    assert row[-1].isneginf()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["F16", "BF16", *gguf_files.QUANTISED_KINDS])
def test_that_holds_for_every_type_of_weight(tmp_path, kind):
    model = models.random_model(**gguf_files.WIDE, num_hidden_layers=1)
    file = gguf_files.save(model, tmp_path / "model.gguf", kind)
    engine = models.load(file, kernel="native", prefix_cache=0)
    assert engine.cache.shape.dtype == (torch.float32 if "F16" in kind else torch.float16)
    *_, (tokens, row) = checked_rows(engine, list(range(10, 25)))
    expected = gguf_files.as_stored(model, kind)(torch.tensor([tokens])).logits[0, -1]
    assert (row - expected).norm() < 0.06 * expected.norm()


def test_a_16_bit_cache_holds_the_nearest_finite_values(tmp_path):
    model = models.random_model()
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(torch.logspace(-9, 6, 32)[:, None])
    folder = models.save(model, tmp_path)
    stored = []
    for kv_dtype in ("float32", "float16"):
        engine = models.load(folder, kernel="native", kv_dtype=kv_dtype)
        logits_after(engine, list(range(96)))
        stored.append(torch.stack([pool[:, :96] for pool in engine.cache.pools[0]]))
    assert stored[0].abs().max() > 65504
    assert torch.equal(stored[1], stored[0].clamp(-65504, 65504).half())


@pytest.mark.parametrize("layer", ["k_proj", "v_proj"])
def test_a_16_bit_cache_hides_no_nan(tmp_path, layer):
    model = models.random_model()
    with torch.no_grad():
        getattr(model.model.layers[0].self_attn, layer).weight[0, 0] = torch.nan
    engine = models.load(models.save(model, tmp_path), kernel="native", kv_dtype="float16")
    assert logits_after(engine, [5, 6]).isnan().all()


@pytest.mark.parametrize("quantize", ["none", "auto"])
def test_only_the_logits_near_wanted_tokens_are_worked_out(tmp_path, quantize):
    folder = models.save(models.random_model(), tmp_path)
    engine = models.load(folder, drafter=True, kernel="native", quantize=quantize)
    whole = logits_after(engine, [7, 8])[0]
    sequences = [Sequence(engine.cache), Sequence(engine.cache)]
    for sequence, token in zip(sequences, (3, len(whole) - 1), strict=True):
        sequence.commit(0, [7, 8])
        sequence.reserve(0)
        sequence.wanted_tokens = 1 << token
    for (row,) in engine.run([Chunk(sequence, 2) for sequence in sequences]):
        given = row.isfinite()
        assert given[[3, -1, 140]].tolist() == [True, True, False]
        assert torch.equal(row[given], whole[given])
        assert row[~given].isneginf().all()


def test_a_pass_does_not_go_by_the_default_dtype(tiny):
    """transformers changes that for all threads while it loads a model."""
    engine = models.load(tiny, kernel="native", quantize="int8", prefix_cache=0)
    expected = logits_after(engine, [5, 6])
    torch.set_default_dtype(torch.float64)
    try:
        assert torch.equal(logits_after(engine, [5, 6]), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_threads_that_outnumber_the_cores_change_nothing(tiny):
    engine = models.load(tiny, kernel="native", prefix_cache=0)
    expected = logits_after(engine, list(range(40)), branching_tree())
    for threads in (1, 2, 7, 16) * 5:
        torch.set_num_threads(threads)
        assert torch.equal(logits_after(engine, list(range(40)), branching_tree()), expected)
    torch.set_num_threads(3)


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
    (sources / "decoder.c").write_text("long panel_width(void) { return 7; }")
    monkeypatch.setattr(library, "_SOURCES", sources)
    assert build(tmp_path / "first").panel_width() == 7
    (built,) = (tmp_path / "first/specfleet").iterdir()
    whole = built.read_bytes()
    half = whole[: len(whole) // 2]
    for number, damaged in enumerate([b"cut", half, half.ljust(len(whole), b"\0")]):
        (folder := tmp_path / f"{number}/specfleet").mkdir(parents=True)
        (folder / built.name).write_bytes(damaged)
        assert build(folder.parent).panel_width() == 7
    inode = built.stat().st_ino
    assert build(tmp_path / "first").panel_width() == 7
    assert built.stat().st_ino == inode  # a sound one is not built again
    assert build(sources / "decoder.c").panel_width() == 7  # a file, where a folder should be
