"""`make chaos`: the same requests on a calm fleet and under faults must give the same tokens."""

import json
import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated

import typer

from chaos import faults, workload
from chaos.audience import Audience, Call
from chaos.stage import KEYS, BrokenPromiseError, Stage, staged

_WINDOW = 24
_QUICK = {"orchestrator.lease_s": 1.5, "member_ttl_s": 1.5, "drain_s": 1}
# Far above rounding error, and far below the usual gap between two tokens.
_TIE = 1e-4


def main(
    requests: Annotated[int, typer.Option(min=1)] = 1000,
    num_faults: Annotated[int, typer.Option("--faults", min=0)] = 112,
    seed: Annotated[int, typer.Option(help="Fixes the requests and the faults' order.")] = 0,
    fence: Annotated[bool, typer.Option(help="Without it, the run should fail.")] = True,
    tree_rows: Annotated[int | None, typer.Option(help="Take the fixed policy; try 48.")] = None,
) -> None:
    rng = random.Random(seed)
    bodies = [workload.request(rng, max_tokens=60) for _ in range(requests)]
    flags = _QUICK | {"target.tree_rows": tree_rows}
    with staged({"orchestrator": 2, "target": 2, "draft": 1}, flags, fence=fence) as stage:
        calm = _serve(stage, "calm", [Call(f"calm-{n}", body) for n, body in enumerate(bodies)])
        print(f"The calm run gave {_describe_tokens(calm)}.", flush=True)
        plan, injected = faults.schedule(rng), Counter[str]()

        def disturb(audience: Audience) -> None:
            """Injects faults by progress, not by the clock, so that each meets open requests."""
            while injected.total() < num_faults * len(audience.calls) // requests:
                name = next(plan)
                injected[name] += 1
                print(f"{injected.total():4} {name}, with {len(audience.open)} open", flush=True)
                faults.FAULTS[name](stage, random.Random(f"{seed} {injected.total()}"))
                if name == faults.LOSE_TAIL:
                    audience.recover()

        # Or a lost tail could reach back into the calm run.
        stage.redis.set("padding", bytes(faults.MAX_LOST_BYTES))
        calls = [
            Call(f"chaos-{n}", body, KEYS.requests if n % 10 else KEYS.batch, n % 2 == 1)
            for n, body in enumerate(bodies)
        ]
        started = time.monotonic()
        rough = _serve(stage, "chaos", calls, disturb)
        seconds = time.monotonic() - started
        pairs = zip(rough.calls, calm.calls, strict=True)
        different = [(hurt, other) for hurt, other in pairs if hurt.outcome != other.outcome]
        for hurt, other in different:
            _check_near_tie(stage, hurt, other)
        _check_nothing_is_held(stage)
        print(f"The run under faults gave {_describe_tokens(rough)}.")
        print(
            f"PASSED: {requests} requests ended once each under {injected.total()} faults, in "
            f"{seconds:.0f} s. {requests - len(different)} equal the calm run, and "
            f"{len(different)} left it at a near tie. {stage.count_logged('took over')} takeovers; "
            f"{rough.num_resent} entries that Redis lost were sent again."
        )


def _serve(
    stage: Stage, name: str, calls: list[Call], disturb: Callable[[Audience], None] = lambda _: None
) -> Audience:
    audience = Audience(stage, name)

    def one_ends() -> bool:
        num_open = len(audience.open)
        audience.read()
        return len(audience.open) < num_open

    for call in calls:
        while len(audience.open) >= _WINDOW:
            stage.wait_until(one_ends, "any request to end")
        audience.send(call)
        disturb(audience)
    while audience.open:
        stage.wait_until(one_ends, "any request to end")
    stage.wait_until(lambda: not any(actor.thaw_at for actor in stage.actors), "all to thaw")
    stage.settle()
    stage.wait_until(lambda: stage.is_idle("orchestrator"), "stale owners to let go")
    audience.audit()
    return audience


def _describe_tokens(audience: Audience) -> str:
    stats = [json.loads(call.last["stats"]) for call in audience.calls]
    drafted, forced = (sum(s[name] for s in stats) for name in ("accepted_tokens", "forced_tokens"))
    if not (drafted and forced):
        raise BrokenPromiseError("no guess was accepted or no token forced: send more requests")
    total = sum(len(call.shown) for call in audience.calls)
    return f"{total} tokens, of which {drafted} were drafted and {forced} forced"


def _check_near_tie(stage: Stage, hurt: Call, calm: Call) -> None:
    """Passes a difference only if a calm run with a nudge to that token agrees in full."""
    token = next((a for a, b in zip(hurt.shown, calm.shown, strict=False) if a != b), None)
    if token is not None:
        nudged = Call(f"tie-{hurt.id}", calm.body | {"logit_bias": {str(token): _TIE}})
        if _serve(stage, "ties", [nudged]).calls[0].outcome == hurt.outcome:
            return
    raise BrokenPromiseError(f"{hurt.id} gave {hurt.outcome}, and the calm run {calm.outcome}")


def _check_nothing_is_held(stage: Stage) -> None:
    redis = stage.redis
    stage.wait_until(lambda: stage.is_idle("target") and stage.is_idle("draft"), "KV to be freed")
    lasting = {KEYS.requests, KEYS.batch, "padding", *redis.keys(KEYS.replies("*"))}
    left = [key for key in redis.keys("*") if redis.ttl(key) == -1 and key not in lasting]
    if left := left + [key for key in (KEYS.requests, KEYS.batch) if redis.xlen(key)]:
        raise BrokenPromiseError(f"something is left in {', '.join(left)}")


if __name__ == "__main__":
    typer.run(main)
