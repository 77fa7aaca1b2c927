"""The quantiser against llama.cpp's roundings, its twin in torch, and the dense model."""

from types import SimpleNamespace

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from specfleet_common.errors import FatalError
from specfleet_common.settings import DraftSettings
from specfleet_workers.engine.quantiser import matrix
from specfleet_workers.engine.quantiser.importance import norm_gains
from specfleet_workers.engine.quantiser.matrix import quantise
from specfleet_workers.engine.weights.quantised import QuantisedMatrix
from tests.support import checkpoints, every_family, gguf_files, models
from tests.support.passes import rounds_equal_transformers
from tests.support.quantising import save_with_twin, source_of

BITS = [4, 5, 6, 8]


def random_weight(outputs, inputs, seed=0):
    return 0.02 * torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("bits", "kind"), [(4, "Q4_1"), (5, "Q5_1"), (6, "Q5_1"), (8, "Q8_0")])
@pytest.mark.parametrize("inputs", [576, 1024])
def test_the_error_is_below_that_of_llama_cpps_rounding(bits, kind, inputs):
    weight, kind = random_weight(256, inputs), gguf.GGMLQuantizationType[kind]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = quantise(weight, bits).dense()
    assert (ours - weight).square().sum() < 0.95 * (theirs - weight).square().sum()


@pytest.mark.parametrize("mark", ["small column", "large weight", "gain"])
def test_an_input_that_seems_large_is_rounded_with_more_care(mark):
    weight, gains = random_weight(256, 128), torch.ones(128)
    if mark == "small column":
        weight[:, 70] /= 8
    elif mark == "large weight":
        weight[0, 70] = 0.5
    else:
        gains[70] = 60
    errors = (quantise(weight, 4, gains).dense() - weight)[1:].square().mean(0)
    assert errors[70] < errors.median() / 4


@pytest.mark.skipif(not models.has_native_kernels(), reason="needs a C compiler")
@hypothesis_settings(max_examples=40)
@given(
    st.sampled_from(BITS),
    st.integers(1, 19),
    st.integers(1, 11),
    st.sampled_from([1e-30, 1e-6, 1, 1e3]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_torch_gives_the_weights_that_c_gives(bits, outputs, groups, size, dtype):
    weight = (random_weight(outputs, 32 * groups) ** 3 * 1e3 * size).to(dtype)
    weight[0, :32] = size
    native = quantise(weight, bits).dense()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix, "has_library", lambda: False)
        assert torch.equal(quantise(weight, bits).dense(), native)
    least_range = 2**bits * 2.0**-25  # of a grid whose scale is the least float16
    assert (native - weight).abs().max() <= weight.abs().max() / 2 ** (bits - 2) + least_range


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_dtype_changes_no_code_and_the_original_stays_as_it_was(dtype):
    weight = random_weight(64, 128).half().bfloat16().float()  # which all three hold exactly
    stored = weight.to(dtype, copy=True)
    assert torch.equal(quantise(stored, 4).dense(), quantise(weight.clone(), 4).dense())
    assert torch.equal(stored.float(), weight)


@pytest.mark.parametrize("bits", BITS)
def test_groups_of_equal_weights_keep_their_value(bits):
    weight = torch.tensor([0.0, 0.3, -7.0, 60_000.0])[:, None].expand(4, 96)
    torch.testing.assert_close(quantise(weight, bits).dense(), weight, rtol=0.01, atol=0)


# Sizes that are multiples of 32, in place of the tiny models' own.
ROUND_SIZES = {
    "gpt2": {},
    "gemma4_text": {"hidden_size": 64, "hidden_size_per_layer_input": 32},
    "qwen3_5_moe_text": {
        "hidden_size": 64,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 96,
    },
}
KEPT_DENSE = ("in_proj_a", "in_proj_b", "shared_expert_gate", "router.proj")


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
@pytest.mark.slow
def test_each_family_runs_its_quantised_weights(family, tmp_path):
    model = models.random_model(family, **ROUND_SIZES.get(family, {"hidden_size": 64}))
    folder, twin = save_with_twin(model, tmp_path, "int4")
    source = source_of(folder, quantize="int4")
    quantised = [m for m in source.matrices if not m.endswith(KEPT_DENSE)]
    for m in source.matrices:
        assert isinstance(source.tensors[f"{m}.weight"], QuantisedMatrix) == (m in quantised)
    others = {m.rpartition(".")[2] for m in quantised if norm_gains(source, m) is None}
    others = {leaf for leaf in others if not leaf.startswith("per_layer")}
    assert others <= {"o_proj", "out_proj", "down_proj", "c_proj"}
    rounds_equal_transformers(twin, models.load(folder, quantize="int4", kernel="portable"))


def test_gemma_4s_table_of_per_layer_inputs_is_quantised_and_its_router_is_not(tmp_path):
    sizes = ROUND_SIZES["gemma4_text"]
    model = models.random_model("gemma4_text", **models.GEMMA4_MIXTURE | sizes)
    tensors = source_of(models.save(model, tmp_path), quantize="int4").tensors
    assert isinstance(tensors["model.embed_tokens_per_layer.weight"], QuantisedMatrix)
    assert isinstance(tensors["model.layers.0.experts.0.up_proj.weight"], QuantisedMatrix)
    assert isinstance(tensors["model.layers.0.router.proj.weight"], torch.Tensor)


@pytest.mark.slow
@pytest.mark.parametrize("family", every_family.CONFIGS)
def test_every_type_runs_its_quantised_weights(family, tmp_path):
    folder, twin = save_with_twin(every_family.tiny_model(family), tmp_path, "int8")
    engine = models.load(folder, quantize="int8", kernel="portable")
    logits = checkpoints.last_logits(engine, prompt := list(range(10, 29)))
    torch.testing.assert_close(logits, models.stock_logits(twin, prompt), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "overrides", "norms"),
    [
        ("qwen3_5_text", {}, {"linear_attn.in_proj_qkv": "input_layernorm"}),
        ("olmo2", {}, {"mlp.up_proj": None, "self_attn.q_proj": None}),
        (
            "gemma4_text",
            models.GEMMA4_MIXTURE,
            {
                "mlp.up_proj": "pre_feedforward_layernorm",
                "experts.1.up_proj": "pre_feedforward_layernorm_2",
            },
        ),
    ],
)
@torch.no_grad()
def test_the_gains_are_those_of_the_norm_before_a_matrix(family, overrides, norms):
    model = models.random_model(family, **overrides)
    source = SimpleNamespace(skeleton=model, tensors=model.state_dict())
    for layer, norm in norms.items():
        gains = norm_gains(source, f"model.layers.0.{layer}")
        if norm is None:
            assert gains is None
        else:
            ones = torch.ones(model.config.hidden_size)
            torch.testing.assert_close(gains, getattr(model.model.layers[0], norm)(ones).abs())


