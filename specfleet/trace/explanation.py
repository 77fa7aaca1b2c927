"""The answer to "why is it slow?", as `top` and `trace` both show it."""

from rich.table import Table
from rich.text import Text

from specfleet.console.terminal import printable
from specfleet.trace.limit import name_limit
from specfleet_common.telemetry.profile import Profile, Setup


def explain(profile: Profile, setup: Setup) -> Table:
    """Gives where the time went, what passes gave, the gain and the limit. Some time has passed."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("time", _time(profile))
    if profile.passes:
        table.add_row("a pass", _tokens(profile))
    if gain := profile.gain:
        table.add_row("gain", f"about {gain:.2f}x the rate of plain decoding")
    table.add_row("limit", Text(printable(name_limit(profile, setup))))
    return table


def _time(p: Profile) -> str:
    parts = {
        "queue": p.queue_s,
        "prompt": p.prompt_s,
        "drafting": p.draft_s,
        "verifying": p.verify_s,
        "other": p.other_s,
    }
    if p.takeover_s:
        parts["before a takeover"] = p.takeover_s
    return ", ".join(f"{name} {max(0, s) / p.total_s:.0%}" for name, s in parts.items())


def _tokens(p: Profile) -> str:
    counts = {
        "target": p.target_tokens,
        "drafter": p.model_tokens,
        "head": p.head_tokens,
        "lookup": p.lookup_tokens,
        "memory": p.memory_tokens,
        "prediction": p.prediction_tokens,
        "guesses": p.guessed_tokens,
        "grammar": p.forced_tokens,
    }
    parts = ", ".join(f"{name} {n / p.passes:.2f}" for name, n in counts.items() if n > 0)
    return f"{sum(counts.values()) / p.passes:.2f} tokens: {parts}".removesuffix(": ")
