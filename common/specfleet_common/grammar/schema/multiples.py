"""Writes `multipleOf`: as llguidance's own keyword where that is sound and cheap, else as a list.

llguidance follows a remainder through the digits, and visits every remainder to learn whether a
number can still end well. So its work grows with the step: 1,048,576 takes over a gigabyte.
"""

import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import count, takewhile

# Steps, counted in their last digit, that llguidance follows under a bound, and without one.
_MAX_BOUNDED_STEP = 10_000
_MAX_OPEN_STEP = 100_000
_ROUND_STEPS = {digit * 10**zeros for digit in (1, 2, 5) for zeros in range(8)} | {10**8}
_MAX_PLACES = 8  # with more, its 32-bit sums overflow, unless every digit will do
_FINEST = Fraction(1, 10**9)

_MAX_LISTED = 10_000
_NUM_NEAREST = 4_096
_NUM_NEGATIVE = 512  # where positive ones are listed too
MAX_EXACT = 2**53  # of the integers that a double holds


def followed_step(step: Fraction, low: float, high: float) -> Fraction | None:
    """Gives the step for llguidance to follow in this range, or None if it cannot."""
    if (_FINEST / step).denominator == 1:
        return _FINEST
    # As llguidance reads it: in binary floats, by which 0.07 becomes 7.000000000000001.
    digits = float(min(step, Fraction(MAX_EXACT)))
    places = 0
    while digits % 1 and places < _MAX_PLACES:
        digits *= 10
        places += 1
    if digits % 1 or Fraction(int(digits), 10**places) != step:
        return None
    is_open = (low >= 0 or low == -math.inf) and (high <= 0 or high == math.inf)
    is_open = is_open and math.isinf(high - low)
    is_cheap = is_open and (digits <= _MAX_OPEN_STEP or digits in _ROUND_STEPS)
    return step if is_cheap or digits <= _MAX_BOUNDED_STEP else None


def list_multiples(step: Fraction, low: float, high: float) -> list[float]:
    """Lists the multiples in a range; if they are many, those nearest to zero and round ones."""
    first = math.ceil(exact(max(low, -MAX_EXACT)) / step)
    last = math.floor(exact(min(high, MAX_EXACT)) / step)
    if last - first < _MAX_LISTED:
        factors = set(range(first, last + 1))
    else:
        nearest = min(max(0, first), last)
        num_below = _NUM_NEAREST if last <= 0 else _NUM_NEGATIVE
        factors = set(range(nearest - num_below, nearest + _NUM_NEAREST + 1))
        largest = min(max(last, -first), MAX_EXACT)
        rounds = takewhile(lambda factor: factor <= largest, _round_numbers())
        factors |= {sign * factor for factor in rounds for sign in (1, -1)}
    values = [factor * step for factor in sorted(factors) if first <= factor <= last]
    if step.denominator == 1:
        return list(map(int, values))
    return [float(value) for value in values if _is_read_exactly(value)]


def passes_as_float(number: float, step: float) -> bool:
    """Whether a validator that divides binary floats also takes the number for a multiple."""
    return isinstance(step, int) or (number / step) % 1 == 0


def exact(number: float) -> Fraction:
    """Gives the decimal that a number is written as."""
    return Fraction(str(number))


def _is_read_exactly(value: Fraction) -> bool:
    """Whether llguidance gets this decimal from a double. It reads 0.9999999999999999 as 1."""
    number = float(value)
    digits = Decimal(str(number)).normalize().as_tuple().digits
    return exact(number) == value and int("".join(map(str, digits))) <= MAX_EXACT


def _round_numbers() -> Iterator[int]:
    """Counts up through the numbers of two significant digits."""
    return (digits * 10**zeros for zeros in count() for digits in range(10, 100))
