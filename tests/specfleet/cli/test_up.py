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

from specfleet.cli.up import _with_free_port
from specfleet_common.errors import FatalError
from specfleet_common.settings import GatewaySettings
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


@pytest.mark.slow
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


def test_only_a_default_gateway_port_gives_way_when_it_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = other.getsockname()[1]
        by_default = GatewaySettings.model_construct(_fields_set=set(), port=taken)
        assert _with_free_port(by_default).port not in (0, taken)
        with pytest.raises(FatalError, match=f"cannot listen on 127.0.0.1:{taken}"):
            _with_free_port(GatewaySettings(port=taken))
