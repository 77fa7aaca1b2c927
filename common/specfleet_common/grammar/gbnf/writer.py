"""Checks a GBNF grammar's rules, and writes them as Lark."""

import json
from collections import defaultdict
from itertools import groupby

from specfleet_common.errors import quote
from specfleet_common.grammar.gbnf.absorbing import drop_absorbed
from specfleet_common.grammar.gbnf.cuts import find_cuts
from specfleet_common.grammar.gbnf.linear import make_left_linear
from specfleet_common.grammar.gbnf.loops import make_loop
from specfleet_common.grammar.gbnf.prefixes import share_prefixes
from specfleet_common.grammar.gbnf.reader import read_rules, refusal
from specfleet_common.grammar.gbnf.rules import (
    Characters,
    Item,
    Joint,
    Rule,
    Tokens,
    Vocabulary,
    nullable,
    reachable,
)
from specfleet_common.grammar.gbnf.symbols import Productions, Symbol, Symbols, count
from specfleet_common.grammar.gbnf.turns import Turns
from specfleet_common.grammar.limits import check_depth, productive

MAX_DEPTH = 2000  # llguidance's stack overflows before 4,000


def gbnf_to_lark(text: str, vocabulary: Vocabulary | None = None) -> str:
    root = read_rules(text, vocabulary)
    rules = reachable(root)
    _check_chains(rules)
    _check_rules_end(rules)
    for rule in rules:
        if not rule.is_group:
            make_loop(rule)
    drop_absorbed(reachable(root))
    _check_nesting(root)
    return _Writer(reachable(root)).write()


def _check_chains(rules: list[Rule]) -> None:
    uses: dict[str, set[str]] = defaultdict(set)
    for rule in rules:
        uses[rule.name].update(used.name for used in rule.used())
    check_depth(uses)


def _check_nesting(root: Rule) -> None:
    """Goes down through rules and groups as llguidance will, which recurses for each."""
    seen = {root}
    stack = [root.used()]
    while stack:
        if not (rule := next((used for used in stack[-1] if used not in seen), None)):
            stack.pop()
        elif len(stack) == MAX_DEPTH:
            why = f"rules, brackets and counts lie over {MAX_DEPTH:,} deep in each other"
            raise refusal(rule.line, why, "too_large")
        else:
            seen.add(rule)
            stack.append(rule.used())


def _check_rules_end(rules: list[Rule]) -> None:
    """Refuses a rule whose every alternative recurses: output that entered it could never stop."""
    ending = productive(
        (rule, [item.atom for item in items if item.low and isinstance(item.atom, Rule)])
        for rule in rules
        for items in rule.alternatives
    )
    for rule in reversed(rules):
        if not (rule.is_group or rule in ending):
            why = f"rule {quote(rule.name)} is unsatisfiable: its recursion has no way to end"
            raise refusal(rule.line, why)


class _Writer:
    """Writes rules under names of its own, so that none of the author's can clash with Lark's."""

    def __init__(self, rules: list[Rule]) -> None:
        self._rules = rules
        self._cuts = find_cuts(rules)
        self._names = {
            rule: f"r{place}" if rule in self._cuts.parsed else f"R{place}"
            for place, rule in enumerate(rules)
        }
        self._may_be_empty = nullable(rules)
        self._terminals: dict[str, str] = {}  # the name of each body
        self._turns = Turns(rules, self._cuts)
        self._turn_names: dict[Rule, str] = {}  # of the rules that are also written as a turn
        self._turn_queue: list[Rule] = []

    def write(self) -> str:
        root = self._names[self._rules[0]]
        lines = [f"start: {root}"]
        parsed: Productions = {}
        for rule in self._rules:
            if rule in self._cuts.parsed:
                parsed[self._names[rule]] = self._body(rule)
            else:
                body = " | ".join(map(self._sequence, rule.alternatives))
                lines.append(f"{self._names[rule]}: {body}")
        for rule in self._turn_queue:  # grows as it goes
            parsed[self._turn_names[rule]] = self._body(rule, is_turn=True)
        parsed = make_left_linear(parsed, root)
        share_prefixes(parsed)
        for name, alternatives in parsed.items():
            options = (" ".join(map(str, symbols)) or '""' for symbols in alternatives)
            lines.append(f"{name}: {' | '.join(options)}")
        lines += [f"{name}: {body}" for body, name in self._terminals.items()]
        return "\n".join(lines)

    def _body(self, rule: Rule, *, is_turn: bool = False) -> list[Symbols]:
        uncut, options = [], []
        for alternative, items in enumerate(rule.alternatives):
            pieces: list[list[Item]] = []
            loops: dict[int, Symbol] = {}  # the pieces that are one item, which the parser repeats
            for place, item in enumerate(items):
                if not place or Joint(rule, alternative, place) in self._cuts.joints:
                    pieces.append([])
                if (joint := Joint(rule, alternative, place, is_loop=True)) in self._cuts.joints:
                    is_single = is_turn and joint in self._turns.items
                    loops[len(pieces) - 1] = self._loop(item, is_single=is_single)
                pieces[-1].append(item)
            if len(pieces) == 1 and not loops:
                uncut.append(items)
                continue
            options.append(
                tuple(loops.get(at) or self._terminal([piece]) for at, piece in enumerate(pieces))
            )
        if uncut:  # as one terminal, thousands of words cost the parser a single item
            options.append((self._terminal(uncut),))
        return options

    def _loop(self, item: Item, *, is_single: bool) -> Symbol:
        """Writes an item that stands alone. A single one leaves repeating to a loop around it."""
        rule = item.atom
        name = self._atom(rule)
        if (
            isinstance(rule, Rule)
            and rule in self._turns.rules
            and (is_single or item.is_open_loop)
        ):
            name += "_turn"
            if rule not in self._turn_names:
                self._turn_names[rule] = name
                self._turn_queue.append(rule)
        return Symbol(name, item.low, 1 if is_single else item.high, rule in self._may_be_empty)

    def _terminal(self, alternatives: list[list[Item]]) -> Symbol:
        body = " | ".join(map(self._sequence, alternatives))
        may_be_empty = any(
            all(not item.low or item.atom in self._may_be_empty for item in items)
            for items in alternatives
        )
        name = self._terminals.setdefault(body, f"T{len(self._terminals)}")
        return Symbol(name, may_be_empty=may_be_empty)

    def _sequence(self, items: list[Item]) -> str:
        parts = []
        for is_text, run in groupby(items, lambda item: bool(_text_of(item))):
            if is_text:
                text = json.dumps("".join(map(_text_of, run)), ensure_ascii=False)
                parts.append(text.replace("\x7f", r"\u007f"))
            else:
                parts += [self._atom(item.atom) + count(item.low, item.high) for item in run]
        return " ".join(parts) or '""'

    def _atom(self, atom: Characters | Tokens | Rule) -> str:
        if isinstance(atom, Rule):
            return self._names[atom]
        if isinstance(atom, Tokens):
            return f"<[{','.join(f'{low}-{high}' for low, high in atom.ranges)}]>"
        spans = (rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in atom.ranges)
        return f"/[{''.join(spans)}]/"


def _text_of(item: Item) -> str:
    """Gives the item's character, if it is just that."""
    if isinstance(item.atom, Characters) and item.is_once and len(item.atom.ranges) == 1:
        low, high = item.atom.ranges[0]
        return chr(low) if low == high else ""
    return ""
