"""Records what a release stores: `python -m tests.compatibility.record COMMIT`.

It takes that commit's source from git, runs its real processes, and fills recorded/COMMIT with
what they left and with the release's own answers. It needs `redis-server`, 7.0 if possible: an
older Redis cannot read the log that a newer one wrote for `up`.
"""

import getpass
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import msgpack
import redis

from tests.compatibility import snapshot
from tests.compatibility.releases import (
    CHECKOUT,
    NAMESPACE,
    SPECFLEET,
    Release,
    environment_for,
)
from tests.support.fleet import Client, wait_until
from tests.support.tools import tool

SHORT = {"prompt": "red green", "max_tokens": 6, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 48}
CHAT = {"messages": [{"role": "user", "content": "the quick brown fox é"}]}
CHAT["chat_template_kwargs"] = {"enable_thinking": False}
WORD = {"type": "string", "pattern": "^[a-z]{16}$"}
WORDS = dict.fromkeys(["the quick", "brown fox", "lazy dog"], WORD)  # not in sorted order
SCHEMA = {"type": "object", "properties": WORDS, "required": list(WORDS)}
FORMAT = {"type": "json_schema", "json_schema": {"name": "words", "schema": SCHEMA}}
CALL = {"tools": [tool("f", True, **WORDS)], "tool_choice": "required"}


def flat(**request):
    return {k: v if isinstance(v, str) else json.dumps(v) for k, v in request.items()}


def as_json(**request):
    return {"json": json.dumps(request)}


def packed(**request):
    return {"msgpack": msgpack.packb(request)}


# From each request's name, which is also its id unless it is NAMELESS, to its lane and its entry.
INTERACTIVE, BULK = "requests", "requests:batch"
FINISHED = {
    "finished": (INTERACTIVE, flat(id="finished", **SHORT, logprobs=True, metadata={"row": 1})),
    "finished-bulk": (BULK, as_json(id="finished-bulk", **CHAT, max_tokens=6, reply_to="mine")),
    "finished-schema": (INTERACTIVE, packed(id="finished-schema", **CHAT, response_format=FORMAT)),
    "refused": (INTERACTIVE, as_json(id="refused", **SHORT, temperature=9)),
}
HALF_FINISHED = {
    "bulk": (BULK, packed(id="bulk", **LONG | {"max_tokens": 96}, seed=1, reply_to="mine")),
    "greedy": (INTERACTIVE, flat(id="greedy", **LONG, temperature=0, metadata="mine")),
    "sampled": (INTERACTIVE, as_json(**LONG, top_p=0.9, logprobs=True, top_logprobs=1)),
    "penalised": (INTERACTIVE, flat(**LONG, seed=2, frequency_penalty=1.5, stop=["never"])),
    "schema": (INTERACTIVE, packed(id="schema", **CHAT, response_format=FORMAT)),
    "tool": (INTERACTIVE, as_json(id="tool", **CHAT, **CALL, parallel_tool_calls=False)),
}
QUEUED = {
    "queued": (INTERACTIVE, flat(**SHORT)),
    "queued-bulk": (BULK, flat(id="queued-bulk", **SHORT)),
}
NAMELESS = {"sampled", "penalised", "queued"}


def openai_line(custom_id, **body):
    body = CHAT | {"max_tokens": 6} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


# Two lines are out at once. "slow" is the last to be written, so those after it are shelved, until
# "running" takes the other place. Most lines have no seed: asked again, they would get another.
BATCH = [
    SHORT | {"id": "written", "metadata": {"row": 1}},
    SHORT | {"id": "unreadable", "max_token": 1},
    openai_line("written-openai"),
    openai_line("unreadable-openai", temperature=9),
    SHORT | {"id": "failed", "model": "another"},
    SHORT | {"id": "after-the-failure"},
    LONG | {"id": "slow", "max_tokens": 120, "speculation": "off", "seed": 1},
    CHAT | {"id": "shelved", "response_format": FORMAT, "max_tokens": 12},
    openai_line("shelved-openai"),
    SHORT | {"id": "twin"},
    SHORT | {"id": "twin"},
    LONG | {"id": "running", "speculation": "off", "seed": 2},
    SHORT | {"id": "unsent", "seed": 3},
    openai_line("unsent-openai", seed=4),
]
_NUM_SENT_BEFORE_THE_KILL = 10

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # in workers' records
_HIDE_HOST = "import socket\nsocket.gethostname = lambda: 'recorder'\n"


