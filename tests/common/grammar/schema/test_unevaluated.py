"""`unevaluatedItems` and `unevaluatedProperties` see what the subschemas beside them evaluate."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from specfleet_common.errors import RequestError
from tests.common.grammar.schema.oracle import assert_agrees, lists_of, objects_of, served, valid
from tests.common.grammar.schema.test_schema import DRAFT_7, INTEGER, NULL, STRING

LISTS = lists_of([1, "a", None], 3)
OBJECTS = objects_of(["a", "b", "xy"], [1, None])
ONE, TWO = {"prefixItems": [INTEGER]}, {"prefixItems": [True, STRING]}
A, B = {"properties": {"a": INTEGER}}, {"properties": {"b": NULL}}
X = {"patternProperties": {"^x": INTEGER}}

ITEMS = {
    "allOf": ONE | {"allOf": [TWO]},
    "$ref": {"$ref": "#/$defs/two", "$defs": {"two": TWO}},
    "anyOf": {"anyOf": [ONE, TWO]},
    "oneOf": {"oneOf": [ONE, TWO]},
    "items in a branch": {"anyOf": [{"items": STRING}, True]},
    "an inner one": {"allOf": [ONE | {"unevaluatedItems": STRING}]},
    "if": {"if": ONE, "then": TWO, "else": {"prefixItems": [NULL]}},
    "if alone": {"if": ONE},
    "not evaluates nothing": {"not": {"not": ONE}},
    "const evaluates nothing": {"enum": [[], [1], [None]]},
    "contains": ONE | {"contains": STRING},
    "contains in two branches": {"anyOf": [{"contains": STRING}, {"contains": INTEGER}]},
    "contains as a condition": {"if": {"contains": STRING}, "then": {"contains": INTEGER}},
}
PROPERTIES = {
    "patterns": A | {"allOf": [X]},
    "several branches at once": {"anyOf": [A | {"required": ["a"]}, B, X]},
    "oneOf": {"oneOf": [A | {"required": ["a"]}, B | {"required": ["b"]}]},
    "an inner one": {"allOf": [A | {"unevaluatedProperties": INTEGER}]},
    "if alone": {"if": A},
    "a dependent schema": A | {"dependentSchemas": {"a": B}},
    "required evaluates nothing": A | {"dependentRequired": {"a": ["b"]}},
    "empty properties": {"properties": {}},
}


@pytest.mark.parametrize("rest", [False, NULL])
@pytest.mark.parametrize("schema", ITEMS.values(), ids=ITEMS)
def test_unevaluated_items(schema, rest):
    assert_agrees(schema | {"unevaluatedItems": rest}, LISTS)


@pytest.mark.parametrize("rest", [False, NULL])
@pytest.mark.parametrize("schema", PROPERTIES.values(), ids=PROPERTIES)
def test_unevaluated_properties(schema, rest):
    assert_agrees(schema | {"unevaluatedProperties": rest}, OBJECTS)


@pytest.mark.parametrize("schema", [{"if": X}, {"oneOf": [A | {"required": ["a"]}, X]}])
def test_patterns_in_a_chosen_branch_evaluate(schema):
    values = [{"xy": 1}, {"xy": None}, {"xy": 1, "b": 1}]
    assert_agrees(schema | {"unevaluatedProperties": False}, values)


def test_a_branch_does_not_see_what_its_neighbour_evaluates():
    assert_agrees({"allOf": [ONE, {"unevaluatedItems": NULL}]}, LISTS)
    assert_agrees({"allOf": [X, {"unevaluatedProperties": NULL}]}, OBJECTS)


def test_a_value_can_fail_by_what_is_left_unevaluated():
    assert_agrees({"not": {"anyOf": [TWO, True], "unevaluatedItems": False}}, [[], [1, "a", 1]])
    assert_agrees({"not": {"allOf": [A], "unevaluatedProperties": False}}, [{"a": 1}, {"b": 1}])


def test_contains_evaluates_nothing_in_2019():
    draft = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
    schema = draft | {"contains": True, "unevaluatedItems": NULL}
    assert served(schema, [[1], [None]]) == [[None]]


def test_in_a_draft_without_the_keyword_it_still_sees_its_neighbours():
    schema = A | {"allOf": [B], "unevaluatedProperties": False}
    assert_agrees(DRAFT_7 | schema, OBJECTS, meaning=schema)


def test_branches_that_cannot_be_served_together_are_served_apart():
    branches = [{"patternProperties": {pattern: INTEGER}} for pattern in ("x", "y")]
    schema = {"anyOf": branches, "unevaluatedProperties": False}
    assert_agrees(schema, [{"x": 1}, {"y": 1}, {"z": 1}, {"x": None}])


MEMBERS = st.sampled_from([True, False, INTEGER, NULL, {"enum": ["a", None]}, {"$ref": "#"}])
COUNTS = st.integers(0, 2)
OF_LISTS = (
    dict.fromkeys(["items", "contains", "unevaluatedItems"], MEMBERS)
    | dict.fromkeys(["minContains", "maxContains", "minItems"], COUNTS)
    | {"prefixItems": st.lists(MEMBERS, min_size=1, max_size=2)}
)
OF_OBJECTS = dict.fromkeys(["additionalProperties", "unevaluatedProperties"], MEMBERS) | {
    "properties": st.dictionaries(st.sampled_from("ab"), MEMBERS),
    "patternProperties": st.fixed_dictionaries({"^x": MEMBERS}),
    "required": st.sampled_from([["a"], ["b"]]),
}


def some_of(options):
    one = st.one_of([st.tuples(st.just(name), values) for name, values in options.items()])
    return st.lists(one, min_size=1, max_size=3).map(dict)


def combining(inner):
    branches = st.lists(inner, min_size=1, max_size=2)
    return some_of(
        dict.fromkeys(["allOf", "anyOf", "oneOf"], branches)
        | dict.fromkeys(["not", "if", "then", "else"], inner)
    )


def schemas(options, keyword):
    plain = some_of(options)
    inner = plain | st.builds(dict.__or__, plain, combining(plain))
    return st.builds(dict.__or__, combining(inner), st.fixed_dictionaries({keyword: MEMBERS}))


@pytest.mark.parametrize("count", [10, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("options", "keyword", "values"),
    [(OF_LISTS, "unevaluatedItems", LISTS), (OF_OBJECTS, "unevaluatedProperties", OBJECTS)],
    ids=["lists", "objects"],
)
def test_random_combinations_allow_no_invalid_value_and_most_valid_ones(
    options, keyword, values, count
):
    num_served, num_valid = [], []

    @settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=HealthCheck
    )
    @given(schemas(options, keyword))
    def sweep(schema):
        expected = valid(schema, values)
        try:
            found = served(schema, values)
        except RequestError:
            found = []
        assert [value for value in found if value not in expected] == []
        num_served.append(len(found))
        num_valid.append(len(expected))

    sweep()
    assert sum(num_served) >= sum(num_valid) / 2 > 0
