"""Each backend gives a head the hidden states that transformers has."""

from unittest.mock import patch

import pytest
import torch

from specfleet_workers.engine.backends.cuda import tuning
from specfleet_workers.engine.batch import Chunk, Taps
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support import models
from tests.support.heads.eagle3 import Eagle3
from tests.support.heads.rounds import head_follows, text
from tests.support.recording import graphs_on


def cases(families, quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != quick)) for name in families]


def pair(family, tmp_path):
    target = models.save(model := models.random_model(family), tmp_path / "target")
    head = Eagle3(target, [1, 0, model.config.num_hidden_layers])
    return target, head, head.save(tmp_path / "head")


@pytest.mark.parametrize("kernel", ["native", "portable"])
@pytest.mark.parametrize(
    "family", cases(["llama", "qwen3_5_text", "gemma4_text", "gpt_oss", "gpt2"], quick="llama")
)
def test_a_head_follows_its_reference_beside_any_target(family, kernel, tmp_path):
    target, reference, head = pair(family, tmp_path)
    head_follows(models.load(target, head=head, kernel=kernel), reference, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_head_follows_its_reference_under_graphs(device, family, tmp_path):
    target, reference, head = pair(family, tmp_path)
    with graphs_on(device), patch.object(tuning, "tier_widths", return_value=[16]):
        engine = models.load(target, head=head, device=device, graph_rows=16, kernel="portable")
    assert engine.tuning.tiers
    head_follows(engine, reference, atol=2e-3)


@pytest.mark.parametrize("all_rows", [False, True])
def test_rows_that_leave_a_native_pass_early_change_no_other(all_rows, tmp_path):
    folder = models.save(models.random_model("gemma4_text"), tmp_path)
    seen = []

    class Listener:
        taps, slot_width = Taps((5,), all_rows), 0

        def absorb(self, batch, hidden):
            seen.append(hidden)

    with patch("specfleet_workers.engine.building.load_head", return_value=Listener()):
        engine = models.load(folder, head="listener", kernel="native")
    sequences = [Sequence(engine.cache), Sequence(engine.cache)]
    for sequence, length in zip(sequences, (5, 9), strict=True):
        sequence.commit(0, text(length))
        sequence.reserve(0)
    engine.run([Chunk(sequence, len(sequence.tokens)) for sequence in sequences])
    for sequence, hidden in zip(sequences, seen[0].split([5, 9]), strict=True):
        output = models.stock_model(folder).model(torch.tensor([sequence.tokens]))
        rows = slice(0 if all_rows else -1, None)
        torch.testing.assert_close(hidden[rows], output[0][0, rows], atol=2e-4, rtol=0)
