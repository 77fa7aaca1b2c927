"""Keeps a request's `Profile`, and that of an orchestrator's last few seconds."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from specfleet_common.protocol.member import Member
from specfleet_common.telemetry.profile import Profile, Setup

Phase = Literal["slot_s", "prepare_s", "no_target_s", "prompt_s", "draft_s", "verify_s", "other_s"]

_PHASE_OF_STEP: dict[str, Phase] = {
    "prepare": "prepare_s",
    "route": "no_target_s",
    "draft": "draft_s",
    "graft": "draft_s",
    "verify": "verify_s",
    "commit": "other_s",
}


class RecentProfile:
    """All requests' sums over the last few ticks. Once none runs, the last busy ticks stay."""

    def __init__(self, setup: Setup, num_ticks: int) -> None:
        self.setup = setup
        self.current = Profile()
        self.busy_at = 0.0  # seconds since the epoch
        self._num_ticks = num_ticks
        self._num_idle_ticks = num_ticks
        self._ticks: deque[Profile] = deque(maxlen=num_ticks)

    @property
    def is_idle(self) -> bool:
        """Whether nothing has run for as many ticks as are kept."""
        return self._num_idle_ticks >= self._num_ticks

    def tick(self) -> Profile:
        ended, self.current = self.current, Profile()
        if ended.total_s:
            if self.is_idle:
                self._ticks.clear()
            else:
                self._ticks.extend(Profile() for _ in range(self._num_idle_ticks))
            self._ticks.append(ended)
            self._num_idle_ticks = 0
            self.busy_at = time.time()
        else:
            self._num_idle_ticks += 1
        return Profile.total(self._ticks)


class RequestProfiler:
    """A stopwatch that is always in one phase, and the counts that go with its times."""

    def __init__(
        self, recent: RecentProfile, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.profile = Profile()
        self.setup = replace(recent.setup)
        self.is_at_prompt = True  # the round under way has a prefill
        self.is_short_of_kv: Callable[[], bool] = bool
        self._recent = recent
        self._clock = clock
        self._phase: Phase = "slot_s"
        self._since = clock()
        self._tokens_at: float | None = None  # of the latest, once a pass has given some
        self._plain_round_s = 0.0

    def add(self, sums: Mapping[str, float]) -> None:
        """Adds to the fields of `Profile` that have these names."""
        for totals in (vars(self.profile), vars(self._recent.current)):
            for name, value in sums.items():
                totals[name] += value

    def flush(self) -> None:
        """Counts the phase under way up to now, so that a long wait shows before it ends."""
        now = self._clock()
        seconds = now - self._since
        self._since = now
        sums: dict[str, float] = {self._phase: seconds}
        if self._phase in ("prompt_s", "verify_s") and self.is_short_of_kv():
            sums["kv_short_s"] = seconds
        self.add(sums)

    def enter(self, phase: Phase) -> None:
        self.flush()
        self._phase = phase

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        before, phase = self._phase, _PHASE_OF_STEP[name]
        self.enter("prompt_s" if self.is_at_prompt and phase in ("draft_s", "verify_s") else phase)
        try:
            yield
        finally:
            self.enter(before)

    def uses_target(self, target: Member) -> None:
        for setup in (self.setup, self._recent.setup):
            setup.device = target.device
            setup.kernel = target.kernel
            setup.kv_tokens = target.kv_tokens
            setup.has_no_prefix_cache = not target.prefix_tokens
            setup.is_quantised |= "the config's quantization_config" in target.details

    def uses_drafter(self, *, drafts_ahead: bool, shares_cores: bool) -> None:
        for setup in (self.setup, self._recent.setup):
            setup.drafts_ahead = drafts_ahead
            setup.shares_cores = shares_cores

    def passed(self, sums: Mapping[str, float], plain_round_s: float) -> None:
        """Counts a pass. Until the next, each token saves a round of plain decoding."""
        self.add({"passes": 1, **sums})
        self._plain_round_s = plain_round_s

    def sent(self, by_source: Mapping[str, int]) -> None:
        """Counts new tokens. As in `specfleet bench`, decoding starts after the first pass's."""
        sums: dict[str, float] = {f"{source}_tokens": n for source, n in by_source.items()}
        now = self._clock()
        if self._tokens_at is not None:
            sums["decode_s"] = now - self._tokens_at
            sums["saved_s"] = sum(by_source.values()) * self._plain_round_s
        if self.profile.passes:
            self._tokens_at = now
        self.add(sums)
