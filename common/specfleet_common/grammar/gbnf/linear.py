"""Writes cut loops left-recursively with all that comes before them, so that ambiguity is cheap.

llguidance's Earley parser keeps a rule's items once for each place where the rule may have begun.
In `ws part (ws part)*` with a cut `text` in `part`, that is every character so far, and the parser
passes its limit within a line. So `p x*` becomes `s: p | s x`, and the rules that hold such loops
are written out where they are used. Each new rule stands for all the text since the last opening
bracket of a recursion, so all begin at one place, however many ways there are to split that text.

The rules take the same terminals in the same order as before, so the cuts stay right.
"""

from typing import NamedTuple

from specfleet_common.grammar.gbnf.symbols import Productions, Symbol, Symbols, leading_to
from specfleet_common.grammar.limits import productive

# Past these, rules stay as they are. The first two bound the depth added to llguidance's stack.
_MAX_RULES = 300  # that lead to a cut loop
_MAX_STATES = 600
_MAX_STATES_OF_RULE = 200  # the parser takes up all of them wherever the rule can begin
_MAX_STEPS = 100_000
_MAX_DEPTH = 40  # of rules written out within each other
_MAX_TURNS = 32  # of a count that is written out


def make_left_linear(rules: Productions, root: str) -> Productions:
    """Gives rules for the same texts. Without a cut loop, they are the same rules."""
    finite = productive(
        (name, [s.name for symbols in alternatives for s in symbols if s.name in rules])
        for name, alternatives in rules.items()
    )
    recursive = rules.keys() - finite
    with_loop = {
        name
        for name, alternatives in rules.items()
        if any(s.high is None and s.name not in recursive for each in alternatives for s in each)
    }
    long = leading_to(rules, with_loop)
    if not 0 < len(long) <= _MAX_RULES:
        return rules
    return _Linear(rules, long, recursive).write(root)


def _reached(rules: Productions, alternatives: list[Symbols]) -> set[str]:
    """Gives the rules that some alternatives lead to."""
    seen: set[str] = set()
    queue = list(alternatives)
    for symbols in queue:  # grows as it goes
        for symbol in symbols:
            if symbol.name in rules and symbol.name not in seen:
                seen.add(symbol.name)
                queue += rules[symbol.name]
    return seen


class _TooLargeError(Exception):
    """A rule that was being written out has passed a limit."""


class _Ends(NamedTuple):
    """The states on either side of a rule that starts or ends with itself."""

    before: Symbols
    after: Symbols


class _Context(NamedTuple):
    """The rules that are being written out, and those of them that end where this symbol does."""

    around: dict[str, _Ends | None]
    tails: frozenset[str]


