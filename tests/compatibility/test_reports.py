"""A release's trace file and saved benchmark, beside what that release itself made of them."""

import csv
import io
import json

import pytest

from tests.compatibility.checks import assert_holds, assert_shows_figures
from tests.support.command import invoke


@pytest.fixture(autouse=True)
def _as_wide_as_recorded(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def samples_of(text):
    return dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))


@pytest.mark.parametrize(
    ("form", "parse"), [("json", json.loads), ("csv", rows_of), ("prometheus", samples_of)]
)
def test_every_span_of_a_trace_file_is_exported(release, form, parse):
    released = parse((release.folder / f"trace/export.{form}").read_text(encoding="utf-8"))
    spans = release.folder / "trace/spans.jsonl"
    assert len(released) >= len(spans.read_bytes().splitlines()) > 20
    assert_holds(parse(invoke("trace", spans, "--format", form)), released)


def test_a_request_of_a_trace_file_is_found_by_its_id(release):
    today = invoke("trace", release.folder / "trace/spans.jsonl", "finished")
    released = (release.folder / "trace/timeline.txt").read_text(encoding="utf-8")
    assert_shows_figures(today, released)


def test_a_saved_benchmark_is_read_whole_and_its_figures_are_worked_out_again(release):
    saved = release.folder / "bench/saved.json"
    released = release.read("bench/against_auto.json")
    assert released["rows"] != release.read("bench/saved.json")["rows"]
    today = json.loads(invoke("bench", "--load", saved, "--baseline", "auto", "--json"))
    assert_holds(today, released)


def test_a_saved_benchmark_is_reported_with_the_same_figures(release):
    today = invoke("bench", "--load", release.folder / "bench/saved.json")
    released = (release.folder / "bench/report.txt").read_text(encoding="utf-8")
    assert_shows_figures(today, released)
