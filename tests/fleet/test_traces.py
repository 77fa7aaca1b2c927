import json
import os
import signal
from collections import Counter
from contextlib import ExitStack

import httpx
import psutil
import pytest

from specfleet.local.children import Child, stop_children
from specfleet_common.settings import load_settings
from specfleet_common.telemetry.tracing import tracing
from tests.support.collector import Collector
from tests.support.fleet import Fleet, wait_until

CALLER = "cd" * 8
ENDLESS = {"prompt": "red green", "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def fleet(any_redis, roomy):
    with Fleet(any_redis, roomy, steady_costs=True, trace_rounds=6) as fleet:
        yield fleet.start(roomy)


def trace_of(fleet, result):
    def ours():
        wanted = int(result.events[0]["trace_id"], 16)
        return [s for s in fleet.spans.get_finished_spans() if s.context.trace_id == wanted]

    wait_until(lambda: named(ours(), "request"))
    return ours()


def named(spans, name):
    return [span for span in spans if span.name == name]


def total(spans, attribute):
    return sum(span.attributes.get(f"specfleet.{attribute}", 0) for span in spans)


def test_a_trace_has_every_step_under_the_callers_span_and_no_text(fleet):
    trace_id, regex = "ab" * 16, "(red|blue) [a-z]{2} green blue red [a-z]{3}"
    result = fleet.generate(
        prompt="red green", regex=regex, temperature=0, traceparent=f"00-{trace_id}-{CALLER}-01"
    )
    assert result.events[0]["trace_id"] == trace_id
    spans = trace_of(fleet, result)
    names = {span.context.span_id: span.name for span in spans} | {int(CALLER, 16): "caller"}
    assert {(names[span.parent.span_id], span.name) for span in spans} >= {
        ("caller", "request"),
        *(("request", step) for step in ("queue", "draft", "graft", "verify", "commit")),
        *(("request", f"{role} job") for role in ("draft", "target")),
        *((f"{role} job", part) for role in ("draft", "target") for part in ("prefill", "pass")),
    }
    (request,) = named(spans, "request")
    assert request.attributes["gen_ai.operation.name"] == "text_completion"
    assert request.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert request.attributes["gen_ai.usage.input_tokens"] == result["usage"]["prompt_tokens"]
    assert request.attributes["gen_ai.usage.output_tokens"] == len(result["token_ids"])
    assert request.attributes["specfleet.forced_tokens"] == result["stats"]["forced_tokens"] > 0
    assert "green" not in "".join(span.to_json() for span in spans)


def test_a_long_generation_is_summed_up_and_loses_no_round(fleet):
    plain = fleet.generate(**ENDLESS, max_tokens=300, speculation="off")
    spans = trace_of(fleet, plain)
    assert len(named(spans, "verify")) == 6
    assert len(spans) < 60
    stretches = [
        range(span.attributes["specfleet.first_round"], span.attributes["specfleet.last_round"] + 1)
        for span in named(spans, "rounds")
    ]
    assert [number for stretch in stretches for number in stretch] == list(range(7, 301))

    drafted = fleet.generate(**ENDLESS, max_tokens=150)
    spans = trace_of(fleet, drafted)
    counted = total([*named(spans, "commit"), *named(spans, "rounds")], "accepted")
    assert counted == drafted["stats"]["accepted_tokens"] > 0


def test_a_request_that_its_caller_does_not_sample_makes_no_spans(fleet):
    fleet.generate(**ENDLESS, max_tokens=20, traceparent=f"00-{'ef' * 16}-{CALLER}-00")
    trace_of(fleet, fleet.generate(**ENDLESS, max_tokens=1))
    assert int("ef" * 16, 16) not in {s.context.trace_id for s in fleet.spans.get_finished_spans()}


@pytest.mark.parametrize("mode", ["EVENT_ONLY", "NO_CONTENT"])
def test_a_mode_that_keeps_text_out_of_spans_is_obeyed(fleet, monkeypatch, mode):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", mode)
    (request,) = named(trace_of(fleet, fleet.generate(**ENDLESS, max_tokens=1)), "request")
    assert "gen_ai.input.messages" not in request.attributes


@pytest.mark.parametrize("mode", ["true", "SPAN_ONLY", "span_and_event"])
def test_text_is_traced_when_the_user_opts_in(fleet, monkeypatch, mode):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", mode)
    result = fleet.generate(**ENDLESS, max_tokens=5)
    (request,) = named(trace_of(fleet, result), "request")
    asked, answered = (
        json.loads(request.attributes[f"gen_ai.{side}.messages"])[0]["parts"][0]["content"]
        for side in ("input", "output")
    )
    assert (asked, answered) == (ENDLESS["prompt"], result["text"])


def test_a_refusal_is_an_error_span_that_does_not_quote_the_request(fleet):
    assert fleet.generate(id="refused", prompt="red", regex="(private")["code"] == "invalid_request"
    (span,) = wait_until(
        lambda: [
            span
            for span in fleet.spans.get_finished_spans()
            if span.attributes.get("specfleet.request") == "refused"
        ]
    )
    assert (span.status.is_ok, span.attributes["error.type"]) == (False, "invalid_request")
    assert "private" not in span.to_json()


class ExportingFleet(Fleet):
    """Exports as the commands do, and can run a role as a process, to be killed."""

    def _tracer(self, role):
        return self.enter_context(tracing(role, load_settings(self._flags)))

    def spawn(self, role, **flags):
        environment = os.environ | load_settings(self._flags | flags).to_environment()
        child = Child(role, ["specfleet", role], environment)
        self.callback(stop_children, [child])
        return child.process


def ports_of(process):
    sockets = psutil.Process(process.pid).net_connections()
    return [one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN]


@pytest.mark.slow
def test_a_collector_gets_one_tree_though_a_target_and_an_orchestrator_were_killed(
    real_redis, roomy, monkeypatch
):
    collector = Collector()
    flags = {
        "steady_costs": True,
        "member_ttl_s": 3,
        "orchestrator.lease_s": 3,
        "trace_rounds": 10**6,
    }
    with ExitStack() as stack:
        endpoint = stack.enter_context(collector.over_http())
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "1000000")
        fleet = stack.enter_context(ExportingFleet(real_redis, roomy, **flags))
        target, orchestrator = fleet.spawn("target"), fleet.spawn("orchestrator")
        gateway = fleet.spawn("gateway", **{"gateway.port": 0})
        fleet.add_worker("draft", **{"draft.model_name": roomy})
        wait_until(lambda: fleet.fleet().get("ready"))
        (port,) = wait_until(lambda: ports_of(gateway))

        def pids(name):
            return {span.pid for span in collector.trace("ab" * 16) if span.name == name}

        with httpx.stream(
            "POST",
            f"http://127.0.0.1:{port}/v1/completions",
            json=ENDLESS | {"max_tokens": 90_000, "stream": True},
            headers={"traceparent": f"00-{'ab' * 16}-{CALLER}-01"},
            timeout=None,
            trust_env=False,
        ):
            wait_until(lambda: target.pid in pids("target job"))
            target.send_signal(signal.SIGKILL)
            fleet.add_worker("target")
            wait_until(lambda: os.getpid() in pids("target job"))
            orchestrator.send_signal(signal.SIGKILL)
            fleet.add_orchestrator()
            wait_until(lambda: os.getpid() in pids("commit"))
        wait_until(lambda: pids("request") and gateway.pid in pids("POST /v1/completions"))

    spans = collector.trace("ab" * 16)
    assert pids("verify") == {orchestrator.pid, os.getpid()}
    assert max(Counter(span.span_id for span in spans).values()) == 1
    ids = {span.span_id for span in spans}
    tops = [(span.name, span.parent_id) for span in spans if span.parent_id not in ids]
    assert tops == [("POST /v1/completions", CALLER)]
    assert "takeover" in named(spans, "request")[0].events
    roles = ("gateway", "orchestrator", "draft", "target")
    assert {span.service for span in spans} == {f"specfleet-{role}" for role in roles}