def test_a_dense_gguf_file_gets_the_weights_of_its_original(tiny, tmp_path):
    gguf_files.save(models.random_model(), path := tmp_path / "dense.gguf")
    ours, expected = (source_of(name, quantize="int4").tensors for name in (str(path), tiny))
    matrices = [name for name, weight in expected.items() if len(weight.shape) == 2]
    assert all(torch.equal(ours[name].dense(), expected[name].dense()) for name in matrices)


def test_a_tied_embedding_is_a_targets_head_and_stays_dense_in_a_drafter(tmp_path):
    folder = models.save(models.random_model("qwen2", intermediate_size=80), tmp_path)
    target = source_of(folder, quantize="int4").tensors
    assert target["model.embed_tokens.weight"] is target["lm_head.weight"]
    assert isinstance(target["model.layers.0.mlp.down_proj.weight"], torch.Tensor)  # 80 inputs
    drafter = source_of(folder, DraftSettings, quantize="int4").tensors
    assert isinstance(drafter["model.embed_tokens.weight"], torch.Tensor)
    assert isinstance(drafter["lm_head.weight"], QuantisedMatrix)


def test_the_fingerprint_tells_the_recipes_apart(tiny):
    sources = [source_of(tiny, quantize=name) for name in (None, "int8", "int4", "int4")]
    prints = [source.fingerprint(torch.device("cpu"), torch.float32) for source in sources]
    assert len(set(prints)) == 3
    assert prints[2] == prints[3]


def test_a_quantised_checkpoint_is_refused(tmp_path):
    folder, _ = checkpoints.write_gptq(models.random_model(), tmp_path)
    with pytest.raises(FatalError, match="quantised already"):
        models.load(folder, quantize="int4")


@pytest.mark.parametrize(
    ("value", "fault"), [(torch.nan, "not finite"), (-torch.inf, "not finite"), (1e9, "beyond")]
)
def test_a_weight_that_no_code_can_hold_is_refused_by_name(value, fault, tmp_path):
    model = models.random_model()
    model.model.layers[1].mlp.up_proj.weight.data[50, 33] = value
    with pytest.raises(FatalError, match=rf"layers\.1\.mlp\.up_proj\.weight .* {fault}"):
        models.load(models.save(model, tmp_path), quantize="int8")
