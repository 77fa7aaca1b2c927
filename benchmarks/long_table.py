"""The peak memory of `specfleet batch` on tables of several lengths, against a running fleet.

SPECFLEET_REDIS_URL=redis://localhost python benchmarks/long_table.py [ROWS...]
"""

import csv
import os
import sys
import tempfile
import time
from pathlib import Path

_FILLER = "A cell that is passed through; it has a comma, and\na line break. " * 16


def measure(num_rows: int, folder: Path) -> None:
    source, output = folder / "in.csv", folder / f"out-{num_rows}.csv"
    with source.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(["id", "filler"])
        writer.writerows([f"{n:06}", _FILLER] for n in range(num_rows))
    command = [sys.executable, "-m", "specfleet", "batch", str(source), "-o", str(output)]
    command += ["--template", "row {id}", "--raw", "--max-tokens", "1", "--log-level", "error"]
    started_at = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
    seconds = time.monotonic() - started_at
    with output.open(newline="", encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter=";")
        num_right = sum((r["id"], r["filler"]) == (f"{n:06}", _FILLER) for n, r in enumerate(rows))
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    print(
        f"{num_rows} rows, {source.stat().st_size / 1e6:.1f} MB: peak {peak_mb:.1f} MB, "
        f"{seconds:.0f} s, exit code {os.waitstatus_to_exitcode(status)}, {num_right} unchanged"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for count in map(int, sys.argv[1:] or (1000, 10_000)):
            measure(count, Path(scratch))
