"""What the matmul, the means and the delta net compile to, for cards that are not here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.compiling import SHARED_BYTES


def compiled(cases, folder):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_matmul", json.dumps(cases)],
        cwd=Path(__file__).parents[5],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)},
    )
    return json.loads(printed)


@pytest.mark.slow
@pytest.mark.usefixtures("interpreter")
def test_each_kernel_compiles_and_fits_a_cards_shared_memory_and_registers(tmp_path):
    # With the binaries that it should take. A quantised layout is tried at one width, to be short.
    cases = {
        (80, "bfloat16", "dense", (1, 300)): 2,
        (90, "bfloat16", "dense"): 4,
        (80, "bfloat16", "Q4_K", (1,)): 1,
        (90, "bfloat16", "Q4_K", (1,)): 1,
        (80, "float16", "awq", (64,)): 1,
        (86, "bfloat16", "Q3_K", (128,)): 1,  # the most shared memory, on the card with the least
        (80, "bfloat16", "float8", (1,)): 1,
        (90, "bfloat16", "MXFP4", (1,)): 1,
        (80, "bfloat16", "recurrent"): 3,
        (90, "bfloat16", "recurrent"): 3,
    }
    for case, variants in zip(cases, compiled(list(cases), tmp_path), strict=True):
        capability, _, layout, *_ = case
        assert len(variants) == cases[case], case
        for variant in variants:
            assert variant["shared"] <= SHARED_BYTES[capability], case
            assert variant["spilled"] == 0 or layout == "Q3_K", case
            assert not variant["is_serial"], case
            if layout != "recurrent" and capability >= 80:  # one instruction for every tile
                assert variant["products"] == ["wgmma k16" if capability == 90 else "mma k16"], case
