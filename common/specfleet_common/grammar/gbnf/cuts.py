"""Decides where a grammar is cut into terminals, so that the lexer's greed loses no text.

llguidance's lexer stays in a terminal for as long as the next byte fits, and never goes back. GBNF
has no lexer. With `digits ::= [0-9] [ \\n]*` as a terminal, a `"\\n"` after it is never reached.
Terminals of one character would be exact, but slow, since the parser would run for each byte of
each token.

So terminals start as large as recursion allows. An automaton then follows every text through all
the places where it could be at once. Wherever one byte could both go on with a terminal and begin
another, the first is cut there: above, `[ \\n]*` becomes a loop of the parser. The automaton
takes more texts than the grammar, so it may cut more than is needed, but never less, except
as `MAX_CUT_ITEMS` and `counts.py` describe.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, reduce
from itertools import filterfalse
from operator import or_
from typing import NamedTuple

from specfleet_common.grammar.gbnf.automaton import Automaton, States
from specfleet_common.grammar.gbnf.counts import Counts
from specfleet_common.grammar.gbnf.merging import Merging
from specfleet_common.grammar.gbnf.rules import Joint, Rule, Tokens
from specfleet_common.grammar.gbnf.runs import Split, is_wide, split_at
from specfleet_common.grammar.limits import productive

MAX_STEPS = 1_000_000  # one to three seconds
# A grammar that needs more steps is cut at every joint, unless it is too large for llguidance to
# take so. It then keeps the cuts found so far: its output still matches, but texts may be lost.
MAX_CUT_ITEMS = 20_000


class Cuts:
    """The joints at which a terminal ends, and the rules that are therefore the parser's."""

    def __init__(self, rules: list[Rule]) -> None:
        self.joints: set[Joint] = set()
        self.parsed: set[Rule] = set()
        self.uses: dict[Rule, list[Joint]] = defaultdict(list)
        tokens = []
        for rule in rules:
            for alternative, items in enumerate(rule.alternatives):
                for place, item in enumerate(items):
                    if isinstance(item.atom, Rule):
                        self.uses[item.atom].append(Joint(rule, alternative, place, is_loop=True))
                    elif isinstance(item.atom, Tokens):
                        tokens.append(Joint(rule, alternative, place, is_loop=True))
        finite = productive((rule, rule.used()) for rule in rules)  # those without recursion
        self.cut(use for rule in rules if rule not in finite for use in self.uses[rule])
        self.cut(tokens)

    def cut(self, joints: Iterable[Joint]) -> None:
        """Cuts joints. An item whose loop is cut stands alone, as does any use of a parsed rule."""
        queue = list(joints)
        for joint in queue:  # grows as it goes
            if joint in self.joints:
                continue
            self.joints.add(joint)
            rule, alternative, place, is_loop = joint
            if is_loop:
                queue += Joint(rule, alternative, place), Joint(rule, alternative, place + 1)
            if rule not in self.parsed:
                self.parsed.add(rule)
                queue += self.uses[rule]


def find_cuts(rules: list[Rule]) -> Cuts:
    """Takes the rules with the root first. Those without recursion or tokens need no cut.

    It may split a class, which changes its rule in place and adds a group to `rules`.
    """
    cuts = Cuts(rules)
    if not cuts.parsed:
        return cuts
    try:
        search = _Search(rules, cuts, MAX_STEPS)
        search.run()
    except _TooManyStepsError:
        every_item = [
            Joint(rule, alternative, place, is_loop=True)
            for rule in rules
            for alternative, items in enumerate(rule.alternatives)
            for place in range(len(items))
        ]
        if len(every_item) <= MAX_CUT_ITEMS:
            cuts.cut(every_item)
        return cuts
    return _with_splits(rules, search.splits(), search.steps_left) or cuts


def _with_splits(rules: list[Rule], splits: list[Split], max_steps: int) -> Cuts | None:
    """Searches anew with the splits, and keeps those whose runs need no cut, if there are any."""
    while splits:
        for split in splits:
            split.apply()
        groups = [split.group for split in splits]
        cuts = Cuts(rules + groups)
        cuts.cut(split.loop for split in splits)
        kept = []
        with suppress(_TooManyStepsError):
            search = _Search(rules + groups, cuts, max_steps, splits)
            search.run()
            max_steps = search.steps_left
            kept = [split for split in splits if split.run not in cuts.joints]
        if kept == splits:
            rules += groups
            return cuts
        for split in splits:
            split.undo()
        splits = kept
    return None


class _TooManyStepsError(Exception):
    """The search has used up its steps."""


class _Step(NamedTuple):
    """What can follow the character that led to some states."""

    moves: list[tuple[int, States]]
    going_on: dict[Joint, int]  # the bytes that go on with a terminal, by the joint before them
    beginning: int  # the bytes with which another terminal must be able to begin
    wide_loops: list[Joint]  # the loops over a wide class that the character may have been in


