"""Compiles the kernels once for each kind of processor, and loads them."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import structlog

from specfleet_common.errors import first_line

_SOURCES = Path(__file__).parent
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fPIC")

log = structlog.get_logger()


def library() -> ctypes.CDLL:
    """Gives the compiled kernels. Raises RuntimeError on a machine that cannot build them."""
    if (loaded := _load(os.environ.get("CC") or "cc")) is None:
        raise RuntimeError("the native kernels were not built")
    return loaded


@cache
def _load(compiler: str) -> ctypes.CDLL | None:
    try:
        loaded = _build([*shlex.split(compiler), *_FLAGS])
    except (OSError, ValueError) as error:
        log.warning(
            "using torch's slower kernels; ours need a C compiler with OpenMP, such as gcc",
            cause=first_line(error),
        )
        return None
    loaded.packed_bytes.restype = ctypes.c_size_t
    return loaded


def _build(command: list[str]) -> ctypes.CDLL:
    # The compiler's own macros name its version and this processor's instructions.
    digest = hashlib.sha256(_run([*command, "-dM", "-E", "-x", "c", os.devnull]))
    digest.update(shlex.join(command).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:16]}.so"
    with suppress(OSError, RuntimeError):  # a home that is missing or read-only
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specfleet"
        folder.mkdir(parents=True, exist_ok=True)
        return _open(command, folder / name)
    with tempfile.TemporaryDirectory() as scratch:
        return _open(command, Path(scratch) / name)


def _open(command: list[str], file: Path) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(file))
    log.info("compiling the CPU kernels", file=str(file))
    # Other workers may be doing the same, and must never load half a file.
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        built = Path(scratch) / file.name
        _run([*command, "-shared", str(_SOURCES / "decoder.c"), "-o", str(built), "-lm"])
        built.replace(file)
    return ctypes.CDLL(str(file))


def _run(command: list[str]) -> bytes:
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if result.returncode:
        raise ValueError(result.stderr.decode(errors="replace") or f"{command[0]} failed")
    return result.stdout
