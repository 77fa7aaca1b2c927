import re
from dataclasses import replace
from pathlib import Path

import pytest
from typer.main import get_command

from specfleet.cli import make_app
from specfleet.trace import limit
from specfleet.trace.limit import name_limit
from specfleet_common.settings import load_settings
from specfleet_common.telemetry.profile import Profile, Setup

# A hundred rounds of a drafter that doubles the rate.
USUAL = Profile(
    prompt_s=1,
    draft_s=2,
    verify_s=15,
    decode_s=17,
    saved_s=17,
    passes=101,
    rounds=100,
    drafter_rounds=100,
    pass_s=15,
    plain_pass_s=12,
    batch_size=100,
    row_price=5,
)
CPU = Setup(64, device="cpu", kernel="native", kv_tokens=4096, shares_cores=True)
FULL = {"full_rounds": 100, "batch_size": 2400}
UNGUESSED = {"drafter_rounds": 0, "draft_s": 0, "saved_s": 1}


@pytest.mark.parametrize(
    ("sums", "facts", "named"),
    [
        ({}, {}, "weights, 150 ms a pass; --target-quantize int4"),
        ({}, {"is_quantised": True}, "they are quantised"),
        ({}, {"device": "cuda:0", "kernel": "portable"}, "150 ms a pass.*--tensor-parallel"),
        ({}, {"kernel": "portable"}, "portable kernel; --target-kernel native"),
        ({}, {"kernel": "native+portable"}, "--target-quantize int4"),
        ({"plain_pass_s": 4}, {}, "arithmetic of checking"),
        (FULL, {}, "full target, whose passes 24 requests share; add a target"),
        (UNGUESSED | {"off_rounds": 100}, {}, "speculation is off"),
        (UNGUESSED | {"unaided_rounds": 100}, {}, "lack of a drafter"),
        (UNGUESSED | {"unaided_rounds": 100, "saved_s": 60}, {}, "weights"),
        (UNGUESSED | {"unpaid_rounds": 100}, {}, "too slow or too often wrong"),
        (UNGUESSED | {"unpaid_rounds": 100, "row_price": 45}, {}, "each guess adds 45%"),
        (UNGUESSED | {"late_rounds": 90}, {}, "late or failing, and missed 90%"),
        ({"saved_s": -3}, {}, "cost more than they save"),
        ({"draft_s": 20}, {}, "drafter, 200 ms a round.*--draft-threads"),
        ({"draft_s": 20}, {"shares_cores": False}, "--draft-ahead auto"),
        ({"draft_s": 20}, {"shares_cores": False, "drafts_ahead": True}, "nearer to Redis"),
        ({"draft_s": 20, "saved_s": -3}, {}, "costs more than it saves"),
        ({"draft_s": 20, "drafter_rounds": 0, "head_rounds": 100}, {}, "head's steps"),
        ({"draft_s": 20, "drafter_rounds": 0, "unaided_rounds": 100}, {}, "trees from text"),
        ({"slot_s": 30}, {}, "room for more; raise --max-running from 64"),
        ({"slot_s": 30} | FULL, {}, "--max-running would not speed up; add a target"),
        ({"slot_s": 30, "kv_short_s": 12}, {}, "--target-kv-cache-gb"),
        ({"slot_s": 90, "prompt_s": 30}, {}, "mostly reads prompts.*add a target"),
        ({"no_target_s": 30}, {}, "a target to join"),
        ({"intake_s": 30}, {}, "an orchestrator to take"),
        ({"prepare_s": 30}, {}, "compiling the grammar"),
        ({"prompt_s": 30, "prompt_tokens": 5000}, {}, r"prompts \(5,000 tokens, 0 of them cached"),
        ({"prompt_s": 30}, {"has_no_prefix_cache": True}, "prefix cache is off"),
        ({"prompt_s": 30, "kv_short_s": 40}, {}, "KV cache of 4,096 tokens"),
        ({"others_prompts_s": 10}, {}, "other requests' prompts"),
        ({"hop_s": 10}, {}, "Redis and the orchestrator, 100 ms a round"),
        ({"other_s": 20, "forced_tokens": 9}, {}, "work on the grammar"),
        ({"refusals": 9}, {}, "weights"),
        ({"takeover_s": 30}, {}, "took over"),
    ],
)
def test_the_limit_is_named_with_its_setting(sums, facts, named):
    assert re.search(named, name_limit(replace(USUAL, **sums), replace(CPU, **facts)))


@pytest.mark.parametrize("phase", [name for name in vars(Profile()) if name.endswith("_s")])
def test_time_with_no_round_yet_has_a_limit_too(phase):
    for setup in (CPU, Setup()):
        assert ";" in name_limit(Profile(**{phase: 1}), setup)


def test_advice_names_only_real_flags_and_settings():
    source = Path(limit.__file__).read_text()
    real = {
        flag for option in get_command(make_app()).commands["up"].params for flag in option.opts
    }
    assert set(re.findall(r"--[a-z-]+", source)) <= real
    keys = re.findall(r"\b(target|orchestrator)\.([a-z_]+)", source)
    assert keys
    for section, key in keys:
        assert hasattr(getattr(load_settings({}), section), key)
