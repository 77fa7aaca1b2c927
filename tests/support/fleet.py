"""A fleet whose roles are threads of the test process, and a plain Redis client for it."""

import asyncio
import json
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import takewhile
from unittest.mock import patch

import pytest
import redis
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from specfleet_common.model.card import load_card
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from specfleet_orchestrator.service import Orchestrator
from specfleet_workers.cost_model import CostModel
from specfleet_workers.service import load_worker

PATIENCE_S = 90
PLAIN = {"speculation": "off", "jump_forward": "off"}


def scores(logprobs):
    top = {item["token_id"]: item["logprob"] for item in logprobs["top_logprobs"]}
    return top | {"chosen": logprobs["logprob"]}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


@dataclass
class Result:
    events: list[dict]

    def __getitem__(self, name):
        value = self.events[-1][name]
        is_json = name in ("token_ids", "logprobs", "prompt_logprobs", "usage", "stats")
        return json.loads(value) if is_json else value

    @property
    def pieces(self):
        return [event["text"] for event in self.events if event["type"] == "tokens"]


class Client:
    """Knows only the documented protocol, and holds every result to it."""

    def __init__(self, url, namespace):
        self.redis = redis.Redis.from_url(url, protocol=2, decode_responses=True)
        self.namespace = namespace

    def add(self, **fields):
        return self.redis.xadd(f"{self.namespace}:requests", fields)

    def send(self, **request):
        entry_id = self.add(json=json.dumps(request))
        return request.get("id", entry_id)

    def cancel(self, request_id):
        self.redis.xadd(f"{self.namespace}:cancel", {"id": request_id})

    def entries(self, request_id):
        return self.redis.xrange(f"{self.namespace}:results:{request_id}")

    def result(self, request_id):
        key = f"{self.namespace}:results:{request_id}"
        wait_until(lambda: self.redis.ttl(key) > 0)  # the expiry comes with the last event
        ids, events = zip(*self.entries(request_id), strict=True)
        assert list(ids) == [f"{n + 1}-0" for n in range(len(ids))]
        result, types = Result(list(events)), [event["type"] for event in events]
        assert types[-1] in ("done", "error")
        if types != ["error"]:
            assert types[:-1] == ["start"] + ["tokens"] * (len(types) - 2)
        if types[-1] == "done":
            streamed = [t for event in events[1:-1] for t in json.loads(event["token_ids"])]
            assert ("".join(result.pieces), streamed) == (result["text"], result["token_ids"])
            reasoning = "".join(event.get("reasoning", "") for event in events[:-1])
            assert reasoning == events[-1].get("reasoning", "")
            if "logprobs" in events[-1]:
                pieces = [item for event in events[1:-1] for item in json.loads(event["logprobs"])]
                assert pieces == result["logprobs"]
                assert [item["token_id"] for item in pieces] == streamed
            if "prompt_logprobs" in events[-1]:
                scored = list(takewhile(lambda event: "prompt_logprobs" in event, events[1:-1]))
                assert {(event["text"], event["token_ids"]) for event in scored} <= {("", "[]")}
                pieces = [item for event in scored for item in json.loads(event["prompt_logprobs"])]
                assert pieces == result["prompt_logprobs"]
            assert result["usage"]["completion_tokens"] == len(streamed)
        return result

    def generate(self, **request):
        return self.result(self.send(**request))

    def both(self, **request):
        """The result, once it is known to equal that of plain decoding."""
        ids = self.send(**request), self.send(**request | PLAIN)
        result, plain = map(self.result, ids)
        assert result["type"] == "done", result.events[-1]
        for field in ("token_ids", "text", "reasoning", "usage", "finish_reason"):
            assert result.events[-1].get(field) == plain.events[-1].get(field)
        if request.get("logprobs"):
            for own, other in zip(result["logprobs"], plain["logprobs"], strict=True):
                assert scores(own) == pytest.approx(scores(other), abs=1e-4)
        return result

    def fleet(self):
        return json.loads(self.redis.get(f"{self.namespace}:fleet") or "{}")

    def members(self):
        names = self.redis.smembers(f"{self.namespace}:members")
        records = (self.redis.get(f"{self.namespace}:member:{name}") for name in names)
        return [json.loads(record) for record in records if record]


class Running:
    def __init__(self, serve):
        self.error = None
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(serve)
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self):
        try:
            with suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)
        except Exception as error:
            self.error = error

    @contextmanager
    def frozen(self):
        thawed, is_frozen = threading.Event(), threading.Event()
        self._loop.call_soon_threadsafe(lambda: (is_frozen.set(), thawed.wait()))
        is_frozen.wait()
        try:
            yield
        finally:
            thawed.set()

    def cancel(self):
        self._loop.call_soon_threadsafe(self._task.cancel)

    def stop(self):
        if not self._loop.is_closed():
            self.cancel()
            self.thread.join(PATIENCE_S)
            self._loop.close()


class SteadyCosts(CostModel):
    """A target's pass takes a second up to 8 rows, and a draft step a twentieth of that."""

    def __init__(self, role):
        scale = 1.0 if role == "target" else 0.05
        super().__init__({1: scale, 8: scale, 16: 2 * scale})

    def record(self, *_, **__):
        pass

    probe_again_if_unused = record


class Fleet(Client, ExitStack):
    """It has the default policy, which goes by what passes cost on this machine.

    A tiny drafter is no quicker than a tiny target, so it may never be asked. A test that needs
    its trees takes `steady_costs`, which give the same policy the costs of a real pair.
    """

    def __init__(self, url, target, *, steady_costs=False, **flags):
        Client.__init__(self, url, f"test-{uuid.uuid4().hex[:8]}")
        ExitStack.__init__(self)
        self.callback(self.redis.close)
        self._flags = {"redis_url": url, "namespace": self.namespace, "target.model_name": target}
        self._flags |= {f"{role}.device": "cpu" for role in ("draft", "target")}
        self._flags |= {"drain_s": 0} | flags
        self._steady_costs = steady_costs
        self.spans = InMemorySpanExporter()
        self._provider = TracerProvider(shutdown_on_exit=False)
        self._provider.add_span_processor(SimpleSpanProcessor(self.spans))

    def start(self, draft=None):
        self.orchestrator = self.add_orchestrator()
        self.target = self.add_worker("target")
        if draft:
            self.drafter = self.add_worker("draft", **{"draft.model_name": draft})
        return self

    def add_orchestrator(self):
        settings = load_settings(self._flags)
        card = load_card(settings.target)

        async def serve():
            async with connect(settings) as streams:
                await Orchestrator(settings, card, streams, self._tracer("orchestrator")).serve()

        return self._run(serve())

    def add_worker(self, role, **flags):
        steady = patch("specfleet_workers.service.probe_costs", return_value=SteadyCosts(role))
        with steady if self._steady_costs else nullcontext():
            worker = load_worker(role, load_settings(self._flags | flags), [])
        return self._run(worker.serve(self._tracer(role)))

    def _tracer(self, role):
        return self._provider.get_tracer(role)

    def _run(self, serve):
        def names():
            return {member["name"] for member in self.members()}

        before, running = names(), Running(serve)
        self.callback(running.stop)
        wait_until(lambda: names() - before or not running.thread.is_alive())
        if running.error:
            raise running.error
        return running
