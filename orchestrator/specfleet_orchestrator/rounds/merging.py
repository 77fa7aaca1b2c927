"""The step that makes one tree of what all of a request's sources propose."""

from collections.abc import Callable
from dataclasses import dataclass, field

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.lookup import Lookup
from specfleet_common.drafting.merge import LONG_CHAIN, TreeMerger
from specfleet_common.drafting.sources import Hinter, Source
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import Draws
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_orchestrator.rounds.fleet import FleetView
from specfleet_orchestrator.routing.route import Run
from specfleet_orchestrator.state import RequestState


@dataclass(frozen=True)
class Draft:
    """A tree to verify, with the drafter's draws if the rule is `rejection`."""

    tree: TokenTree = field(default_factory=TokenTree)
    draws: list[Draws] = field(default_factory=list)


def usable(tree: TokenTree, maker: Source, max_nodes: int, state: RequestState) -> TokenTree:
    """Copies what a target could verify of a worker's tree, and names each node's source.

    Only the graft may say that a node is forced.
    """
    kept = TokenTree()
    max_depth = state.max_depth
    moved = {ROOT: (ROOT, 0)}  # each node's number there, and its depth
    for node, token in enumerate(tree.tokens[:max_nodes]):
        parent, depth = moved.get(tree.parents[node], (ROOT, max_depth))
        if token < state.sampling.vocab_size and depth < max_depth:
            source = "lookup" if tree.sources[node] == "lookup" else maker
            moved[node] = kept.add(parent, token, tree.logprobs[node], source=source), depth + 1
    return kept


class MergeStep:
    """Keeps a request's text sources up to date, and merges their hints with the workers' trees."""

    def __init__(self, fleet: FleetView, run: Run) -> None:
        self._state = state = run.state
        self._run = run
        self._acceptance = fleet.acceptances[state.setup.kind]
        self._lookup = Lookup() if state.setup.lookup else None
        self._merger: TreeMerger | None = None  # this round's

    def stands_alone(self, draft: Draft, head_tree: TokenTree | None) -> bool:
        """Whether a drafter's tree is the round's as it is. It has lookup's short guesses."""
        if head_tree or self._run.hinters or self._state.prediction:
            return False
        tree = draft.tree
        return not self._lookup or len(tree) < LONG_CHAIN or max(tree.depths()) < LONG_CHAIN

    @property
    def num_unindexed(self) -> int:
        return len(self._state.tokens) - self._lookup.num_tokens if self._lookup else 0

    def index(self) -> None:
        """Lets lookup catch up with the context."""
        if self._lookup:
            self._lookup.follow(self._state.tokens)

    def begin(
        self,
        draft: Draft | None,
        head_tree: TokenTree | None,
        limits: TreeLimits,
        stretch: Callable[[], TreeLimits],
    ) -> TreeMerger:
        """Makes this round's merger, which has yet to grow its tree."""
        state = self._state
        trees: dict[Source, TokenTree] = {"model": draft.tree} if draft else {}
        if head_tree:
            trees["head"] = usable(head_tree, "head", MAX_TREE_NODES, state)
        sources: list[Hinter | None] = [state.prediction, *self._run.hinters, self._lookup]
        hinters = [hinter for hinter in sources if hinter is not None]
        for hinter in hinters:
            hinter.follow(state.tokens)
        self._merger = TreeMerger(
            limits, stretch, state.setup, self._acceptance, state.grammar, trees, hinters
        )
        # If a node could lose its row, its own draws could decide whether they are used, and that
        # would bias them. A node that is added has no draws, and its row samples the target's own.
        if draft and draft.draws:
            self._merger.keep_whole("model")
        return self._merger

    def learn(self, committed: list[int]) -> None:
        if self._merger:
            self._merger.learn(committed)
        self._merger = None
