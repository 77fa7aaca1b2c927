import csv
import io
import json
import subprocess
import sys
import threading
import uuid

import pytest
import typer

from specfleet.cli import flags
from specfleet.cli.batch import batch
from tests.support.played import Played, error, events_of

app = typer.Typer(pretty_exceptions_enable=False)
app.command()(batch)


class EchoJob(Played):
    """The command, and a fleet that answers each bulk request with its own prompt.

    It refuses the prompts in `refused`, cuts short those in `cut`, and never answers `held`.
    """

    def __init__(self, url, folder):
        super().__init__(url, f"test-{uuid.uuid4().hex[:8]}")
        self.folder = folder
        self.requests = []
        self.num_answered = 0
        self.refused, self.cut, self.held = set(), set(), set()
        self.is_over = threading.Event()
        self._flags = ["--redis-url", url, "--namespace", self.namespace]
        self.announce(ready=True)

    @property
    def prompts(self):
        return [one.get("prompt") or one["messages"][-1]["content"] for one in self.requests]

    def serve(self):
        key = f"{self.namespace}:requests:batch"
        while not self.is_over.is_set():
            for _, entries in self.redis.xread({key: "0"}, block=20):
                for entry_id, fields in entries:
                    self.requests.append(json.loads(fields["json"]))
                    self.redis.xdel(key, entry_id)
                    if (prompt := self.prompts[-1]) not in self.held:
                        self._answer(self.requests[-1]["id"], entry_id, prompt)

    def _answer(self, request_id, entry_id, prompt):
        events = events_of(
            {"text": prompt}, finish_reason="length" if prompt in self.cut else "stop"
        )
        if prompt in self.refused:
            events = [error("internal") | {"retryable": "false"}]
        with self.redis.pipeline() as pipeline:
            for number, event in enumerate(events, 1):
                fields = event | {"entry_id": entry_id} if number == 1 else event
                pipeline.xadd(f"{self.namespace}:results:{request_id}", fields, id=f"{number}-0")
            pipeline.execute()
        self.num_answered += 1

    def write(self, content, name="in.csv"):
        self.input = self.folder / name
        if isinstance(content, list):
            csv.writer(text := io.StringIO()).writerows(content)
            content = text.getvalue()
        self.input.write_bytes(content.encode() if isinstance(content, str) else content)
        return self

    def arguments(self, *more, template="{text}", output="out.csv", schema=None):
        self.output = output if output == "-" else self.folder / output
        more += ("--template", template) if template else ()
        if schema is not None:
            (file := self.folder / "schema.json").write_text(json.dumps(schema))
            more += ("--schema", file)
        return [str(item) for item in (self.input, "-o", self.output, *self._flags, *more)]

    def run(self, *more, **options):
        return app(self.arguments(*more, **options), standalone_mode=False) or 0

    def spawn(self, output="out.csv", **options):
        command = [sys.executable, "-m", "specfleet", "batch", *self.arguments(output=output)]
        return subprocess.Popen(command, **options)

    def rows(self, **dialect):
        with self.output.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file, **dialect))


@pytest.fixture
def job(real_redis, tmp_path, monkeypatch):
    monkeypatch.setattr(flags, "configure_logging", lambda *_: None)
    monkeypatch.setattr("specfleet.batch.run._PAUSE_S", 0)
    job = EchoJob(real_redis, tmp_path)
    (thread := threading.Thread(target=job.serve)).start()
    yield job
    job.is_over.set()
    thread.join()
    job.redis.close()
