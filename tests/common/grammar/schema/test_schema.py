"""Whatever a schema's masks let through must validate under the jsonschema package."""

import json
import random
import re
from datetime import datetime
from decimal import Decimal
from functools import cache
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from specfleet_common.errors import RequestError
from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import Constraint, translate
from tests.support.models import EOS, byte_level_tokenizer

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


@cache
def compiler():
    return GrammarCompiler(byte_level_tokenizer(), 300, [EOS])


def matcher_of(schema, whitespace="fixed"):
    source = translate(Constraint("response_format", "json_schema", schema, whitespace))
    return compiler().compile(source, "response_format")


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    tokens = compiler().tokenizer.greedy_tokenize(text)
    is_read = matcher.try_consume_tokens(tokens) == len(tokens)
    return is_read and matcher.is_accepting() and not matcher.is_error()


def walk(matcher, seed):
    """The text of a random path through the masks, or None if it did not end in time."""
    tokenizer = compiler().tokenizer
    rng = random.Random(seed)
    matcher = matcher.deep_copy()
    tokens = []
    # Closers end the walk, and the others make collisions with the schemas' names likely.
    favourites = [tokenizer.greedy_tokenize(character)[0] for character in '"""}}]],ab01\\']
    for _ in range(400):
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error(), matcher.get_error()
        allowed = [token for token in [*favourites, EOS] if mask[token]]
        if not allowed or rng.random() < 0.4:
            allowed = [token for token, bias in enumerate(mask) if bias]
        token = rng.choice(allowed)
        if token == EOS:
            return tokenizer.decode_bytes(tokens).decode()
        matcher.consume_token(token)
        tokens.append(token)
    return None


def check_walks(schema, matcher, count):
    validator = jsonschema.validators.validator_for(schema)(schema)
    texts = [text for seed in range(count) if (text := walk(matcher, seed))]
    for text in texts:
        assert validator.is_valid(json.loads(text)), text
    return len(texts)


def record(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) * required}


def text(pattern):
    return {"type": "string", "pattern": pattern}


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    place: tuple[float, float]
    rent: Decimal
    deposit: Decimal = Field(max_digits=5, decimal_places=2)
    rooms: dict[Literal["hall", "den"], int]
    marks: set[Literal["a", "b"]]
    since: datetime | None = None


HOME = {
    "pet": {"kind": "dog", "friends": [{"kind": "dog"}]},
    "place": [1.5, -2],
    "rent": "10.50",
    "deposit": 3.25,
    "rooms": {"den": 1},
    "marks": ["b", "a"],
    "since": "2020-01-02T03:04:05Z",
}
EMAIL = r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"
DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)

