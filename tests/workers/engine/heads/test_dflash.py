"""A DFlash head gives its reference's logits, in every layout and with every option."""

from unittest.mock import patch

import pytest
import torch

from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.head import Stem
from tests.support import models
from tests.support.heads.dflash import DFlash
from tests.support.heads.rounds import head_follows, text
from tests.support.passes import run

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 2.0, "final_logit_softcapping": 4.0}
REDUCED = {"num_outputs": 96, "ends": ["lm_head"]}
SPECULATORS = {"layout": "speculators"}
OPTIONS = {
    "sliding": {"windows": (6, None, 6), "rope": YARN},
    "sliding both ways": {"windows": (3, None), "is_causal": False, "has_bias": True},
    "causal": {"is_causal": True, "rope": {"partial_rotary_factor": 0.5}, **SCALED},
    "speculators, sliding": SPECULATORS | {"windows": (None, 3), **REDUCED},
    "speculators, both ways": SPECULATORS | {"windows": (6,), "sliding_window_non_causal": True},
    "speculators, from the anchor": SPECULATORS | {"sample_from_anchor": True, "block_size": 4},
    "speculators, narrow": SPECULATORS | {"width": 32, "ends": ["embed_tokens", "lm_head"]},
}


def follows(target, head, reference, **settings):
    engine = models.load(target, head=head, **settings)
    assert engine.head.block == 4
    head_follows(engine, reference, atol=2e-3)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "sliding")) for name in OPTIONS]
)
def test_a_checkpoint(tiny, name, tmp_path):
    """The last tap is after the final norm in z-lab's layout, and before it in the other."""
    reference = DFlash(tiny, [1, 2], **OPTIONS[name])
    follows(tiny, reference.save(tmp_path), reference)


@pytest.mark.slow
def test_use_swa_gives_all_layers_a_window_that_is_not_causal(tiny, tmp_path):
    reference = DFlash(tiny, [1], windows=(4, 4), is_causal=False)
    options = {"target_layer_ids": [0], "mask_token_id": 1, "use_swa": True, "swa_window_size": 4}
    unstated = dict.fromkeys(("is_causal", "layer_types", "sliding_window"))
    follows(tiny, reference.save(tmp_path, dflash_config=options, **unstated), reference)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["native", "portable"])
def test_beside_gemma_the_embedding_is_scaled_as_gemma_does(kernel, tmp_path):
    target = models.save(models.random_model("gemma4_text"), tmp_path / "target")
    reference = DFlash(target, [2, 5], input_embedding_scale=80**0.5)
    head = reference.save(tmp_path / "head", input_embedding_scale=None)
    follows(target, head, reference, kernel=kernel)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        OPTIONS["sliding both ways"] | REDUCED | SCALED,
        OPTIONS["causal"] | {"ends": ["embed_tokens", "lm_head"]},
    ],
)
def test_a_gguf_file(tiny, options, tmp_path):
    reference = DFlash(tiny, [1, 2], **options)
    follows(tiny, reference.save_gguf(tmp_path / "head.gguf"), reference)


@torch.no_grad()
def test_only_a_trees_first_step_runs_the_layers(tiny, tmp_path):
    reference = DFlash(tiny, [1], windows=(None,))
    engine = models.load(tiny, head=reference.save(tmp_path))
    sequence = Sequence(engine.cache)
    sequence.commit(0, text(5))
    run(engine, [sequence])
    old, new = (Stem.of(engine.cache, sequence, [], root) for root in (7, 8))
    engine.head.step({old: [()]}, None)
    with patch.object(engine.head, "_run_blocks", wraps=engine.head._run_blocks) as run_blocks:
        logits = engine.head.step({old: [(3, 4)], new: [()]}, None)
        engine.head.step({old: [(3, 4, 5)], new: [(3,)]}, None)
    run_blocks.assert_called_once_with([new])
    expected = [reference([*text(5), 7], (3, 4)), reference([*text(5), 8], ())]
    torch.testing.assert_close(logits, torch.stack(expected), atol=2e-3, rtol=0)
