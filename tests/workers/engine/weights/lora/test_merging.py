"""Merged adapters, against peft's own model with the adapter beside the weights."""

import json
import os
import shutil
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfleet_common.errors import FatalError
from specfleet_workers.engine.weights.lora.update import Update
from specfleet_workers.engine.weights.quantised import QuantisedMatrix
from specfleet_workers.engine.weights.source import is_quantised
from tests.support import checkpoints, gguf_files, models, multimodal
from tests.support.checkpoints import last_logits, open_source

PROMPT = list(range(10, 29))
UP = "base_model.model.model.layers.1.mlp.up_proj"
LAYERS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def train(model, folder, **options):
    """Saves the model and an adapter with random weights. Gives their folders, and peft's model."""
    import peft

    base = models.save(model, folder / "base")
    options = {"r": 4, "lora_alpha": 6, "target_modules": LAYERS} | options
    adapted = peft.get_peft_model(model.float(), peft.LoraConfig(**options)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder / "adapter")
    return base, str(folder / "adapter"), adapted


def assert_equals_peft(engine, adapted):
    expected = multimodal.logits(adapted, PROMPT)
    torch.testing.assert_close(last_logits(engine, PROMPT), expected, atol=2e-4, rtol=1e-4)
    with adapted.disable_adapter():
        assert (multimodal.logits(adapted, PROMPT) - expected).abs().max() > 0.1


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


PATTERNS = {"rank_pattern": {"v_proj": 2, r"1\.mlp.up_proj": 7}, "alpha_pattern": {"o_proj": 20}}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ROUTER = {"target_modules": [], "target_parameters": ["gate.weight"]}
TABLES = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", PATTERNS | {"use_rslora": True}),
        slow("llama", {"use_dora": True, "modules_to_save": ["lm_head", "input_layernorm"]}),
        slow("qwen2", {"target_modules": ["embed_tokens", "q_proj"], "bias": "all"}),  # it is tied
        slow("llama", {"target_modules": TABLES}),
        slow("llama", {"layers_to_transform": [1], "modules_to_save": ["mlp"]}),
        slow("qwen2", {"target_modules": ["lm_head"]}),
        slow("qwen2", {"target_modules": ["q_proj", "k_proj"], "lora_bias": True}),
        slow("qwen2", {"modules_to_save": ["embed_tokens"]}),
        slow("qwen2", {"modules_to_save": ["lm_head"]}),
        slow("qwen2", {"modules_to_save": TABLES, "ensure_weight_tying": True}),
        slow("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        slow("gemma3_text", {"target_modules": [*LAYERS, "embed_tokens"]}),
        slow("gpt2", {"target_modules": ["c_attn"], "use_dora": True, "modules_to_save": ["c_fc"]}),
        slow("phi3", {"target_modules": "all-linear"}),
        slow("qwen3_5_text", {"target_modules": "all-linear"}),
        slow("gemma4_text", {"target_modules": "all-linear"}),
        slow("gpt_oss", {"target_modules": ["q_proj", "o_proj"]}),
        slow("gpt_oss", {"target_parameters": STACKS, "alpha_pattern": {STACKS[1]: 2}}),
        slow("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3", "gate"]}),
        slow("qwen3_moe", {"target_modules": "all-linear"}),
        slow("qwen3_moe", ROUTER | {"rank_pattern": {"weight": 2}}),
        slow("qwen3_5_moe_text", {"target_parameters": STACKS, "rank_pattern": {STACKS[0]: 3}}),
    ],
)
def test_the_logits_are_those_of_peft(family, options, tmp_path):
    base, adapter, adapted = train(models.random_model(family), tmp_path, **options)
    assert_equals_peft(models.load(base, lora=adapter), adapted)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5", "mistral3"])
