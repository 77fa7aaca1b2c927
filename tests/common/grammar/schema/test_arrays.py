"""`contains` and `uniqueItems` allow the lists that jsonschema does."""

import pytest

from specfleet_common.errors import RequestError
from tests.common.grammar.schema.oracle import assert_agrees, lists_of, served, valid
from tests.common.grammar.schema.test_schema import DRAFT_7, INTEGER, NULL, STRING

LISTS = lists_of([1, "a", None], 4)
EXACT = {
    "anywhere": {"contains": NULL},
    "twice": {"contains": NULL, "minContains": 2},
    "at most once": {"contains": NULL, "minContains": 0, "maxContains": 1},
    "never": {"contains": NULL, "minContains": 0, "maxContains": 0},
    "between": {"contains": STRING, "minContains": 2, "maxContains": 3},
    "a count that the length keeps": {"contains": STRING, "maxContains": 2, "maxItems": 2},
    "after a prefix that cannot match": {"prefixItems": [INTEGER, INTEGER], "contains": NULL},
    "three kinds": {"allOf": [{"contains": kind} for kind in (NULL, STRING, INTEGER)]},
    "negated": {"not": {"contains": NULL}},
    "negated counts": {"not": {"contains": NULL, "minContains": 2, "maxContains": 2}},
    "as a condition": {"if": {"contains": NULL}, "then": {"maxItems": 2}, "else": {"minItems": 3}},
    "unique": {"items": {"enum": [1, "a", None]}, "uniqueItems": True, "contains": NULL},
    "unique tuple": {
        "prefixItems": [{"enum": [1, "a"]}, {"enum": ["a", None]}, NULL],
        "items": False,
        "uniqueItems": True,
    },
}


@pytest.mark.parametrize("schema", EXACT.values(), ids=EXACT)
def test_short_lists_are_allowed_exactly(schema):
    assert_agrees(schema, LISTS)


def test_booleans_can_be_unique():
    schema = {"items": {"type": "boolean"}, "uniqueItems": True}
    assert_agrees(schema, lists_of([True, False, 1], 3))


def test_a_match_stands_among_the_first_sixteen_places_that_can_hold_one():
    schema = {"prefixItems": [INTEGER] * 20, "contains": NULL}
    last, too_late = ([1] * n + [None] + [1] * 50 for n in (35, 36))
    assert served(schema, [last, too_late]) == [last]


def test_a_large_max_contains_is_counted():
    assert_agrees({"contains": NULL, "maxContains": 40}, [[None] * n + [1] for n in (0, 40, 41)])


def test_many_required_constants_can_follow_each_other():
    schema = {"allOf": [{"contains": {"const": n}} for n in range(10)]}
    assert_agrees(schema, [list(range(n)) for n in (9, 10, 11)])


def test_counts_that_the_draft_ignores_are_obeyed_but_excuse_nothing():
    counted = {"contains": NULL, "minContains": 0, "maxContains": 1}
    assert served(DRAFT_7 | counted, LISTS) == valid(counted | {"minContains": 1}, LISTS)


def test_crossed_counts_are_refused():
    with pytest.raises(RequestError, match="unsatisfiable"):
        served({"type": "array", "contains": NULL, "minContains": 2, "maxContains": 1}, [])


def test_past_the_room_for_extras_a_match_can_still_come_first():
    schema = {"properties": {str(n): {"contains": {"const": n}} for n in range(80)}}
    values = [{"0": [None, 0]}, {"79": [79, None]}, {"79": [None, 79]}, {"79": [None]}]
    assert served(schema, values) == values[:2]
