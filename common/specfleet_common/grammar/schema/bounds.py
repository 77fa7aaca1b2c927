"""Reads off a shape which types, sizes, numbers and constants it leaves."""

import math
from typing import Any

from specfleet_common.grammar.schema.node import NUMBERS, SIZES, TYPES, Shape, Value, gather


def types_of(shape: Shape) -> set[str]:
    """Returns the types that the `type` keywords and the bounds leave."""
    types = set(TYPES).intersection(*gather(shape, "type"))
    for kind, size in SIZES.items():
        if kind in types:
            low, high = size_range(shape, size)
            if low > high:
                types.remove(kind)
    if types & NUMBERS:
        (low, low_open), (high, high_open) = number_range(shape)
        if low > high or (low == high and (low_open or high_open)):
            types -= NUMBERS
    return types


def size_range(shape: Shape, size: str) -> tuple[int, Any]:
    low = max(gather(shape, f"min{size}"), default=0)
    return low, min(gather(shape, f"max{size}"), default=math.inf)


def number_range(shape: Shape) -> tuple[tuple[Any, bool], tuple[Any, bool]]:
    """Returns each end of the numbers' range, and whether it is exclusive."""
    open_lows, open_highs = gather(shape, "exclusiveMinimum"), gather(shape, "exclusiveMaximum")
    low = max(gather(shape, "minimum") + open_lows, default=-math.inf)
    high = min(gather(shape, "maximum") + open_highs, default=math.inf)
    return (low, low in open_lows), (high, high in open_highs)


def values_of(shape: Shape, types: set[str]) -> list[Value] | None:
    """Returns what the `enum` keywords leave, or None if there is no such keyword."""
    enums, excluded = gather(shape, "enum"), gather(shape, "exclude")
    if not enums:
        return None
    return [
        value
        for value in min(enums, key=len)
        if value[0] in types
        and all(value in enum for enum in enums)
        and not any(value in values for values in excluded)
    ]
