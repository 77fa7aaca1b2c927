"""A fleet of real processes on a real Redis, with the means to hurt each of them."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from chaos import roles
from chaos.proxy import Proxy
from specfleet.local.children import Child, stop_children
from specfleet.local.private_redis import find_server
from specfleet_common.protocol.keys import Keys
from specfleet_common.protocol.member import RoleName

KEYS = Keys("specfleet")
PATIENCE_S = 120
_TINY: dict[str, object] = {
    f"{role}.{name}": value
    for role in ("target", "draft")
    for name, value in (("device", "cpu"), ("threads", 1), ("kv_cache_gb", 0.02))
}

T = TypeVar("T")


class BrokenPromiseError(Exception):
    """The fleet did something that it promises not to."""


@dataclass(eq=False)
class Actor:
    """One process of a role."""

    role: RoleName
    process: BaseProcess
    log_file: Path
    is_doomed: bool = False  # we killed or stopped it
    thaw_at: float | None = None

    def signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.process.pid or 0, number)


class Stage:
    """The fleet under test: its processes, its Redis and the proxy between them."""

    def __init__(self, folder: Path, flags: Mapping[str, object], *, fence: bool) -> None:
        self.actors: list[Actor] = []
        self._folder = folder
        self._fence = fence
        self._num_started = 0
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload(roles.SLOW_IMPORTS)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.proxy = Proxy(port)
        self.redis: Any = redis.Redis(
            "127.0.0.1", port, protocol=2, decode_responses=True, retry=Retry(NoBackoff(), 0)
        )
        self._flags = _TINY | {f"{r}.model_name": str(folder / r) for r in ("target", "draft")}
        self._flags |= {"redis_url": f"redis://127.0.0.1:{self.proxy.port}", **flags}
        self._server = Child(
            "redis", ["specfleet.local.private_redis", str(port), str(folder)], os.environ
        )

    def start(self, cast: Mapping[RoleName, int]) -> None:
        saving = self._forks.Process(target=roles.save_models, args=(self._folder,))
        saving.start()
        saving.join()
        self.wait_until(self._redis_answers, "Redis to start")
        for role, count in cast.items():
            for _ in range(count):
                self.spawn(role)
        self.settle()

    def spawn(self, role: RoleName) -> None:
        self._num_started += 1
        log_file = self._folder / f"{self._num_started:03}-{role}.log"
        arguments = (role, self._flags, log_file, self._fence)
        process = self._forks.Process(target=roles.run, args=arguments)
        process.start()
        self.actors.append(Actor(role, process, log_file))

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
        return sum(file.read_text().count(words) for file in self._folder.glob("*.log"))

    def restart_redis(self, down_s: float, lost_bytes: int = 0) -> None:
        """Kills and restarts Redis. `lost_bytes` of its log are gone, as after a power cut."""
        os.killpg(self._server.process.pid, signal.SIGKILL)
        stop_children([self._server])
        time.sleep(down_s)
        if lost_bytes:
            log = max(self._folder.glob("*/*.incr.aof"), key=lambda file: file.stat().st_mtime)
            os.truncate(log, max(0, log.stat().st_size - lost_bytes))
        self._server.start()
        self.wait_until(self._redis_answers, "Redis to restart")

    def freeze_redis(self, seconds: float) -> None:
        os.killpg(self._server.process.pid, signal.SIGSTOP)
        try:
            time.sleep(seconds)
        finally:
            os.killpg(self._server.process.pid, signal.SIGCONT)

    def close(self) -> None:
        for actor in self.actors:
            actor.process.kill()
            actor.process.join()
        stop_children([self._server])

    def _redis_answers(self) -> bool:
        try:
            return bool(self.redis.ping())
        except redis.ConnectionError:
            return False


@contextmanager
def staged(
    cast: Mapping[RoleName, int], flags: Mapping[str, object], *, fence: bool = True
) -> Iterator[Stage]:
    """Starts a stage. A broken promise ends the program, and leaves every process's log."""
    if not find_server():
        raise SystemExit("error: this needs redis-server or valkey-server on PATH")
    for name in [name for name in os.environ if name.startswith(("SPECFLEET_", "OTEL_"))]:
        del os.environ[name]
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # of what killed processes held
    folder = Path(tempfile.mkdtemp(prefix="specfleet-chaos-"))
    stage = Stage(folder, flags, fence=fence)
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