# name: schema, values that must be possible, values that must not be
SERVED = {
    "pydantic": (Home.model_json_schema(), [HOME], [HOME | {"marks": ["a", "a"]}]),
    "anything": (True, [1, {"a": [None]}], []),
    "free object": ({"type": "object"}, [{}, {"x": [1]}], [[]]),
    "order": (record(z=NULL, a=NULL), [{"z": None, "a": None}], [{"a": None, "z": None}]),
    "closed": (record(a=INTEGER), [{"a": 1}], [{"a": 1, "b": 1}]),
    "open": (record(a=INTEGER) | {"additionalProperties": True}, [{"a": 1, "b": 1}], []),
    "unlisted required": (record(a=NULL) | {"required": ["b"]}, [{"b": 1}], [{}]),
    "allOf": ({"allOf": [record(a=INTEGER), record(b=INTEGER)]}, [{"a": 1, "b": 2}], [{"a": 1}]),
    "$ref with siblings": (
        record(b=NULL) | {"$ref": "#/$defs/a", "$defs": {"a": record(a=NULL)}},
        [{"b": None, "a": None}],
        [{"a": None}],
    ),
    "overlapping oneOf": (
        record(False, a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}, {}],
    ),
    "oneOf ranges": (
        {"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]
    ),
    "not enum": (STRING | {"not": {"enum": ["ab", ""]}}, ["a", "abb", "b"], ["ab", ""]),
    "if": (
        record(a={"type": "boolean"}, b={})
        | {"if": record(a={"const": True}), "then": record(b=NULL), "else": record(b=INTEGER)},
        [{"a": True, "b": None}, {"a": False, "b": 1}],
        [{"a": True, "b": 1}, {"a": False, "b": None}],
    ),
    "dependencies": (
        DRAFT_7 | record(False, a=NULL, b=NULL) | {"dependencies": {"a": ["b"]}},
        [{}, {"b": None}, {"a": None, "b": None}],
        [{"a": None}],
    ),
    "draft 4 bounds": (
        DRAFT_4 | INTEGER | {"id": "x", "minimum": 1, "exclusiveMinimum": True, "maximum": 2},
        [2],
        [1],
    ),
    "old tuple": (
        DRAFT_7 | {"type": "array", "items": [NULL], "additionalItems": INTEGER},
        [[None, 1]],
        [[1], [None, None]],
    ),
    "anchors and ids": (
        {"$id": "urn:x:y", "$defs": {"a/b": {"$anchor": "n"} | NULL}}
        | record(a={"$ref": "#n"}, b={"$ref": "urn:x:y#/$defs/a~1b"}),
        [{"a": None, "b": None}],
        [{"a": 1, "b": None}],
    ),
    "endless optional": (
        record(False, a={"$ref": "#/$defs/a"}) | {"$defs": {"a": record(a={"$ref": "#/$defs/a"})}},
        [{}],
        [{"a": {}}],
    ),
    "keywords as names": (
        record(format=NULL, **{"x-guidance": {"const": {"$ref": "x", "not": [1]}}}),
        [{"format": None, "x-guidance": {"$ref": "x", "not": [1]}}],
        [],
    ),
    "annotations": (STRING | {"format": "path", "x-y": {"not": 1}, "default": 3}, ["x"], [3]),
    "known format": (STRING | {"format": "date"}, ["2020-02-29"], ["2020-13-01"]),
    "zod email": (text(EMAIL), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    "zod duration": (text(DURATION), ["P1W", "P1DT2.5S", "PT1M"], ["P", "P1DT", "P1W1D"]),
    "look-ahead with options": (text("^(?=a|b).$"), ["a", "b"], ["c"]),
    "look-aheads": (text(r"^(?=.*\d)(?!ab)[ab\d]{3}$"), ["a1b"], ["ab1", "aaa"]),
    "ASCII classes": (text(r"^\d\D\w\W[\w.-]$"), ["1aa -"], ["\u0663aa -", "1aaé-"]),
    "class without a quote": (text(r'^[^"\\]{2}$'), ["a\n"], ['a"', "a\\"]),
    "lengths": (STRING | {"minLength": 2, "maxLength": 2}, ["a\n", "é😀"], ["a", "\n"]),
    "open range": (
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.9, 0.001], [0, 1]
    ),
    "start of a bound": ({"type": "number", "minimum": -0.25, "maximum": 0.25}, [0.2, -0.2], [0.3]),
    "64 bits": (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [2**62], [-1, 2**64]),
    "minProperties": (
        record(False, a=NULL, b=NULL, c=NULL) | {"minProperties": 2, "maxProperties": 2},
        [{"a": None, "c": None}],
        [{"a": None}, dict.fromkeys("abc")],
    ),
    "propertyNames": (
        {"type": "object", "propertyNames": text("^a+$"), "additionalProperties": NULL},
        [{"aa": None}],
        [{"b": None}, {"a": 1}],
    ),
    "constant object": (
        {"enum": [{"a": 1}, {}], "unevaluatedProperties": False}, [{}], [{"a": 1}]
    ),
    "contains": ({"type": "array", "contains": NULL}, [[None, 1]], [[], [1]]),
    "special token": ({"const": "a<|im_end|>b"}, ["a<|im_end|>b"], ["ab"]),
}  # fmt: skip


