"""What clients write besides today's draft: `nullable`, empty `properties`, and draft 3."""

import pytest

from tests.common.grammar.schema.oracle import assert_agrees, objects_of, served
from tests.common.grammar.schema.test_schema import DRAFT_4, DRAFT_7, INTEGER, NULL, STRING, record

VALUES = [None, True, 1, 4, "a", "b", [], [None], [1], {}, {"a": None}, {"a": 1}]
NULLABLE = {"nullable": True}
DEFINED = {"definitions": {"a": STRING}}


def or_null(schema):
    return {"anyOf": [schema, NULL]}


@pytest.mark.parametrize(
    "schema",
    [
        INTEGER | {"minimum": 2},
        {"type": ["string", "boolean"]},
        STRING | {"enum": ["a"]},
        {"const": "a"},
        {"$ref": "#/definitions/a"},
        {"allOf": [{"$ref": "#/definitions/a"}]},
        {"anyOf": [STRING, INTEGER]},
        {"oneOf": [{"maximum": 2}, {"minimum": 2}]},
        {"not": {"enum": [None, 1]}},
        {"if": INTEGER, "then": {"minimum": 2}, "else": STRING},
        record(a=INTEGER),
        {"type": "array", "items": INTEGER},
    ],
)
@pytest.mark.parametrize("draft", [{}, DRAFT_7])
def test_nullable_adds_null_and_nothing_else(schema, draft):
    assert_agrees(draft | DEFINED | schema | NULLABLE, VALUES, DEFINED | or_null(schema))


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: record(a=inner),
        lambda inner: {"type": "array", "items": inner},
        lambda inner: {"type": "object", "additionalProperties": inner},
        lambda inner: {"$ref": "#/components/schemas/a", "components": {"schemas": {"a": inner}}},
        lambda inner: {"anyOf": [inner, STRING]},
        lambda inner: {"oneOf": [inner, STRING]},
        lambda inner: {"oneOf": [inner, NULL]},
        lambda inner: {"allOf": [inner, INTEGER]},
        lambda inner: {"not": inner},
    ],
)
def test_a_nested_nullable_counts_where_it_stands(around):
    assert_agrees(around(INTEGER | NULLABLE), VALUES, around(or_null(INTEGER)))


@pytest.mark.parametrize("flag", [False, "true", 1])
def test_only_true_makes_a_schema_nullable(flag):
    assert_agrees(INTEGER | {"nullable": flag}, VALUES)


def test_a_property_or_constant_named_nullable_is_no_keyword():
    values = [None, {"nullable": True}, {"nullable": None}]
    assert_agrees(record(nullable={"type": "boolean"}), values)
    assert_agrees({"const": NULLABLE}, values)
    assert served({"type": "object", "properties": NULLABLE}, values) == values[1:]


@pytest.mark.parametrize("num_nullable", [1, 100])
@pytest.mark.parametrize("wrap", [dict, lambda schema: {"allOf": [schema]}])
def test_a_large_union_may_have_nullable_branches(num_nullable, wrap):
    branches = [wrap(record(kind={"const": n}, a=INTEGER)) for n in range(100)]
    chosen, others = branches[:num_nullable], branches[num_nullable:]
    assert_agrees(
        {"oneOf": [branch | NULLABLE for branch in chosen] + others},
        [None, {"kind": 0, "a": 1}, {"kind": 99, "a": 1}, {"kind": 100, "a": 1}],
        {"oneOf": [*map(or_null, chosen), *others]},
    )


def test_a_null_tag_is_allowed_where_one_branch_alone_takes_it():
    def union(tag):
        kinds = enumerate([INTEGER, NULL, {"type": ["null", "string"]}])
        return {"oneOf": [record(kind=tag({"const": n}), a=a) for n, a in kinds]}

    values = objects_of(["kind", "a"], [0, 1, 2, None, "a"])
    assert_agrees(union(lambda tag: tag | NULLABLE), values, union(or_null))


EMPTY = {"type": "object", "properties": {}}


@pytest.mark.parametrize(
    "schema",
    [
        EMPTY,
        EMPTY | {"required": []},
        EMPTY | {"required": ["a"]},
        EMPTY | {"additionalProperties": False},
        EMPTY | {"additionalProperties": INTEGER},
        EMPTY | {"patternProperties": {"^a": INTEGER}},
        EMPTY | {"propertyNames": {"enum": ["a"]}},
        EMPTY | {"maxProperties": 1},
        EMPTY | {"properties": {"a": False}},
        {"anyOf": [EMPTY, NULL]},
        {"$ref": "#/$defs/a", "$defs": {"a": EMPTY}},
    ],
)
def test_properties_that_offer_no_name_leave_an_object_open(schema):
    values = [1, *objects_of("ab", [1, None])]
    assert_agrees(schema, values)
    assert_agrees(record(inner=schema) | {"$defs": {"a": EMPTY}}, [{"inner": v} for v in values])


def test_empty_properties_do_not_open_an_object_that_lists_others():
    schema = {"allOf": [EMPTY, record(a=INTEGER)]}
    assert served(schema, [{"a": 1}, {"a": 1, "b": 1}]) == [{"a": 1}]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "any", "minimum": 2},
        {"type": ["null", INTEGER | {"minimum": 2}]},
        {"extends": {"type": "integer", "maximum": 2}},
        {"extends": [{"minimum": 2}, INTEGER]},
        {"disallow": "string"},
        {"disallow": ["null", INTEGER | {"minimum": 2}]},
        {"divisibleBy": 2},
        {"dependencies": {"a": "b"}},
    ],
)
def test_draft_3(schema):
    assert_agrees({"$schema": "http://json-schema.org/draft-03/schema#"} | schema, VALUES)


def test_draft_3_keywords_are_obeyed_in_a_later_draft_but_prove_nothing():
    assert served(DRAFT_4 | {"divisibleBy": 2}, [1, 4]) == [4]
    assert_agrees(DRAFT_4 | {"not": INTEGER | {"extends": {"minimum": 2}}}, [1, 4, "a"])
