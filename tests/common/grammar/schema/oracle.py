"""Compares a schema's grammar with the jsonschema package, value by value."""

import json
from itertools import combinations, permutations, product

import jsonschema

from tests.common.grammar.schema.test_schema import accepts, matcher_of


def lists_of(items, longest):
    return [list(chosen) for n in range(longest + 1) for chosen in product(items, repeat=n)]


def objects_of(names, values):
    return [
        dict(zip(chosen, members, strict=True))
        for n in range(len(names) + 1)
        for chosen in combinations(names, n)
        for members in product(values, repeat=n)
    ]


def served(schema, values):
    """The values that the grammar can write, with an object's properties in some order."""
    matcher = matcher_of(schema)

    def texts(value):
        orders = map(dict, permutations(value.items())) if isinstance(value, dict) else [value]
        return (json.dumps(order, ensure_ascii=False) for order in orders)

    return [value for value in values if any(accepts(matcher, text) for text in texts(value))]


def valid(schema, values):
    validator = jsonschema.validators.validator_for(schema)(schema)
    return [value for value in values if validator.is_valid(value)]


def assert_agrees(schema, values, meaning=None):
    """`meaning` says the same in a way that jsonschema knows. The values must be of both sorts."""
    expected = valid(schema if meaning is None else meaning, values)
    assert 0 < len(expected) < len(values)
    # As text, because Python has True == 1.
    assert list(map(json.dumps, served(schema, values))) == list(map(json.dumps, expected))
