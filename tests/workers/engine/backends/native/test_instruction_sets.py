"""The kernels as other processors run them. Each test compiles them anew."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from specfleet_workers.engine.backends.native import library

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="its builds begin from x86-64"),
]

HERE = Path(__file__).parent
FLAGS = [flag for flag in library._FLAGS if not flag.startswith("-march")]
ARM = "aarch64-linux-gnu-gcc"
QEMU = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]
# The compiler's flags, and the processor's that they need.
X86 = {
    "SSE2": (["-march=x86-64"], "sse2"),
    "AVX2": (["-march=haswell"], "avx2"),
    "AVX-VNNI": (["-march=haswell", "-mavxvnni"], "avx_vnni"),
    "AVX-512": (["-march=skylake-avx512"], "avx512bw"),
    "AVX-512 VNNI": (["-march=cascadelake"], "avx512_vnni"),
}


def build(folder, compiler, *flags):
    program = folder / "whole_pass"
    sources = [f"-I{library._SOURCES}", HERE / "whole_pass.c"]
    subprocess.run([compiler, *FLAGS, *flags, *sources, "-o", program, "-lm"], check=True)
    return program


def bits_from(*command):
    lines = subprocess.run(command, check=True, capture_output=True).stdout.split()
    return np.array([int(line, 16) for line in lines], dtype=np.uint32)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    bits = bits_from(build(tmp_path_factory.mktemp("native"), "cc", "-march=native"))
    assert np.isfinite(bits.view(np.float32)).all()
    assert len(set(bits)) > 0.99 * len(bits) > 20_000
    return bits


@pytest.mark.parametrize("name", X86)
def test_logits_have_the_same_bits_on_x86(expected, tmp_path, name):
    flags, feature = X86[name]
    can_run = feature in Path("/proc/cpuinfo").read_text().split()
    program = build(tmp_path, "cc", *flags, *([] if can_run else ["-O1"]))
    if not can_run:
        pytest.skip(f"it compiles, but this processor has no {name}")
    assert np.array_equal(bits_from(program), expected)


def test_logits_have_the_same_bits_in_the_widest_layout(expected, tmp_path):
    program = build(tmp_path, "cc", "-DLANES=16", "-O1")
    assert np.array_equal(bits_from(program), expected)


@pytest.mark.parametrize("flags", [["-march=armv8.2-a+dotprod"], ["-march=armv8-a", "-O1"]])
def test_logits_have_the_same_bits_on_arm(expected, tmp_path, flags):
    if not (shutil.which(ARM) and shutil.which(QEMU[0])):
        assert not os.environ.get("CI"), "CI must test Arm"
        pytest.skip(f"needs {ARM} and {QEMU[0]}")
    assert np.array_equal(bits_from(*QEMU, build(tmp_path, ARM, *flags)), expected)


def test_the_kernels_pass_their_tests_under_the_sanitizers():
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    preloaded = f"{runtime} libstdc++.so.6"  # or it cannot follow torch's exceptions
    environment = os.environ | {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0"}
    files = HERE / "test_matrix.py", HERE / "test_decoder.py"
    command = [sys.executable, "-m", "pytest", "-qxs", "-k", "not compiler and not damaged", *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[:4000]