@pytest.mark.parametrize(("schema", "possible", "impossible"), SERVED.values(), ids=SERVED)
def test_a_served_schema_keeps_its_meaning(schema, possible, impossible):
    matcher = matcher_of(schema)
    for value in possible:
        assert accepts(matcher, json.dumps(value, ensure_ascii=False)), value
    for value in impossible:
        assert not accepts(matcher, json.dumps(value, ensure_ascii=False)), value
    assert check_walks(schema, matcher, 12) > 0


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): NULL}}


def nested(depth):
    schema = NULL
    for _ in range(depth):
        schema = {"items": schema}
    return schema


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"x": "y"}}, "at #/properties/x must be an object"),
        ({"type": "strng"}, "did you mean 'string'"),
        ({"items": {"minLength": -1}}, "'minLength' at #/items"),
        ({"required": "a"}, "'required' at #"),
        ({"minimum": float("nan")}, "not valid JSON"),
        ({"const": "\ud800"}, "not valid JSON"),
        ({"const": "\x01"}, "control character"),
        ({"const": 2**53 + 1}, "2^53"),
        ({"$ref": "other.json"}, "nothing is fetched"),
        ({"$ref": "#/$defs/a"}, "points to nothing"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"$dynamicRef": "#a"}, "'$dynamicRef' at #"),
        ({"patternProperties": {"a": NULL, "b": STRING}}, "'patternProperties' at #"),
        (record(a={"type": "array", "uniqueItems": True}), "'uniqueItems' at #/properties/a"),
        ({"type": "object", "minProperties": 2}, "'minProperties' at #"),
        (text("a(?=b)"), "look-around"),
        (text(r"(a)\1"), "back-reference"),
        (text("a("), "unclosed group"),
        (False, "unsatisfiable"),
        ({"enum": []}, "no value meets enum"),
        (record(a=INTEGER | {"minimum": 2, "maximum": 1}), "#/properties/a is unsatisfiable"),
        (text("^a$") | {"minLength": 2}, "at # is unsatisfiable"),
        (record(a={"$ref": "#"}), "no way to end"),
        ({"oneOf": [STRING, dict(STRING)]}, "'oneOf' at #"),
    ],
)
def test_a_bad_schema_is_refused_in_one_line(schema, words):
    with pytest.raises(RequestError) as caught:
        matcher_of(schema)
    message = str(caught.value)
    assert caught.value.code == "invalid_request"
    assert message.startswith("response_format: ")
    assert words in message
    assert "\n" not in message


@pytest.mark.parametrize(
    "build",
    [
        lambda: chain(3000),
        lambda: nested(5000),
        lambda: text("a?" * 100_000),
        lambda: {"allOf": [text(f"a{n}") for n in range(100)]},
        lambda: {"properties": {str(n): {} for n in range(6000)}},
        lambda: {"description": "x" * 2**20},
        lambda: {"type": "array", "minItems": 10**9},
        lambda: {
            "allOf": [{"anyOf": [{"required": [f"{n}{c}"]} for c in "ab"]} for n in range(40)]
        },
    ],
)
@pytest.mark.slow
def test_an_oversized_schema_is_too_large(build):
    with pytest.raises(RequestError) as caught:
        matcher_of(build())
    assert caught.value.code == "too_large"


def test_a_listed_name_cannot_be_written_with_an_escape():
    matcher = matcher_of(record(False, a=NULL) | {"additionalProperties": True})
    assert accepts(matcher, '{"b": 1}')
    assert not accepts(matcher, '{"\\u0061": 1}')


