"""Random JSON schemas, and jsonschema's verdict on a text, with exact decimals."""

import json
import random
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator

from chaos.grammars.rules import draw_part, spell

Schema = dict[str, Any]

_NAMES = ("a", "b", "id", "name", "é", "two words")
_CONSTANTS: list[Any] = [None, True, False, 0, 1, -7, 2.5, "", "a", "é\n", 'say "hi"']
_CONSTANTS += [[], [1, 2], {"a": 1}]
_BOUNDS = (0, 1, -1, 5, 100, -273.15, 0.001, 0.5, 65535, 10**9, -(10**12))
_STEPS = (1, 2, 3, 7, 10, 60, 1000, 1024, 86400, 0.5, 0.25, 0.1, 0.01, 0.07)
_FORMATS = ("date", "time", "date-time", "email", "uuid", "ipv4", "uri", "unknown")
_MAX_EXPONENT = 1000


def draw_schema(rng: random.Random) -> Schema:
    return _draw(rng, 3) | {"$defs": {"node": _draw(rng, 2)}}


def is_valid(schema: Schema, text: str) -> bool:
    """Raises `OverflowError` for a number that is too large to check."""
    try:
        value = json.loads(text, parse_float=_exact)
    except ValueError:
        return False
    validator = Draft202012Validator(json.loads(json.dumps(schema), parse_float=_exact))
    return bool(validator.is_valid(value))


def _exact(text: str) -> Fraction | int:
    if abs(int(text.lower().partition("e")[2] or 0)) > _MAX_EXPONENT:
        raise OverflowError
    number = Fraction(text)
    return number.numerator if number.denominator == 1 else number


def _draw(rng: random.Random, depth: int) -> Schema:
    def some(chance: float, **keywords: Any) -> Schema:
        return {name: value for name, value in keywords.items() if rng.random() < chance}

    def inner(count: int) -> list[Schema]:
        return [_draw(rng, depth - 1) for _ in range(count)]

    kinds = ["string", "number", "integer", "enum", "boolean"]
    kinds += ["object", "object", "object", "array", "array", "logic", "logic"] * bool(depth)
    if depth < 3 and rng.random() < 0.07:
        return {"$ref": rng.choice(["#", "#/$defs/node"])}
    match kind := rng.choice(kinds):
        case "enum":
            return {"enum": rng.sample(_CONSTANTS, rng.randint(1, 4))}
        case "string":
            pattern = rng.choice(["^{}$", "^{}$", "^{}", "{}"])
            pattern = pattern.format(spell(draw_part(rng, 2), "regex"))
            keywords = some(0.6, maxLength=rng.randint(1, 12))
            keywords |= some(0.25, pattern=pattern, minLength=rng.randint(0, 3))
            keywords = some(0.1, format=rng.choice(_FORMATS)) or keywords
        case "number" | "integer":
            low, high = sorted(rng.sample(_BOUNDS, 2))
            keywords = some(0.4, minimum=low, maximum=high)
            keywords |= some(0.2, multipleOf=rng.choice(_STEPS))
            keywords |= some(0.1, exclusiveMinimum=low, exclusiveMaximum=high)
        case "object":
            names = rng.sample(_NAMES, rng.randint(1, 3))
            keywords = {"properties": dict(zip(names, inner(len(names)), strict=True))}
            keywords |= some(0.7, required=rng.sample(names, rng.randint(1, len(names))))
            keywords |= some(0.3, additionalProperties=rng.choice([False, *inner(1)]))
            keywords |= some(0.05, minProperties=rng.randint(0, 2), maxProperties=rng.randint(1, 3))
            keywords |= some(0.05, patternProperties={"^x": inner(1)[0]})
            keywords |= some(0.05, dependentRequired={names[0]: names[1:]})
            keywords |= some(0.05, propertyNames={"maxLength": 4}, unevaluatedProperties=False)
        case "array":
            keywords = some(0.85, items=inner(1)[0], maxItems=rng.randint(1, 3))
            keywords |= some(0.2, minItems=rng.randint(0, 2), prefixItems=inner(2))
            keywords |= some(0.05, uniqueItems=True, contains=inner(1)[0])
        case "logic":
            keyword = rng.choice(["anyOf", "anyOf", "oneOf", "oneOf", "allOf", "not", "if"])
            if keyword == "if":
                return dict(zip(("if", "then", "else"), inner(3), strict=True))
            return inner(1)[0] | {"not": inner(1)[0]} if keyword == "not" else {keyword: inner(2)}
        case _:
            keywords = {}
    return {"type": [kind, "null"] if rng.random() < 0.1 else kind} | keywords
