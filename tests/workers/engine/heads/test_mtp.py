"""An MTP layer gives its reference's logits, from each kind of file that may hold it."""

import shutil
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints, every_family, gguf_files, models, multimodal
from tests.support.heads.mtp import Mtp
from tests.support.heads.rounds import head_follows, head_is_near

pytestmark = pytest.mark.slow

DENSE, MIXTURE = "qwen3_5_text", "qwen3_5_moe_text"
# Rows of whole blocks, for every format.
IN_BLOCKS = {"hidden_size": 96, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
IN_BLOCKS |= {"initializer_range": 0.05}  # with larger weights, a target magnifies its rounding
EXPERTS_IN_BLOCKS = IN_BLOCKS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


def reference_for(family, tmp_path, **options):
    return Mtp(models.save(models.random_model(family, **options), tmp_path / "target"))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return reference_for(DENSE, tmp_path_factory.mktemp("mtp"), **IN_BLOCKS)


def copy_of(reference, tmp_path):
    return shutil.copytree(reference.target, tmp_path / "copy")


def with_head(name, **settings):
    return models.load(str(name), head=str(name), **settings)


@pytest.mark.parametrize(
    ("family", "kernel", "options"),
    [
        (DENSE, "native", {}),
        (DENSE, "portable", {"shards": 3}),
        (MIXTURE, "native", {"split_experts": False}),
        (MIXTURE, "portable", {}),
    ],
)
def test_a_checkpoints_layer_follows_its_reference(family, kernel, options, tmp_path):
    reference = reference_for(family, tmp_path, tie_word_embeddings=kernel == "native")
    name = reference.add_to(copy_of(reference, tmp_path), **options)
    head_follows(with_head(name, kernel=kernel), reference, atol=2e-3)


def test_qwen3_next_has_the_same_layer(tmp_path):
    reference = Mtp(models.save(every_family.tiny_model("qwen3_next"), tmp_path / "target"))
    head_follows(with_head(reference.add_to(copy_of(reference, tmp_path))), reference, atol=2e-3)


@pytest.mark.parametrize("prefix", ["mtp.", "model.language_model.mtp."])
def test_it_is_found_in_a_multimodal_checkpoint(prefix, reference, tmp_path):
    name = models.save(multimodal.random_model("qwen3_5", **IN_BLOCKS), tmp_path)
    head_follows(with_head(reference.add_to(name, 2, prefix=prefix)), reference, atol=2e-3)


def test_it_is_found_in_a_file_beside_the_model_and_its_further_layers_are_left(
    reference, tmp_path
):
    folder = copy_of(reference, tmp_path)
    further = {"mtp.layers.1.input_layernorm.weight": torch.ones(96)}
    save_file(reference.tensors() | further, folder / "model_mtp.safetensors")
    head_follows(with_head(folder), reference, atol=2e-3)


def test_the_speculators_layout_follows_its_reference(tmp_path):
    reference = reference_for(MIXTURE, tmp_path)
    head = reference.save_as_speculators(tmp_path / "head")
    head_follows(models.load(reference.target, head=head), reference, atol=2e-3)


def fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    scales = scale.expand(*(-(-size // 32) for size in weight.shape))
    return {
        "weight": codes,
        "weight_scale_inv": scales,
        "input_scale": scale,
    }, codes.float() * scale


def int8_by_row(weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    codes = (weight / scales).round().to(torch.int8)
    return {"weight": codes, "weight_scale": scales}, codes * scales


INT8 = {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": True}
FORMATS = {
    "gptq": (checkpoints.gptq, {"bits": 4, "group_size": 32}),
    "awq": (checkpoints.awq, {"bits": 4, "group_size": 32}),
    "fp8": (fp8, {"weight_block_size": [32, 32]}),
    "compressed-tensors": (
        int8_by_row,
        {
            "format": "int-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": INT8}},
        },
    ),
}


@pytest.mark.parametrize(
    ("method", "family"),
    [("gptq", DENSE), ("awq", DENSE), ("fp8", MIXTURE), ("compressed-tensors", DENSE)],
)
def test_a_quantised_checkpoints_layer_has_its_exact_weights(method, family, tmp_path):
    """As in published ones, the joining matrix and the routers stay dense."""
    format, config = FORMATS[method]
    model = models.random_model(family, **(EXPERTS_IN_BLOCKS if family == MIXTURE else IN_BLOCKS))
    quantise = checkpoints.in_layers(format)
    name, twin = checkpoints.write(model, tmp_path, config | {"quant_method": method}, quantise)
    reference = Mtp(twin)
    tensors = load_file(Path(name, "model.safetensors"))
    for key, weight in reference.tensors().items():
        layer = key.removesuffix(".weight")
        if result := weight.dim() == 2 and quantise(layer, weight):
            tensors |= {f"{layer}.{part}": values for part, values in result[0].items()}
            weight.copy_(result[1])
        else:
            tensors[key] = weight
    checkpoints.save_tensors(tensors, Path(name), shards=2)
    head_follows(with_head(name, kernel="portable"), reference, atol=2e-3)


def rounded(model, kind):
    """Makes the matrices such as `kind` holds exactly."""
    for weight in model.state_dict().values():
        if weight.dim() > 1 and not weight.shape[-1] % 32:
            stored = gguf.quantize(weight.numpy(), kind)
            weight.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
    return model


@pytest.mark.parametrize(("family", "shard_tensors"), [(DENSE, 0), (MIXTURE, 30)])
def test_a_gguf_files_layer_follows_its_reference(family, shard_tensors, tmp_path):
    model = models.random_model(family, **(EXPERTS_IN_BLOCKS if family == MIXTURE else IN_BLOCKS))
    target = models.save(gguf_files.as_stored(model, "Q8_0"), tmp_path / "target")
    reference = rounded(Mtp(target), gguf.GGMLQuantizationType.Q8_0)
    name = reference.save_gguf(tmp_path / "m.gguf", "Q8_0", shard_tensors=shard_tensors)
    head_follows(with_head(name, kernel="portable"), reference, atol=2e-3)
    head_is_near(with_head(name, kernel="native"), reference)


def test_a_gguf_file_of_the_layer_alone_serves_beside_a_checkpoint(reference, tmp_path):
    reference.save_gguf(tmp_path / "mtp-m-F32.gguf", alone=True)
    head_follows(models.load(reference.target, head=f"{tmp_path}:F32"), reference, atol=2e-3)


def test_a_gguf_layer_without_a_final_norm_has_the_models(reference, tmp_path):
    reference = Mtp(reference.target)
    norm = models.stock_model(reference.target).model.norm
    reference.body.model.norm.load_state_dict(norm.state_dict())
    changed = {
        "blk.4.nextn.shared_head_norm.weight": None,
        "blk.4.nextn.embed_tokens.weight": torch.ones(300, 96),
    }
    name = reference.save_gguf(tmp_path / "m.gguf", tensors=changed)
    head_follows(with_head(name), reference, atol=2e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"kv_dtype": "float16"},
        {"quantize": "int8", "head_quantize": "int8"},
    ],
)
def test_it_stays_near_its_reference_in_fewer_bits(settings, reference, tmp_path, device):
    name = reference.add_to(copy_of(reference, tmp_path))
    head_is_near(with_head(name, device=device, **settings), reference)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_the_targets_fingerprint_and_bits_are_those_without_it(is_gguf, reference, tmp_path):
    if is_gguf:
        name = reference.save_gguf(tmp_path / "m.gguf", "Q8_0")
    else:
        name = reference.add_to(copy_of(reference, tmp_path))
    plain, drafting = models.load(name), with_head(name, head_quantize="auto")
    assert drafting.head
    assert (drafting.fingerprint, drafting.details) == (plain.fingerprint, plain.details)
    assert torch.equal(*(checkpoints.last_logits(e, [5, 6, 7]) for e in (plain, drafting)))


def truncated(folder, tensors):
    save_file(tensors, path := folder / "mtp.safetensors")
    path.write_bytes(path.read_bytes()[:-100])


def changed(name, value):
    def save(folder, tensors):
        kept = {key: t for key, t in (tensors | {name: value}).items() if t is not None}
        save_file(kept, folder / "mtp.safetensors")

    return save


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda folder, tensors: None, "its files hold no MTP layers"),
        (truncated, "mtp.safetensors is truncated or damaged"),
        (changed("mtp.fc.weight", None), "mtp.safetensors lacks 1 weights, such as fc.weight"),
        (changed("mtp.norm.weight", torch.ones(5)), "norm.weight in mtp.safetensors has the shape"),
        (changed("mtp.fc.weight", torch.ones(96, 192).char()), "is quantised, but config.json"),
    ],
)
def test_a_target_loads_without_a_layer_that_does_not(save, cause, reference, tmp_path, caplog):
    save(folder := copy_of(reference, tmp_path), reference.tensors())
    assert with_head(folder).head is None
    assert cause in caplog.text