def test_an_adapter_of_a_multimodal_model_changes_its_text_model(model_type, tmp_path):
    model = multimodal.random_model(model_type)
    base, adapter, adapted = train(model, tmp_path, target_modules="all-linear")
    assert_equals_peft(models.load(base, lora=adapter), adapted)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A checkpoint in bfloat16, which would round much of the adapter away."""
    model = models.random_model().bfloat16()
    folder = tmp_path_factory.mktemp("lora")
    base = models.save(model, folder / "narrow")
    _, adapter, adapted = train(models.stock_model.__wrapped__(base), folder)
    return base, adapter, adapted


@pytest.fixture
def adapter(trained, tmp_path):
    return Path(shutil.copytree(trained[1], tmp_path / "adapter"))


@pytest.mark.parametrize(
    "settings", [{}, {"kernel": "portable"}, slow({"tensor_parallel": 2, "threads": 2})]
)
def test_the_sum_is_not_rounded_to_the_checkpoints_dtype(trained, settings):
    base, adapter, adapted = trained
    assert not is_quantised(open_source(base, lora=adapter))
    engine = models.load(base, lora=adapter, **settings)
    try:
        assert_equals_peft(engine, adapted)
    finally:
        engine.close()


def test_the_quantiser_takes_the_merged_weights(trained):
    base, adapter, adapted = trained
    name = "model.layers.1.mlp.up_proj"
    layer = adapted.get_submodule(UP)
    merged = layer.weight + layer.get_delta_weight("default")
    matrix = open_source(base, lora=adapter, quantize="int8").tensors[f"{name}.weight"]
    assert type(matrix) is QuantisedMatrix
    assert (matrix.dense() - merged).norm() < 0.1 * (merged - layer.weight).norm()
    logits = last_logits(models.load(base, lora=adapter, quantize="int8"), PROMPT)
    assert torch.cosine_similarity(logits, multimodal.logits(adapted, PROMPT), 0) > 0.99


@pytest.mark.slow
def test_a_dense_gguf_file_takes_an_adapter(tmp_path):
    gguf_files.save(models.random_model(), path := tmp_path / "dense.gguf")
    _, adapter, adapted = train(models.random_model(), tmp_path)
    assert_equals_peft(models.load(str(path), lora=adapter), adapted)


@pytest.mark.slow
def test_an_adapter_of_single_experts_changes_each_alone(adapter, tmp_path):
    """peft wrote these before transformers stacked the experts."""
    model = models.random_model("mixtral")
    base = models.save(model, tmp_path / "base")
    expert = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3"
    right, left = torch.randn(4, 64), torch.randn(96, 4)
    tensors = {f"{expert}.lora_A.weight": right, f"{expert}.lora_B.weight": left}
    save_file(tensors, adapter / "adapter_model.safetensors")
    weight = open_source(base, lora=str(adapter)).tensors[
        "model.layers.1.mlp.experts.2.up_proj.weight"
    ]
    up = model.model.layers[1].mlp.experts.gate_up_proj[2, 96:]
    torch.testing.assert_close(weight.dense(), up + 6 / 4 * left @ right)


@pytest.mark.slow
def test_stacks_whose_factors_an_earlier_peft_may_have_swapped_are_refused(tmp_path):
    model = models.random_model("qwen3_moe")  # whose gate_up_proj is square
    base, adapter, _ = train(model, tmp_path, target_modules=[], target_parameters=STACKS[:1])
    checkpoints.edit_json(Path(adapter, "adapter_config.json"), peft_version="0.18.1")
    with pytest.raises(FatalError, match="an earlier peft may have swapped its factors"):
        open_source(base, lora=adapter)


def test_no_order_of_the_sum_changes_a_bit():
    """A large and a small term, of which a plain sum in float64 would lose some."""
    left = torch.tensor([[1.0, 2.0**-23 + 2.0**-40, 1.0]])
    right = torch.tensor([[1.0], [2.0**-23 + 2.0**-40], [-1.0]])
    sums = {
        Update(left[:, order], right[order], 1.0).merge(torch.zeros(1, 1)).dense().item()
        for order in ([0, 1, 2], [0, 2, 1], [1, 2, 0])
    }
    assert sums == {float(Fraction(1, 2**46))}


def fingerprint_of(base, **settings):
    return open_source(base, **settings).fingerprint(torch.device("cpu"), torch.float32)


def set_config(**values):
    return lambda folder: checkpoints.edit_json(folder / "adapter_config.json", **values)


def set_tensor(name, change):
    def damage(folder):
        tensors = load_file(path := folder / "adapter_model.safetensors")
        tensors[name] = change(tensors.get(name))
        kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
        path.unlink()
        save_file(kept, path)

    return damage


@pytest.mark.slow
def test_the_fingerprint_has_every_weight_and_the_scale_but_not_the_place(
    trained, adapter, tmp_path, monkeypatch
):
    base = trained[0]
    prints = [fingerprint_of(base), fingerprint_of(base, lora=trained[1])]
    tensors = load_file(adapter / "adapter_model.safetensors")
    torch.save(
        tensors, (pickled := shutil.copytree(adapter, tmp_path / "old")) / "adapter_model.bin"
    )
    (pickled / "adapter_model.safetensors").unlink()
    with checkpoints.on_the_hub({"a/b": adapter, "a/c": pickled}, tmp_path / "cache", monkeypatch):
        assert fingerprint_of(base, lora="a/b") == fingerprint_of(base, lora="a/c") == prints[1]
    nudge = set_tensor(f"{UP}.lora_A.weight", lambda t: t.put(torch.tensor([0]), torch.ones(1)))
    for change in (set_config(lora_alpha=7), nudge):
        change(adapter)
        prints.append(fingerprint_of(base, lora=str(adapter)))
    prints.append(fingerprint_of(base, lora=str(adapter), quantize="int8"))
    prints.append(fingerprint_of(base, quantize="int8"))
    assert len(set(prints)) == 6


def set_head(tensor):
    return set_tensor("base_model.model.lm_head.weight", lambda _: tensor)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (shutil.rmtree, "there is no such folder"),
        (lambda f: (f / "adapter_config.json").unlink(), "found no adapter_config.json"),
        (lambda f: (f / "adapter_config.json").write_text("{"), "adapter_config.json is not valid"),
        (lambda f: (f / "adapter_model.safetensors").unlink(), "found no adapter_model"),
        (lambda f: os.truncate(f / "adapter_model.safetensors", 99), "is truncated"),
        (set_config(peft_type="IA3"), "its peft_type is 'IA3', and only LORA is supported"),
        (set_config(task_type="SEQ_CLS"), "does not generate text"),
        (set_config(init_lora_weights="pissa"), "'pissa' may change the base"),
        (set_config(alora_invocation_tokens=[5]), "applies only after certain tokens"),
        (set_config(r=0), "in adapter_config.json, r: should be greater than 0"),
        (set_config(alpha_pattern={"(": 1}), r"the pattern '\(' is wrong"),
        (set_config(r=5), r"lora_A has the shape \[4, \d+\], not \[5, \d+\]"),
        (set_config(use_dora=True), "lacks its lora_magnitude_vector"),
        (set_tensor(f"{UP}.lora_B.weight", lambda t: None), "up_proj lacks its lora_B"),
        (set_tensor(f"{UP}.lora_B.weight", lambda t: t / 0), "not finite"),
        (set_tensor(f"{UP}.lora_B.bias", lambda t: torch.ones(96)), "a bias, for which the model"),
        (set_tensor(f"{UP}.lora_E", lambda t: torch.ones(4)), "has lora_E, which its config does"),
        (set_head(torch.ones(302, 64)), "it has 302 tokens and the model 300"),
    ],
)
def test_an_adapter_that_cannot_be_merged_gets_one_line(trained, adapter, damage, problem):
    damage(adapter)
    with pytest.raises(
        FatalError, match=f"^cannot load the adapter {adapter}: .*{problem}"
    ) as error:
        open_source(trained[0], lora=str(adapter))
    assert "\n" not in str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"hidden_size": 128}, r"has the shape .*; it was trained on .*narrow$"),
        ({"num_hidden_layers": 1}, r"it changes model\.layers\.1.*; it was trained on .*narrow$"),
        (
            {"quantization_config": {"quant_method": "awq"}},
            "the model is quantised; name the dense",
        ),
    ],
)
def test_the_wrong_base_is_refused_before_its_weights_download(
    trained, change, problem, tmp_path, monkeypatch
):
    base = Path(shutil.copytree(trained[0], tmp_path / "base"))
    checkpoints.edit_json(base / "config.json", **change)
    with (
        checkpoints.on_the_hub({"a/b": base}, tmp_path / "cache", monkeypatch) as requests,
        pytest.raises(FatalError, match=problem),
    ):
        open_source("a/b", lora=trained[1])
    assert not [path for path in requests if "safetensors" in path]


@pytest.mark.slow
@pytest.mark.parametrize("beside", [[], ["config.json"], ["config.json", "tokenizer.json"]])
def test_an_adapter_that_is_named_as_the_model_is_told_what_to_do(
    trained, adapter, beside, tmp_path, monkeypatch
):
    for name in beside:
        shutil.copy(Path(trained[0], name), adapter)
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    with checkpoints.on_the_hub({"a/b": adapter}, tmp_path / "cache", monkeypatch):
        for name in (str(adapter), "a/b"):
            advice = f"not a whole model; use --target-model {base} --target-lora {name}$"
            with pytest.raises(FatalError, match=advice):
                models.load(name)
