"""Splits up a round's time, and estimates what a round of plain decoding would have taken.

The target's curve of costs gives only the ratio of a plain pass to this one. The time is the one
that was measured, so a deep context or a busy machine slows both alike.
"""

from dataclasses import dataclass

from specfleet_common.drafting.costs import CostCurve
from specfleet_orchestrator.rounds.traffic import SharedPass

# A target is full once twice the requests would make a plain pass this many times as long.
_FULL = 1.6
# The price of a row is the mean of this many.
_PRICED_ROWS = 3


@dataclass(frozen=True)
class RoundTimes:
    """What was measured of a round that had no prefill."""

    draft_s: float  # until its tree was ready
    verify_s: float  # from then until the verdict. The rest are parts of that
    job_s: float  # in the target, its head's time aside
    pass_s: float
    head_s: float


def account(
    times: RoundTimes,
    shared: SharedPass,
    costs: CostCurve,
    *,
    usual_hop_s: float,
    num_others: int = 0,
    is_short_of_kv: bool = False,
) -> tuple[dict[str, float], float]:
    """Gives what a round adds to a `Profile`, and the time of a plain round in its place.

    `num_others` are other orchestrators' requests, whose passes take turns with ours. Time that
    plain decoding would have lost too, to prompts or for want of KV, is saved by neither.
    """
    guessing_s = times.head_s + (shared.held_s if shared.had_drafter else 0.0)
    verify_s = max(0.0, times.verify_s - guessing_s)
    expected_s = costs(shared.num_rows)
    pass_s = min(verify_s, times.job_s)
    hop_s = verify_s - pass_s
    if shared.has_prompts or is_short_of_kv:
        pass_s = min(pass_s, expected_s)
        hop_s = min(hop_s, usual_hop_s)
    stalled_s = verify_s - pass_s - hop_s

    num_requests = shared.num_requests
    plain_s = costs(num_requests)
    slowness = pass_s / expected_s
    others_s = slowness * costs(num_others) if num_others else 0.0
    sums = {
        "draft_s": guessing_s,
        "verify_s": -guessing_s,
        "others_prompts_s": stalled_s if shared.has_prompts else 0.0,
        "hop_s": 0.0 if num_others else hop_s,  # or it is mostly the wait for their pass
        "saved_s": -(times.draft_s + guessing_s + pass_s + hop_s),
        "rounds": 1,
        "pass_s": min(times.pass_s, pass_s),
        "plain_pass_s": slowness * plain_s,
        "batch_size": num_requests + num_others,
        "row_price": (costs((1 + _PRICED_ROWS) * num_requests) / plain_s - 1) / _PRICED_ROWS,
        "full_rounds": costs(2 * num_requests) > _FULL * plain_s,
    }
    return sums, slowness * plain_s + (others_s or hop_s)
