"""A call's arguments come in any order, each once, and are still held to their schema."""

import json
from functools import cache
from itertools import permutations, product
from random import Random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.model.tool_formats import ToolFormat
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.calls import any_order
from specfleet_orchestrator.prompt.calls.grammar import translate_calls
from tests.support.grammars import SCHEMAS
from tests.support.models import EOS, byte_level_tokenizer
from tests.support.tools import written

INTEGER, STRING = {"type": "integer"}, {"type": "string"}

every_style = pytest.mark.parametrize("whitespace", ["fixed", "flexible"])


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@cache
def compiler():
    return GrammarCompiler(byte_level_tokenizer(), 300, [EOS])


class Calls:
    """The grammar of one call of the tool `f`."""

    def __init__(self, parameters, whitespace="fixed", form="list", strict=True):
        self.form = form
        function = {"name": "f", "parameters": parameters, "strict": strict}
        request = Request(
            messages=[{"role": "user", "content": "?"}],
            tools=[{"type": "function", "function": function}],
            tool_choice="required",
            parallel_tool_calls=False,
            json_whitespace=whitespace,
        )
        tool_format = ToolFormat(form, "<|python_tag|>") if form == "llama3" else ToolFormat(form)
        self.start = compiler().compile(translate_calls(request, tool_format, compiler()))

    def takes(self, arguments):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        tokens = compiler().tokenizer.tokenize_str(written(self.form, [("f", text)]))
        return self.start.validate_tokens([*tokens, EOS]) == len(tokens) + 1

    def walk(self, rng):
        """Gives the arguments at the end of a random way through the masks."""
        matcher, tokens = self.start.deep_copy(), []
        while not matcher.is_accepting():
            bias = matcher.compute_logit_bias()
            tokens.append(rng.choice([token for token, allowed in enumerate(bias) if allowed]))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        text = compiler().tokenizer.decode_str(tokens)
        return text.partition('"arguments": ')[2].removesuffix("}]</tool_call>")


def spelt(pairs):
    return "{" + ", ".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pairs) + "}"


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


@every_style
@pytest.mark.parametrize("form", ["hermes", "list", "llama3"])
def test_arguments_come_in_any_order_each_once_with_the_required_ones(form, whitespace):
    calls = Calls(having(["path"], offset=INTEGER, path=STRING, limit=INTEGER), whitespace, form)
    members = [("path", "b.txt"), ("limit", 20), ("offset", 300), ("limit", "x"), ("other", 1)]
    for pairs in (pairs for size in range(5) for pairs in product(members, repeat=size)):
        is_valid = members[0] in pairs and len({*pairs} & {*members[:3]}) == len(pairs)
        assert calls.takes(spelt(pairs)) == is_valid, pairs


@every_style
def test_objects_within_arguments_come_in_any_order_through_references_and_recursion(whitespace):
    children = {"type": "array", "items": {"$ref": "#/$defs/node"}}
    node = having(["id"], id=INTEGER, name={"type": ["string", "null"]}, children=children)
    either = {"anyOf": [{"$ref": "#/$defs/node"}, having(["id", "x"], id=STRING, x=INTEGER)]}
    calls = Calls(having(tree=either, n=INTEGER) | {"$defs": {"node": node}}, whitespace)
    inner = {"name": None, "children": [], "id": 2}
    assert calls.takes({"n": 1, "tree": {"children": [inner, {"id": 3}], "name": "a", "id": 1}})
    assert calls.takes({"tree": {"x": 1, "id": "a"}})
    assert not calls.takes({"tree": {"x": 1, "id": 1}})
    assert not calls.takes({"tree": {"children": [inner]}})
    assert not calls.takes({"tree": {"id": 1, "children": [{"name": "a"}]}})
    assert not calls.takes('{"tree": {"id": 1, "children": [{"id": 2}], "id": 1}}')


def test_unlisted_names_come_anywhere_and_never_stand_in_for_listed_ones():
    listed = having(["a"], a=INTEGER, barred=False, **{'é"\\': INTEGER})
    calls = Calls(listed | {"additionalProperties": STRING})
    for pairs in permutations([("a", 1), ('é"\\', 2), ("ab", "x"), ("", "y")]):
        assert calls.takes(json.dumps(dict(pairs), ensure_ascii=False))
    for rest in ('"a": "x"', '"b": 1', '"barred": "x"', r'"\u0061": "x"', r'"é\"\\": "x"'):
        assert not calls.takes(f'{{"a": 1, {rest}}}')
    assert not calls.takes({"b": "x"})


@pytest.mark.parametrize("prefix", [[], [INTEGER], [INTEGER, STRING], [INTEGER, False]])
@pytest.mark.parametrize("rest", [STRING, False])
def test_arrays_keep_their_items_and_sizes(prefix, rest):
    for sizes in ({}, {"maxItems": 0}, {"maxItems": 1}, {"minItems": 1}, {"minItems": 3}):
        array = {"type": "array", "items": rest, "maxItems": 3} | sizes
        schema = having(a=array | ({"prefixItems": prefix} if prefix else {}))
        calls, validator = Calls(schema), jsonschema.Draft202012Validator(schema)
        for items in (list(items) for n in range(5) for items in product([1, "x"], repeat=n)):
            assert calls.takes({"a": items}) == validator.is_valid({"a": items}), (sizes, items)


