"""Models too large for a machine of a given size, which a hub on this machine offers."""

import shutil
from pathlib import Path

import pytest
import torch
from structlog.testing import capture_logs
from transformers import LlamaConfig

from specfleet_common.errors import FatalError
from specfleet_common.settings import Settings
from specfleet_workers.engine import fitting
from specfleet_workers.engine.cache.memory import GB
from specfleet_workers.service import load_worker
from tests.support import checkpoints, hub, models

# Llama 3.2 3B, which its model card gives 3.21 billion weights: 6.43 GB in 16 bits.
LLAMA = LlamaConfig(
    vocab_size=128256,
    hidden_size=3072,
    intermediate_size=8192,
    num_hidden_layers=28,
    num_attention_heads=24,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def set_memory(monkeypatch, free, most):
    monkeypatch.setattr(fitting, "room_on", lambda *_: fitting.Room("this machine has", free, most))


@pytest.fixture
def large(tiny, tmp_path):
    """Its weights are the tiny model's, and so load as far as the check of their shapes."""
    folder = Path(shutil.copytree(tiny, tmp_path / "large"))
    LLAMA.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gb", "settings", "declared", "problem"),
    [
        (6, {}, None, "6.43 GB, and this machine has 6 GB free; --target-quantize int8 would fit"),
        (3, {}, None, "--target-quantize int4 would fit, in about 1.81 GB$"),
        (3, {"quantize": "int8"}, None, "at least 3.41 GB, .* --target-quantize int4 would fit"),
        (1, {}, None, "even --target-quantize int4 takes about 1.81 GB$"),
        (11, {"kernel": "portable"}, None, "at least 12.1 GB"),
        (3, {}, {"quant_method": "fp8"}, "at least 3.21 GB, .* a checkpoint in 4 bits would fit"),
        (1, {}, {"quant_method": "awq"}, "at least 1.61 GB, .* choose a smaller model"),
    ],
)
def test_a_checkpoint_that_cannot_fit_is_refused_before_the_download(
    large, gb, settings, declared, problem, tmp_path, monkeypatch
):
    checkpoints.edit_json(large / "config.json", quantization_config=declared)
    set_memory(monkeypatch, gb * GB, gb * GB)
    with (
        checkpoints.on_the_hub({"a/b": large}, tmp_path / "cache", monkeypatch) as requests,
        pytest.raises(
            FatalError, match=f"^cannot load the model a/b: its weights need .*{problem}"
        ),
    ):
        models.load("a/b", **settings)
    assert not [path for path in requests if "safetensors" in path]


def test_a_model_that_would_fit_if_other_processes_ended_loads_with_a_warning(tiny, monkeypatch):
    set_memory(monkeypatch, free=100_000, most=GB)
    with capture_logs() as logs:
        checkpoints.open_source(tiny)
    assert [log for log in logs if "the model may not load" in log["event"]]


def test_no_model_is_refused_the_memory_that_its_files_take(tiny, tmp_path, monkeypatch):
    """GPTQ's may have a config that calls it dense, with its own beside it."""
    model = models.random_model("qwen2").bfloat16()
    gptq = Path(checkpoints.write_gptq(model, tmp_path)[0])
    checkpoints.edit_json(gptq / "config.json", quantization_config=None)
    (gptq / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    for folder in (gptq, Path(models.save(model, tmp_path / "dense"))):
        size = (folder / "model.safetensors").stat().st_size
        set_memory(monkeypatch, size, size)
        assert checkpoints.open_source(folder).tensors
    set_memory(monkeypatch, 0.9 * size, 0.9 * size)
    with pytest.raises(ValueError, match="its weights need at least"):
        checkpoints.open_source(folder)


def test_the_machine_has_at_least_what_is_free():
    room = fitting.room_on(torch.device("cpu"), 1)
    assert 0 < room.free <= room.most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "problem"),
    [
        ("Q8_0", {}, "a/b:Q4_K_M would fit"),  # of which each shard alone would
        ("BF16", {"quantize": "int8"}, "a/b:Q4_K_M would fit"),
        ("BF16", {"quantize": "int4"}, None),
        ("Q4_K_M", {}, None),
    ],
)
def test_a_gguf_model_is_judged_by_the_hubs_listing(kind, settings, problem, tmp_path, monkeypatch):
    sizes = {"m-BF16": 1600, "m-Q4_K_M": 480, "m-Q2_K": 300}
    sizes |= {f"m-Q8_0-0000{n}-of-00002": 425 for n in (1, 2)}
    files = {f"{name}.gguf": bytes(size) for name, size in sizes.items()}
    set_memory(monkeypatch, 600, 600)
    fleet = Settings(target={"model_name": f"a/b:{kind}", "device": "cpu"} | settings)
    with (
        hub.serve({"a/b": {"main": files}}, tmp_path, monkeypatch) as requests,
        pytest.raises(FatalError, match=problem or "GGUF"),  # which these bytes are not
    ):
        load_worker("target", fleet, [])
    assert any("resolve" in path for path in requests) == (problem is None)
