"""Grows a round's one tree from all its sources: workers' trees, and hints from text."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from specfleet_common.drafting.acceptance import FROM_TREES, Acceptance, Candidate
from specfleet_common.drafting.limits import CHEAP, TreeLimits
from specfleet_common.drafting.lookup import LONG_MATCH
from specfleet_common.drafting.sources import Hint, Hinter, Source
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.grammar.state import GrammarState
from specfleet_common.request_setup import RequestSetup
from specfleet_common.settings import MAX_TREE_NODES

# A path is a long match from the point where text has given it this many tokens, each this likely.
LONG_CHAIN, _SURE = 8, 0.8
_TREE_LEVELS = 5


@dataclass
class _Node:
    """What is known of a node that has a row."""

    path: tuple[int, ...]
    reach: float
    grammar: GrammarState | None
    twins: dict[Source, int]  # the same node in workers' trees
    num_copied: int = 0  # of its path's tokens, those that a text source is sure of
    candidates: list[Candidate] = field(default_factory=list)


class TreeMerger:
    """Takes the likeliest candidate of any source, again and again, while it is worth a row.

    `limits` bound the nodes that are not part of a long match. `stretch` prices more rows, and is
    called only if there is such a match. A wait for a mask may interrupt `grow`, which then goes on
    from there.
    """

    def __init__(
        self,
        limits: TreeLimits,
        stretch: Callable[[], TreeLimits],
        setup: RequestSetup,
        acceptance: Acceptance,
        grammar: GrammarState | None,
        trees: Mapping[Source, TokenTree],
        hinters: Sequence[Hinter],
    ) -> None:
        self.limits = limits
        self.is_grown = False
        self._num_usual = limits.max_nodes
        self._stretch: Callable[[], TreeLimits] | None = stretch
        self._setup = setup
        self._acceptance = acceptance
        self._trees = trees
        self._children = {source: _children_of(tree) for source, tree in trees.items()}
        self._hinters = hinters
        self._tree = TokenTree()
        self._nodes = {ROOT: _Node((), 1.0, grammar, dict.fromkeys(trees, ROOT))}
        self._unasked = [ROOT]
        self._offers: list[tuple[float, int, int, Candidate]] = []  # -reach, turn, parent
        self._turns = count()
        self._num_long = 0
        self._expected_tokens = 1.0  # the bonus, and each node's reach

    def keep_whole(self, source: Source) -> None:
        """Gives all of one tree its rows, whatever they are worth. Call it before `grow`."""
        tree = self._trees[source]
        for node, token in enumerate(tree.tokens):
            self._add(tree.parents[node], Candidate(token, tree.chance(node), source, [], None))

    def grow(self, max_added: int = MAX_TREE_NODES + 1) -> TokenTree:
        """Adds nodes until the tree `is_grown`, or until this call has added `max_added`."""
        if grammar := self._nodes[ROOT].grammar:  # one hop for the masks of all the workers' nodes
            grammar.fetch([one for tree in self._trees.values() for one in tree.states(grammar)])
        for _ in range(max_added):
            while self._unasked:
                self._ask(self._unasked[-1])
                self._unasked.pop()
            if not self._take_best():
                self.is_grown = True
                break
        return self._tree

    def learn(self, committed: list[int]) -> None:
        """Scores the candidates against the tokens that really followed the root."""
        for node, token in zip([ROOT, *self._tree.follow(committed)], committed, strict=False):
            self._acceptance.record(self._nodes[node].candidates, token)

    def _ask(self, number: int) -> None:
        """Gathers what the sources say follows a node."""
        node = self._nodes[number]
        end_tokens = self._setup.sampling.end_tokens
        if len(node.path) >= self.limits.max_depth or (node.path and node.path[-1] in end_tokens):
            return
        forced = node.grammar.forced if node.grammar and self._setup.jump else None
        if forced is None:
            offers = node.candidates = self._acceptance.weigh(self._hints(node))
        else:  # the graft will mark it, so that no source gets the credit
            offers = [] if forced in end_tokens else [Candidate(forced, 1.0, "lookup", [], None)]
        for offer in offers:
            if self._tree.child(number, offer.token) is None:
                entry = -node.reach * offer.chance, next(self._turns), number, offer
                heapq.heappush(self._offers, entry)

    def _hints(self, node: _Node) -> list[Hint]:
        allows = node.grammar.allows if node.grammar else _any_token
        hints = []
        for source, twin in node.twins.items():
            for token, child in self._children[source][twin].items():
                if allows(token):
                    chance = self._trees[source].chance(child)
                    hints.append(Hint(token, source, int(chance * _TREE_LEVELS), chance))
        for hinter in self._hinters:
            for hint in hinter.hints(node.path, allows):
                # A drafter has weighed lookup's guess, but could not follow a long match far.
                is_weighed = "model" in node.twins and hint.source == "lookup"
                is_news = not is_weighed or hint.level >= LONG_MATCH
                if is_news and hint.token < self._setup.sampling.vocab_size:
                    hints.append(hint)
        return hints

    def _take_best(self) -> bool:
        """Gives the likeliest offer a row. Returns whether it was worth one."""
        while self._offers:
            minus_reach, _, parent, offer = heapq.heappop(self._offers)
            is_long = self._nodes[parent].num_copied >= LONG_CHAIN and _is_copied(offer)
            size = len(self._tree) + 1
            if not is_long and size - self._num_long > self._num_usual:
                continue
            if size > self._num_usual and self._stretch:
                self.limits = self._stretch()
                self._stretch = None
            price = self._price(size)
            if -minus_reach < price and (size > 1 or price > CHEAP):  # as in `worth_a_row`
                break
            self._num_long += is_long
            self._add(parent, offer)
            return True
        self._offers.clear()
        return False

    def _price(self, size: int) -> float:
        """Prices a row. In a long match, time is worth at least what this tree makes of it."""
        limits = self.limits
        price = limits.least_reach(size)
        if size <= self._num_usual or limits.round_price is None:
            return price
        spent = limits.round_price + sum(limits.prices[: size - 1])
        return price * max(1.0, self._expected_tokens / spent)

    def _add(self, parent: int, offer: Candidate) -> None:
        above, token, source = self._nodes[parent], offer.token, offer.source
        twins = {
            origin: child
            for origin, twin in above.twins.items()
            if (child := self._children[origin][twin].get(token)) is not None
        }
        credited = self._trees[source].sources[twins[source]] if source in twins else source
        number = self._tree.add(parent, token, math.log(max(offer.chance, 1e-9)), source=credited)
        self._nodes[number] = node = _Node(
            (*above.path, token),
            above.reach * offer.chance,
            above.grammar.after(token) if above.grammar else None,
            twins,
            above.num_copied + _is_copied(offer),
        )
        self._expected_tokens += node.reach
        self._unasked.append(number)


def _is_copied(offer: Candidate) -> bool:
    """Whether a text source, or else the grammar, is sure of a token."""
    by_text = not offer.backers or any(hint.source not in FROM_TREES for hint in offer.backers)
    return by_text and offer.chance >= _SURE


def _children_of(tree: TokenTree) -> defaultdict[int, dict[int, int]]:
    children = defaultdict[int, dict[int, int]](dict)
    for node, parent in enumerate(tree.parents):
        children[parent][tree.tokens[node]] = node
    return children


def _any_token(token: int) -> bool:
    return True
