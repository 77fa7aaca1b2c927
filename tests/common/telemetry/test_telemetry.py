import threading

import pytest

from specfleet.trace import reading
from specfleet_common.errors import FatalError
from specfleet_common.settings import load_settings
from specfleet_common.telemetry.tracing import trace_id_of, tracing
from tests.support.collector import Collector
from tests.support.fleet import wait_until


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_spans_go_where_the_standard_variables_say(protocol, monkeypatch):
    collector = Collector()
    with collector.over_grpc() if protocol == "grpc" else collector.over_http() as endpoint:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        with tracing("draft", load_settings({})) as tracer:
            tracer.start_span("one").end()
        (span,) = wait_until(lambda: collector.spans)
    assert (span.name, span.service) == ("one", "specfleet-draft")


def test_with_nowhere_to_send_them_spans_have_ids_but_are_not_recorded():
    with tracing("draft", load_settings({})) as tracer:
        span = tracer.start_span("one")
    assert not span.is_recording()
    assert int(trace_id_of(span), 16)


def test_a_collector_that_does_not_answer_holds_up_neither_spans_nor_the_exit(
    tmp_path, monkeypatch
):
    file = tmp_path / "new" / "spans.jsonl"
    collector, may_answer = Collector(), threading.Event()
    receive = collector.Export
    collector.Export = lambda *arguments: may_answer.wait() and receive(*arguments)
    with collector.over_http() as endpoint:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "100000")
        with tracing("draft", load_settings({"trace_file": file})) as tracer:
            for _ in range(600):
                tracer.start_span("one").end()
        assert len(list(reading.spans(file))) == 600
        may_answer.set()
        wait_until(lambda: len(collector.spans) == 600)


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"OTEL_TRACES_EXPORTER": "consol"}, "'consol'.*did you mean 'console'"),
        (
            {"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_EXPORTER_OTLP_PROTOCOL": "udp"},
            "grpc or http/protobuf, got 'udp'",
        ),
        ({"SPECFLEET_TRACE_FILE": "."}, "trace_file: cannot write .*directory"),
    ],
)
def test_a_wrong_destination_is_named(variables, problem, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(FatalError, match=problem), tracing("draft", load_settings({})):
        pass
