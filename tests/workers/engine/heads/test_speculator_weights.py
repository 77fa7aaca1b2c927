"""EAGLE-3 and DFlash heads in fewer bits, on other devices, from the hub, and damaged."""

import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from specfleet_common.model.card import load_card
from specfleet_common.model.heads.card import load_head_card
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.backends.torch.kernels import PORTABLE
from specfleet_workers.engine.batch import Batch, Segment
from specfleet_workers.engine.head import Stem
from specfleet_workers.engine.heads.dflash import DFlashHead
from specfleet_workers.engine.heads.eagle3 import Eagle3Head
from specfleet_workers.engine.heads.ends import Ends
from specfleet_workers.engine.heads.speculator_weights import open_speculator
from specfleet_workers.engine.weights.packing import Packer
from specfleet_workers.engine.weights.progress import LoadingProgress
from tests.support import gguf_files, hub, models
from tests.support.heads.dflash import DFlash
from tests.support.heads.eagle3 import Eagle3
from tests.support.heads.rounds import head_follows, head_is_near

KINDS = [Eagle3, DFlash]
BOTH = ("embed_tokens", "lm_head")


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """A target whose rounding does not swamp a head's logits."""
    model = models.random_model(initializer_range=0.05)
    return models.save(model, tmp_path_factory.mktemp("calm"))


@pytest.fixture(scope="module")
def target(tiny):
    return load_card(TargetSettings(model_name=tiny))


def opened(name, target):
    return open_speculator(load_head_card(str(name), None, target))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantised_gguf_file_keeps_its_weights(tiny, kind, tmp_path):
    reference = kind(tiny, [1, 2], 96, ends=BOTH)
    head = reference.save_gguf(tmp_path / "head.gguf", "Q4_0")
    head_follows(models.load(tiny, head=head, kernel="portable"), reference, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["bfloat16", "int8", "gguf"])
def test_fewer_bits_in_both_head_and_target_change_little(calm, kind, form, tmp_path):
    reference = kind(calm, [1, 2], 300, ends=())
    head = reference.save(tmp_path)
    if form == "gguf":
        file = gguf_files.save(models.stock_model(calm), tmp_path / "target.gguf", "Q8_0")
        engine = models.load(file, head=reference.save_gguf(tmp_path / "head.gguf", "Q8_0"))
    elif form == "int8":
        engine = models.load(calm, head=head, head_quantize="int8", quantize="int8")
    else:
        engine = models.load(calm, head=head, dtype="bfloat16", kernel="portable")
        assert engine.dtype == torch.bfloat16
    head_is_near(engine, reference)


@torch.no_grad()
@pytest.mark.parametrize("ends", [(), BOTH])
@pytest.mark.parametrize("kind", KINDS)
def test_no_step_mixes_devices_or_reads_a_number_back(tiny, target, kind, ends, tmp_path):
    """Either raises on the meta device, which stands in for a GPU."""
    meta = torch.device("meta")
    window = {"window": 3} if kind is Eagle3 else {"windows": (3, None)}
    card = load_head_card(kind(tiny, [1, 2], 96, ends=ends, **window).save(tmp_path), None, target)
    table = torch.empty((300, 64), dtype=torch.bfloat16, device=meta)
    layers = {"table": lambda tokens: table[tokens], "lm_head": lambda x: x @ table.T}
    with closing(LoadingProgress("head", 1, is_shown=False)) as progress:
        packer = Packer(open_speculator(card), [PORTABLE], meta, torch.bfloat16, {}, progress)
        make_head = Eagle3Head if kind is Eagle3 else DFlashHead
        head = make_head(card, packer, Ends(layers, "table", 300))
    written = []
    cache = SimpleNamespace(
        device=meta,
        head_slots=table.new_empty((16, head.slot_width)),
        write_head=lambda slots, column, numbers: written.append(numbers),
    )
    rows = list(range(5))
    segment = Segment(slice(0, 5), 5, 5, [0], [])
    head.absorb(Batch(cache, ([], []), [segment], rows, rows, rows), table.new_empty((5, 128)))
    assert torch.cat(written, 1).shape == (5, head.slot_width)
    stem = Stem(cache, torch.arange(5, device=meta), 7)
    for paths in ([()], [(3,), (4, 5)]):
        logits = head.step({stem: paths}, None)
        assert (logits.shape, logits.dtype, logits.device) == (
            (len(paths), 300),
            torch.float32,
            meta,
        )


