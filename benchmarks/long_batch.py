"""A long batch on a running fleet: its memory, a kill half-way, and an interactive request's wait.

SPECFLEET_REDIS_URL=redis://localhost python benchmarks/long_batch.py [LINES]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import redis

from specfleet import Client
from specfleet_common.protocol.keys import Keys


def first_token_ms(client: Client) -> float:
    started_at = time.perf_counter()
    with client.stream(prompt="the quick", max_tokens=4, ignore_eos=True) as stream:
        next(stream)
        waited_s = time.perf_counter() - started_at
        stream.result()
    return 1000 * waited_s


def spread(values: list[float]) -> str:
    return f"median {statistics.median(values):.0f}, most {max(values):.0f} (n={len(values)})"


def main(num_lines: int, folder: Path) -> None:
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    lines = ({"id": n, "prompt": f"line {n}", "max_tokens": 4} for n in range(num_lines))
    source.write_text("".join(json.dumps(line) + "\n" for line in lines))
    output.touch()
    client = Client()
    lane = Keys(os.environ.get("SPECFLEET_NAMESPACE", "specfleet")).batch
    server: Any = redis.Redis.from_url(os.environ["SPECFLEET_REDIS_URL"], protocol=2)
    idle = [first_token_ms(client) for _ in range(21)][1:]
    busy = []
    command = [sys.executable, "-m", "specfleet", "batch", str(source), "-o", str(output)]
    started_at = time.monotonic()
    shown = 0
    before_kill = b""
    print("written  batch MB  Redis MB  in the lane")
    for kill_at in (num_lines // 2, None):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as batch:
            while batch.poll() is None:
                if num_queued := server.xlen(lane):
                    megabytes = psutil.Process(batch.pid).memory_info().rss / 1e6
                    busy.append(first_token_ms(client))
                    if (num_written := output.read_bytes().count(b"\n")) > shown:
                        shown += num_lines // 10
                        in_redis = server.info("memory")["used_memory"] / 1e6
                        print(f"{num_written:7} {megabytes:9.1f} {in_redis:9.1f} {num_queued:12}")
                    if kill_at and num_written >= kill_at:
                        batch.kill()
                        batch.wait()
                        before_kill = output.read_bytes().rpartition(b"\n")[0]
                        print(f"killed at {num_written}")
                time.sleep(1)
    ids = [json.loads(line)["id"] for line in output.read_bytes().splitlines()]
    print(f"exit code {batch.returncode} after {time.monotonic() - started_at:.0f} s")
    print("every line once, in order:", ids == list(range(num_lines)))
    print("lines from before the kill kept:", output.read_bytes().startswith(before_kill))
    print(f"interactive first token, ms: idle {spread(idle)}; during the batch {spread(busy)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 10_000, Path(scratch))
