import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from specfleet_common.protocol.messages import Job, Miss, Release
from specfleet_workers.scheduler.records import Pass, PassPart
from specfleet_workers.telemetry.spans import JobSpans


@pytest.fixture
def traced():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return JobSpans(provider.get_tracer("test"), "target", "w"), exporter.get_finished_spans


def header(n, flags="01"):
    traceparent = f"00-{n:032x}-{n:016x}-{flags}"
    return {"request": str(n), "owner": "o", "round": 1, "traceparent": traceparent}


def test_a_batched_pass_has_one_span_that_links_every_request_in_it(traced):
    spans, finished = traced
    headers = [header(1, "00"), header(2), header(3)]
    jobs = [Job(**fields, base=5, tokens=[1]) for fields in headers]
    for job in jobs:
        spans.received(job)
    spans.passed(Pass([PassPart(job, 4, False) for job in jobs], 12, 10, 20))
    assert not finished()  # a kill now would leave a pass without its parent
    for fields in headers:
        spans.replied(Miss(**fields, worker="w"))
    first, shared, second = finished()
    assert [span.name for span in finished()] == ["target job", "pass", "target job"]
    assert [link.context.trace_id for link in shared.links] == [1, 2, 3]
    assert shared.attributes["specfleet.rows"] == 12
    assert (first.parent.span_id, second.parent.span_id) == (2, 3)
    assert second.attributes["specfleet.batch_size"] == 3


def test_a_long_prefill_is_one_span_even_if_its_job_is_sent_again_and_then_released(traced):
    spans, finished = traced
    job = Job(**header(1), base=0, tokens=[1])
    for n in range(1, 401):
        spans.received(job)
        spans.passed(Pass([PassPart(job, 256, True)], 256, 10 * n, 10 * n + 5))
    spans.received(Release(**header(1)))
    (prefill,) = [span for span in finished() if span.name == "prefill"]
    assert (prefill.start_time, prefill.end_time) == (10, 4005)
    assert prefill.attributes["specfleet.rows"] == 400 * 256
    assert len(finished()) < 20
    assert any(span.name == "pass" for span in finished())
