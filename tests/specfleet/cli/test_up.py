"""`specfleet up` as a service: its gateway, its restarts and its queue on disk."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from specfleet.cli.up import _with_free_port
from specfleet.local.children import Child, stop_children
from specfleet.local.data_dir import data_folder
from specfleet_common.errors import FatalError
from specfleet_common.settings import GatewaySettings, load_settings
from tests.support.fleet import Client, wait_until

ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}


@contextmanager
def up(model, data_dir):
    command = [sys.executable, "-m", "specfleet", "up", "--target-model", model, "--drafts", "0"]
    command += ["--target-device", "cpu", "--redis-port", "0", "--port", "0"]
    quick = {"SPECFLEET_ORCHESTRATOR_LEASE_S": "1", "SPECFLEET_DRAIN_S": "0"}
    with subprocess.Popen(
        [*command, "--data-dir", data_dir],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | quick,
    ) as process:
        try:
            urls = (found[0] for line in process.stdout if (found := re.search(r"\w+://\S+", line)))
            client = Client(next(urls), "specfleet")
            with client.redis:
                yield process, client, next(urls)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_stream_outlives_dead_children_and_a_restart_of_the_fleet(real_redis, roomy, tmp_path):
    def num_events():
        with suppress(redis.ConnectionError):
            return client.redis.xlen("specfleet:results:long")
        return 0

    def is_healthy():
        with suppress(httpx.TransportError):
            return httpx.get(gateway.replace("/v1", "/health"), trust_env=False).is_success

    with up(roomy, tmp_path) as (process, client, gateway):
        client.send(id="long", **ENDLESS)
        wait_until(lambda: num_events() > 3)
        victims = [
            child
            for child in psutil.Process(process.pid).children(recursive=True)
            if child.cmdline()[-1] in ("orchestrator", "gateway") or "-server" in child.name()
        ]
        assert len(victims) == 3
        for victim in victims:
            victim.send_signal(signal.SIGKILL)
        before = wait_until(num_events)
        wait_until(lambda: num_events() > before + 3)
        wait_until(is_healthy)
        client.redis.xadd(
            "specfleet:requests:batch", ENDLESS | {"id": "queued", "max_tokens": 3, "ignore_eos": 1}
        )

    with up(roomy, tmp_path) as (_, client, _):
        before = num_events()
        wait_until(lambda: num_events() > before + 3)
        client.cancel("long")
        tokens = client.result("long")["token_ids"]
        assert client.result("queued")["token_ids"] == tokens[:3]
        assert client.generate(**ENDLESS, max_tokens=len(tokens))["token_ids"] == tokens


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


def test_only_a_default_gateway_port_gives_way_when_it_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = other.getsockname()[1]
        by_default = GatewaySettings.model_construct(_fields_set=set(), port=taken)
        assert _with_free_port(by_default).port not in (0, taken)
        with pytest.raises(FatalError, match=f"cannot listen on 127.0.0.1:{taken}"):
            _with_free_port(GatewaySettings(port=taken))


def test_no_two_running_fleets_or_two_models_share_a_folder(tmp_path):
    settings = load_settings({"data_dir": tmp_path})
    with data_folder(settings) as first, data_folder(settings) as second:
        assert first != second
    other = load_settings({"data_dir": tmp_path, "target.model_name": "another/model"})
    with data_folder(other) as third, data_folder(settings) as again:
        assert (again, third in (first, second)) == (first, False)
    assert first.stat().st_mode & 0o077 == 0


def test_a_data_dir_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    settings = load_settings({"data_dir": tmp_path / "file"})
    with pytest.raises(FatalError, match=r"file/.*Not a directory"), data_folder(settings):
        pass
