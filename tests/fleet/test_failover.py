"""Streams go on when Redis's primary is demoted or replaced, and their readers notice nothing."""

import asyncio
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from chaos.proxy import Proxy
from chaos.servers import NAME, ReplicaSet, Server
from specfleet import AsyncClient, Client
from tests.support.fleet import PATIENCE_S, Fleet, wait_until
from tests.support.gateway import gateway

pytestmark = pytest.mark.usefixtures("real_redis")

# No seed: a request that is sent again must keep the one that it was given.
ENDLESS = {"prompt": "red", "ignore_eos": True, "temperature": 1}
ASK = ENDLESS | {"max_tokens": 8}


class Reader:
    """Streams an endless request through one of the three ways in, until it is cancelled."""

    def __init__(self, way, url, namespace, gateway_url, threads):
        self.id = self.result = None
        self.token_ids = []
        self.text = ""
        self._options = {"namespace": namespace, "connect_timeout_s": PATIENCE_S}
        self.reading = threads.submit(getattr(self, way), gateway_url if way == "http" else url)

    def goes_on(self):
        before = len(self.text)
        wait_until(lambda: self.reading.done() or len(self.text) > before + 20)
        assert not self.reading.done(), self.reading.result()

    def blocking(self, url):
        with Client(url, **self._options) as client, client.stream(**ENDLESS) as stream:
            for piece in stream:
                self._add(stream, piece)
            self.result = stream.result()

    def asynchronous(self, url):
        async def read():
            async with AsyncClient(url, **self._options) as client:
                async for piece in (stream := client.stream(**ENDLESS)):
                    self._add(stream, piece)
                self.result = await stream.result()

        asyncio.run(read())

    def http(self, url):
        body = ENDLESS | {"stream": True, "max_tokens": 90_000}
        with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=PATIENCE_S) as reply:
            self.id = reply.raise_for_status().headers["x-request-id"]
            *_, last = (self._add_line(line[6:]) for line in reply.iter_lines() if line)
        assert last == "[DONE]"

    def _add(self, stream, piece):
        self.id = stream.id
        self.token_ids += piece.token_ids
        self.text += piece.text

    def _add_line(self, data):
        if data != "[DONE]":
            self.text += json.loads(data)["choices"][0]["text"]
        return data


@contextmanager
def three_readers(fleet, url):
    """Yields a function that starts three streams. At the end, each must equal a calm run."""
    readers = []

    def start():
        ways = ("blocking", "asynchronous", "http")
        readers.extend(Reader(way, url, fleet.namespace, gateway_url, threads) for way in ways)
        for reader in readers:
            reader.goes_on()
        return readers

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(6)
        stack.callback(threads.shutdown, wait=False)
        gateway_url = stack.enter_context(gateway(url, fleet.namespace))
        yield start
        for reader in readers:
            reader.goes_on()
        with fleet.target.frozen():  # Redis must hold all that was read before a cancel ends it
            for reader in readers:
                wait_until(lambda reader=reader: written(fleet, reader).startswith(reader.text))
        for reader in readers:
            fleet.cancel(reader.id)
        for reader in readers:
            reader.reading.result(PATIENCE_S)
            result = fleet.result(reader.id)
            assert (reader.text, result["finish_reason"]) == (result["text"], "cancelled")
            if reader.result:
                assert reader.token_ids == reader.result.token_ids == result["token_ids"]
            same = {"seed": int(result.events[0]["seed"]), "max_tokens": len(result["token_ids"])}
            assert fleet.generate(**ENDLESS, **same)["token_ids"] == result["token_ids"]
    assert (fleet.orchestrator.error, fleet.target.error) == (None, None)


def written(fleet, reader):
    return "".join(event.get("text", "") for _, event in fleet.entries(reader.id))


@pytest.fixture
def pair(tmp_path):
    with ExitStack() as stack:
        servers = [Server(tmp_path / name, ["repl-diskless-sync-delay 0"]) for name in "ab"]
        for server in servers:
            stack.callback(server.kill)
            server.start()
        yield servers