def test_an_array_of_thousands_of_placed_items_does_not_overflow_the_compilers_stack():
    calls = Calls(having(a={"type": "array", "contains": INTEGER, "minContains": 4000}, b=STRING))
    assert calls.takes({"b": "", "a": [1] * 4000})
    assert not calls.takes({"a": [1] * 3999})


def test_each_style_keeps_its_whitespace():
    schema = having(a={"type": "array", "items": INTEGER}, b=having(c=STRING), d=True)
    fixed, flexible = Calls(schema), Calls(schema, "flexible")
    value = {"d": {"x": [1]}, "b": {"c": ""}, "a": [1, 2]}
    assert fixed.takes(value)
    for options in ({"indent": 2}, {"separators": (",", ":")}, {"separators": (" , ", " : ")}):
        assert flexible.takes(json.dumps(value, **options))
        assert not fixed.takes(json.dumps(value, **options))
    tight = json.dumps(value, separators=(",", ":"))
    for at in (at for at in range(1, len(tight)) if {*tight[at - 1 : at + 1]} & {*"{}[],:"}):
        assert flexible.takes(f"{tight[:at]} {tight[at:]}")
        assert not flexible.takes(f"{tight[:at]}  {tight[at:]}")


def test_over_64_properties_come_in_any_order_within_each_64():
    names = [f"p{number}" for number in range(150)]
    calls = Calls(having(["p63", "p70"], **dict.fromkeys(names, INTEGER)))

    def takes(*numbers):
        return calls.takes(spelt((names[number], 1) for number in numbers))

    assert takes(*range(150))
    assert takes(*range(63, -1, -1), 127, 70, 64, 149, 128)
    assert takes(63, 70)
    for wrong in ((63,), (70,), (63, 140), (63, 70, 70), (63, 70, 149, 149), (70, 63)):
        assert not takes(*wrong)


def test_names_by_pattern_keep_the_schemas_order_in_their_own_object():
    patterned = having(a=INTEGER, b=having(c=INTEGER)) | {"patternProperties": {"^x": STRING}}
    calls = Calls(having(n=INTEGER, inner=patterned))
    assert calls.takes({"inner": {"a": 1, "b": {"c": 1}, "x1": ""}, "n": 1})
    assert not calls.takes({"inner": {"b": {}, "a": 1}})
    assert not calls.takes({"inner": {"x1": 1}})


def test_tools_too_large_for_any_order_keep_the_schemas(monkeypatch):
    monkeypatch.setattr(any_order, "MAX_SOURCE_BYTES", 10)
    calls = Calls(having(a=INTEGER, b=INTEGER))
    assert calls.takes({"a": 1, "b": 2})
    assert not calls.takes({"b": 2, "a": 1})


@every_style
@pytest.mark.parametrize(
    "parameters",
    [
        None,
        {},
        {"properties": {}},
        having() | {"title": "f", "additionalProperties": False},
        having() | {"nullable": True},
        {"$ref": "#/$defs/none", "$defs": {"none": having()}},
    ],
)
def test_a_tool_without_parameters_gets_exactly_an_empty_object(parameters, whitespace):
    calls = Calls(parameters, whitespace)
    assert {calls.walk(Random(seed)) for seed in range(5)} == {"{}"}


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object"},
        having() | {"additionalProperties": {}},
        having() | {"allOf": [having(a=INTEGER)]},
        having() | {"$dynamicRef": "#/$defs/a", "$defs": {"a": having(["a"], a=INTEGER)}},
        having(["a"]),
        having(a=INTEGER) | {"nullable": True},
    ],
)
def test_other_parameters_take_arguments_and_only_an_object(parameters):
    calls = Calls(parameters)
    assert calls.takes({"a": 1})
    assert not calls.takes("null")


def test_an_object_with_empty_properties_within_arguments_is_free_form():
    calls = Calls(having(["labels"], labels={"type": "object", "properties": {}}))
    assert calls.takes({"labels": {"team": "blue", "more": [{"a": None}]}})
    assert not calls.takes({"labels": []})


@settings(max_examples=40)
@given(SCHEMAS, SCHEMAS, st.sampled_from(["fixed", "flexible"]), st.integers())
def test_any_walk_is_valid_and_is_taken_in_any_other_order(first, second, whitespace, seed):
    def without_repeats(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    schema, rng = having(["y"], x=first, y=second), Random(seed)
    calls = Calls(schema, whitespace)
    value = json.loads(calls.walk(rng), object_pairs_hook=without_repeats)
    jsonschema.validate(value, schema)
    assert calls.takes(json.dumps(shuffled(value, rng), ensure_ascii=False))
