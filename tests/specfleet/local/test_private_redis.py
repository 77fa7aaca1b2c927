"""Which server a private Redis runs, and its log on disk."""

import os
import socket
from contextlib import contextmanager, suppress

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from specfleet.local.children import Child, stop_children
from specfleet.local.private_redis import find_server, why_no_server
from tests.conftest import private_redis
from tests.support.fleet import wait_until


@pytest.mark.slow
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


def test_a_server_older_than_redis_7_is_passed_over(tmp_path, monkeypatch):
    def install(name, says):
        (program := tmp_path / name).write_text(f"#!/bin/sh\necho '{says} sha=00000000:0'\n")
        program.chmod(0o755)
        return str(program)

    monkeypatch.setenv("PATH", str(tmp_path))
    old = install("redis-server", "Redis server v=6.2.6")
    assert find_server() is None
    assert why_no_server() == f"specfleet needs Redis 7 or later, and {old} is older"
    with private_redis(os.environ) as url, redis.Redis.from_url(url, protocol=2) as client:
        assert b"fakeredis" in client.execute_command("HELLO", 2)
    assert install("valkey-server", "Valkey server v=10.0.1") == find_server()
