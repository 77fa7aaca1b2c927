"""The private Redis's log on disk."""

import os
import socket
from contextlib import contextmanager, suppress

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from specfleet.local.children import Child, stop_children
from tests.support.fleet import wait_until


@pytest.mark.parametrize("lost_bytes", [3, len("*1\r\n$4\r\nEXEC\r\n"), 20])
def test_a_transaction_that_a_power_cut_tore_never_comes_back(real_redis, tmp_path, lost_bytes):
    def answers():
        with suppress(redis.ConnectionError):
            return client.ping()

    @contextmanager
    def served():
        child = Child(
            "redis", ["specfleet.local.private_redis", str(port), str(tmp_path)], os.environ
        )
        try:
            wait_until(answers)
            yield
        finally:
            stop_children([child])

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = "redis.call('INCR', 'a') redis.call('INCR', 'b')"
    with redis.Redis("127.0.0.1", port, retry=Retry(NoBackoff(), 0)) as client:
        with served():
            client.set("earlier", 1)
            client.eval(script, 0)
        (log,) = tmp_path.glob("*/*.incr.aof")
        os.truncate(log, log.stat().st_size - lost_bytes)
        with served():
            assert client.mget("earlier", "a") == [b"1", None]
            client.eval(script, 0)
        with served():
            assert client.mget("earlier", "a", "b") == [b"1"] * 3
