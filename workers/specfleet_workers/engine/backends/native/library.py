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

_SOURCES = Path(__file__).parent / "kernels"
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fPIC")

log = structlog.get_logger()


def library() -> ctypes.CDLL:
    """Gives the compiled kernels. Raises RuntimeError on a machine that cannot build them."""
    if (loaded := _load(os.environ.get("CC") or "cc")) is None:
        raise RuntimeError("the native kernels were not built")
    return loaded


def has_library() -> bool:
    return _load(os.environ.get("CC") or "cc") is not None


@cache
def _load(compiler: str) -> ctypes.CDLL | None:
    try:
        return _build([*shlex.split(compiler), *_FLAGS])
    except (OSError, ValueError) as error:
        log.warning(
            "using torch's slower kernels; ours need a C compiler with OpenMP, such as gcc",
            cause=first_line(error),
        )
        return None


def _build(command: list[str]) -> ctypes.CDLL:
    # The compiler's own macros name its version and this processor's instructions.
    digest = hashlib.sha256(_run([*command, "-dM", "-E", "-x", "c", os.devnull]))
    digest.update(shlex.join(command).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:16]}"
    with suppress(OSError, RuntimeError):  # a home that is missing or read-only
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specfleet"
        folder.mkdir(parents=True, exist_ok=True)
        return _open(command, folder, name)
    with tempfile.TemporaryDirectory() as scratch:
        return _open(command, Path(scratch), name)


def _open(command: list[str], folder: Path, name: str) -> ctypes.CDLL:
    for file in folder.glob(f"{name}-*.so"):
        with suppress(OSError):
            if file.name == _checked_name(name, file):
                return ctypes.CDLL(str(file))
    log.info("compiling the CPU kernels", folder=str(folder))
    # Other workers may be doing the same, and must never load half a file.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch) / name
        sources = map(str, sorted(_SOURCES.glob("*.c")))
        _run([*command, "-shared", *sources, "-o", str(built), "-lm"])
        file = built.replace(folder / _checked_name(name, built))
    return ctypes.CDLL(str(file))


def _checked_name(name: str, file: Path) -> str:
    """Puts the file's checksum in its name. Loading a damaged library would kill the process."""
    return f"{name}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so"


def _run(command: list[str]) -> bytes:
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if result.returncode:
        raise ValueError(result.stderr.decode(errors="replace") or f"{command[0]} failed")
    return result.stdout
