"""Every `multipleOf` is served, and only its multiples can be written."""

import json
import math
from fractions import Fraction

import jsonschema
import pytest

from tests.common.grammar.schema.test_schema import accepts, matcher_of, record, walk

WHOLE, NUMBER = {"type": "integer"}, {"type": "number"}
WIDE = {"minimum": 1, "maximum": 4321 * 10**9}

# schema, texts that must be possible
LISTED = [
    (WHOLE | {"multipleOf": 0.123456789}, ["0", "123456789", "-246913578"]),
    (NUMBER | {"multipleOf": 0.123456789}, ["0.123456789", "0.246913578"]),
    (WHOLE | {"multipleOf": 2**20, "minimum": 0}, [str(4096 * 2**20), str(64_000 * 2**20)]),
    (WHOLE | {"multipleOf": 2**40}, [str(3 * 2**40)]),
    (WHOLE | {"multipleOf": 10**6} | WIDE, ["1000000", "4300000000000"]),
    (WHOLE | {"multipleOf": 86_400, "minimum": 1.6e9, "maximum": 2e9}, ["1798243200"]),
    (WHOLE | {"multipleOf": 99_991, "maximum": -5, "minimum": -(10**13)}, ["-99991"]),
    (NUMBER | {"multipleOf": 0.07, "exclusiveMinimum": 0}, ["0.07", "0.14"]),
    (NUMBER | {"multipleOf": 3e-9}, ["0.000000003"]),
    (NUMBER | {"multipleOf": 1 / 3}, ["0"]),
    (NUMBER | {"multipleOf": 1e300}, ["0"]),
]
FOLLOWED = [
    (NUMBER | {"multipleOf": 0.01}, ["19.99", "-123456789.5"]),
    (NUMBER | {"multipleOf": 1e-12}, ["3.141592653"]),
    (WHOLE | {"multipleOf": 997} | WIDE, [str(997 * 123_456_789)]),
    (WHOLE | {"multipleOf": 3600, "minimum": 1.6e9, "maximum": 2e9}, ["1798246800"]),
    (WHOLE | {"multipleOf": 60_000, "minimum": 0}, ["1798243260000"]),
    (WHOLE | {"multipleOf": 10**6}, ["-123456789000000"]),
]


@pytest.mark.parametrize(("schema", "possible"), LISTED + FOLLOWED, ids=str)
def test_only_multiples_can_be_written(schema, possible):
    matcher = matcher_of(record(n=schema))
    for text in possible:
        assert accepts(matcher, f'{{"n": {text}}}'), text
    step = Fraction(str(schema["multipleOf"]))
    if step.denominator == 1:
        assert not accepts(matcher, f'{{"n": {int(possible[0]) + 1}}}')
    is_listed = (schema, possible) in LISTED
    texts = [walk(matcher, seed) for seed in range(8 if is_listed else 2)]
    for text in texts if is_listed else filter(None, texts):  # an unbounded number may go on
        number = json.loads(text, parse_float=Fraction)["n"]
        assert number % step == 0
        assert schema.get("minimum", -math.inf) <= number <= schema.get("maximum", math.inf)
        if is_listed:
            jsonschema.validate(json.loads(text)["n"], schema)


@pytest.mark.slow
def test_many_properties_may_each_have_a_large_step():
    steps = {f"p{n}": WHOLE | {"multipleOf": 2**20 + n} for n in range(12)}
    jsonschema.validate(json.loads(walk(matcher_of(record(**steps)), 0)), record(**steps))
