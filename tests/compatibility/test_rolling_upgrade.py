"""The rolling upgrade of docs/operations.md, from a release's real processes to today's."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.compatibility.checks import MORE_THAN_UNWRITTEN, assert_ends_as_released
from tests.compatibility.releases import CHECKOUT, HERE, NAMESPACE, environment_for
from tests.compatibility.snapshot import as_bytes
from tests.support import models
from tests.support.fleet import PATIENCE_S, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "red", "max_tokens": 90_000, "logit_bias": {str(models.EOS): -100}}
GREEDY = ENDLESS | {"temperature": 0}
SEEDED = ENDLESS | {"seed": 1}
CONSTRAINED = ENDLESS | {"seed": 2, "regex": "([a-z]{6}, )+"}
# Nothing runs out, so whatever moves was handed over. Only a drafter can guess.
VARIABLES = {
    "SPECFLEET_ORCHESTRATOR_LEASE_S": "3600",
    "SPECFLEET_MEMBER_TTL_S": "3600",
    "SPECFLEET_DRAIN_S": "3600",
    "SPECFLEET_ORCHESTRATOR_LOOKUP": "false",
    "SPECFLEET_METRICS_PORT": "0",
    "GOMP_SPINCOUNT": "0",
}


class Process:
    """One role, running the code in `source`. It is of no use to the fleet before `start`."""

    def __init__(self, role, source, variables, log_file):
        self._source, self._log_file = source, log_file
        command = [sys.executable, "-P", HERE / "on_cue.py", role]
        with log_file.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.popen = subprocess.Popen(command, env=variables, text=True, **pipes)

    def wait_for_imports(self):
        assert self.popen.stdout.readline(), self._log_file.read_text()

    def start(self, cue=""):
        print(cue, file=self.popen.stdin, flush=True)

    def wait_until_ready(self):
        url = f"{self.url_before('/metrics')}/ready"
        wait_until(lambda: httpx.get(url, trust_env=False, timeout=PATIENCE_S).is_success)

    def url_before(self, path):
        def logged():
            assert self.popen.poll() is None, self._log_file.read_text()
            return re.search(rf"(http://[\d.:]+){path}", self._log_file.read_text())

        return wait_until(logged)[1]

    def wait_for_exit(self):
        """Checks that it ended well, and that all the code it ran was from its own source."""
        files, _ = self.popen.communicate(timeout=PATIENCE_S)
        assert self.popen.returncode == 0, self._log_file.read_text()
        assert {Path(file).is_relative_to(self._source) for file in files.splitlines()} == {True}

    def has_logged(self, words):
        return words in self._log_file.read_text()

    def close(self):
        with self.popen:
            self.popen.kill()


class Call:
    """A streamed completion, read in a thread."""

    def __init__(self, pool, gateway, body):
        self.id = None
        self.choices = pool.submit(self._read, f"{gateway.url_before('/v1')}/v1/completions", body)
        wait_until(lambda: self.id or (self.choices.done() and self.choices.result()))

    def _read(self, url, body):
        options = {"json": body | {"stream": True}, "trust_env": False, "timeout": PATIENCE_S}
        with httpx.stream("POST", url, **options) as response:
            self.id = response.raise_for_status().headers["x-request-id"]
            *chunks, last = response.read().strip().split(b"\n\n")
        assert last == b"data: [DONE]"
        return [json.loads(chunk.removeprefix(b"data: "))["choices"][0] for chunk in chunks]

    def assert_gave(self, result):
        choices = self.choices.result(PATIENCE_S)
        assert "".join(choice["text"] for choice in choices) == result["text"]
        endings = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
        assert endings == [result["finish_reason"]]


@pytest.fixture(scope="module")
def old_source(release, tmp_path_factory):
    if not release.is_in_git():
        pytest.skip(f"needs commit {release.commit}, which a shallow clone or an sdist lacks")
    return release.unpack_source(tmp_path_factory.mktemp("source"))


@pytest.fixture
def fleet(fleet_on):
    with fleet_on({}) as fleet:
        yield fleet


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def processes(old_source, real_redis, fleet, pool, tmp_path):
    """The old and the new process of each role. They end before the pool, which waits for calls."""
    old, new = {}, {}
    with ExitStack() as stack:
        for age, source, by_role in (("old", old_source, old), ("new", CHECKOUT, new)):
            variables = environment_for(source, tmp_path) | VARIABLES
            variables["SPECFLEET_REDIS_URL"] = real_redis
            for role in ("target", "draft", "orchestrator", "gateway"):
                by_role[role] = Process(role, source, variables, tmp_path / f"{age}-{role}.log")
                stack.callback(by_role[role].close)
        for process in old.values():
            process.wait_for_imports()
            process.start()
        for process in old.values():
            process.wait_until_ready()
        for process in new.values():
            process.wait_for_imports()
        yield old, new


def pids_of(fleet, role):
    return {member["pid"] for member in fleet.members() if member["role"] == role}


def assert_all_go_on(fleet, request_ids, num_events=2):
    keys = [f"{NAMESPACE}:results:{request_id}" for request_id in request_ids]
    lengths = {key: fleet.redis.xlen(key) + num_events for key in keys}

    def have_grown():
        assert not any(fleet.redis.ttl(key) > 0 for key in keys), "a stream has ended"
        return all(fleet.redis.xlen(key) > length for key, length in lengths.items())

    wait_until(have_grown)


def assert_takes_nobody_for_dead(fleet, orchestrator):
    """A release may hold no lifeline. This waits for longer than one may be silent."""
    (name,) = (m["name"] for m in fleet.members() if m["pid"] == orchestrator.popen.pid)
    key, beats = f"{NAMESPACE}:lifeline:{name}", set()
    wait_until(lambda: beats.add(fleet.redis.hget(key, "beat_ms")) or len(beats) > 8)
    for words in ("lost its connection", "took over a request"):
        assert not orchestrator.has_logged(words)


def assert_serves_anew(fleet, answer):
    """A request that begins now is drafted for, and gets the release's answer."""
    fields = as_bytes(answer["fields"])
    entry_id = fleet.redis.xadd(f"{NAMESPACE}:requests", fields)
    assert_ends_as_released(fleet, answer | {"id": entry_id}, [])
    assert fleet.result(entry_id)["stats"]["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("order", "target_cue"),
    [
        pytest.param(("gateway", "orchestrator", "draft", "target"), "", id="workers last"),
        pytest.param(("target", "draft", "orchestrator", "gateway"), "later", id="workers first"),
    ],
)
def test_streams_go_on_while_each_role_is_replaced(
    release, fleet, pool, processes, order, target_cue
):
    old, new = processes
    answer = release.read("requests/answers.json")["penalised"]
    streams = {fleet.send(**request): request for request in (GREEDY, CONSTRAINED)}
    calls = [Call(pool, old["gateway"], SEEDED)]
    streams[calls[0].id] = SEEDED
    assert_all_go_on(fleet, streams)

    for role in order:
        new[role].start(target_cue if role == "target" else "")
        new[role].wait_until_ready()
        assert_all_go_on(fleet, streams)
        if role == "orchestrator":
            assert_takes_nobody_for_dead(fleet, new[role])
        if role == "target" and target_cue:
            assert pids_of(fleet, role) == {old[role].popen.pid}
        old[role].popen.terminate()
        if role == "gateway":  # the old one stays for as long as its call does
            calls.append(Call(pool, new[role], SEEDED))
            streams[calls[1].id] = SEEDED
        else:
            wait_until(lambda role=role: pids_of(fleet, role) == {new[role].popen.pid})
        assert_all_go_on(fleet, streams, MORE_THAN_UNWRITTEN)
        assert_serves_anew(fleet, answer)

    for request_id in streams:
        fleet.cancel(request_id)
    results = {request_id: fleet.result(request_id) for request_id in streams}
    for call in calls:
        call.assert_gave(results[call.id])
    for process in old.values():
        process.wait_for_exit()
    undisturbed = {
        request_id: fleet.send(**streams[request_id] | {"max_tokens": len(result["token_ids"])})
        for request_id, result in results.items()
    }
    for request_id, result in results.items():
        assert result["finish_reason"] == "cancelled"
        assert result["token_ids"] == fleet.result(undisturbed[request_id])["token_ids"]
    for process in new.values():
        process.popen.terminate()
    for process in new.values():
        process.wait_for_exit()