@pytest.mark.slow
def test_a_head_comes_from_the_hub_in_each_kind_of_file(tiny, target, tmp_path, monkeypatch):
    reference = Eagle3(tiny, [0, 1, 2])
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    reference.save(tmp_path / "new")
    reference.save_original(tmp_path / "old", "pytorch_model.bin", **taps)
    (tmp_path / "gguf").mkdir()
    reference.save_gguf(tmp_path / "gguf" / "eagle3-tiny-F32.gguf")
    repos = {
        f"heads/{folder.name}": {
            "main": {file.name: file.read_bytes() for file in folder.iterdir()}
        }
        for folder in tmp_path.iterdir()
    }
    with hub.serve(repos, tmp_path / "cache", monkeypatch):
        for name in ("heads/new", "heads/old", "heads/gguf:F32"):
            tensors = opened(name, target).tensors
            assert tensors["tokens"].equal(reference.tokens)
            assert tensors["fc.weight"].equal(reference.fc.weight)


def test_tensors_that_training_leaves_behind_are_passed_over(tiny, target, tmp_path):
    reference = DFlash(tiny, [1, 2], layout="speculators")
    file = Path(reference.save(tmp_path), "model.safetensors")
    spare = ("verifier_norm.weight", "rotary_emb.inv_freq", *(f"{end}.weight" for end in BOTH))
    tensors = load_file(file) | {name: torch.full((3,), torch.nan) for name in spare}
    tensors["d2t"] = torch.zeros(300, dtype=torch.long)
    save_file({f"model.{name}": tensor for name, tensor in tensors.items()}, file)
    assert opened(tmp_path, target).tensors.keys() == reference.state_dict().keys()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fc.weight": None}, "model.safetensors lacks 1 weights, such as fc.weight"),
        (
            {"layers.0.self_attn.k_norm.weight": None},
            "lacks 1 weights, such as layers.0.self_attn.k",
        ),
        ({"layers.0.self_attn.q_proj.bias": torch.ones(64)}, "lacks 2 weights"),
        ({"fc.weight": torch.ones(64, 64)}, r"\[64, 64\], but the config calls for \[64, 192\]"),
        ({"mask_hidden": torch.ones(3)}, "has mask_hidden, for which the config has no place"),
        ({"d2t": None}, "lacks d2t, which names its 96 tokens among 300"),
        *(
            ({"d2t": d2t}, "d2t in model.safetensors should name 96 different tokens below 300")
            for d2t in (
                torch.full((96,), 205),
                torch.full((96,), -1),
                -torch.arange(96),
                torch.zeros(96),
                torch.zeros(95, dtype=torch.long),
            )
        ),
    ],
)
def test_wrong_tensors_are_named(tiny, target, changes, cause, tmp_path):
    file = Path(Eagle3(tiny, [0, 1, 2], layer="qwen3").save(tmp_path), "model.safetensors")
    save_file({name: t for name, t in (load_file(file) | changes).items() if t is not None}, file)
    with pytest.raises(ValueError, match=cause):
        opened(tmp_path, target)


def test_a_head_of_another_width_needs_its_own_ends(tiny, target, tmp_path):
    with pytest.raises(ValueError, match=r"lacks 1 weights, such as embed_tokens\.weight"):
        opened(Eagle3(tiny, [0, 1, 2], width=32).save(tmp_path), target)


@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin", "head.gguf"])
@pytest.mark.parametrize("size", [0, 9, 30_000])
def test_a_file_that_is_cut_short_is_named(tiny, target, file_name, size, tmp_path):
    reference = Eagle3(tiny, [0, 1, 2])
    file = tmp_path / file_name
    if file.suffix == ".gguf":
        name = reference.save_gguf(file)
    else:
        name = reference.save_original(
            tmp_path, file_name, eagle_aux_hidden_state_layer_ids=[0, 1, 2]
        )
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{file_name} is (truncated|empty)"):
        opened(name, target)


def test_a_torch_file_must_hold_only_tensors(tiny, target, tmp_path):
    Path(Eagle3(tiny, [0, 1, 2]).save(tmp_path), "model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"found no model\.safetensors"):
        opened(tmp_path, target)
    torch.save({"fc.weight": json.JSONEncoder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="holds more than tensors"):
        opened(tmp_path, target)


def test_a_mask_with_an_embedding_of_its_own_is_refused(tiny, target, tmp_path):
    Path(DFlash(tiny, [1]).save(tmp_path), "mask_embedding.pt").touch()
    with pytest.raises(ValueError, match=r"with a mask_embedding\.pt is not supported"):
        opened(tmp_path, target)