class _Search:
    """Follows every text through the automaton.

    A text leads to several sets of states, which are kept apart: a large one, such as all that
    can follow a recursion, recurs beside many small ones, and is then worked out only once.
    """

    def __init__(
        self, rules: list[Rule], cuts: Cuts, max_steps: int, splits: Iterable[Split] = ()
    ) -> None:
        self.steps_left = max_steps
        self._cuts = cuts
        self._split_loops = {split.run: split.loop for split in splits}
        # For each loop over a wide class, the bytes that a narrow one can take in its place.
        self._stops: dict[Joint, int] = defaultdict(int)
        self._automaton = Automaton([rule for rule in rules if rule in cuts.parsed], self._spend)
        self._stays_greedy = cache(Counts(rules, self._automaton, self._spend).stays_greedy)
        self._merging = Merging(rules, cuts.uses, self._spend)

    def run(self) -> None:
        while self._cut_conflicts():
            pass  # a cut ends terminals in new places, where others may go on

    def splits(self) -> list[Split]:
        """Gives a split to try for each cut loop over a wide class."""
        cut = self._cuts.joints
        found = (split_at(loop, stops) for loop, stops in self._stops.items() if loop in cut)
        return [split for split in found if split]

    def _cut_conflicts(self) -> bool:
        """Follows every text once, and cuts as it goes. False if it found nothing to cut."""
        num_cuts = len(self._cuts.joints)
        step_after = cache(self._step)
        stack = list(self._successors(self._automaton.beyond(self._automaton.start).items()))
        seen = set(stack)
        while stack:
            steps = list(map(step_after, stack.pop()))
            self._spend(sum(2 + len(step.going_on) // 4 for step in steps))
            if beginning := reduce(or_, (step.beginning for step in steps)):
                for step in steps:
                    harmed = (at for at, bytes_ in step.going_on.items() if bytes_ & beginning)
                    self._cuts.cut(filterfalse(self._stays_greedy, harmed))
            if wide_loops := [loop for step in steps for loop in step.wide_loops]:
                moves = (bytes_ for step in steps for bytes_, _ in step.moves)
                stops = reduce(or_, filterfalse(is_wide, moves), 0)
                for loop in wide_loops:
                    self._stops[loop] |= stops
            new = self._successors(move for step in steps for move in step.moves) - seen
            seen |= new
            stack += new
        return len(self._cuts.joints) > num_cuts

    def _spend(self, num_steps: int) -> None:
        self.steps_left -= num_steps
        if self.steps_left < 0:
            raise _TooManyStepsError

    def _step(self, states: States) -> _Step:
        automaton, joints = self._automaton, self._cuts.joints
        inside, going_on, past = automaton.up_to(states, joints)
        by_loop = defaultdict(list)
        for state in sorted(states) if past else ():
            by_loop[automaton.loops[state]].append(state)
        beginning = 0
        for loop, members in by_loop.items():
            starts = past if len(by_loop) == 1 else automaton.up_to(members, joints)[2]
            self._spend(len(moves := automaton.beyond(starts)))
            for first_bytes, after in moves.items():
                if not (loop and self._is_harmless(loop, after)):
                    beginning |= first_bytes
        wide_loops = [
            loop
            for loop, members in by_loop.items()
            if loop and any(is_wide(automaton.bytes_before(state)) for state in members)
        ]
        all_moves = [*inside.items(), *automaton.beyond(past).items()]
        return _Step(all_moves, going_on, beginning, wide_loops)

    def _is_harmless(self, loop: Joint, after: States) -> bool:
        """Whether a move only begins a loop anew that could as well go on.

        Two runs of a split loop can be one within the loop, and across its end if it merges.
        """
        return (
            loop not in self._cuts.joints
            and all(self._automaton.loops[state] == loop for state in after)
            and self._merging.merges(self._split_loops.get(loop, loop))
        )

    def _successors(self, moves: Iterable[tuple[int, States]]) -> set[frozenset[States]]:
        """Gives, for each byte that can come, the sets of states that it leads to."""
        parts: dict[int, frozenset[States]] = {}  # no two share a byte
        covered = 0
        for first_bytes, states in moves:
            self._spend(1)
            if first_bytes & covered:
                self._spend(len(parts) // 8)
                for part in [part for part in parts if part & first_bytes]:
                    earlier = parts.pop(part)
                    self._spend(1 + len(earlier) // 8)
                    parts[part & first_bytes] = earlier | {states}
                    if part & ~first_bytes:
                        parts[part & ~first_bytes] = earlier
            if first_bytes & ~covered:
                parts[first_bytes & ~covered] = frozenset([states])
            covered |= first_bytes
        return set(parts.values())
