import csv
import io
import json
import re

import pytest
from opentelemetry.trace import set_span_in_context
from prometheus_client.parser import text_string_to_metric_families

from specfleet_common.errors import FatalError
from specfleet_common.settings import load_settings
from specfleet_common.telemetry.span_file import SpanRecord
from specfleet_common.telemetry.tracing import context_of, tracing
from tests.support.command import invoke

TRACE_ID = "ab" * 16
MS = 10**6


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Two requests of one caller's trace, and a line that a kill cut short."""
    file = tmp_path_factory.mktemp("trace") / "spans.jsonl"
    with tracing("orchestrator", load_settings({"trace_file": file})) as tracer:
        caller = context_of(f"00-{TRACE_ID}-{'cd' * 8}-01")
        for name, end_ms in (("quick", 40), ("slow", 900)):
            request = tracer.start_span("request", caller, start_time=10 * MS)
            request.set_attribute("specfleet.request", name)
            request.add_event("first token", timestamp=35 * MS)
            parent = set_span_in_context(request)
            tracer.start_span("queue", parent, start_time=10 * MS).end(30 * MS)
            tracer.start_span("verify", parent, start_time=30 * MS).end(end_ms * MS)
            request.end(end_ms * MS)
    with file.open("a") as lines:
        lines.write('{"trace_id": "abab')
    return file


def test_without_an_id_the_requests_are_listed(file):
    assert re.search(r"quick .* 25 +30 +abababab\s+slow .* 25 +890", invoke("trace", file))


def test_a_timeline_shows_one_request_and_where_its_time_went(file):
    shown = invoke("trace", file, "slow")
    assert re.search(
        r"request +0.0 +890.0 +█+\s+· first token +25.0[^q]+queue +0.0 +20.0[^v]+verify +20.0 +870",
        shown,
    )
    assert "spent in verify 870 ms, queue 20 ms" in shown
    assert "quick" not in shown
    assert "request quick" in invoke("trace", file, TRACE_ID[:8])


@pytest.mark.parametrize("prefix", ["cmpl-", "chatcmpl-", "resp_", "msg_"])
def test_a_request_is_found_by_the_id_that_any_api_gave_it(file, prefix):
    assert invoke("trace", file, f"{prefix}slow") == invoke("trace", file, "slow")


def test_the_three_exports_hold_the_same_spans(file, tmp_path):
    invoke("trace", file, "-o", tmp_path / "new/all.json")
    spans = json.loads((tmp_path / "new/all.json").read_text())
    assert sorted(span["duration_ms"] for span in spans) == [10, 20, 20, 30, 870, 890]
    assert spans[2]["events"][0]["name"] == "first token"
    rows = list(csv.DictReader(io.StringIO(invoke("trace", file, "--format", "csv"))))
    assert [(row["span_id"], float(row["duration_ms"])) for row in rows] == [
        (span["span_id"], span["duration_ms"]) for span in spans
    ]
    families = text_string_to_metric_families(invoke("trace", file, "--format", "prometheus"))
    values = {(s.name, s.labels["span"]): s.value for family in families for s in family.samples}
    assert values["specfleet_span_seconds_count", "verify"] == 2
    assert values["specfleet_span_seconds_sum", "verify"] == pytest.approx(0.88)


def test_text_in_a_file_stays_text(tmp_path):
    name = "=1+1[red]\x1b[2J"
    span = SpanRecord(trace_id=TRACE_ID, span_id="1", name=name, service="s", start_ns=0, end_ns=0)
    (file := tmp_path / "spans.jsonl").write_text(span.model_dump_json())
    assert r"=1+1[red]\x1b[2J" in invoke("trace", file, TRACE_ID)
    assert ",'=1+1" in invoke("trace", file, "--format", "csv")


def test_mistakes_are_named_and_the_file_is_kept(file):
    before = file.read_bytes()
    for arguments, problem in [
        ([], "name a trace file"),
        ([file.with_name("absent")], "cannot read .*absent: No such file"),
        ([__file__], "holds no spans"),
        ([file, "slwo"], "no ended request or trace 'slwo'; did you mean 'slow'"),
        ([file, "-o", "spans.txt"], "needs --format"),
        ([file, "-o", file, "--format", "json"], "would overwrite the trace file"),
    ]:
        with pytest.raises(FatalError, match=problem):
            invoke("trace", *arguments)
    assert file.read_bytes() == before
