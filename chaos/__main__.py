"""`make chaos`: the same requests on a calm fleet and under faults must give the same tokens."""

import json
import random
import time
from collections.abc import Callable
from typing import Annotated, get_args

import typer

from chaos import faults, neighbours, workload
from chaos.audience import Audience, Call
from chaos.readers import Readers, open_readers
from chaos.stage import KEYS, BrokenPromiseError, Stage, staged
from specfleet_common.drafting.sources import Source
from specfleet_common.protocol.member import RoleName

# How many requests are open at once. Under faults, each should meet about three.
_MIN_WINDOW, _MAX_WINDOW, _FAULTS_A_REQUEST = 24, 128, 3
_CAST: dict[RoleName, int] = {"orchestrator": 2, "target": 2, "draft": 2}
_QUICK = {"orchestrator.lease_s": 1.5, "member_ttl_s": 1.5, "drain_s": 1}
# Far above rounding error, and far below the usual gap between two tokens.
_TIE = 1e-4


def main(
    requests: Annotated[int, typer.Option(min=1)] = 1000,
    num_faults: Annotated[int, typer.Option("--faults", min=0)] = 112,
    failovers: Annotated[int, typer.Option(min=0, help="Of the faults; adds Sentinels.")] = 0,
    max_tokens: Annotated[int, typer.Option(min=1, help="Of the longest request.")] = 60,
    seed: Annotated[int, typer.Option(help="Fixes the requests and the faults' order.")] = 0,
    fence: Annotated[bool, typer.Option(help="Without it, the run should fail.")] = True,
    tree_rows: Annotated[int | None, typer.Option(help="Take the fixed policy; try 48.")] = None,
) -> None:
    if failovers > num_faults:
        raise typer.BadParameter("--failovers count among --faults, so cannot be more")
    rng = random.Random(seed)
    bodies = [workload.request(rng, max_tokens) for _ in range(requests)]
    plan = faults.schedule(rng, num_faults, failovers)
    flags = _QUICK | {"target.tree_rows": tree_rows}
    with (
        staged(_CAST, flags, fence=fence, sentinels=failovers > 0) as stage,
        open_readers(stage.url) as readers,
    ):
        started = time.monotonic()
        calm = Audience(stage, readers, "calm")
        _serve(calm, [Call(f"calm-{n}", one, deletes_result=True) for n, one in enumerate(bodies)])
        seconds = time.monotonic() - started
        print(f"The calm run gave {_describe_tokens(calm)}, in {seconds:.0f} s.", flush=True)
        stage.redis.delete(KEYS.replies("calm"))
        # Or a lost tail could reach back into the calm run.
        stage.redis.set("padding", bytes(faults.MAX_LOST_BYTES))

        bodies = [call.body | workload.prediction(rng, call.last["text"]) for call in calm.calls]
        started = time.monotonic()
        rough = Audience(stage, readers, "chaos")
        _serve_under_faults(rough, bodies, plan, seed)
        seconds = time.monotonic() - started
        pairs = zip(rough.calls, calm.calls, strict=True)
        different = [(hurt, other) for hurt, other in pairs if hurt.outcome != other.outcome]
        for hurt, other in different:
            _check_near_tie(stage, readers, hurt, other)
        for hurt, other in zip(rough.calls, calm.calls, strict=True):
            _check_scores(hurt, other)
        hostile = neighbours.audit(stage)
        _check_nothing_is_held(stage)
        print(f"The run under faults gave {_describe_tokens(rough)}.")
        print(f"Hostile neighbours ended in {dict(hostile)}.")
        print(
            f"PASSED: {requests} requests ended once each under {num_faults} faults, "
            f"{failovers} of them failovers, in {seconds:.0f} s. "
            f"{requests - len(different)} equal the calm run, and {len(different)} left it at a "
            f"near tie. {stage.count_logged('took over')} takeovers. Redis lost {rough.num_resent} "
            f"entries and {rough.num_reopened} endings that had been read, and all came again."
        )


