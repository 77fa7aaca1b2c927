"""A gateway in a thread of the test process."""

from contextlib import contextmanager

from opentelemetry.trace import NoOpTracer

from specfleet.gateway.server import listen, serve
from specfleet_common.settings import load_settings
from tests.support.fleet import Running


@contextmanager
def gateway(redis_url, namespace, **flags):
    """Yields its URL. Connections wait in the socket's queue until it has started."""
    settings = load_settings({"redis_url": redis_url, "namespace": namespace, "drain_s": 0} | flags)
    with listen("127.0.0.1", 0) as listener:
        running = Running(serve(settings, listener, NoOpTracer()))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            running.stop()
    assert running.error is None
