"""Names what limits the speed of some requests, and the setting that would help.

The limit lies in the largest part of their time. Each function here words one part.
"""

from specfleet_common.telemetry.profile import Profile, Setup

# Below this gain, guessing costs more than it saves.
_LOSS = 0.95
# From this gain on, guesses from text do about as well as a drafter would.
_AMPLE_GAIN = 2.0
# At this share of a plain pass for each row, few guesses can repay theirs.
_DEAR_ROW = 0.3
_MORE_TARGETS = "add a target on other cores or another GPU (specfleet target, or up --targets)"


def name_limit(profile: Profile, setup: Setup) -> str:
    p = profile
    if p.refusals and not (p.prompt_s or p.verify_s or p.no_target_s):
        return "none, as no request has run; the error of each that was refused says why"
    parts = [
        (p.verify_s - p.others_prompts_s - p.hop_s, _passes),
        (p.prompt_s + p.others_prompts_s, _prompts),
        (p.draft_s, _drafting),
        (p.hop_s + p.other_s, _overhead),
        (p.queue_s, _queue),
        (p.takeover_s, _takeover),
    ]
    _, word = max(parts, key=lambda part: part[0])
    if word in (_passes, _prompts) and _is_short_of_kv(p):
        word = _kv
    return word(p, setup)


def _queue(p: Profile, setup: Setup) -> str:
    longest_s = max(p.slot_s, p.prepare_s, p.no_target_s, p.intake_s)
    if longest_s == p.prepare_s:
        return (
            "preparing the prompt and compiling the grammar; a schema is compiled once, so "
            "send the same one each time, or a smaller one"
        )
    if not setup.max_running:
        return "the wait for a slot or a target; raise --max-running, or add a target"
    if longest_s == p.no_target_s:
        return "the wait for a target to join; start one with specfleet target, or keep a spare"
    if longest_s == p.intake_s:
        return (
            "the wait for an orchestrator to take requests from Redis; start one more with "
            "specfleet orchestrator, and see that its clock agrees with Redis's"
        )
    if _is_short_of_kv(p):
        return _kv(p, setup)
    is_prefilling = p.prompt_s + p.others_prompts_s > (p.total_s - p.queue_s) / 2
    if is_prefilling or _mostly(p.full_rounds, p):
        target = "a target that mostly reads prompts" if is_prefilling else "a full target"
        return (
            f"the wait for a slot, behind {target}, which a higher --max-running would not "
            f"speed up; {_MORE_TARGETS}"
        )
    room = ", while passes have room for more" if p.rounds else ""
    return f"the wait for a slot{room}; raise --max-running from {setup.max_running}"


def _kv(p: Profile, setup: Setup) -> str:
    return (
        f"the target's KV cache of {setup.kv_tokens:,} tokens, for which requests wait or evict "
        "each other; raise --target-kv-cache-gb"
    )


def _prompts(p: Profile, setup: Setup) -> str:
    what = "reading prompts"
    if p.others_prompts_s > p.prompt_s:
        what = "reading other requests' prompts in the same passes"
    elif p.prompt_tokens:
        what += f" ({p.prompt_tokens:,.0f} tokens, {p.cached_tokens:,.0f} of them cached)"
    if setup.has_no_prefix_cache:
        return f"{what}; the prefix cache is off, and target.prefix_cache: 1 would spare repeats"
    hardware = "a GPU (--target-device cuda)" if setup.device == "cpu" else "--tensor-parallel"
    faster = f"; {hardware} reads the rest faster" if setup.device else ""
    return f"{what}; put what prompts share first, under one cache_salt, to have it cached{faster}"


def _drafting(p: Profile, setup: Setup) -> str:
    if p.late_rounds > p.drafter_rounds:
        return _late(p)
    if not p.rounds or p.gain is None:
        return "drafting; compare with --draft-model none, or try a smaller one"
    took = f"{_ms_a_round(p.draft_s, p)} a round"
    if not _mostly(p.drafter_rounds + p.head_rounds, p):
        return f"building trees from text and the grammar, {took}; lower --max-tree-nodes"
    if p.gain < _LOSS:
        return f"drafting, which at {took} costs more than it saves; set --draft-model none"
    if p.head_rounds > p.drafter_rounds:
        return f"the head's steps, {took}, which still pay; --max-tree-nodes bounds them"
    advice = "a smaller --draft-model, or one nearer to Redis, would be quicker"
    if setup.shares_cores and setup.device == "cpu":
        advice = (
            "try a smaller --draft-model, or split the cores with --draft-threads and "
            "--target-threads so that it drafts during passes"
        )
    elif not (setup.drafts_ahead or setup.shares_cores):
        advice = "--draft-ahead auto hides it behind passes, except under rejection"
    return f"the wait for the drafter, {took}; {advice}"


