"""What a worker's pass costs, by its number of rows."""

from bisect import bisect
from collections.abc import Iterable
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass


@dataclass(frozen=True)
class CostCurve:
    """A pass's seconds by its rows: straight lines between points. The last goes on for ever."""

    rows: Annotated[tuple[int, ...], Field(min_length=2)]
    seconds: Annotated[tuple[float, ...], Field(min_length=2)]

    @classmethod
    def fit(cls, points: Iterable[tuple[int, float]], expert_rows: int = 1) -> "CostCurve":
        """Fits the highest curve under `points` along which no row is cheaper than the one before.

        Noise only ever adds time, and rising prices are what lets a tree grow a node at a time.
        But a mixture's first rows are the dearest, since each may bring new experts to read. So up
        to `expert_rows` the curve goes through the points.
        """
        hull: list[tuple[int, float]] = []
        ordered = sorted(points)
        for index, (rows, _) in enumerate(ordered):
            point = rows, min(seconds for _, seconds in ordered[index:])
            while (
                len(hull) > 1
                and hull[-1][0] > expert_rows
                and _slope(hull[-2], hull[-1]) >= _slope(hull[-1], point)
            ):
                hull.pop()
            hull.append(point)
        return cls(tuple(rows for rows, _ in hull), tuple(seconds for _, seconds in hull))

    def __call__(self, rows: float) -> float:
        end = bisect(self.rows, rows, 1, len(self.rows) - 1)
        start = self.rows[end - 1], self.seconds[end - 1]
        return start[1] + _slope(start, (self.rows[end], self.seconds[end])) * (rows - start[0])

    def rows_within(self, factor: float, most: int) -> int:
        """Gives the most rows whose pass takes at most `factor` times as long as one row's."""
        return max(1, bisect(range(1, most + 1), factor * self(1), key=self))


def _slope(start: tuple[int, float], end: tuple[int, float]) -> float:
    return (end[1] - start[1]) / (end[0] - start[0])


# For a member that has measured nothing.
UNMEASURED = CostCurve((1, 8), (0.1, 0.1))
