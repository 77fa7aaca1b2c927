"""The token tree: guesses at what follows the last committed token."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from specfleet_common.grammar.state import GrammarState

ROOT = -1

TokenPath = tuple[int, ...]  # the tokens from the root to a node


@dataclass
class TokenTree:
    """A tree of guessed tokens, as flat arrays with one item a node.

    Parents come first and siblings differ. The root is the last committed token. It is not stored,
    and its index is ROOT.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of being accepted, if the parent is
    forced: list[bool] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # a `Source`, or "" for the tree's maker

    def __post_init__(self) -> None:
        self.sources = self.sources or [""] * len(self)
        arrays = self.parents, self.logprobs, self.forced, self.sources
        if any(len(array) != len(self) for array in arrays):
            raise ValueError("a tree's arrays differ in length")
        if any(not ROOT <= parent < node for node, parent in enumerate(self.parents)):
            raise ValueError("a tree's node comes before its parent")
        if any(token < 0 for token in self.tokens):
            raise ValueError("a tree holds a negative token id")
        if len(set(zip(self.parents, self.tokens, strict=True))) < len(self):
            raise ValueError("two siblings carry the same token")

    def __len__(self) -> int:
        return len(self.tokens)

    def add(
        self, parent: int, token: int, logprob: float = 0.0, forced: bool = False, source: str = ""
    ) -> int:
        """Gives the child of `parent` that carries `token`, and makes it if there is none."""
        if not ROOT <= parent < len(self):
            raise ValueError(f"the tree has no node {parent}")
        if (node := self.child(parent, token)) is not None:
            return node
        self.tokens.append(token)
        self.parents.append(parent)
        self.logprobs.append(logprob)
        self.forced.append(forced)
        self.sources.append(source)
        return len(self) - 1

    def child(self, parent: int, token: int) -> int | None:
        for node in range(parent + 1, len(self)):
            if self.parents[node] == parent and self.tokens[node] == token:
                return node
        return None

    def path(self, node: int) -> list[int]:
        """Gives the nodes from the root's child down to `node`."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def path_tokens(self, node: int) -> list[int]:
        """Gives the tokens of the path to `node`."""
        return [self.tokens[step] for step in self.path(node)]

    def depth(self, node: int) -> int:
        return len(self.path(node))

    def depths(self) -> list[int]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(1 if parent == ROOT else depths[parent] + 1)
        return depths

    def states(self, root: GrammarState) -> list[GrammarState]:
        """Gives the grammar's state at the root, and then at each node."""
        states = [root]
        for token, parent in zip(self.tokens, self.parents, strict=True):
            states.append(states[parent + 1].after(token))
        return states

    def chance(self, node: int) -> float:
        """Gives the chance that a node is accepted if its parent is, whatever a worker sent."""
        return math.exp(min(0.0, self.logprobs[node]))

    def follow(self, tokens: Iterable[int]) -> list[int]:
        """Gives the path that carries the longest possible start of `tokens`."""
        nodes: list[int] = []
        for token in tokens:
            if (node := self.child(nodes[-1] if nodes else ROOT, token)) is None:
                break
            nodes.append(node)
        return nodes

    def subtree(self, nodes: Iterable[int]) -> "TokenTree":
        """Makes a tree of those `nodes` whose ancestors are all among them."""
        tree = TokenTree()
        moved = {ROOT: ROOT}
        for node in sorted(nodes):
            if (parent := moved.get(self.parents[node])) is not None:
                moved[node] = self._copy(node, tree, parent)
        return tree

    def under(self, top: int, end: int | None = None) -> tuple["TokenTree", list[int]]:
        """Gives the tree below `top`, of the nodes before `end`, and their numbers here."""
        tree = TokenTree()
        moved = {top: ROOT}
        for node in range(top + 1, len(self) if end is None else end):
            if (parent := moved.get(self.parents[node])) is not None:
                moved[node] = self._copy(node, tree, parent)
        return tree, list(moved)[1:]

    def _copy(self, node: int, tree: "TokenTree", parent: int) -> int:
        token, logprob = self.tokens[node], self.logprobs[node]
        return tree.add(parent, token, logprob, self.forced[node], self.sources[node])


def ancestry(parents: list[int]) -> list[list[bool]]:
    """Makes the table [node][other] of whether `other` is the node or one of its ancestors."""
    rows: list[list[bool]] = []
    for node, parent in enumerate(parents):
        rows.append([False] * len(parents) if parent == ROOT else rows[parent].copy())
        rows[node][node] = True
    return rows
