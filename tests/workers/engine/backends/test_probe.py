from dataclasses import replace

import pytest
import torch

from specfleet_common.errors import FatalError
from specfleet_workers.engine.backends import probe
from specfleet_workers.engine.backends.torch import kernels


def ranked(candidates, wanted="auto"):
    return [k.name for k in probe.rank_kernels(candidates, wanted, torch.float32, 64, 4096)]


def test_the_probe_passes_over_kernels_that_are_missing_or_wrong():
    missing = replace(kernels.FP16, pack=lambda weight, bias: torch.ops.quantized.no_such_operator)
    wrong = replace(kernels.ONEDNN, pack=lambda weight, bias: lambda x: x @ weight.T + 1)
    assert ranked([missing, wrong, kernels.PORTABLE]) == ["portable"]
    with pytest.raises(FatalError, match=r"fp16 kernel does not run.*these do: portable"):
        ranked([missing, kernels.PORTABLE], wanted="fp16")


@pytest.mark.parametrize(("seconds", "best"), [(1.2, "first"), (2.0, "portable")])
def test_a_larger_kernel_has_to_be_clearly_faster(monkeypatch, seconds, best):
    first = replace(kernels.PORTABLE, name="first")
    monkeypatch.setattr(probe, "_time", lambda *_: {first: seconds, kernels.PORTABLE: 1.0})
    assert ranked([first, kernels.PORTABLE])[0] == best
