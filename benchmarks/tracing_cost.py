"""What tracing takes from the decode rate, on a private fleet of the configured models.

python -m benchmarks.tracing_cost [PAIRS]
"""

import os
import secrets
import statistics
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from specfleet.client.session import Session
from specfleet.local import signals
from specfleet.local.launcher import local_fleet
from specfleet_common.protocol.events import TokensEvent
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from specfleet_common.telemetry.logs import configure_logging

REQUEST = {
    "messages": [{"role": "user", "content": "Write a Python function that reverses a string."}],
    "temperature": 0,
    "max_tokens": 24,
}


class Collector(BaseHTTPRequestHandler):
    """An OTLP receiver that drops what it gets."""

    num_bytes = 0

    def do_POST(self) -> None:
        Collector.num_bytes += len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


async def decode_s(session: Session, *, is_traced: bool) -> float:
    """The caller's `traceparent` decides whether any role makes spans."""
    parent = f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-0{int(is_traced)}"
    call = await session.send(REQUEST | {"traceparent": parent})
    times = [time.perf_counter() async for event in call if isinstance(event, TokensEvent)]
    return times[-1] - times[0]


async def main(num_pairs: int) -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "100"  # so that a request pays for its own export
    # A fixed budget gives both the same trees, once the drafter's calibration has settled.
    flags = {"target.tree_rows": 6, "orchestrator.memory_tokens": 0}  # the request is repeated
    settings = load_settings(flags).model_copy(update={"redis_url": None})
    configure_logging(settings)
    async with (
        local_fleet(settings) as fleet,
        connect(fleet.settings) as streams,
        Session(streams) as session,
    ):
        ratios = []
        for pair in range(-2, num_pairs):
            order = (True, False) if pair % 2 else (False, True)
            seconds = {on: await decode_s(session, is_traced=on) for on in order}
            ratios.append(seconds[False] / seconds[True])
    low, median, high = statistics.quantiles(ratios[2:], n=4)
    print(f"traced against untraced: median {median:.3f}x, quartiles {low:.3f} and {high:.3f}")
    print(f"{num_pairs} pairs, {Collector.num_bytes} bytes of spans received")


if __name__ == "__main__":
    signals.run(main(int(sys.argv[1]) if sys.argv[1:] else 30))