def test_a_schema_cannot_change_the_style():
    matcher = matcher_of({"type": "array", "x-guidance": {"item_separator": ";"}})
    assert accepts(matcher, "[1, 2]")
    assert not any(accepts(matcher, text) for text in ("[1;2]", "[1,2]", "[ 1, 2]"))


def test_flexible_whitespace_is_bounded():
    matcher = matcher_of({"type": "object"}, "flexible")
    for style in ({"indent": 4}, {"separators": (",", ":")}, {}):
        assert accepts(matcher, json.dumps({"a": [1, {"b": 2}]}, **style))
    assert not any(accepts(matcher, "{" + space * 100 + "}") for space in " \n\t")


NAMES = st.sampled_from("abc")
COUNTS = st.integers(0, 3)
BOUNDS = st.sampled_from([-10, -1.25, -1, -0.05, 0, 0.15, 1, 2.5, 3, 100])
VALUES = st.sampled_from([None, True, False, 0, 1, 2.5, "", "a", "ab", [], [1], {}, {"a": 1}])
KINDS = st.sampled_from(["object", "array", "string", "number", "integer", "boolean", "null"])
PATTERNS = st.sampled_from(["^a", "b$", r"^\d+$", "^[^a]*$", r"^(?!a)\S", r"^\W.$"])


def keywords(options):
    one = st.one_of([st.tuples(st.just(name), values) for name, values in options.items()])
    return st.lists(one, min_size=1, max_size=4).map(dict)


PLAIN = (
    {"type": KINDS | st.lists(KINDS, min_size=1, max_size=2, unique=True), "const": VALUES}
    | {"enum": st.lists(VALUES, min_size=1, max_size=4), "pattern": PATTERNS}
    | {"required": st.lists(NAMES, max_size=2, unique=True), "uniqueItems": st.booleans()}
    | {"multipleOf": st.sampled_from([0.5, 2, 3])}
    | {"dependentRequired": st.dictionaries(NAMES, st.lists(NAMES, max_size=1), max_size=1)}
    | dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], BOUNDS)
    | {end + of: COUNTS for end in ("min", "max") for of in ("Length", "Items", "Properties")}
)


def compound(inner):
    member = inner | st.just({"$ref": "#"})
    return st.builds(
        lambda plain, combined: plain | combined,
        keywords(PLAIN) | st.fixed_dictionaries({"type": st.sampled_from(["object", "array"])}),
        keywords(
            dict.fromkeys(["allOf", "anyOf", "oneOf"], st.lists(inner, min_size=1, max_size=3))
            | dict.fromkeys(["not", "if", "then", "else", "propertyNames"], inner)
            | dict.fromkeys(["items", "contains", "additionalProperties"], member)
            | dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], inner)
            | {"prefixItems": st.lists(member, min_size=1, max_size=2)}
            | {"properties": st.dictionaries(NAMES, member, max_size=3)}
            | {"patternProperties": st.dictionaries(st.sampled_from(["^a", "^b"]), inner)}
        ),
    )


SCHEMAS = compound(st.recursive(keywords(PLAIN) | st.booleans(), compound, max_leaves=4))


def test_random_schemas_are_served_with_valid_output_or_refused_by_keyword():
    refused, num_values = [], []

    @settings(max_examples=120, derandomize=True, deadline=None, suppress_health_check=HealthCheck)
    @given(SCHEMAS)
    def sweep(schema):
        try:
            matcher = matcher_of(schema)
        except RequestError as error:
            refused.append(str(error))
        else:
            num_values.append(check_walks(schema, matcher, 6))

    sweep()
    # About a third are unsatisfiable or unsupported, and are refused by the keyword at fault.
    assert len(num_values) >= 50
    # llguidance itself refuses a few that recur through the additionalProperties of named keys.
    known = r"response_format: ('\S+' at #|circular references with sibling keys)"
    assert [why for why in refused if not re.match(known, why)] == []
    assert sum(num_values) >= 5 * len(num_values)  # a few walks do not end in time
