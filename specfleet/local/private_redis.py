"""A local fleet's Redis, as a process: `python -m specfleet.local.private_redis PORT [FOLDER]`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from specfleet.local import signals
from specfleet_common.redis import MIN_REDIS_VERSION

_SYNC_S = 4.0
# Not said of a log that is damaged elsewhere, which trimming would cost its later writes.
_CUT_SHORT = "Unexpected end of file reading the append only file"


def find_server() -> str | None:
    """Gives the first server on PATH that is new enough."""
    return next((path for path, is_old in _installed() if not is_old), None)


def why_no_server() -> str:
    if old := next((path for path, is_old in _installed() if is_old), None):
        return f"specfleet needs Redis {MIN_REDIS_VERSION} or later, and {old} is older"
    return "no redis-server or valkey-server on PATH"


def _installed() -> Iterator[tuple[str, bool]]:
    """Yields each server on PATH, and whether it is too old."""
    for name in ("redis-server", "valkey-server"):
        for folder in os.get_exec_path():
            if path := shutil.which(name, path=folder):
                said = subprocess.run([path, "--version"], capture_output=True).stdout
                version = re.search(rb"\bv=(\d+)\.", said)
                yield path, bool(version and int(version[1]) < MIN_REDIS_VERSION)


def serve(port: int, folder: str = "") -> int:
    if server := find_server():
        return _run_server(server, port, folder)
    from specfleet.local.fallback_redis import FallbackRedis

    FallbackRedis(port).serve_forever()
    return 0


def _run_server(server: str, port: int, folder: str) -> int:
    """Runs Redis as our child, because it could not notice that the launcher has died."""
    # Never in the working directory, or it would load a dump.rdb that lies there.
    with nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="specfleet-") as at:
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", at]
        options += ["--appendonly", "yes" if folder else "no", "--loglevel", "warning"]
        code, output = _run([server, *options, "--aof-load-truncated", "no"])
        if code and _CUT_SHORT in output:
            trim_log(server, Path(at))
            code, output = _run([server, *options])
    if code:
        last_line = next(reversed(output.strip().splitlines()), f"code {code}")
        print(f"error: {server} ended: {last_line}", file=sys.stderr)
    return 1 if code else 0


def trim_log(server: str, folder: Path) -> None:
    """Cuts a torn transaction off the log. Redis would skip it now, but run it next time."""
    # Only the last part: given the manifest, Valkey 9 fails to read its own first one.
    parts = folder.glob("*/appendonly.aof.*.incr.aof")
    if last := max(parts, key=lambda part: int(part.name.split(".")[2]), default=None):
        command = ["redis-check-aof", "--fix", str(last)]  # the server, by another name
        subprocess.run(command, executable=server, input=b"y\n", capture_output=True)


def _run(command: list[str]) -> tuple[int, str]:
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output, _ = process.communicate()
    finally:
        process.terminate()  # it syncs its log first
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SYNC_S)
        process.kill()
        process.wait()
    return process.returncode, output


if __name__ == "__main__":
    with suppress(signals.Stopped):
        signals.stop_on_signals()
        sys.exit(serve(int(sys.argv[1]), *sys.argv[2:]))
