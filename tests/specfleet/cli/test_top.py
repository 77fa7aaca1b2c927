"""`top` on live records that a test writes, as orchestrators of any release would."""

import json
import re
import uuid

import pytest
import redis

from specfleet_common.model.card import ModelIdentity
from specfleet_common.protocol.member import Member
from tests.support.command import invoke

# All that release 112bfa9 writes.
EARLIER = {
    "running": {"interactive": 1},
    "requests": [],
    "tokens_per_s": 5.0,
    "rounds_per_s": 2.0,
    "offered": [4],
    "accepted": [3],
}


@pytest.fixture
def top(any_redis):
    def show(*views):
        namespace = uuid.uuid4().hex
        with redis.Redis.from_url(any_redis, protocol=2) as client:
            for number, view in enumerate(views):
                name = f"orchestrator-{number}"
                member = Member(name=name, role="orchestrator", model=ModelIdentity("m", "", ""))
                record = EARLIER | {"orchestrator": name} | view
                client.sadd(f"{namespace}:members", name)
                client.set(f"{namespace}:member:{name}", member.model_dump_json(), ex=300)
                client.set(f"{namespace}:live:{name}", json.dumps(record), ex=300)
        return invoke("top", "--redis-url", any_redis, "--namespace", namespace)

    return show


def test_busy_orchestrators_are_summed_and_an_idle_one_is_left_out(top):
    decoding = {"passes": 10, "rounds": 10, "target_tokens": 10, "verify_s": 4, "decode_s": 4}
    shown = top(
        {"profile": decoding | {"model_tokens": 20, "saved_s": 8, "draft_s": 1}},
        {"profile": decoding | {"forced_tokens": 10, "saved_s": 4, "prompt_s": 1}},
        {"profile": {"slot_s": 500}, "idle_s": 60},
    )
    assert re.search(r"time +queue 0%, prompt 10%, drafting 10%, verifying 80%, other 0%", shown)
    assert re.search(r"a pass +2.50 tokens: target 1.00, drafter 1.00, grammar 0.50", shown)
    assert re.search(r"gain +about 2.50x", shown)
    assert "idle" not in shown


def test_an_idle_fleet_shows_its_last_work_or_says_that_it_had_none(top):
    earlier = {"profile": {"slot_s": 500}, "idle_s": 900}
    shown = top(earlier, {"profile": {"prompt_s": 1}, "idle_s": 75})
    assert re.search(r"idle for 0:01:15; before that:\s+time +queue 0%, prompt 100%", shown)
    assert "idle: send a request" in top({"profile": {}, "idle_s": 1e9})


def test_an_earlier_releases_record_gives_its_rates_and_a_note(top):
    shown = top({})
    assert "1 running, 5.0 tokens/s" in shown
    assert "no times from 1 of 1 orchestrators" in shown
    assert "idle" not in shown
    mixed = top({}, {"profile": {"prompt_s": 1, "of_a_later_release": 1}})
    assert re.search(r"no times from 1 of 2 .*\s+time +queue 0%, prompt 100%", mixed)
