"""What real requests record for `top` and `trace`. No test here depends on how long a step took."""

import re

import pytest

from specfleet.trace.limit import name_limit
from specfleet_common.telemetry.profile import PROFILE_PREFIX, Profile, Setup
from tests.support.command import invoke
from tests.support.fleet import PLAIN, Fleet, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "red green", "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def fleet(any_redis, roomy):
    flags = {"orchestrator.max_running": 1, "member_ttl_s": 60}
    with Fleet(any_redis, roomy, steady_costs=True, **flags) as fleet:
        yield fleet.start(roomy)


def profile_of(fleet, request_id):
    def ours():
        spans = fleet.spans.get_finished_spans()
        return [s for s in spans if s.attributes.get("specfleet.request") == request_id]

    (span,) = wait_until(ours)
    sums = {k: v for k, v in span.attributes.items() if k.startswith(PROFILE_PREFIX)}
    return Profile(**{k.removeprefix(PROFILE_PREFIX): v for k, v in sums.items()})


def shown_by_top(fleet, url, pattern):
    arguments = "top", "--redis-url", url, "--namespace", fleet.namespace
    return wait_until(lambda: re.search(pattern, invoke(*arguments)))


def test_a_profile_agrees_with_the_result(fleet):
    regex = "red [a-z]{9} green blue red [a-z]{29}"
    result = fleet.generate(id="mixed", prompt="red", regex=regex, temperature=0)
    profile, stats = profile_of(fleet, "mixed"), result["stats"]
    assert (profile.passes, profile.rounds) == (stats["target_passes"], stats["timed_rounds"])
    assert profile.forced_tokens == stats["forced_tokens"] > 0
    for source, count in stats["accepted_by"].items():
        assert getattr(profile, f"{source}_tokens") == count
    num_unaided = len(result["token_ids"]) - stats["forced_tokens"] - stats["accepted_tokens"]
    assert profile.target_tokens == num_unaided
    assert profile.prompt_tokens == result["usage"]["prompt_tokens"]
    assert min(profile.queue_s, profile.prompt_s, profile.draft_s, profile.verify_s) > 0
    assert profile.pass_s == pytest.approx(stats["pass_ms"] / 1000, abs=1e-3)
    assert profile.drafter_rounds > 0


def test_plain_decoding_gains_nothing_over_itself(fleet):
    fleet.generate(id="plain", max_tokens=20, **ENDLESS, **PLAIN)
    profile = profile_of(fleet, "plain")
    assert profile.off_rounds == profile.rounds == 19
    assert profile.gain == pytest.approx(1, abs=1e-3)


def test_a_refused_request_is_no_cause_for_advice(fleet):
    assert fleet.generate(id="refused", model="another", **ENDLESS)["code"] == "model_not_found"
    assert name_limit(profile_of(fleet, "refused"), Setup(1)).startswith("none")


def test_top_names_the_slots_while_requests_still_wait_for_them(fleet, any_redis):
    ids = [fleet.send(**ENDLESS) for _ in range(4)]
    try:
        shown_by_top(fleet, any_redis, r"limit +the wait for a slot.*raise --max-running from 1")
    finally:
        for request_id in reversed(ids):
            fleet.cancel(request_id)
            fleet.result(request_id)


def test_a_missing_drafter_is_told_from_a_late_one(any_redis, roomy):
    flags = {"member_ttl_s": 60, "orchestrator.draft_timeout_s": 0.5, "orchestrator.lookup": False}
    with Fleet(any_redis, roomy, steady_costs=True, **flags) as fleet:
        fleet.start().generate(id="alone", max_tokens=4, **ENDLESS)
        alone = profile_of(fleet, "alone")
        assert alone.unaided_rounds == alone.rounds == 3
        drafter = fleet.add_worker("draft", **{"draft.model_name": roomy})
        wait_until(lambda: fleet.generate(max_tokens=8, **ENDLESS)["stats"]["accepted_by"]["model"])
        with drafter.frozen():
            fleet.generate(id="late", max_tokens=8, **ENDLESS)
        late = profile_of(fleet, "late")
        assert late.late_rounds > 0 == late.unaided_rounds


def test_top_names_a_cache_that_requests_have_outgrown(any_redis, roomy):
    with Fleet(any_redis, roomy, **{"target.kv_cache_gb": 0.004}) as fleet:
        fleet.start()
        (size,) = [member["kv_tokens"] for member in fleet.members() if member["role"] == "target"]
        for token in range(5, 25):
            fleet.send(prompt_token_ids=[token] * (size // 8), ignore_eos=True, **PLAIN)
        shown_by_top(fleet, any_redis, f"limit +the target's KV cache of {size:,} tokens")
