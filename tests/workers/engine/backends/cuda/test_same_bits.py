"""Whole models on the Triton matmul: their bits in any tree or batch, and the start-up trial."""

from unittest.mock import DEFAULT, patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.model.families import can_fuse
from specfleet_workers.engine.backends import backend
from specfleet_workers.engine.backends.cuda import delta_trial, matmul_trial
from specfleet_workers.engine.backends.cuda.matrix import TritonMatrix
from specfleet_workers.engine.backends.cuda.same_bits import MATMUL, RECURRENT_KERNEL, WIDE_TILES
from specfleet_workers.engine.backends.cuda.tuning import SAME_BITS
from specfleet_workers.engine.batch import Batch, Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.weights.skeleton import expert_modules
from tests.support import checkpoints, gguf_files, models
from tests.support.every_family import CONFIGS, tiny_model
from tests.support.passes import assert_stock, rounds_equal_transformers, run
from tests.support.quantising import save_with_twin

pytestmark = pytest.mark.slow

ONE_LAYER = {"num_hidden_layers": 1}
SMALL = {
    "llama": ONE_LAYER,
    "gemma3_text": ONE_LAYER | {"layer_types": ["sliding_attention"]},
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}


def saved(folder, family="llama"):
    return models.save(models.random_model(family, **SMALL.get(family, ONE_LAYER)), folder)


def load(folder, device, **settings):
    """As a card does by default, but without graphs, and with a trial that is short on a CPU."""
    asked = {"kernel": "triton", "attention": "paged", "max_context": 24} if device == "cpu" else {}
    return models.load(folder, device=device, **{"graph_rows": 0} | asked | settings)


def load_for_matmul(folder, device, **settings):
    return models.load(folder, device=device, kernel="triton", attention="portable", **settings)


def begun(engine, tokens):
    (sequence := Sequence(engine.cache)).commit(0, tokens)
    return sequence


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {}), ("llama", {"quantize": "int4"}), ("gemma3_text", {}), ("qwen3_5_text", {})],
    ids=["fused", "quantised", "transformers", "recurrent"],
)
def test_a_path_through_a_tree_has_the_bits_of_plain_decoding(device, family, options, tmp_path):
    engine = load(saved(tmp_path, family), device, dtype="bfloat16", prefix_cache=0, **options)
    assert (engine.kernel, engine.tuning.same_bits) == ("triton", True)
    assert not engine.tuning.switched_off
    prompt, path = list(range(40, 54)), [7, 8, 9]

    plain = begun(engine, prompt)
    expected = []
    for token in [*path, 0]:
        expected += run(engine, [plain])
        plain.commit(len(plain.tokens), [token])

    sequence = begun(engine, prompt)
    sequence.tree = TokenTree([5, 7, 6, 8, 9], [ROOT, ROOT, 1, 1, 3], [0.0] * 5, [False] * 5)
    _, logits = run(engine, [begun(engine, [90, 91, 92]), sequence])
    assert torch.equal(logits[[0, 2, 4, 5]], torch.cat(expected))
    assert not torch.equal(logits, logits.bfloat16().float())


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "qwen3_5_text"])
def test_rounds_on_the_kernels_equal_transformers(device, family, tmp_path):
    folder = models.save(models.random_model(family, **SMALL.get(family, {})), tmp_path)
    engine = load_for_matmul(folder, device)
    assert (engine.kernel, engine.tuning.switched_off) == ("triton", {})
    rounds_equal_transformers(folder, engine)


class Sums(TorchDispatchMode):
    """Notes each of torch's operations that may add numbers up in an order of its own."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        is_outer_product = name == "bmm" and args[0].shape[-1] == 1  # as for RoPE's angles
        if not (torch.Tag.pointwise in operation.tags or operation.is_view or is_outer_product):
            self.names.add(name)
        return operation(*args, **kwargs or {})


# These only make or move numbers, but for the layer norm, which a card does row by row.
HARMLESS = {
    *("arange", "cat", "copy_", "empty", "index", "new_empty", "ones", "stack"),
    *("_to_copy", "_unsafe_view", "native_layer_norm"),
}


@pytest.mark.usefixtures("interpreter")
def test_no_family_that_runs_through_transformers_leaves_a_sum_to_torch(tmp_path):
    """It lists a pass's operations, so no kernel has to run, nor its trial. Mixtures are apart."""
    from triton.runtime.interpreter import InterpretedFunction

    def attend(_layer, query, *_):
        return query.transpose(0, 1)

    left = {}
    for family in CONFIGS:
        model = tiny_model(family)
        if expert_modules(model) or can_fuse(model.config):
            continue
        with (
            patch.object(backend, "tune", lambda engine, **_: engine),
            patch.multiple(matmul_trial, check_products=DEFAULT, check_order=DEFAULT),
            patch.multiple(delta_trial, check_delta_net=DEFAULT, check_delta_order=DEFAULT),
        ):
            engine = load(models.save(model, tmp_path / family), "cpu", dtype="bfloat16")
        (sequence := begun(engine, [5, 6, 7])).reserve(0)
        (batch := Batch(engine.cache)).add(Chunk(sequence, 3))
        tensors = batch.tensors
        with patch.object(InterpretedFunction, "run"), torch.no_grad(), Sums() as sums:
            assert engine.decoder.model(tensors, attend).dtype == torch.float32
        left[family] = sums.names - HARMLESS
    assert len(left) > 30
    assert {family: names for family, names in left.items() if names} == {}


