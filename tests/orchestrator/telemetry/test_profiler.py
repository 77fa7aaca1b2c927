from specfleet_common.telemetry.profile import Profile, Setup
from specfleet_orchestrator.telemetry.profiler import RecentProfile, RequestProfiler


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_each_moment_counts_in_one_phase():
    clock = Clock()
    profiler = RequestProfiler(RecentProfile(Setup(), 10), clock)
    with profiler.step("prepare"):
        clock.now += 1
    clock.now += 2
    profiler.enter("other_s")
    for name, seconds in (("draft", 4), ("verify", 8), ("commit", 16)):
        with profiler.step(name):
            clock.now += seconds
    profiler.is_at_prompt = False
    for name, seconds in (("draft", 32), ("graft", 64), ("verify", 128), ("route", 256)):
        with profiler.step(name):
            clock.now += seconds
    assert profiler.profile == Profile(
        prepare_s=1, slot_s=2, prompt_s=12, other_s=16, draft_s=96, verify_s=128, no_target_s=256
    )
    assert profiler.profile.total_s == clock.now


def test_a_wait_shows_before_it_ends_and_old_ticks_are_forgotten():
    clock, recent = Clock(), RecentProfile(Setup(), 3)
    profilers = [RequestProfiler(recent, clock) for _ in range(2)]
    shown = []
    for _ in range(5):
        clock.now += 1
        for profiler in profilers:
            profiler.flush()
        shown.append(recent.tick().slot_s)
    assert shown == [2, 4, 6, 6, 6]
    assert profilers[0].profile.slot_s == 5


def test_the_last_busy_ticks_stay_while_idle_and_do_not_mix_with_later_ones():
    recent = RecentProfile(Setup(), 3)
    recent.current.verify_s = 1
    shown = [(recent.tick().verify_s, recent.is_idle) for _ in range(5)]
    assert shown == [(1, False)] * 3 + [(1, True)] * 2
    recent.current.prompt_s = 2
    assert (recent.tick(), recent.is_idle) == (Profile(prompt_s=2), False)
