"""Real Redis servers to hurt: one alone, or a primary with a replica and Sentinels."""

import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, Literal

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from specfleet.local.private_redis import find_server, trim_log, why_no_server

NAME = "fleet"
Failover = Literal["kill", "freeze", "command"]
_PATIENCE_S = 120
# Sentinels ignore a silence, so that only `fail_over` causes a failover.
_CALM_MS = 600_000
_ALERT_MS = 1000
# Quicker than Sentinel's defaults, and with no 30 s of distrust after it was kept from the CPU.
_PACE = ["info-period", 500, "ping-period", 200, "publish-period", 500, "ask-period", 200]
_PACE += ["tilt-trigger", _CALM_MS]
# Below those that the system hands out, one of which could be taken while its server is down.
_PORTS = cycle(random.SystemRandom().sample(range(10_000, 32_000), 22_000))


class Server:
    """A `redis-server` on a free port, with a plain client of it."""

    def __init__(self, folder: Path, config: Sequence[str] = (), **login: Any) -> None:
        self.port = _free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = folder
        self.redis: Any = redis.Redis(
            "127.0.0.1",
            self.port,
            protocol=2,
            decode_responses=True,
            socket_timeout=_PATIENCE_S,
            retry=Retry(NoBackoff(), 0),
            **login,
        )
        ports = ["port 0", f"tls-port {self.port}"] if login.get("ssl") else [f"port {self.port}"]
        self._config = folder / "redis.conf"
        self._process: subprocess.Popen[bytes] | None = None
        folder.mkdir(exist_ok=True)
        lines = ["bind 127.0.0.1", *ports, f'dir "{folder}"', "logfile redis.log", *config]
        self._config.write_text("".join(f"{line}\n" for line in lines))

    def start(self, *options: object) -> None:
        command = [_program(), self._config, *options]
        self._process = subprocess.Popen(list(map(str, command)))
        _wait_until(self._answers, f"Redis to start; see {self.folder}")

    def signal(self, number: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(number)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self.redis.connection_pool.disconnect()

    def lose_tail(self, num_bytes: int) -> None:
        """Cuts the end off the log of a server that was killed, and mends it as a user would."""
        parts = self.folder.glob("*/appendonly.aof.*.incr.aof")
        log = max(parts, key=lambda part: int(part.name.split(".")[2]))
        os.truncate(log, max(0, log.stat().st_size - num_bytes))
        trim_log(_program(), self.folder)

    def _answers(self) -> bool:
        if self._process and self._process.poll() is not None:
            raise RuntimeError(f"Redis ended; see {self.folder}")
        return bool(self.redis.ping())


class ReplicaSet:
    """A primary, its replica and three Sentinels. `login` is how a client reaches each."""

    def __init__(
        self,
        folder: Path,
        config: Sequence[str] = (),
        sentinel_config: Sequence[str] = (),
        **login: Any,
    ) -> None:
        config = ['save ""', "repl-diskless-sync-delay 0", *config]
        self.primary = Server(folder / "redis-1", config, **login)
        self.replica = Server(folder / "redis-2", config, **login)
        watch = [
            f"sentinel monitor {NAME} 127.0.0.1 {self.primary.port} 2",
            f"sentinel down-after-milliseconds {NAME} {_CALM_MS}",
            f"sentinel failover-timeout {NAME} 3000",
            *sentinel_config,
        ]
        self.sentinels = [Server(folder / f"sentinel-{n}", watch, **login) for n in (1, 2, 3)]
        self.hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{self.hosts}/{NAME}"
        self._password = login.get("password", "")

    def start(self) -> None:
        self.primary.start()
        self.replica.start("--replicaof", "127.0.0.1", self.primary.port)
        for sentinel in self.sentinels:
            sentinel.start("--sentinel")
            sentinel.redis.execute_command("SENTINEL", "DEBUG", *_PACE)

    def kill(self) -> None:
        for server in (*self.sentinels, self.replica, self.primary):
            server.kill()

    def settle(self) -> None:
        """Waits until a failover could succeed: the replica follows, and all know of all."""

        def is_known(sentinel: Server) -> bool:
            state = sentinel.redis.sentinel_master(NAME)
            replicas = sentinel.redis.sentinel_slaves(NAME)
            links = [(one["port"], one["flags"], one["master-link-status"]) for one in replicas]
            seen = state["port"], state["flags"], state["num-other-sentinels"], links
            return seen == (self.primary.port, "master", 2, [(self.replica.port, "slave", "ok")])

        def is_whole() -> bool:
            state = self.replica.redis.info()
            # Until it has written its log afresh, a restart would bring back what it held before.
            is_logged = not (state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"])
            is_linked = state.get("master_link_status") == "up"
            return is_linked and is_logged and all(map(is_known, self.sentinels))

        _wait_until(is_whole, "the replica and the Sentinels to settle")
        # After a full sync the link is up, but writes may not flow for another second.
        offset = self.primary.redis.info()["master_repl_offset"]
        _wait_until(
            lambda: self.replica.redis.info()["slave_repl_offset"] >= offset,
            "the replica to catch up",
        )

    def stop_replicating(self) -> None:
        """From here on, what the primary takes will be lost in a failover."""
        self.replica.redis.config_set("masterauth", "wrong")
        self.replica.redis.client_kill_filter(_type="master")

    def fail_over(self, how: Failover) -> None:
        """Returns once the replica is the primary. The old one stays as it is until `mend`."""
        if how == "command":
            _wait_until(lambda: self.sentinels[0].redis.sentinel_failover(NAME), "a failover")
        else:
            self.primary.kill() if how == "kill" else self.primary.signal(signal.SIGSTOP)
            self._set_patience(_ALERT_MS)

        def is_promoted() -> bool:
            named = (s.redis.sentinel_get_master_addr_by_name(NAME) for s in self.sentinels)
            return any(port == self.replica.port for _, port in named)

        _wait_until(is_promoted, "Sentinel to promote the replica")
        self._set_patience(_CALM_MS)
        self.primary, self.replica = self.replica, self.primary
        self.primary.redis.config_set("masterauth", self._password)
        self.primary.redis.config_rewrite()  # as Sentinel did, with the wrong one

    def mend(self, how: Failover) -> None:
        """Brings the old primary back. It believes that it still is one, until Sentinel says."""
        if how == "kill":
            self.replica.start()
        self.replica.signal(signal.SIGCONT)

    def _set_patience(self, milliseconds: int) -> None:
        for sentinel in self.sentinels:
            sentinel.redis.sentinel_set(NAME, "down-after-milliseconds", milliseconds)


def _free_port() -> int:
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@cache
def _program() -> str:
    if not (program := find_server()):
        raise SystemExit(f"error: {why_no_server()}")
    return program


def _wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(redis.ConnectionError, redis.ResponseError):
            if condition():
                return
        time.sleep(0.02)
    raise TimeoutError(f"gave up waiting for {what}")