def quantised_as(format, folder):
    """Gives a model's name, the folder of a dense one with the same weights, and settings."""
    if format == "GGUF":
        model = models.random_model(tie_word_embeddings=True, **ONE_LAYER)
        twin = models.save(gguf_files.as_stored(model, "Q5_1"), folder / "twin")
        return gguf_files.save(model, folder / "model.gguf", "Q5_1"), twin, {}
    model = models.random_model("qwen3_moe" if format == "experts" else "llama", **ONE_LAYER)
    if format == "GPTQ":
        return *checkpoints.write_gptq(model, folder, sym=False, desc_act=True), {}
    return *save_with_twin(model, folder, "int4"), {"quantize": "int4"}


@pytest.mark.parametrize("format", ["GGUF", "GPTQ", "int4", "experts"])
def test_quantised_weights_are_never_widened_in_a_pass(device, format, tmp_path):
    name, twin, options = quantised_as(format, tmp_path)
    engine = load_for_matmul(name, device, dtype="float32", **options)
    with patch.object(TritonMatrix, "widened", side_effect=AssertionError):
        ((logits,),) = run(engine, [begun(engine, tokens := [5, 160, 7])])
    assert engine.kernel == "triton"
    assert_stock(twin, logits, tokens)


def test_the_setting_trades_them_away_and_changes_the_fingerprint(device, tmp_path):
    folder = saved(tmp_path)
    kept, traded = (load(folder, device, same_bits=is_kept) for is_kept in (True, False))
    assert "the same bits" in str(kept.tuning)
    assert (traded.tuning.same_bits, traded.tuning.switched_off) == (False, {})
    assert traded.kernel == ("triton" if device == "cpu" else "portable")
    assert kept.fingerprint == traded.fingerprint
    stack = "the GPU's architecture", "torch's version", "Triton's version"
    assert kept.details.keys() - traded.details.keys() == {SAME_BITS, *stack}
    assert kept.details["torch's version"] == torch.__version__


def test_a_mixture_says_why_it_has_not_the_same_bits(device, tmp_path):
    engine = load(saved(tmp_path, "qwen3_moe"), device)
    assert not engine.tuning.same_bits
    assert "mixture" in engine.tuning.switched_off[SAME_BITS]
    assert SAME_BITS not in engine.details


def test_a_cache_in_another_dtype_says_why_it_has_not_the_same_bits(device, tmp_path):
    engine = load(saved(tmp_path), device, dtype="float32", kv_dtype="float16")
    assert (engine.tuning.paged_attention, engine.tuning.same_bits) == (False, False)
    assert "kv_dtype" in engine.tuning.switched_off[SAME_BITS]
    assert engine.kernel == ("triton" if device == "cpu" else "portable")


def spoiled(kind, method, spoil):
    """Lets `spoil` see a call's result and arguments."""
    sound = getattr(kind, method)

    def call(*args):
        spoil(result := sound(*args), *args)
        return result

    return patch.object(kind, method, call)


def test_a_wrong_matmul_is_switched_off_and_the_model_still_serves(device, tmp_path):
    from specfleet_workers.engine.backends.cuda.matmul import MatmulKernel

    name, twin, options = quantised_as("int4", tmp_path)
    with spoiled(MatmulKernel, "__call__", lambda _, _kernel, _x, output: output.mul_(1.001)):
        engine = load(name, device, **options)
        ((logits,),) = run(engine, [begun(engine, tokens := [5, 160, 7])])
    assert "differs from the portable path" in engine.tuning.switched_off[MATMUL]
    assert engine.tuning.switched_off[SAME_BITS] == f"they need {MATMUL}"
    assert (engine.kernel, engine.tuning.same_bits) == ("portable", False)
    assert_stock(twin, logits, tokens)


def test_one_large_bias_does_not_hide_a_wrong_matmul(device, tmp_path):
    from specfleet_workers.engine.backends.cuda.matmul import MatmulKernel

    def spoil(_, kernel, _x, output):
        if kernel._bias is not None:
            output[:, :8] = 0

    model = models.random_model("qwen2")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[0] = 400
    with spoiled(MatmulKernel, "__call__", spoil):
        engine = load_for_matmul(models.save(model, tmp_path), device, dtype="bfloat16")
    assert "differs from the portable path" in engine.tuning.switched_off[MATMUL]


@pytest.mark.parametrize("is_mended", [True, False])
def test_sums_that_follow_the_rows_cost_the_wide_tiles_or_the_same_bits(
    device, is_mended, tmp_path
):
    from specfleet_workers.engine.backends.cuda import matmul

    def spoil(_, kernel, x, output):
        if len(x) > 16 and (len(kernel.tiles) > 1 or not is_mended):
            output *= 1 + 2**-22

    tiles = matmul.Tile(64, 16, 4, 2), matmul.Tile(64, 32, 4, 2)
    with (
        patch.object(matmul, "tiles_for", return_value=tiles),
        spoiled(matmul.MatmulKernel, "__call__", spoil),
    ):
        tuning = load(saved(tmp_path), device).tuning
    assert "sums differ" in tuning.switched_off[WIDE_TILES]
    assert tuning.same_bits == is_mended == (SAME_BITS not in tuning.switched_off)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda output, *_: output.mul_(1.01),
        lambda *args: [stop.zero_() for stop in args[-1][0].stops.values()],
        lambda *args: args[-1][0].inputs[..., -1].add_(1),
    ],
    ids=["outputs", "state", "kept inputs"],
)
def test_a_wrong_recurrent_kernel_is_switched_off(device, spoil, tmp_path):
    from specfleet_workers.engine.backends.cuda.delta_kernel import DeltaKernel

    folder = saved(tmp_path, "qwen3_5_text")
    with spoiled(DeltaKernel, "mix", spoil):
        engine = load_for_matmul(folder, device)
        ((logits,),) = run(engine, [begun(engine, tokens := [5, 160, 7])])
    assert "differs from the portable path" in engine.tuning.switched_off[RECURRENT_KERNEL]
    assert_stock(folder, logits, tokens)