def test_every_role_waits_out_a_demotion(pair, roomy):
    server, other = pair
    other.kill()  # so the data stays
    with Fleet(server.url, roomy) as fleet:
        request_id = fleet.start().send(**ENDLESS, seed=1)
        wait_until(lambda: len(fleet.entries(request_id)) > 3)
        server.redis.replicaof("127.0.0.1", other.port)
        wait_until(lambda: "errorstat_READONLY" in server.redis.info("errorstats"))
        server.redis.replicaof("NO", "ONE")
        assert fleet.generate(**ASK)["finish_reason"] == "length"
        fleet.cancel(request_id)
        assert fleet.result(request_id)["finish_reason"] == "cancelled"
        assert (fleet.orchestrator.error, fleet.target.error) == (None, None)


@pytest.mark.slow
def test_streams_follow_a_name_to_the_new_primary_while_old_sockets_stay_open(pair, roomy):
    old, new = pair
    new.redis.replicaof("127.0.0.1", old.port)
    wait_until(lambda: new.redis.info()["master_link_status"] == "up")
    name = Proxy(old.port)
    url = f"redis://127.0.0.1:{name.port}"
    with Fleet(old.url, roomy, redis_url=url) as fleet, three_readers(fleet.start(), url) as start:
        start()
        new.redis.replicaof("NO", "ONE")
        name.redis_port = new.port
        old.redis.replicaof("127.0.0.1", new.port)
        fleet.redis = new.redis


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "freeze", "command"])
def test_a_failover_that_loses_events_and_whole_requests_is_only_a_pause(tmp_path, roomy, how):
    with ExitStack() as stack:
        stack.callback((servers := ReplicaSet(tmp_path)).kill)
        servers.start()
        fleet = stack.enter_context(Fleet(servers.primary.url, roomy, redis_url=servers.url))
        start = stack.enter_context(three_readers(fleet.start(), servers.url))
        servers.settle()
        kept = start()[0].id
        servers.stop_replicating()
        lost = start()[-1].id
        results = f"{fleet.namespace}:results:"
        assert servers.replica.redis.xlen(results + kept) < len(fleet.entries(kept))
        assert not servers.replica.redis.exists(results + lost)
        servers.fail_over(how)  # and a frozen one never wakes
        fleet.redis = servers.primary.redis


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_sentinels_with_tls_a_password_and_an_acl_user(tmp_path, tiny):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    both = [f"tls-cert-file {certificate}", f"tls-key-file {key}", "tls-auth-clients no"]
    both += [f"tls-ca-cert-file {certificate}", "tls-replication yes", "requirepass admin"]
    servers = ReplicaSet(
        tmp_path,
        [*both, "masterauth admin", "user fleet on >hunter2 ~test-* +@all -@dangerous"],
        [*both, f"sentinel auth-pass {NAME} admin"],
        ssl=True,
        ssl_ca_certs=str(certificate),
        password="admin",
    )
    query = f"ssl_ca_certs={certificate}"
    url = f"rediss+sentinel://fleet:hunter2@{servers.hosts}/{NAME}?sentinel_password=admin&{query}"
    with ExitStack() as stack:
        stack.callback(servers.kill)
        servers.start()
        direct = f"rediss://:admin@127.0.0.1:{servers.primary.port}?{query}"
        fleet = stack.enter_context(Fleet(direct, tiny, redis_url=url)).start()
        client = Client(url, namespace=fleet.namespace, connect_timeout_s=PATIENCE_S)
        before = stack.enter_context(client).generate(**ASK, seed=1)
        servers.settle()
        servers.fail_over("kill")
        for sentinel in servers.sentinels[1:]:  # not all need be there
            wait_until(lambda s=sentinel: s.redis.sentinel_master(NAME)["config-epoch"])
        servers.sentinels[0].kill()
        assert client.generate(**ASK, seed=1).token_ids == before.token_ids
