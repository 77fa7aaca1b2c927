"""Writes the strings, numbers and constants of a shape in the keywords that llguidance takes."""

import math
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Any

from specfleet_common.errors import quote
from specfleet_common.grammar.schema import regex
from specfleet_common.grammar.schema.bounds import number_range, size_range
from specfleet_common.grammar.schema.formats import FORMATS
from specfleet_common.grammar.schema.multiples import (
    MAX_EXACT,
    exact,
    followed_step,
    list_multiples,
    passes_as_float,
)
from specfleet_common.grammar.schema.node import NUMBERS, Shape, Value, gather, names, refusal

Json = dict[str, Any]

_MAX_EXCLUDED = 500
_MAX_GAPS = 20  # between whole numbers
MAX_MINIMUM_SIZE = 100_000
# llguidance reads numbers as doubles and computes ranges in 64-bit integers.
_MAX_BOUND = 9 * 10**18
_MAX_SIZE = 2**31 - 1


def path_of(shape: Shape, keyword: str) -> str:
    return next(node.path for node in shape if keyword in node.keywords)


def sizes(shape: Shape, size: str) -> dict[str, int]:
    low, high = size_range(shape, size)
    if low > MAX_MINIMUM_SIZE:
        why = f"is over the limit of {MAX_MINIMUM_SIZE:,}"
        raise refusal(path_of(shape, f"min{size}"), f"min{size}", why, "too_large")
    return ({f"min{size}": low} if low else {}) | ({f"max{size}": high} if high < _MAX_SIZE else {})


def patterns_of(shape: Shape) -> list[str]:
    nodes = [node for node in shape if "pattern" in node.keywords]
    patterns = [part for node in nodes for part in regex.rewrite(node.get("pattern"), node.path)]
    if len(patterns) > regex.MAX_PATTERNS:
        why = f"is one of over {regex.MAX_PATTERNS} on one string"
        raise refusal(nodes[0].path, "pattern", why, "too_large")
    words = [word for kind, word in names(shape, "exclude") if kind == "string"]
    if len(words) > _MAX_EXCLUDED:
        why = f"excludes over {_MAX_EXCLUDED} strings"
        raise refusal(path_of(shape, "exclude"), "not", why, "too_large")
    return patterns + [regex.other_than(word, path_of(shape, "exclude")) for word in words]


def allows(shape: Shape, value: Value) -> bool:
    """Whether a constant meets the shape's bounds and patterns."""
    kind, constant = value
    if isinstance(constant, str):
        if regex.CONTROL.search(constant):
            why = f"holds a control character that output cannot have: {quote(constant)}"
            raise refusal(shape[0].path, "enum", why)
        low, high = size_range(shape, "Length")
        return low <= len(constant) <= high and all(
            regex.matches(pattern, constant) for pattern in patterns_of(shape)
        )
    if kind not in NUMBERS or constant is None:
        return True
    if abs(constant) > MAX_EXACT:
        why = "holds a number beyond 2^53, which cannot be written exactly"
        raise refusal(path_of(shape, "enum"), "enum", why)
    (low, low_open), (high, high_open) = number_range(shape)
    return (
        (constant > low if low_open else constant >= low)
        and (constant < high if high_open else constant <= high)
        and not any(exact(constant) % exact(step) for step in gather(shape, "multipleOf"))
    )


def strings(shape: Shape) -> list[Json]:
    """Returns one schema, or none if no string meets the shape."""
    parts = [{"pattern": pattern} for pattern in patterns_of(shape)]
    parts += [FORMATS[name] for name in gather(shape, "format") if name in FORMATS]
    schema = {"type": "string"} | sizes(shape, "Length") | ({"allOf": parts} if parts else {})
    why = regex.problem(schema) if parts else ""
    if why and not why.startswith("Unsatisfiable"):
        why = "is too complex together with the string's other keywords"
        raise refusal(shape[0].path, "pattern", why, "too_large")
    return [] if why else [schema]