def _late(p: Profile) -> str:
    return (
        f"a drafter that is late or failing, and missed {p.late_rounds / p.rounds:.0%} of the "
        "rounds; see its log, and give it idle cores or a smaller --draft-model"
    )


def _overhead(p: Profile, setup: Setup) -> str:
    took = f", {_ms_a_round(p.hop_s + p.other_s, p)} a round" if p.rounds else ""
    if p.other_s > p.hop_s and p.forced_tokens:
        return f"the orchestrator's work on the grammar{took}; simplify it, or free a core for it"
    return (
        f"Redis and the orchestrator{took}; give --redis-url a real Redis near the workers, "
        "and add an orchestrator if one fills a core"
    )


def _takeover(p: Profile, setup: Setup) -> str:
    return (
        "the time until another orchestrator took over, the first one's work included; a lower "
        "orchestrator.lease_s replaces a silent one sooner"
    )


def _passes(p: Profile, setup: Setup) -> str:
    """Words the target's passes: first why they give few tokens, then why they are slow."""
    if not (p.rounds and (gain := p.gain)):
        return "the target's passes; a smaller --target-model, or a GPU, makes them shorter"
    if _mostly(p.full_rounds, p) and p.batch_size > 1.5 * p.rounds:
        size = p.batch_size / p.rounds
        return f"a full target, whose passes {size:.0f} requests share; {_MORE_TARGETS}"
    if _mostly(p.off_rounds, p):
        return (
            "a pass for each token, as speculation is off; send speculation: auto, and leave "
            "--max-tree-nodes unset"
        )
    if _mostly(p.late_rounds, p):
        return _late(p)
    if gain < _LOSS and _mostly(p.drafter_rounds + p.head_rounds, p):
        return "guesses that cost more than they save; set --draft-model none"
    kernel = setup.kernel.partition("+")[0]
    if setup.device == "cpu" and kernel in ("portable", "onednn"):
        return (
            f"the target's passes on the {kernel} kernel; --target-kernel native is faster, "
            "and needs a C compiler with OpenMP"
        )
    if gain < _AMPLE_GAIN and _mostly(p.unaided_rounds + p.unpaid_rounds, p):
        return _few_guesses(p, setup)
    return _weights(p, setup)


def _few_guesses(p: Profile, setup: Setup) -> str:
    if (row_price := p.row_price / p.rounds) > _DEAR_ROW:
        return (
            f"the target's arithmetic: each guess adds {row_price:.0%} to a pass, so few pay; "
            f"{_more_arithmetic(setup)}"
        )
    if p.unaided_rounds > p.unpaid_rounds:
        return (
            "the lack of a drafter, so that guesses come only from text; start one, with a "
            "--draft-model that is much smaller than the target"
        )
    return (
        "a drafter or head that is too slow or too often wrong here to pay, and so is seldom "
        "asked; try another --draft-model, or none to free its memory"
    )


def _weights(p: Profile, setup: Setup) -> str:
    took = f"{_ms_a_round(p.pass_s, p)} a pass"
    if p.pass_s > 2 * p.plain_pass_s:
        return f"the arithmetic of checking guesses, {took}; {_more_arithmetic(setup)}"
    if setup.device != "cpu":
        return f"the target, {took}; use a smaller --target-model, or more GPUs (--tensor-parallel)"
    if setup.is_quantised:
        return (
            f"reading the target's weights, {took}; they are quantised, which leaves a smaller "
            "--target-model or a GPU (--target-device cuda)"
        )
    needs = "" if setup.kernel.startswith("native") else ", given a C compiler with OpenMP"
    return (
        f"reading the target's weights, {took}; --target-quantize int4 cuts dense ones to a "
        f"third{needs}, and changes answers a little"
    )


def _more_arithmetic(setup: Setup) -> str:
    if setup.device == "cpu":
        return "it needs more idle cores (see --target-threads), or a GPU (--target-device cuda)"
    return "it needs more GPUs (--tensor-parallel) or a smaller --target-model"


def _is_short_of_kv(p: Profile) -> bool:
    return p.kv_short_s > (p.prompt_s + p.verify_s) / 2


def _mostly(num_rounds: float, p: Profile) -> bool:
    return num_rounds > p.rounds / 2


def _ms_a_round(seconds: float, p: Profile) -> str:
    ms = 1000 * seconds / p.rounds
    return f"{ms:.0f} ms" if ms >= 10 else f"{ms:.1f} ms"