class _Linear:
    """Writes out the `long` rules: those that lead to a cut loop. A state is a rule it adds."""

    def __init__(self, rules: Productions, long: set[str], recursive: set[str]) -> None:
        self._rules = dict(rules)
        self._long = long
        self._interiors: set[str] = set()  # of brackets; these are never written out at a use
        self._states: Productions = {}
        self._max_states = self._num_steps = 0
        for name in rules:
            if name in long:
                self._set_short_apart(name)
        for name in rules:
            if name in long:
                self._rules[name] = [
                    self._set_interior_apart(name, symbols, recursive)
                    for symbols in self._rules[name]
                ]
        self._left_recursive = self._recursive_at(slice(1))
        self._right_recursive = self._recursive_at(slice(-1, None))

    def write(self, root: str) -> Productions:
        written: Productions = {}
        queue = [root]
        for name in queue:  # grows as it goes
            if name in written:
                continue
            if name in self._long or name in self._interiors:
                written[name] = self._write_out(name)
            elif name in self._rules or name in self._states:
                written[name] = self._rules.get(name) or self._states[name]
            queue += [symbol.name for symbols in written.get(name, ()) for symbol in symbols]
        return written

    def _set_short_apart(self, name: str) -> None:
        """Makes one rule of the alternatives without a loop, so that no use copies them."""
        long: list[Symbols] = []
        short: list[Symbols] = []
        for symbols in self._rules[name]:
            is_long = any(s.high is None or s.name in self._long for s in symbols)
            (long if is_long else short).append(symbols)
        if len(short) > 4:
            self._rules[f"{name}_short"] = short
            self._rules[name] = [*long, (Symbol(f"{name}_short"),)]

    def _set_interior_apart(self, name: str, symbols: Symbols, recursive: set[str]) -> Symbols:
        """Makes a rule of what follows an opening bracket, up to and with the closing one.

        A recursion has to begin a rule somewhere, and there it does so least often.
        """
        inner = [n for n, s in enumerate(symbols) if s.name in recursive]
        needed = [n for n, s in enumerate(symbols) if s.low and not s.may_be_empty]
        if not (inner and needed and needed[0] < inner[0] and inner[-1] < needed[-1]):
            return symbols
        start = max(n for n in needed if n < inner[0]) + 1
        end = min(n for n in needed if n > inner[-1]) + 1
        if len(self._interiors) == _MAX_RULES:
            return symbols
        if name not in _reached({each: self._rules[each] for each in self._long}, [symbols]):
            return symbols  # other brackets break this recursion already
        interior = f"i{len(self._interiors)}"
        self._interiors.add(interior)
        self._rules[interior] = [symbols[start:end]]
        return (*symbols[:start], Symbol(interior), *symbols[end:])

    def _recursive_at(self, edge: slice) -> set[str]:
        """Gives the long rules that lead to themselves by that edge of their alternatives."""
        edges = {
            name: [symbols[edge] for symbols in self._rules[name]] for name in sorted(self._long)
        }
        return {name for name in edges if name in _reached(edges, edges[name])}

    def _write_out(self, name: str) -> list[Symbols]:
        num_states = len(self._states)
        self._max_states = min(num_states + _MAX_STATES_OF_RULE, _MAX_STATES)
        try:
            return self._alternatives((), name, _Context({}, frozenset()))
        except _TooLargeError:
            while len(self._states) > num_states:
                self._states.popitem()
            return self._rules[name]

    def _alternatives(self, before: Symbols, name: str, context: _Context) -> list[Symbols]:
        """Gives the ways to have `before` and then a rule."""
        alternatives = self._rules[name]
        is_left_recursive = name in self._left_recursive
        ends = None
        if is_left_recursive or name in self._right_recursive:
            before = self._either([before])
            ends = _Ends(before, self._either([]))
        elif len(alternatives) > 1 and len(before) > 1:
            before = self._either([before])
        tails = frozenset() if is_left_recursive else context.tails  # more of it may follow
        context = _Context(context.around | {name: ends}, tails | {name})
        written = [self._sequence(before, symbols, context) for symbols in alternatives]
        if not ends:
            return written
        self._states[ends.after[0].name] += written
        return [ends.after]

    def _sequence(self, before: Symbols, symbols: Symbols, context: _Context) -> Symbols:
        within = context._replace(tails=frozenset())
        for place, symbol in enumerate(symbols, 1):
            self._num_steps += 1 + len(before) // 16
            if self._num_steps > _MAX_STEPS:
                raise _TooLargeError
            is_last = place == len(symbols) and symbol.high == 1
            before = self._repeat(before, symbol, context if is_last else within)
        return before

    def _once(self, before: Symbols, name: str, context: _Context) -> Symbols:
        """Gives `before` and then one turn. A recursion at a rule's start or end becomes a loop."""
        if ends := context.around.get(name):
            if name in self._left_recursive and before == ends.before:
                return ends.after
            if name in context.tails:
                self._states[ends.before[0].name].append(before)
                return ends.after
        if name not in self._long or name in context.around or len(context.around) == _MAX_DEPTH:
            return (*before, Symbol(name))
        written = self._alternatives(before, name, context)
        return self._either(written) if len(written) > 1 else written[0]

    def _repeat(self, before: Symbols, symbol: Symbol, context: _Context) -> Symbols:
        name, low, high = symbol.name, symbol.low, symbol.high
        is_long = name in self._long
        if (high or low) > _MAX_TURNS or not (is_long or high is None):
            return (*before, symbol)
        if high is None:
            for _ in range(low - 1):
                before = self._once(before, name, context)
            loop = self._either([before])
            after = self._once(loop, name, context)
            if low and is_long:
                after = self._either([after])
            self._states[loop[0].name].append(after)
            return after if low else loop
        for _ in range(low):
            before = self._once(before, name, context)
        exits = []
        for _ in range(high - low):
            exits.append(self._either([before]))
            before = self._once(exits[-1], name, context)
        return self._either([*exits, before]) if exits else before

    def _either(self, alternatives: list[Symbols]) -> Symbols:
        if len(self._states) >= self._max_states:
            raise _TooLargeError
        name = f"s{len(self._states)}"
        self._states[name] = alternatives
        return (Symbol(name),)
