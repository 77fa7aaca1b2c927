"""Random regexes and grammars: a tree of each, its three spellings, and the texts that it takes."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Syntax = Literal["regex", "lark", "gbnf"]

_TEXTS = ("a", "b", "ab", " ", " = ", "1", ",", "(", ")", '"', "\n", "é", "歪🌶", "the quick")
_CLASSES = ("[a-c]", "[0-9]", "[ab ]", "[^a]", "[ -~]", "[à-ÿ]", "[(),]")
_COUNTS = ((0, 1), (0, None), (1, None), (2, 2), (0, 3), (1, 4), (2, None))
_SIGNS = {(0, 1): "?", (0, None): "*", (1, None): "+"}


@dataclass(frozen=True)
class Part:
    """A part of a rule. `value` is a text, a class of characters or a rule's name."""

    kind: Literal["text", "class", "rule", "sequence", "choice", "repeat"]
    value: str = ""
    parts: tuple["Part", ...] = ()
    counts: tuple[int, int | None] = (1, 1)


def draw_part(rng: random.Random, depth: int, names: Sequence[str] = ()) -> Part:
    """Draws a part, which may refer to the rules in `names`."""
    if not depth or rng.random() < 0.2:
        if names and rng.random() < 0.35:
            return Part("rule", rng.choice(names))
        return rng.choice([Part("text", rng.choice(_TEXTS)), Part("class", rng.choice(_CLASSES))])
    if rng.random() < 0.3:
        return Part("repeat", parts=(draw_part(rng, depth - 1, names),), counts=rng.choice(_COUNTS))
    parts = tuple(draw_part(rng, depth - 1, names) for _ in range(rng.randint(2, 3)))
    return Part("sequence" if rng.random() < 0.6 else "choice", parts=parts)


def draw_rules(rng: random.Random, syntax: Syntax) -> dict[str, Part]:
    """Draws a grammar, with its top rule first. Lark's terminals come last, and never recurse."""
    names = ["start" if syntax == "lark" else "root", "one", "two", "three"][: rng.randint(1, 4)]
    terminals = ["KEY", "NUM"][: rng.randint(0, 2)] if syntax == "lark" else []
    may_recurse = rng.random() < 0.5
    rules = {
        name: draw_part(rng, 3, [*names[0 if may_recurse else place + 1 :], *terminals])
        for place, name in enumerate(names)
    }
    for name in names:
        if may_recurse and rng.random() < 0.9:  # or most recursion would have no way to end
            rules[name] = Part("choice", parts=(rules[name], draw_part(rng, 1)))
    return rules | {name: draw_part(rng, 2) for name in terminals}


def spell(part: Part, syntax: Syntax) -> str:
    is_regex = syntax == "regex"
    inner = [spell(one, syntax) for one in part.parts]
    match part.kind:
        case "text" if is_regex:
            return re.sub(r"[()]", r"\\\g<0>", part.value).replace("\n", r"\n")
        case "text":
            return json.dumps(part.value, ensure_ascii=False)
        case "class" if syntax == "lark":
            return f"/{part.value}/"
        case "sequence":
            return ("" if is_regex else " ").join(inner)
        case "choice":
            return f"({'|'.join(inner)})"
        case "repeat":
            low, high = part.counts
            sign = _SIGNS.get(part.counts, f"{{{low},{high or ''}}}")
            return f"({inner[0]}){sign}"
    return part.value


def spell_rules(rules: dict[str, Part], syntax: Syntax) -> str:
    sign = ":" if syntax == "lark" else " ::="
    return "\n".join(f"{name}{sign} {spell(part, syntax)}" for name, part in rules.items())


def derives(rules: dict[str, Part], text: str) -> bool:
    """Whether the first rule derives the text. It grows each rule's spans until none changes."""
    spans: defaultdict[tuple[str, int], set[int]] = defaultdict(set)

    def ends(part: Part, starts: set[int]) -> set[int]:
        match part.kind:
            case "text":
                return {at + len(part.value) for at in starts if text.startswith(part.value, at)}
            case "class":
                return {at + 1 for at in starts if re.fullmatch(part.value, text[at : at + 1])}
            case "rule":
                return {end for at in starts for end in spans[part.value, at]}
            case "choice":
                return {end for one in part.parts for end in ends(one, starts)}
        low, high = part.counts
        for one in part.parts * low:
            starts = ends(one, starts)
        found = set(starts)
        for _ in range(len(text) if high is None else high - low):
            if not (starts := ends(part.parts[0], starts) - found):
                break
            found |= starts
        return found

    top = spans[next(iter(rules)), 0]
    size_before = 0
    while size_before != (size := len(spans) + sum(map(len, spans.values()))):
        size_before = size
        for name, at in reversed(list(spans)):
            spans[name, at] |= ends(rules[name], {at})
    return len(text) in top
