"""A reference finds the schema that jsonschema finds, and only schemas have names."""

import pytest

from specfleet_common.errors import RequestError
from tests.common.grammar.schema.oracle import assert_agrees, served
from tests.common.grammar.schema.test_schema import DRAFT_4, DRAFT_7, INTEGER, NULL, STRING

VALUES = [None, "a", 1]
PLACES = {
    "unknown keyword": lambda decoy: {"x-notes": decoy},
    "list in an unknown keyword": lambda decoy: {"notes": [[decoy]]},
    "keyword in an unknown keyword": lambda decoy: {"notes": {"$defs": {"a": decoy}}},
    "default": lambda decoy: {"default": decoy},
    "examples": lambda decoy: {"examples": [decoy]},
    "const": lambda decoy: {"items": {"const": decoy}},
    "enum": lambda decoy: {"items": {"enum": [decoy]}},
    "components": lambda decoy: {"components": {"schemas": {"a": decoy}}},
}
NAMES = {
    "$id": ({}, {"$id": "urn:a"}, "urn:a"),
    "$anchor": ({}, {"$anchor": "a"}, "#a"),
    "$dynamicAnchor": ({}, {"$dynamicAnchor": "a"}, "#a"),
    "draft 7": (DRAFT_7, {"$id": "#a"}, "#a"),
    "draft 4": (DRAFT_4, {"id": "urn:a"}, "urn:a"),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(("draft", "name", "reference"), NAMES.values(), ids=NAMES)
def test_a_name_outside_a_schema_hides_no_real_one(place, draft, name, reference):
    real = draft | {"definitions": {"a": name | STRING}, "allOf": [{"$ref": reference}]}
    decoy = place(name | NULL)
    assert_agrees(decoy | real, VALUES)
    assert_agrees(real | decoy, VALUES)


def test_a_name_in_another_drafts_way_hides_no_real_one():
    real = {"definitions": {"a": {"$id": "#a"} | STRING}, "allOf": [{"$ref": "#a"}]}
    assert_agrees(DRAFT_7 | {"$defs": {"a": {"$id": "#a"} | NULL}} | real, VALUES)
    assert_agrees(DRAFT_7 | {"items": {"$anchor": "a"} | NULL} | real, VALUES)


def test_a_name_under_an_unknown_keyword_is_not_found():
    with pytest.raises(RequestError, match="points to nothing"):
        served({"x-notes": {"$anchor": "a"} | NULL, "$ref": "#a"}, [])


@pytest.mark.parametrize(
    "holder",
    [
        DRAFT_7 | {"$defs": {"a": {"$id": "urn:a"} | STRING}},
        {"components": {"schemas": {"a": {"$id": "urn:a"} | STRING}}},
    ],
)
def test_the_usual_places_for_definitions_have_names_in_any_draft(holder):
    assert_agrees(holder | {"allOf": [{"$ref": "urn:a"}]}, VALUES, meaning=STRING)


def test_an_id_under_an_unknown_keyword_does_not_move_the_base():
    notes = {"$id": "urn:a", "$defs": {"a": NULL}, "$ref": "#/$defs/a"}
    assert_agrees({"x-notes": notes, "$defs": {"a": STRING}, "$ref": "#/x-notes"}, VALUES)


def test_a_property_may_be_named_like_a_keyword_that_holds_data():
    schema = {"properties": {"default": {"$anchor": "a"} | STRING}, "$ref": "#a"}
    assert_agrees(schema, VALUES)


def list_of(name, item):
    return {"$id": name, "$ref": "list", "$defs": {"item": {"$dynamicAnchor": "item"} | item}}


@pytest.mark.parametrize("anchor", ["$dynamicAnchor", "$anchor"])
def test_a_generic_list_takes_its_items_from_the_way_that_led_to_it(anchor):
    generic = {"$id": "list", "items": {"$dynamicRef": "#item"}}
    generic |= {"$defs": {"item": {anchor: "item"} | NULL}}
    schema = {
        "$id": "https://example.com/root",
        "$defs": {"list": generic, "a": list_of("a", STRING), "b": list_of("b", INTEGER)},
        "prefixItems": [{"$ref": "a"}, {"$ref": "b"}, {"$ref": "list"}],
    }
    assert_agrees(schema, [[[a], [b], [c]] for a in VALUES for b in VALUES for c in VALUES])


@pytest.mark.parametrize("is_anchored", [True, False])
def test_a_recursive_reference_returns_to_the_outermost_anchor(is_anchored):
    tree = {"$id": "tree", "$recursiveAnchor": is_anchored, "items": {"$recursiveRef": "#"}}
    schema = {
        "$schema": "https://json-schema.org/draft/2019-09/schema",
        "$id": "https://example.com/narrow",
        "$recursiveAnchor": True,
        "$defs": {"tree": tree},
        "$ref": "tree",
        "maxItems": 1,
    }
    assert_agrees(schema, [[[1]], [[1, 2]], [1, 2]])


@pytest.mark.slow
def test_dynamic_anchors_that_multiply_are_too_large_only_if_they_are_used():
    def level(n):
        onward = {"items": {"$ref": str((n + 1) % 30)}}
        ways = {way: {"$id": f"{n}{way}", "$dynamicAnchor": f"a{n}"} | onward for way in "ab"}
        return {"$id": str(n), "type": "object", "properties": ways}

    schema = {"$id": "https://example.com/root", "$ref": "0"}
    schema |= {"$defs": {str(n): level(n) for n in range(30)}}
    assert_agrees(schema, [{"a": [{}]}, {"a": [1]}])
    with pytest.raises(RequestError) as caught:
        served(schema | {"items": {"$dynamicRef": "0a#a0"}}, [])
    assert caught.value.code == "too_large"
