"""Runs `compile_kernels` in a process without Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

SHARED_BYTES = {90: 227 * 1024, 86: 99 * 1024, 80: 163 * 1024, 75: 64 * 1024}  # of one program


def compiled(kernels, cases, cache_folder):
    """Describes each case's kernels. A case is a capability, a dtype and the model's sizes."""
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_kernels", kernels, json.dumps(cases)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_folder)},
    )
    return json.loads(printed)
