import time
from dataclasses import replace

import pytest
import torch

from specfleet_common.errors import FatalError
from specfleet_workers.engine.backends import probe
from specfleet_workers.engine.backends.torch import kernels


def ranked(candidates, wanted="auto"):
    return [k.name for k in probe.working_kernels(candidates, wanted, torch.float32, 64)]


def test_the_probe_passes_over_kernels_that_are_missing_or_wrong():
    missing = replace(kernels.FP16, pack=lambda weight, bias: torch.ops.quantized.no_such_operator)
    wrong = replace(kernels.ONEDNN, pack=lambda weight, bias: lambda x: x @ weight.T + 1)
    assert ranked([missing, wrong, kernels.PORTABLE]) == ["portable"]
    with pytest.raises(FatalError, match=r"fp16 kernel does not run.*these do: portable"):
        ranked([missing, kernels.PORTABLE], wanted="fp16")


def test_a_kernel_that_is_slow_just_now_keeps_its_place():
    def pack(weight, bias):
        return lambda x: time.sleep(0.05) or x @ weight.T

    slow = replace(kernels.PORTABLE, name="slow", pack=pack)
    assert ranked([slow, kernels.PORTABLE]) == ["slow", "portable"]
