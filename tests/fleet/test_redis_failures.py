"""A Redis that restarts, loses data, asks for a password or speaks TLS."""

import random
import shutil
import socket
import subprocess

import pytest
from structlog.testing import capture_logs

from chaos.proxy import Proxy
from specfleet.local.private_redis import find_server
from specfleet_common.errors import FatalError
from specfleet_common.protocol.keys import GROUP
from specfleet_common.redis.connection import without_secrets
from specfleet_orchestrator.active_requests import ActiveRequests
from tests.support.fleet import Fleet, wait_until

pytestmark = pytest.mark.usefixtures("real_redis")

FLAGS = {"drain_s": 0}
ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.url = folder, f"redis://127.0.0.1:{self.port}"

    def start(self, *options):
        command = [find_server(), "--bind", "127.0.0.1", "--port", self.port, "--dir", self.folder]
        command += ["--save", "", "--appendonly", "yes", *options]
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
        assert any("Ready to accept" in line for line in self.process.stdout)

    def kill(self):
        self.process.kill()
        self.process.communicate()

    @property
    def log(self):
        (file,) = self.folder.glob("*/*.incr.aof")
        return file


@pytest.fixture
def server(tmp_path):
    yield (server := Server(tmp_path))
    server.kill()


def goes_on(fleet, request_id):
    before = len(fleet.entries(request_id))
    wait_until(lambda: len(fleet.entries(request_id)) > before + 3)


def test_a_restart_that_loses_the_tail_of_the_log_repeats_the_same_events(server, roomy):
    server.start()
    with Fleet(server.url, roomy, **FLAGS) as fleet:
        running, short = fleet.start().send(**ENDLESS), ENDLESS | {"max_tokens": 8}
        goes_on(fleet, running)
        with fleet.target.frozen():
            ended = fleet.send(**short, reply_to="box")
            wait_until(lambda: fleet.entries(ended))
            kept = server.log.read_bytes()
        tokens = fleet.result(ended)["token_ids"]
        goes_on(fleet, running)
        seen = fleet.entries(running)
        server.kill()
        server.log.write_bytes(kept + b"*3\r\n$4\r\nXA")
        server.start()
        fleet.redis.connection_pool.disconnect()

        # Its owner remembers the one, and has forgotten the other, which it takes over.
        wait_until(lambda: len(fleet.entries(running)) > len(seen))
        assert fleet.entries(running)[: len(seen)] == seen
        assert fleet.result(ended)["token_ids"] == tokens
        assert fleet.redis.xlen(f"{fleet.namespace}:replies:box") == 1
        fleet.cancel(running)
        assert fleet.result(running)["token_ids"][:8] == tokens


def test_a_fleet_serves_again_after_redis_has_lost_everything(server, roomy):
    server.start("--appendonly", "no")
    with Fleet(server.url, roomy, **FLAGS | {"orchestrator.max_running": 1}) as fleet:
        lost = fleet.start().send(**ENDLESS)
        goes_on(fleet, lost)
        server.kill()
        server.start()
        fleet.redis.connection_pool.disconnect()
        assert fleet.generate(**ENDLESS, max_tokens=3)["finish_reason"] == "length"
        assert fleet.entries(lost) == []


def test_an_entry_whose_delivery_was_lost_is_served_without_waiting_for_a_lease(server, tiny):
    server.start()
    proxy = Proxy(server.port)
    flags = FLAGS | {"redis_url": f"redis://127.0.0.1:{proxy.port}", "orchestrator.lease_s": 3600}
    with Fleet(server.url, tiny, **flags) as fleet:
        fleet.start().generate(prompt="red", max_tokens=1)
        proxy.cut(random.Random(0), share=1, deaf_s=0.3)
        assert fleet.generate(**ENDLESS, max_tokens=3)["finish_reason"] == "length"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_and_an_acl_user_work_through_the_url_and_no_secret_is_logged(server, tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *files], check=True, capture_output=True)
    server.start(
        *("--port", 0, "--tls-port", server.port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", certificate, "--tls-key-file", key),
        *("--user", "default", "off"),
        # The rule that docs/operations.md gives.
        *("--user", "fleet", "on", ">hunter2@/", "~test-*", "+@all", "-@dangerous"),
    )
    url = f"rediss://fleet:hunter2%40%2F@127.0.0.1:{server.port}?ssl_ca_certs={certificate}"
    with capture_logs() as logs, Fleet(url, tiny, **FLAGS) as fleet:
        assert fleet.start().generate(**ENDLESS, id="a", max_tokens=3)["type"] == "done"
        for wrong, cause in (
            (url.replace("%2F", "x"), "invalid username-password"),
            (url.partition("?")[0], "CERTIFICATE_VERIFY_FAILED"),
        ):
            with pytest.raises(FatalError, match=cause) as caught:
                fleet.add_worker("target", redis_url=wrong)
            assert "hunter2" not in str(caught.value)
    assert logs
    assert "hunter2" not in str(logs)


@pytest.mark.slow
def test_every_role_waits_while_redis_refuses_writes(server, roomy):
    server.start()
    with Fleet(server.url, roomy, **FLAGS) as fleet:
        request_id = fleet.start().send(**ENDLESS)
        goes_on(fleet, request_id)
        fleet.redis.config_set("min-replicas-to-write", 1)
        wait_until(lambda: not fleet.members())
        fleet.redis.config_set("min-replicas-to-write", 0)
        goes_on(fleet, request_id)
        assert (fleet.orchestrator.error, fleet.target.error) == (None, None)


@pytest.mark.parametrize("password", ["abc/def", "abc?def", "abc#def", "abc@def"])
def test_a_password_that_was_not_encoded_is_still_hidden(password):
    shown = without_secrets(f"redis://:{password}@host:6379/0")
    assert "abc" not in shown
    assert "def" not in shown


def test_an_entry_read_before_a_failover_is_not_served_under_its_namesakes_lease(
    real_redis, tiny, monkeypatch
):
    decode = ActiveRequests._decode

    async def fail_over_first(active, lease, entry):
        monkeypatch.setattr(ActiveRequests, "_decode", decode)
        lane = f"{fleet.namespace}:requests"
        (owner,) = fleet.redis.xpending(lane, GROUP)["consumers"]
        swap = fleet.redis.pipeline().delete(lane).xgroup_create(lane, GROUP, "0", mkstream=True)
        swap.xadd(lane, {"id": "namesake", "prompt": "blue", "max_tokens": 2}, entry.id)
        swap.xreadgroup(GROUP, owner["name"], {lane: ">"}).execute()
        active._streams.primary.num_breaks += 1
        return await decode(active, lease, entry)

    with Fleet(real_redis, tiny) as fleet:
        monkeypatch.setattr(ActiveRequests, "_decode", fail_over_first)
        fleet.start().send(id="lost", prompt="red", max_tokens=2)
        assert fleet.result("namesake")["type"] == "done"
        assert not fleet.entries("lost")
