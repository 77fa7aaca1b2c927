"""A local fleet's own Redis, as a process: `python -m specfleet.private_redis PORT [FOLDER]`."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext, suppress

from specfleet import signals

_SYNC_S = 4.0


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def serve(port: int, folder: str = "") -> int:
    if server := find_server():
        return _run_server(server, port, folder)
    from specfleet.fallback_redis import FallbackRedis

    FallbackRedis(port).serve_forever()
    return 0


def _run_server(server: str, port: int, folder: str) -> int:
    """As our child, because Redis could not notice by itself that the launcher has died."""
    # Never in the working directory, or it would load a dump.rdb that lies there.
    with nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="specfleet-") as at:
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", at]
        options += ["--appendonly", "yes" if folder else "no"]
        process = subprocess.Popen(
            [server, *options, "--loglevel", "warning"],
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
    if process.returncode:
        last_line = next(reversed(output.strip().splitlines()), f"code {process.returncode}")
        print(f"error: {server} ended: {last_line}", file=sys.stderr)
    return 1 if process.returncode else 0


if __name__ == "__main__":
    with suppress(signals.Stopped):
        signals.stop_on_signals()
        sys.exit(serve(int(sys.argv[1]), *sys.argv[2:]))
