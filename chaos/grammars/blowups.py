"""Families of constraints whose cost explodes with a size `n`. Each has its largest `n`."""

import math
import random
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Families = list[tuple[int, Callable[[int], T]]]


def draw(rng: random.Random, families: Families[T]) -> T:
    """Draws a family's member, with each order of magnitude of `n` as likely as another."""
    largest, make = rng.choice(families)
    return make(round(math.exp(rng.uniform(0, math.log(largest)))))


def _chain(top: str, rule: str, last: str, n: int) -> str:
    """Writes `n` rules, in which `{0}` is the rule's number and `{1}` the next one's."""
    return "\n".join([top, *(rule.format(i, i + 1) for i in range(n)), last.format(n)])


def _nested(wrap: Callable[[Any], Any], inner: Any, n: int) -> Any:
    for _ in range(n):
        inner = wrap(inner)
    return inner


def _doubling(keyword: str, n: int) -> dict[str, Any]:
    steps: dict[str, Any] = {
        str(i): {keyword: [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(n)
    }
    return {"$ref": "#/$defs/0", "$defs": steps | {str(n): {"type": "boolean"}}}


REGEXES: Families[str] = [
    (10**5, lambda n: f"[ab]*a[ab]{{{n}}}"),
    (50_000, lambda n: "a?" * n),
    (10**4, lambda n: f"((a{{1,{n}}}b?){{1,{n}}}c?){{1,{n}}}"),
    (10**4, lambda n: "(?i)" + "[ -\U0010ffff]" * n),
    (10**9, lambda n: f"a{{{n}}}"),
    (5000, lambda n: "(" * n + "a" + ")*" * n),
    (20_000, lambda n: "|".join(f".*{i}x" for i in range(n))),
    (20_000, lambda n: r"\p{L}?" * n),
]
LARK: Families[str] = [
    (2000, lambda n: "start: ALL\nALL: " + " & ".join(f"/.*abc{i}.*/" for i in range(n))),
    (100, lambda n: _chain("start: A0", "A{0}: A{1} A{1}", 'A{0}: "a"', n)),
    (100, lambda n: _chain("start: a0", "a{0}: a{1} a{1}", 'a{0}: "a"', n)),
    (3000, lambda n: _chain("start: a0", "a{0}: a{1}? a{1}?", "a{0}: /[ab]/", n)),
    (1000, lambda n: "start: " + "start " * n + "| /[ab]/ |"),
    (100, lambda n: f'start: KEY " = " /[0-9]{{{n}}}/\nKEY: /[xy] */'),
    (100, lambda n: f'start: /[0-9]{{{n}}}/ ("." | KEY " = " start)\nKEY: /x +/'),
    (1000, lambda n: f"start: A\nA: /[ab]+/ & ~/.*a.{{{n}}}/"),
    (10**7, lambda n: f'start: ("a" | "b" start?){{{n},{2 * n}}}'),
    (5000, lambda n: "start: " + "(" * n + '"a"' + ")?" * n),
]
GBNF: Families[str] = [
    (4000, lambda n: _chain("root ::= r0", 'r{0} ::= "a" r{1}', 'r{0} ::= "z"', n)),
    (100, lambda n: _chain("root ::= r0", "r{0} ::= r{1} r{1}?", "r{0} ::= [ab]", n)),
    (1000, lambda n: "root ::= " + "root " * n + '| [ab] | ""'),
    (10**7, lambda n: f'root ::= ([ab]{{0,{n}}} "c"?){{{n}}}'),
    (5000, lambda n: "root ::= " + "(" * n + '"a"' + ")*" * n),
    (100, lambda n: f'root ::= "x" " "* (" = " root | " ."){{1,{n}}}'),
]
SCHEMAS: Families[dict[str, Any]] = [
    (10**15, lambda n: {"type": "integer", "multipleOf": n}),
    (10**9, lambda n: {"type": "number", "multipleOf": n / 10**9, "minimum": -n}),
    (10**9, lambda n: {"type": "integer", "multipleOf": n / 10**9}),
    (10**6, lambda n: {"type": "array", "items": {"const": 1}, "minItems": n, "maxItems": 2 * n}),
    (10**9, lambda n: {"type": "array", "items": {"type": "boolean"}, "maxItems": n}),
    (10**5, lambda n: {"type": "string", "pattern": f"a.{{{n}}}$", "maxLength": 3 * n}),
    (8000, lambda n: {"properties": {f"p{i}": {"type": "null"} for i in range(n)}}),
    (50_000, lambda n: {"enum": [f"value {i}" for i in range(n)]}),
    (2000, lambda n: {"oneOf": [{"type": "integer", "minimum": i} for i in range(n)]}),
    (
        60,
        lambda n: {
            "allOf": [{"anyOf": [{"required": [f"{c}{i}"]} for c in "ab"]} for i in range(n)]
        },
    ),
    (20, lambda n: {"type": "string", "allOf": [{"pattern": f"{i}.*x"} for i in range(n)]}),
    (100, lambda n: _doubling("allOf", n)),
    (100, lambda n: _doubling("anyOf", n)),
    (100, lambda n: _nested(lambda s: {"type": "array", "items": s}, {"type": "null"}, n)),
    (100, lambda n: _nested(lambda s: {"not": s}, {"type": "null"}, n)),
]
