import asyncio
import json
import re
import socket
from pathlib import Path

import httpx
import pytest
from opentelemetry.trace import NoOpTracer
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from specfleet.gateway.observer import GatewayObserver
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.errors import FatalError
from specfleet_common.settings import load_settings
from specfleet_common.telemetry import monitoring
from specfleet_common.telemetry.monitoring import Monitor, membership
from specfleet_orchestrator.telemetry.metrics import Metrics
from tests.support.command import invoke
from tests.support.fleet import Fleet, wait_until

ENDLESS = {"prompt": "red green", "ignore_eos": True, "temperature": 0}
REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def fleet(any_redis, roomy):
    flags = {"metrics_port": 0, "orchestrator.max_running": 1}
    with Fleet(any_redis, roomy, steady_costs=True, **flags) as fleet:
        yield fleet.start(roomy)


def get(url, path="/metrics"):
    return httpx.get(url.removesuffix("/metrics") + path, timeout=60, trust_env=False)


def scrape(fleet, role):
    (url,) = [member["metrics_url"] for member in fleet.members() if member["role"] == role]
    return {
        (sample.name.removeprefix("specfleet_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(get(url).text)
        for sample in family.samples
    }


def test_the_counters_agree_with_the_result(fleet):
    before = scrape(fleet, "orchestrator")
    result = fleet.generate(prompt="red", regex="[a-z]{9} green blue red [a-z]{9}", temperature=0)

    def grown(*key):
        return scrape(fleet, "orchestrator").get(key, 0) - before.get(key, 0)

    wait_until(lambda: grown("request_seconds_count"))
    stats, num_tokens = result["stats"], len(result["token_ids"])
    by_source = [grown("tokens_total", source) for source in ("drafted", "forced", "bonus")]
    assert by_source[:2] == [stats["accepted_tokens"], stats["forced_tokens"]]
    assert sum(by_source) == num_tokens
    for source, count in stats["accepted_by"].items():
        assert grown("accepted_tokens_total", source) == count
    assert min(by_source) > 0
    assert grown("rounds_total") == stats["target_passes"]
    assert grown("requests_total", "stop") == grown("time_to_first_token_seconds_count") == 1
    num_first = len(json.loads(result.events[1]["token_ids"]))
    assert grown("time_between_tokens_seconds_count") == num_tokens - num_first
    for role in ("draft", "target"):
        worker = scrape(fleet, role)
        assert worker["batch_size_count", role] > 0
        assert worker["kv_capacity_tokens", role] > worker["kv_used_tokens", role]


def test_acceptance_counts_each_depth_that_the_target_came_to():
    registry, tree = CollectorRegistry(), TokenTree()
    first = tree.add(ROOT, 1)
    forced = tree.add(first, 2, forced=True)
    tree.add(tree.add(forced, 3), 4)
    assert Metrics(registry).count_round(tree, [first, forced]) == (2, 1)
    offered, accepted = (
        [registry.get_sample_value(f"specfleet_draft_{kind}_total", {"depth": d}) for d in "1234"]
        for kind in ("offered", "accepted")
    )
    assert (offered, accepted) == ([1, 0, 1, 0], [1, 0, 0, 0])


def test_a_waiting_request_shows_in_the_metrics_and_in_top(fleet, any_redis):
    def top():
        return invoke("top", "--redis-url", any_redis, "--namespace", fleet.namespace)

    fleet.send(id="first", **ENDLESS)
    wait_until(lambda: len(fleet.entries("first")) > 1)
    fleet.send(id="second", **ENDLESS)
    try:
        wait_until(lambda: re.search(r"first +decode.*\nsecond +waiting", top()))
        wait_until(lambda: scrape(fleet, "orchestrator")["backlog", "interactive"] == 2)
        metrics, screen = scrape(fleet, "orchestrator"), top()
        assert metrics["queue_depth", "interactive"] == metrics["requests_running",] == 1
        assert metrics["queue_age_seconds", "interactive"] > metrics["queue_age_seconds", "batch"]
        assert all(member["name"] in screen for member in fleet.members())
        assert "green" not in screen
        wait_until(lambda: re.search(r"accepted \d+%, by depth 1:\d+%", top()))
    finally:
        for name in ("second", "first"):
            fleet.cancel(name)
            fleet.result(name)


def test_the_dashboard_and_the_manual_name_only_real_metrics_and_the_manual_all(fleet):
    GatewayObserver(None, gateway := CollectorRegistry(), NoOpTracer())
    exposed = {family.name for family in gateway.collect()}
    for member in fleet.members():
        families = text_string_to_metric_families(get(member["metrics_url"]).text)
        exposed |= {family.name for family in families if family.name.startswith("specfleet_")}

    def names_in(file):
        text = (REPOSITORY / file).read_text()
        found = re.findall(r"\bspecfleet_[a-z_]+", text)
        return {re.sub(r"_(total|sum|count|bucket)$", "", name) for name in found}

    assert names_in("deploy/grafana/dashboard.json") <= exposed
    assert names_in("docs/observability.md") - {"specfleet_span_seconds"} == exposed


def test_every_member_is_healthy_and_ready(fleet):
    members = fleet.members()
    assert len(members) == 3
    for member in members:
        assert member["metrics_url"].startswith("http://127.0.0.1:")
        codes = [get(member["metrics_url"], p).status_code for p in ("/health", "/ready", "/x")]
        assert codes == [200, 200, 404]


async def test_a_role_that_cannot_reach_redis_is_healthy_but_not_ready(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"redis://:secret@127.0.0.1:{deaf.getsockname()[1]}"
        monitor = Monitor(load_settings({"redis_url": url, "metrics_port": 0}), "draft")
        with monitor.serving(membership("me")):
            ready = await asyncio.to_thread(get, monitor.url, "/ready")
            assert ready.status_code == 503
            assert "cannot reach Redis" in ready.text
            assert "secret" not in ready.text
            assert get(monitor.url, "/health").status_code == 200
            monkeypatch.setattr(monitoring, "STUCK_S", 0)
            assert get(monitor.url, "/health").status_code == 503


async def test_a_role_whose_port_is_taken_takes_a_later_one_or_says_so(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monitor = Monitor(load_settings({"metrics_port": port}), "draft")
        with monitor.serving(membership("me")):
            assert httpx.URL(monitor.url).port > port
            assert get(monitor.url).status_code == 200
        monkeypatch.setattr(monitoring, "_PORTS_TO_TRY", 1)
        with pytest.raises(FatalError, match="are taken"), monitor.serving(membership("me")):
            pass