def numbers(shape: Shape, whole: bool) -> list[Json]:
    """Returns one schema for each stretch between excluded numbers."""
    start, end = number_range(shape)
    holes = [hole for kind, hole in names(shape, "exclude") if kind in NUMBERS]
    holes = sorted(hole for hole in holes if start[0] <= hole <= end[0])
    steps = [exact(step) for step in gather(shape, "multipleOf")]
    step = None
    if steps:
        steps += [Fraction(1)] * whole
        multiple = math.lcm(*(step.numerator for step in steps))
        step = Fraction(multiple, math.gcd(*(step.denominator for step in steps)))
        whole = step.denominator == 1
    found = []
    for lower, upper in pairwise([start, *((hole, True) for hole in holes), end]):
        low, high = _inward(*lower, whole), -_inward(-upper[0], upper[1], whole)
        if low > high or low > _MAX_BOUND or high < -_MAX_BOUND:
            continue
        bounded = math.isfinite(low) and math.isfinite(high)
        if step and bounded and math.ceil(exact(low) / step) * step > exact(high):
            continue
        followed = step and followed_step(step, low, high)
        if step and not followed:
            found += _listed(shape, step, low, high)
            continue
        schema: Json = {"type": "integer" if whole else "number"}
        schema |= {"minimum": low} if math.isfinite(low) else {}
        schema |= {"maximum": high} if math.isfinite(high) else {}
        schema |= {"multipleOf": float(followed)} if followed and followed != 1 else {}
        found.append(schema)
        short = [] if whole else _truncations(low) + _truncations(high)
        short = [n for n in short if low <= n <= high and not (step and exact(n) % step)]
        found += [{"enum": short}] if short else []
    return found


def fraction_gaps(shape: Shape) -> tuple[range, bool]:
    """Gives the whole numbers n to write fractions between n and n + 1 for, and if that is all."""
    (low, _), (high, _) = number_range(shape)
    first, end = math.floor(max(low, -_MAX_BOUND)), math.ceil(min(high, _MAX_BOUND))
    start = max(first, min(-_MAX_GAPS // 2, end - _MAX_GAPS))
    return range(start, min(end, start + _MAX_GAPS)), end - first <= _MAX_GAPS


def fractions(shape: Shape, gaps: range) -> list[Json]:
    """Returns numbers that are not whole. llguidance can write them only one gap at a time."""
    within = (shape[0].derive(exclusiveMinimum=n, exclusiveMaximum=n + 1) for n in gaps)
    return [schema for gap in within for schema in numbers((*shape, gap), whole=False)]


def _listed(shape: Shape, step: Fraction, low: float, high: float) -> list[Json]:
    """Lists a range's multiples, but not those that some validators reject, if others are left."""
    values = list_multiples(step, low, high)
    steps = gather(shape, "multipleOf")
    safe = [value for value in values if all(passes_as_float(value, one) for one in steps)]
    return [{"enum": safe or values}] if values else []


def _truncations(bound: float) -> list[float]:
    """Lists the numbers that start a bound, as 0.2 does 0.25. llguidance's ranges lack them."""
    if not math.isfinite(bound):
        return []
    text = format(Decimal(str(bound)), "f")
    whole, _, fraction = text.partition(".")
    return list(dict.fromkeys(float(f"{whole}.{fraction[:n]}") + 0 for n in range(len(fraction))))


def _inward(bound: float, exclusive: bool, whole: bool) -> float:
    """Returns an inclusive lower bound that a double holds exactly and that admits nothing new."""
    if bound == -math.inf:
        return bound
    if abs(bound) > _MAX_BOUND:
        return -_MAX_BOUND if bound < 0 else math.inf
    if whole or abs(bound) >= 10**12:
        least = math.floor(bound) + 1 if exclusive else math.ceil(bound)
        if abs(least) > MAX_EXACT:
            return math.nextafter(float(least), math.inf)
        return least
    if not exclusive:
        return bound
    # 1.00000000000000000001 is above 1 as text, but a reader's double makes it 1 again.
    digits = Decimal(str(bound))
    return float(digits + Decimal(10) ** ((digits.adjusted() if bound else 0) - 12))
