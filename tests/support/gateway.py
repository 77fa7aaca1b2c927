"""A gateway in a thread of the test process."""

import json
from contextlib import contextmanager
from functools import cache

from opentelemetry.trace import NoOpTracer
from pydantic import BaseModel, TypeAdapter

from specfleet.gateway.server import listen, serve
from specfleet_common.settings import load_settings
from tests.support.fleet import Running

KEY = "secret"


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


def strictly(kind, value):
    """Reads JSON as one of an SDK's types, with no coercion and no field that the type lacks."""

    def check(part):
        if isinstance(part, BaseModel):
            assert not part.model_extra, f"{type(part).__name__} lacks {list(part.model_extra)}"
            part = list(vars(part).values())
        for item in part if isinstance(part, list) else ():
            check(item)

    check(read := _adapter(kind).validate_json(json.dumps(value), strict=True))
    return read


def named_events(lines):
    """Reads server-sent events, each of which must be named after its type."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            assert line.isascii()
            event = json.loads(line.removeprefix("data: "))
            assert event["type"] == name
            yield event


_adapter = cache(TypeAdapter)
