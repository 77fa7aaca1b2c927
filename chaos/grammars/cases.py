"""The fuzzer's cases. A seed gives a constraint, and a check of its answers where one exists."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from chaos.grammars import blowups, rules, schemas

Kind = Literal["regex", "lark", "gbnf", "schema"]
KINDS: tuple[Kind, ...] = ("regex", "lark", "gbnf", "schema")

_BLOW_UP_SHARE = 0.1
_MANGLED_SHARE = 0.1
_ODD_PIECES = ("", "(", ")", "[", "{", "*", "|", "\\", '"', "/", "\n", "\0", "&", "~", "::", "<a>")
_ODD_PIECES_OF_LARK = (
    "%ignore ",
    "%json {}",
    "%lark {",
    "[lazy]",
    "[max_tokens=1]",
    "{9999999999}",
)
_ODD_VALUES: tuple[Any, ...] = (
    None,
    True,
    -1,
    1e308,
    10**30,
    "",
    "(",
    "#/x",
    [],
    [[]],
    {},
    {"": 1},
)


@dataclass(frozen=True)
class Case:
    """One constraint. `matches` judges a finished answer without llguidance."""

    kind: Kind
    style: Literal["ordinary", "blow-up", "mangled"]
    value: Any
    matches: Callable[[str], object] | None = None

    @property
    def field(self) -> str:
        return {"regex": "regex", "schema": "response_format"}.get(self.kind, "grammar")

    @property
    def constraint(self) -> dict[str, Any]:
        if self.kind == "schema":
            return {self.field: {"type": "json_schema", "json_schema": {"schema": self.value}}}
        return {self.field: self.value}


def draw_case(seed: int) -> Case:
    rng = random.Random(seed)
    kind = KINDS[seed % len(KINDS)]
    if (chance := rng.random()) < _BLOW_UP_SHARE:
        return _blow_up(rng, kind)
    case = _ordinary(rng, kind)
    if chance < _BLOW_UP_SHARE + _MANGLED_SHARE:
        mangle = _mangle_schema if kind == "schema" else _mangle_text
        return Case(kind, "mangled", mangle(rng, case.value))
    return case


def _ordinary(rng: random.Random, kind: Kind) -> Case:
    if kind == "schema":
        schema = schemas.draw_schema(rng)
        return Case(kind, "ordinary", schema, partial(schemas.is_valid, schema))
    if kind == "regex":
        regex = rules.spell(rules.draw_part(rng, 4), kind)
        regex += rng.choice(["", "", r"\d+", r"\w?", "."])
        return Case(kind, "ordinary", regex, partial(re.fullmatch, regex))
    grammar = rules.draw_rules(rng, kind)
    return Case(kind, "ordinary", rules.spell_rules(grammar, kind), partial(rules.derives, grammar))


def _blow_up(rng: random.Random, kind: Kind) -> Case:
    if kind == "schema":
        schema = blowups.draw(rng, blowups.SCHEMAS)
        return Case(kind, "blow-up", schema, partial(schemas.is_valid, schema))
    if kind == "regex":
        regex = blowups.draw(rng, blowups.REGEXES)
        is_also_pythons = r"\p" not in regex
        return Case(
            kind, "blow-up", regex, partial(re.fullmatch, regex) if is_also_pythons else None
        )
    return Case(
        kind, "blow-up", blowups.draw(rng, blowups.LARK if kind == "lark" else blowups.GBNF)
    )


def _mangle_text(rng: random.Random, text: str) -> str:
    at = rng.randint(0, len(text))
    return (
        text[:at] + rng.choice(_ODD_PIECES + _ODD_PIECES_OF_LARK) + text[at + rng.randint(0, 2) :]
    )


def _mangle_schema(rng: random.Random, schema: dict[str, Any]) -> Any:
    """Gives one keyword an odd value."""
    objects: list[dict[str, Any]] = []

    def note(found: dict[str, Any]) -> dict[str, Any]:
        objects.append(found)
        return found

    mangled = json.loads(json.dumps(schema), object_hook=note)
    victim = rng.choice([found for found in objects if found])
    victim[rng.choice(list(victim))] = rng.choice(_ODD_VALUES)
    return mangled