class Recorder(ExitStack):
    def __init__(self, release, scratch):
        super().__init__()
        self.scratch, self.out = scratch, scratch / "out"
        self.out.mkdir()
        source = release.unpack_source(scratch / "source")
        (source / "sitecustomize.py").write_text(_HIDE_HOST)
        self.environment = environment_for(source, scratch) | {
            "SPECFLEET_RESULT_TTL_S": str(10**9),  # `up`'s log holds the date of each expiry
            "SPECFLEET_ORCHESTRATOR_LEASE_S": "60",
            "SPECFLEET_DRAIN_S": "0",
            "SPECFLEET_LOG_LEVEL": "warning",
            "SPECFLEET_TRACE_ROUNDS": "2",
            "COLUMNS": "120",
        }

    def record(self):
        self.record_up()
        self.record_trace()
        self.connect(self.enter_context(redis_in(self.scratch)))
        self.environment["SPECFLEET_REDIS_URL"] = self.url
        for role in ("target", "draft"):
            self.join(role)
        self.write("members.json", {member["role"]: member for member in self.client.members()})
        self.record_requests()
        self.record_batch()
        self.record_bench()

    def record_requests(self):
        orchestrator = self.join("orchestrator")
        sent = self.finish(FINISHED)
        with self.stepping() as step_until:
            # Bulk requests start only while there are no others.
            for lane in (BULK, INTERACTIVE):
                sent.update(self.send({k: v for k, v in HALF_FINISHED.items() if v[0] == lane}))
                step_until(lambda: self.have_begun(sent))
            self.kill(orchestrator)
        sent |= self.send(QUEUED)
        self.write("requests/redis.json", keys := snapshot.take(self.redis, NAMESPACE))
        check_states(keys, sent)
        self.write("requests/answers.json", self.undisturbed(sent))

    def record_up(self):
        command = ["up", "--redis-port", "0", "--data-dir", "data", "--trace-file", "spans.jsonl"]
        up = self.spawn(*command, stdout=subprocess.PIPE, text=True)
        urls = (found[0] for line in up.stdout if (found := re.search(r"\w+://\S+", line)))
        self.connect(next(urls))
        body = CHAT | {"response_format": FORMAT, "max_tokens": 24}
        httpx.post(f"{next(urls)}/chat/completions", json=body, trust_env=False).raise_for_status()
        sent = self.finish({name: FINISHED[name] for name in ("finished", "refused")})
        with self.stepping() as step_until:
            sent |= self.send({"sampled": HALF_FINISHED["sampled"]})
            sent |= self.send({"queued-bulk": QUEUED["queued-bulk"]})
            step_until(lambda: self.have_begun(sent))
            up.terminate()
            step_until(lambda: up.poll() is not None)
        (folder,) = (self.scratch / "data").iterdir()
        with redis_in(shutil.copytree(folder, self.scratch / "copy"), "yes") as url:
            self.connect(url)
            check_states(keys := snapshot.take(self.redis, NAMESPACE), sent)
            self.environment["SPECFLEET_REDIS_URL"] = url
            target = self.join("target")
            answers = self.undisturbed(sent)
            self.kill(target)
            del self.environment["SPECFLEET_REDIS_URL"]
        for answer in answers.values():
            answer["events"] = snapshot.events_in(keys, answer["id"])
        self.write("up/answers.json", answers)
        self.pack(self.scratch / "data", "up/data")

        # The name also depends on a local model's path. This folder is one that all machines have.
        self.run("up", "--redis-port", "0", "--data-dir", "named", "--target-model", "/usr", code=1)
        (named,) = (self.scratch / "named").iterdir()
        self.write("up/folder_names.json", {"/usr": named.name})

    def record_trace(self):
        self.write("trace/spans.jsonl", (self.scratch / "spans.jsonl").read_text())
        for form in ("json", "csv", "prometheus"):
            self.write(f"trace/export.{form}", self.run("trace", "spans.jsonl", "--format", form))
        self.write("trace/timeline.txt", self.run("trace", "spans.jsonl", "finished"))

    def record_batch(self):
        orchestrator, folder = self.join("orchestrator"), self.scratch / "batch"
        folder.mkdir()
        (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in BATCH))
        command = ["batch", "batch/in.jsonl", "-o", "batch/out.jsonl", "--window", "2"]

        def last_has_begun():
            lane = f"{NAMESPACE}:{BULK}"
            if self.redis.xinfo_stream(lane)["entries-added"] < _NUM_SENT_BEFORE_THE_KILL:
                return False
            lengths = map(self.redis.xlen, self.redis.keys(f"{NAMESPACE}:results:*"))
            return [length > 3 for length in lengths] == [True, True]

        with self.stepping() as step_until:
            batch = self.spawn(*command)
            step_until(last_has_begun)
            self.kill(batch)
            self.kill(orchestrator)
        self.write("batch/redis.json", snapshot.take(self.redis, NAMESPACE))
        self.pack(folder, "batch/killed")
        self.join("orchestrator", SPECFLEET_ORCHESTRATOR_LEASE_S="1")
        self.run(*command, code=3)
        self.write("batch/completed.jsonl", (folder / "out.jsonl").read_text())

    def record_bench(self):
        workload = [SHORT, CHAT | {"response_format": FORMAT, "max_tokens": 16}]
        (self.scratch / "work.jsonl").write_text("\n".join(map(json.dumps, workload)))
        self.run("bench", "work.jsonl", "--concurrency", "1,2", "--prefix", "32", "--save", "saved")
        self.write("bench/saved.json", (self.scratch / "saved").read_text())
        self.write("bench/report.txt", self.run("bench", "--load", "saved"))
        other = self.run("bench", "--load", "saved", "--baseline", "auto", "--json")
        self.write("bench/against_auto.json", other)

    def undisturbed(self, sent):
        """Each request's last event. One that has none yet is run again, from the same entry."""
        done = {name: self.client.entries(name)[-1][1] for name in sent.keys() & FINISHED}
        self.clear()
        orchestrator = self.join("orchestrator")
        for name in [name for name in sent if name not in done]:
            lane, fields = (HALF_FINISHED | QUEUED)[name]
            self.redis.xadd(f"{NAMESPACE}:{lane}", fields, id=sent[name]["entry_id"])
            done[name] = self.client.result(sent[name]["id"]).events[-1]
        self.kill(orchestrator)
        self.clear()
        return {name: request | {"last": done[name]} for name, request in sent.items()}

    def send(self, requests):
        sent = {}
        for name, (lane, fields) in requests.items():
            self.redis.client_unpause()
            entry_id = self.redis.xadd(f"{NAMESPACE}:{lane}", fields).decode()
            sent[name] = {
                "id": entry_id if name in NAMELESS else name,
                "entry_id": entry_id,
                "lane": lane,
                "fields": snapshot.as_text(fields),
                "state": state_of(name),
            }
        return sent

    def finish(self, requests):
        sent = self.send(requests)
        for request in sent.values():
            self.client.result(request["id"])
        return sent

    def have_begun(self, sent):
        ids = [sent[name]["id"] for name in sent.keys() & HALF_FINISHED]
        return all(len(self.client.entries(request_id)) > 4 for request_id in ids)

    @contextmanager
    def stepping(self):
        """Lets Redis take writes only for moments, or a request would end before we could look."""

        def step_until(condition):
            def step():
                with suppress(redis.ConnectionError):  # `up` stops its Redis
                    self.redis.client_unpause()
                    self.redis.client_pause(60_000, all=False)
                time.sleep(0.005)
                return condition()

            wait_until(step)

        yield step_until
        with suppress(redis.ConnectionError):
            self.redis.client_unpause()

    def connect(self, url):
        self.url, self.client = url, Client(url, NAMESPACE)
        self.redis = redis.Redis.from_url(url, protocol=2)

    def clear(self):
        for pattern in ("requests*", "results:*", "replies:*", "claims"):
            for key in self.redis.keys(f"{NAMESPACE}:{pattern}"):
                self.redis.delete(key)

    def spawn(self, *arguments, variables=None, **options):
        environment = self.environment | (variables or {})
        command = [*SPECFLEET, *arguments]
        process = subprocess.Popen(command, env=environment, cwd=self.scratch, **options)
        self.callback(self.kill, process)
        return process

    def run(self, *arguments, code=0):
        process = self.spawn(*arguments, stdout=subprocess.PIPE, text=True)
        output, _ = process.communicate()
        assert process.returncode == code, arguments
        return output

    def join(self, role, **variables):
        process = self.spawn(role, variables=variables)
        wait_until(lambda: process.pid in {member["pid"] for member in self.client.members()})
        return process

    def kill(self, process):
        process.kill()
        process.wait()

    def write(self, name, content):
        text = content if isinstance(content, str) else json.dumps(content, indent=1) + "\n"
        (self.out / name).parent.mkdir(exist_ok=True)
        (self.out / name).write_bytes(self.scrubbed(text.encode()))

    def pack(self, folder, name):
        """Databases and logs are mostly padding and repeats."""
        copy = shutil.copytree(folder, self.scratch / "packing" / name)
        for file in filter(Path.is_file, copy.rglob("*")):
            file.write_bytes(self.scrubbed(file.read_bytes()))
        shutil.make_archive(self.out / name, "zip", copy)

    def scrubbed(self, data):
        with suppress(OSError):
            boot_id = _BOOT_ID.read_bytes().strip()
            data = data.replace(boot_id, b"0" * len(boot_id))
        private = [self.scratch, CHECKOUT, Path.home(), sys.prefix]
        private += [f'"{name}"' for name in (socket.gethostname(), getpass.getuser())]
        assert not [text for text in private if str(text).encode() in data]
        return data


def state_of(name):
    return "finished" if name in FINISHED else "queued" if name in QUEUED else "half-finished"


def check_states(keys, sent):
    for name, request in sent.items():
        types = [event["type"] for event in snapshot.events_in(keys, request["id"])]
        found = "finished" if types else "queued"
        if types[-1:] == ["tokens"]:
            found = "half-finished"
        assert found == request["state"], f"{name} is {found}; try again"


@contextmanager
def redis_in(folder, appendonly="no"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--dir", folder]
    command += ["--save", "", "--appendonly", appendonly]

    def answers():
        with suppress(redis.ConnectionError), redis.Redis("127.0.0.1", port) as client:
            return client.ping()

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(answers)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def main(commit):
    release = Release(commit)
    if release.folder.exists():
        sys.exit(f"{commit} is recorded already")
    with tempfile.TemporaryDirectory() as scratch, Recorder(release, Path(scratch)) as recorder:
        recorder.record()
        shutil.copytree(recorder.out, release.folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
