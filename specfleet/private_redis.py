"""The process that is a local fleet's own Redis: `python -m specfleet.private_redis PORT`."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress

from specfleet import signals


def find_server() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def serve(port: int) -> int:
    if server := find_server():
        return _run_server(server, port)
    from specfleet.fallback_redis import FallbackRedis

    FallbackRedis(port).serve_forever()
    return 0


def _run_server(server: str, port: int) -> int:
    """As our child, because Redis could not notice by itself that the launcher has died."""
    # In an empty folder, or it would load a dump.rdb that lies in the user's.
    with tempfile.TemporaryDirectory(prefix="specfleet-") as folder:
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder]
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
            process.kill()
            process.wait()
    if process.returncode:
        last_line = next(reversed(output.strip().splitlines()), f"code {process.returncode}")
        print(f"error: {server} ended: {last_line}", file=sys.stderr)
    return 1 if process.returncode else 0


if __name__ == "__main__":
    with suppress(signals.Stopped):
        signals.stop_on_signals()
        sys.exit(serve(int(sys.argv[1])))
