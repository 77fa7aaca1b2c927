"""Seeded tokens and quantised weights, as other machines of a fleet work them out."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from specfleet_common.drafting.tree import TokenTree
from specfleet_common.sampling import Sampling
from specfleet_workers.engine.backends.native import library
from specfleet_workers.engine.quantiser.matrix import GRIDS, quantise
from specfleet_workers.sampling.logits import Rows
from specfleet_workers.sampling.verification import Proposal, verify
from tests.workers.engine.backends.native import test_instruction_sets as sets

pytestmark = sets.pytestmark


def output_of(folder, compiler, flags, emulator=()):
    program = folder / "sample_and_quantise"
    sources = [f"-I{library._SOURCES}", sets.HERE / "sample_and_quantise.c"]
    subprocess.run([compiler, *sets.FLAGS, *flags, *sources, "-o", program, "-lm"], check=True)
    return subprocess.check_output([*emulator, program], text=True)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """Without vectors, and checked for memory faults."""
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    output = output_of(tmp_path_factory.mktemp("plain"), "cc", flags)
    assert output.split()[::2] == ["sampling", "quantising"]
    return output


@pytest.mark.parametrize("name", ["SSE2", "AVX2", "AVX-512"])
def test_the_c_code_gives_the_same_bits_on_x86(expected, tmp_path, name):
    flags, feature = sets.X86[name]
    if feature not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor has no {name}")
    assert output_of(tmp_path, "cc", flags) == expected


def test_the_c_code_gives_the_same_bits_on_arm(expected, tmp_path):
    if not (shutil.which(sets.ARM) and shutil.which(sets.QEMU[0])):
        assert not os.environ.get("CI"), "CI must test Arm"
        pytest.skip(f"needs {sets.ARM} and {sets.QEMU[0]}")
    assert output_of(tmp_path, sets.ARM, [], sets.QEMU) == expected


def digest():
    """Hashes verdicts and weights, from numbers that are the same everywhere: `randn`'s are not."""
    integers = torch.randint(-(2**20), 2**20, (200, 4096), generator=torch.manual_seed(0))
    numbers = integers * 2.0**-17
    hashed = hashlib.sha256()
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.7, "logit_bias": ((3, 0.1),)}
    rows = Rows(range(900), 400, [[]], masks=[2**4096 // 3], closers=[0b10100])
    for seed, logits in enumerate(numbers):
        sampling = Sampling(4096, seed, 0.7, 0, 0.9, 0.001, top_logprobs=20, **options)
        verdict = verify([Proposal(TokenTree(), rows, sampling)], logits[None])[0].get()
        hashed.update(repr(verdict).encode())
    for bits in GRIDS:
        weight = (numbers * numbers[0] * 2.0**-9).bfloat16()
        hashed.update(quantise(weight, bits, numbers[1].abs()).dense().numpy().tobytes())
    return hashed.hexdigest()


def test_the_python_around_it_gives_the_same_bits_without_torchs_vectors():
    code = f"from tests.workers.engine.backends.native.{Path(__file__).stem} import *\n"
    code += "torch.set_num_threads(3); print(digest())"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split()[-1] == digest()
