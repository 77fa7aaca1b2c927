"""The token tree: guesses at what follows the last committed token."""

from collections.abc import Iterable
from dataclasses import dataclass, field

ROOT = -1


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

    def __post_init__(self) -> None:
        if not len(self.tokens) == len(self.parents) == len(self.logprobs) == len(self.forced):
            raise ValueError("a tree's arrays differ in length")
        if any(not ROOT <= parent < node for node, parent in enumerate(self.parents)):
            raise ValueError("a tree's node comes before its parent")
        if any(token < 0 for token in self.tokens):
            raise ValueError("a tree holds a negative token id")
        if len(set(zip(self.parents, self.tokens, strict=True))) < len(self):
            raise ValueError("two siblings carry the same token")

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, logprob: float = 0.0, forced: bool = False) -> int:
        """Gives the child of `parent` that carries `token`, and makes it if there is none."""
        if not ROOT <= parent < len(self):
            raise ValueError(f"the tree has no node {parent}")
        if (node := self.child(parent, token)) is not None:
            return node
        self.tokens.append(token)
        self.parents.append(parent)
        self.logprobs.append(logprob)
        self.forced.append(forced)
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
                moved[node] = tree.add(
                    parent, self.tokens[node], self.logprobs[node], self.forced[node]
                )
        return tree

    def under(self, top: int, end: int | None = None) -> tuple["TokenTree", list[int]]:
        """Gives the tree below `top`, of the nodes before `end`, and their numbers here."""
        tree = TokenTree()
        moved = {top: ROOT}
        for node in range(top + 1, len(self) if end is None else end):
            if (parent := moved.get(self.parents[node])) is not None:
                moved[node] = tree.add(
                    parent, self.tokens[node], self.logprobs[node], self.forced[node]
                )
        return tree, list(moved)[1:]


def ancestry(parents: list[int]) -> list[list[bool]]:
    """Makes the table [node][other] of whether `other` is the node or one of its ancestors."""
    rows: list[list[bool]] = []
    for node, parent in enumerate(parents):
        rows.append([False] * len(parents) if parent == ROOT else rows[parent].copy())
        rows[node][node] = True
    return rows
