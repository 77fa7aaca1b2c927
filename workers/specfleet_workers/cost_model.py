"""Measures what a pass costs on this machine: at start-up, and from then on as it serves."""

import time
from bisect import bisect_left

from specfleet_common.drafting.costs import CostCurve
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.engine import Engine

_ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
# Past a pass of this many times one row's cost, every row costs about the same.
_SATURATED = 3.0
_MIN_PROBED_ROWS = 16
# How far one pass moves the whole curve, and the part of it that the pass lies on.
_SPEED_GAIN = 0.15
_SHAPE_GAIN = 0.05
_MAX_SURPRISE = 2.0
# A worker that was slow is given no work, and so could never show that it has recovered.
_FORGIVEN_S = 30.0


class CostModel:
    """A pass's seconds by its rows: a measured shape, times how slow the machine is now."""

    def __init__(self, points: dict[int, float], expert_rows: int = 1) -> None:
        self._expert_rows = expert_rows
        self._rows, self._shape = list(points), list(points.values())
        self._slowness = 1.0
        self._measured_at = time.monotonic()
        self._next_probe_s = _FORGIVEN_S

    @property
    def costs(self) -> CostCurve:
        is_old = time.monotonic() - self._measured_at > _FORGIVEN_S
        slowness = min(self._slowness, 1.0) if is_old else self._slowness
        # Not strict: the heartbeat's thread may read while a point is being added.
        points = zip(self._rows, (slowness * s for s in self._shape), strict=False)
        return CostCurve.fit(points, self._expert_rows)

    @property
    def points(self) -> dict[int, float]:
        """What it has learnt, for the next start, which will not meet this one's other loads."""
        slowness = min(self._slowness, 1.0)
        return {rows: slowness * s for rows, s in zip(self._rows, self._shape, strict=True)}

    def record(self, num_rows: int, seconds: float, *, has_prompt: bool = False) -> None:
        """Learns from one pass. Most of a surprise goes to the whole curve, as other loads do."""
        rows, shape = self._rows, self._shape
        if num_rows > rows[-1] and has_prompt:
            return  # its rows need no logits
        if num_rows > 1.5 * rows[-1]:  # a GPU's curve may bend only past the probe's end
            rows.append(num_rows)
            shape.append(seconds / self._slowness)
        end = bisect_left(rows, num_rows, 1, len(rows) - 1)
        along = (num_rows - rows[end - 1]) / (rows[end] - rows[end - 1])
        expected = self._slowness * max(
            shape[0] / 2, (1 - along) * shape[end - 1] + along * shape[end]
        )
        along = min(1.0, along)
        surprise = min(_MAX_SURPRISE, max(1 / _MAX_SURPRISE, seconds / expected))
        self._slowness *= surprise**_SPEED_GAIN
        shape[end - 1] *= surprise ** (_SHAPE_GAIN * (1 - along))
        shape[end] *= surprise ** (_SHAPE_GAIN * along)
        self._measured_at = time.monotonic()
        self._next_probe_s = _FORGIVEN_S

    def probe_again_if_unused(self, engine: Engine) -> None:
        """Times small passes again on an unused worker, less and less often.

        The first probe may have met a busy machine.
        """
        has_state = engine.cache.states is None or engine.cache.states.num_free
        if has_state and time.monotonic() - self._measured_at > self._next_probe_s:
            self._next_probe_s *= 4
            for index, rows in enumerate(self._rows):
                if rows <= min(_MIN_PROBED_ROWS, engine.max_context, engine.cache.pages.num_free):
                    self._shape[index] = min(self._shape[index], time_pass(engine, rows))


def probe_costs(engine: Engine) -> CostModel:
    """Times chains of growing length, in two sweeps, so that a busy moment spoils only one."""
    points: dict[int, float] = {}
    for rows in (rows for rows in _ROWS if rows <= engine.max_context):
        points[rows] = time_pass(engine, rows)
        is_wide = rows >= _MIN_PROBED_ROWS and rows > engine.expert_rows
        if is_wide and points[rows] > _SATURATED * min(points.values()):
            break
    for rows in points:
        points[rows] = min(points[rows], time_pass(engine, rows))
    return CostModel(points, engine.expert_rows)


def time_pass(engine: Engine, num_rows: int) -> float:
    sequence = Sequence(engine.cache)
    sequence.commit(0, [0])
    for node in range(num_rows - 1):
        sequence.tree.add(node - 1, (node + 1) % engine.vocab_size)
    sequence.reserve(len(sequence.tree))
    started = time.perf_counter()
    engine.run([Chunk(sequence, 1)])[0].argmax(1).tolist()  # which waits for the device
    seconds = time.perf_counter() - started
    sequence.evict()
    return seconds
