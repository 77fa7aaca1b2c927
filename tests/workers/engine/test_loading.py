import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfleet_common.errors import FatalError
from specfleet_workers.engine import loading
from specfleet_workers.engine.backends import probe
from specfleet_workers.engine.backends.native.matrix import NATIVE
from specfleet_workers.engine.backends.torch import kernels
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support import models

PROMPT = list(range(10, 30))
# Whether this machine should run a kernel. A test skips only those that it should not.
EXPECTED = {
    "native": models.has_native_kernels,
    "int8": lambda: "fbgemm" in torch.backends.quantized.supported_engines,
    "fp16": lambda: "fbgemm" in torch.backends.quantized.supported_engines,
    "onednn": torch.backends.mkldnn.is_available,
    "portable": lambda: True,
}


def logits_of(engine):
    sequence = Sequence(engine.cache)
    sequence.commit(0, PROMPT)
    sequence.reserve(0)
    return engine.run([Chunk(sequence, len(PROMPT))])[0][0].cpu()


def needs(kernel):
    if kernel not in probe.working_kernels([kernel, kernels.PORTABLE], "auto", torch.float32, 64):
        assert not EXPECTED[kernel.name](), f"the probe refused the {kernel.name} kernel"
        pytest.skip(f"this machine has no {kernel.name} kernel")


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return models.save(models.random_model("qwen2").bfloat16(), tmp_path_factory.mktemp("narrow"))


@pytest.mark.parametrize("kernel", [NATIVE, kernels.FP16, kernels.ONEDNN, kernels.PORTABLE])
def test_each_exact_kernel_equals_transformers(narrow, kernel):
    needs(kernel)
    engine = models.load(narrow, kernel=kernel.name)
    assert engine.kernel == kernel.name
    expected = models.stock_logits(narrow, PROMPT)
    torch.testing.assert_close(logits_of(engine), expected, atol=1e-4, rtol=0)


def test_lossy_choices_stay_close(narrow):
    needs(kernels.INT8)
    expected = models.stock_logits(narrow, PROMPT)
    for options in ({"drafter": True, "kernel": "int8"}, {"dtype": "bfloat16"}):
        assert (
            torch.cosine_similarity(logits_of(models.load(narrow, **options)), expected, 0) > 0.97
        )


def test_weights_that_float16_would_change_take_another_kernel(tiny, tmp_path):
    needs(kernels.FP16)
    assert "fp16" not in models.load(tiny, kernel="fp16").kernel  # a float32 checkpoint
    model = models.random_model().bfloat16()
    model.lm_head.weight.data[7, 0] = 1e6
    engine = models.load(folder := models.save(model, tmp_path), kernel="fp16")
    assert engine.kernel.startswith("fp16+")
    expected = models.stock_logits(folder, PROMPT)
    torch.testing.assert_close(logits_of(engine), expected, atol=1e-4, rtol=1e-4)


def test_longrope_is_held_to_its_original_context(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    model = models.random_model("phi3", original_max_position_embeddings=32, rope_parameters=rope)
    engine = models.load(folder := models.save(model, tmp_path))
    assert engine.max_context == 32
    expected = models.stock_logits(folder, PROMPT)
    torch.testing.assert_close(logits_of(engine), expected, atol=1e-4, rtol=0)


def test_the_fingerprint_tells_weights_and_dtypes_apart(tiny, useless):
    loads = [(tiny, "auto"), (tiny, "float32"), (tiny, "bfloat16"), (useless, "auto")]
    same, *others = [models.load(folder, dtype=dtype).fingerprint for folder, dtype in loads]
    assert same == others[0]
    assert len(set(others)) == 3


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


def change_architecture(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "lfm2"}))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "header"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (drop_a_weight, "lacks 1 weights, such as model.norm.weight"),
        (change_architecture, "'lfm2' is not supported"),
    ],
)
def test_a_model_that_cannot_be_loaded_gets_one_line(tmp_path, damage, problem):
    damage(Path(models.save(models.random_model(), tmp_path)))
    with pytest.raises(
        FatalError, match=f"^cannot load the model {tmp_path}: .*{problem}"
    ) as error:
        models.load(str(tmp_path))
    assert "\n" not in str(error.value)


def test_a_gpu_that_is_not_there_is_named(tiny):
    with pytest.raises(FatalError, match="cuda:99 is not available"):
        models.load(tiny, device="cuda:99")


def test_a_gpu_never_multiplies_float32_in_tf32(monkeypatch):
    """torch starts with that on if TORCH_ALLOW_TF32_CUBLAS_OVERRIDE is set."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    torch.backends.cuda.matmul.allow_tf32 = True
    assert [loading._use_device("cuda:1", 0, 1)] == chosen == [torch.device("cuda", 1)]
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.gpu
@pytest.mark.parametrize("drafter", [False, True])
def test_cuda_runs_in_the_checkpoints_dtype(narrow, drafter):
    engine = models.load(narrow, drafter, device="cuda")
    assert engine.cache.pools[0][0].dtype == torch.bfloat16
    assert torch.cosine_similarity(logits_of(engine), models.stock_logits(narrow, PROMPT), 0) > 0.97


def test_the_fingerprint_tells_apart_each_choice_that_rounds(tiny):
    choices = [{}, {"kv_dtype": "float16"}, {"quantize": "int8"}, {"quantize": "int4"}]
    if models.has_native_kernels():
        choices += [
            {"quantize": "int4", "kv_dtype": "float32"},
            {"quantize": "int4", "kernel": "portable"},
        ]
    fingerprints = [models.load(tiny, **choice).fingerprint for choice in choices]
    assert len(set(fingerprints)) == len(choices)
    assert models.load(tiny, kv_dtype="float32").fingerprint == fingerprints[0]


def test_torchs_attention_takes_a_16_bit_cache(tiny):
    engine = models.load(tiny, kernel="portable", kv_dtype="float16")
    assert engine.cache.shape.dtype == torch.float16
    sequence = Sequence(engine.cache)
    sequence.commit(0, tokens := list(range(20, 50)))
    sequence.reserve(0)
    (logits,) = engine.run([Chunk(sequence, len(tokens))])
    torch.testing.assert_close(logits[0], models.stock_logits(tiny, tokens), atol=3e-2, rtol=0)


def test_a_kernel_for_dense_weights_refuses_quantised_ones(tiny):
    with pytest.raises(FatalError, match="onednn kernel takes only dense weights"):
        models.load(tiny, kernel="onednn", quantize="int8")