def _serve_under_faults(
    audience: Audience, bodies: list[workload.Body], plan: list[str], seed: int
) -> None:
    started = time.monotonic()
    num_injected = 0

    def disturb() -> None:
        """Injects faults by progress, not by the clock, so that each meets open requests."""
        nonlocal num_injected
        while num_injected < len(plan) * len(audience.calls) // len(bodies):
            name = plan[num_injected]
            num_injected += 1
            when = f"{num_injected:4} at {time.monotonic() - started:4.0f} s"
            print(f"{when}: {name}, with {audience.num_open} open", flush=True)
            faults.FAULTS[name](audience, random.Random(f"{seed} {num_injected}"))

    calls = [
        Call(f"chaos-{n}", body, KEYS.requests if n % 10 else KEYS.batch, n % 2 == 1, n % 3 == 0)
        for n, body in enumerate(bodies)
    ]
    window = max(_MIN_WINDOW, _FAULTS_A_REQUEST * len(bodies) // max(1, len(plan)))
    _serve(audience, calls, min(window, _MAX_WINDOW), disturb)


def _serve(
    audience: Audience,
    calls: list[Call],
    window: int = _MAX_WINDOW,
    disturb: Callable[[], None] = lambda: None,
) -> None:
    stage = audience.stage
    for call in calls:
        while audience.num_open >= window:
            audience.wait_for_an_ending()
        audience.send(call)
        disturb()
    while audience.num_open:
        audience.wait_for_an_ending()
    stage.wait_until(lambda: not any(actor.thaw_at for actor in stage.actors), "all to thaw")
    stage.settle()
    lanes = (KEYS.requests, KEYS.batch)
    stage.wait_until(lambda: not any(map(stage.redis.xlen, lanes)), "the queues to empty")
    stage.wait_until(lambda: stage.is_idle("orchestrator"), "stale owners to let go")
    audience.audit()


def _describe_tokens(audience: Audience) -> str:
    stats = [json.loads(call.last["stats"]) for call in audience.calls]
    drafted, forced = (sum(s[name] for s in stats) for name in ("accepted_tokens", "forced_tokens"))
    if not (drafted and forced):
        raise BrokenPromiseError("no guess was accepted or no token forced: send more requests")
    if any(sum(s["accepted_by"].values()) != s["accepted_tokens"] for s in stats):
        raise BrokenPromiseError("a request's accepted tokens do not add up by source")
    by_source = {name: sum(s["accepted_by"][name] for s in stats) for name in get_args(Source)}
    total = sum(len(call.shown) for call in audience.calls)
    scored = sum(len(call.prompt_logprobs) for call in audience.calls)
    sources = f"of which {drafted} were drafted, {by_source}, and {forced} forced"
    return f"{scored} prompt scores and {total} tokens, {sources}"


def _check_scores(hurt: Call, calm: Call) -> None:
    """Compares the prompt's log-probabilities, which the shape of a pass may round otherwise."""
    for ours, theirs in zip(hurt.prompt_logprobs, calm.prompt_logprobs, strict=True):
        pairs = zip([ours, *ours["top_logprobs"]], [theirs, *theirs["top_logprobs"]], strict=True)
        gap = max(abs((a["logprob"] or 0) - (b["logprob"] or 0)) for a, b in pairs)
        if ours["token_id"] != theirs["token_id"] or gap > _TIE:
            raise BrokenPromiseError(f"{hurt.id} scored {ours}, and the calm run {theirs}")


def _check_near_tie(stage: Stage, readers: Readers, hurt: Call, calm: Call) -> None:
    """Passes a difference only if a calm run with a nudge to that token agrees in full."""
    token = next((a for a, b in zip(hurt.shown, calm.shown, strict=False) if a != b), None)
    if token is not None:
        nudged = Call(f"tie-{hurt.id}", calm.body | {"logit_bias": {str(token): _TIE}})
        _serve(Audience(stage, readers, "ties"), [nudged])
        if nudged.outcome == hurt.outcome:
            return
    raise BrokenPromiseError(f"{hurt.id} gave {hurt.outcome}, and the calm run {calm.outcome}")


def _check_nothing_is_held(stage: Stage) -> None:
    redis = stage.redis
    stage.wait_until(lambda: stage.is_idle("target") and stage.is_idle("draft"), "KV to be freed")
    lasting = {KEYS.requests, KEYS.batch, "padding", *redis.keys(KEYS.replies("*"))}
    left = [key for key in redis.keys("*") if redis.ttl(key) == -1 and key not in lasting]
    if left:
        raise BrokenPromiseError(f"something is left in {', '.join(left)}")


if __name__ == "__main__":
    typer.run(main)
