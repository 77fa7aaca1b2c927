"""A fleet of real processes on a real Redis, with the means to hurt each of them."""

import json
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from chaos import roles
from chaos.proxy import Proxy
from chaos.servers import ReplicaSet, Server
from specfleet_common.protocol.keys import Keys
from specfleet_common.protocol.member import RoleName

KEYS = Keys("specfleet")
PATIENCE_S = 120
_DURABLE = ['save ""', "appendonly yes"]
_TINY: dict[str, object] = {
    f"{role}.{name}": value
    for role in ("target", "draft")
    for name, value in (("device", "cpu"), ("threads", 1), ("kv_cache_gb", 0.02))
}
# Beside a plain worker, the next of its role has this as its draft model.
_VARIANTS = {"draft": "translating", "target": "head"}

T = TypeVar("T")


class BrokenPromiseError(Exception):
    """The fleet did something that it promises not to."""


@dataclass(eq=False)
class Actor:
    """One process of a role."""

    role: RoleName
    process: BaseProcess
    log_file: Path
    is_variant: bool = False  # it has one of `_VARIANTS`
    is_doomed: bool = False  # we killed or stopped it
    thaw_at: float | None = None

    def signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.process.pid or 0, number)


class Stage:
    """The fleet under test: its processes, its Redis and the proxy between them."""

    def __init__(
        self, folder: Path, flags: Mapping[str, object], *, fence: bool, sentinels: bool
    ) -> None:
        self.actors: list[Actor] = []
        self.folder = folder
        self._fence = fence
        self._num_started = 0
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload(roles.SLOW_IMPORTS)
        self.servers = (
            ReplicaSet(folder, _DURABLE) if sentinels else Server(folder / "redis", _DURABLE)
        )
        self._proxies = {self.primary.port: Proxy(self.primary.port)}
        self.url = f"redis://127.0.0.1:{self.proxy.port}"
        if isinstance(self.servers, ReplicaSet):
            self._proxies[self.servers.replica.port] = Proxy(self.servers.replica.port)
            self.url = self.servers.url
        self._flags = _TINY | {f"{r}.model_name": str(folder / r) for r in ("target", "draft")}
        self._flags |= {"redis_url": self.url, **flags}

    @property
    def primary(self) -> Server:
        return self.servers.primary if isinstance(self.servers, ReplicaSet) else self.servers

    @property
    def redis(self) -> Any:
        return self.primary.redis

    @property
    def proxy(self) -> Proxy:
        return self._proxies[self.primary.port]

    def start(self, cast: Mapping[RoleName, int]) -> None:
        saving = self._forks.Process(target=roles.save_models, args=(self.folder,))
        self.servers.start()
        saving.start()
        saving.join()
        for role, count in cast.items():
            for _ in range(count):
                self.spawn(role)
        self.settle()

    def spawn(self, role: RoleName) -> None:
        self._num_started += 1
        log_file = self.folder / f"{self._num_started:03}-{role}.log"
        proxies = {port: proxy.port for port, proxy in self._proxies.items()}
        is_variant = role in _VARIANTS and any(
            one.role == role and not (one.is_doomed or one.is_variant) for one in self.actors
        )
        model = {"draft.model_name": str(self.folder / _VARIANTS[role])} if is_variant else {}
        arguments = (role, self._flags | model, log_file, self._fence, proxies)
        process = self._forks.Process(target=roles.run, args=arguments)
        process.start()
        self.actors.append(Actor(role, process, log_file, is_variant))

    def tend(self) -> None:
        """Thaws, and replaces a process that could not reach Redis to start. No other may fail."""
        for actor in list(self.actors):
            if actor.thaw_at and time.monotonic() > actor.thaw_at:
                actor.signal(signal.SIGCONT)
                actor.thaw_at = None
            if actor.process.is_alive():
                continue
            self.actors.remove(actor)
            said = actor.log_file.read_text() if actor.log_file.exists() else ""
            was_ready = " ready " in said
            if was_ready and "Traceback" in said:
                raise BrokenPromiseError(f"there is a traceback in {actor.log_file}")
            if not actor.is_doomed:
                if was_ready or not ("reach Redis" in said or "redis.exceptions" in said):
                    raise BrokenPromiseError(f"a process ended unasked; see {actor.log_file}")
                self.spawn(actor.role)

    def settle(self) -> None:
        """Waits until the fleet's members are exactly our processes."""

        def is_whole() -> bool:
            pids = {actor.process.pid for actor in self.actors}
            return {member["pid"] for member in self.members()} == pids

        self.wait_until(is_whole, "every process to join")

    def members(self) -> list[dict[str, Any]]:
        records = (self.redis.get(KEYS.member(name)) for name in self.redis.smembers(KEYS.members))
        return [json.loads(record) for record in records if record]

    def is_idle(self, role: RoleName) -> bool:
        return not any(member["load"] for member in self.members() if member["role"] == role)

    def wait_until(self, condition: Callable[[], T], what: str) -> T:
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise BrokenPromiseError(f"gave up waiting for {what}")
            self.tend()
            time.sleep(0.02)
        return value

    def count_logged(self, words: str) -> int:
        return sum(file.read_text().count(words) for file in self.folder.glob("*.log"))

    def restart_redis(self, down_s: float, lost_bytes: int = 0) -> None:
        """Kills and restarts Redis. `lost_bytes` of its log are gone, as after a power cut."""
        self.primary.kill()
        time.sleep(down_s)
        if lost_bytes:
            self.primary.lose_tail(lost_bytes)
        self.primary.start()

    def freeze_redis(self, seconds: float) -> None:
        self.primary.signal(signal.SIGSTOP)
        try:
            time.sleep(seconds)
        finally:
            self.primary.signal(signal.SIGCONT)

    def close(self) -> None:
        for actor in self.actors:
            actor.process.kill()
            actor.process.join()
        self.servers.kill()


@contextmanager
def staged(
    cast: Mapping[RoleName, int],
    flags: Mapping[str, object],
    *,
    fence: bool = True,
    sentinels: bool = False,
) -> Iterator[Stage]:
    """Starts a stage. A broken promise ends the program, and leaves every process's log."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or the servers would outlive us
    for name in [name for name in os.environ if name.startswith(("SPECFLEET_", "OTEL_"))]:
        del os.environ[name]
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # of what killed processes held
    folder = Path(tempfile.mkdtemp(prefix="specfleet-chaos-"))
    stage = Stage(folder, flags, fence=fence, sentinels=sentinels)
    try:
        stage.start(cast)
        yield stage
        for actor in stage.actors:
            if "Traceback" in actor.log_file.read_text():
                raise BrokenPromiseError(f"there is a traceback in {actor.log_file}")
    except BrokenPromiseError as error:
        raise SystemExit(f"FAILED: {error}\nThe logs are in {folder}") from None
    finally:
        stage.close()
    shutil.rmtree(folder)
