"""Drafts trees from a synthetic pair, and hands each to the product's `verify`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from specfleet.simulate.options import Rule
from specfleet.simulate.pair import ModelPair
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import Draws, Sampling
from specfleet_workers.sampling import rejection
from specfleet_workers.sampling.logits import Rows, score
from specfleet_workers.sampling.verification import Proposal, verify

# Drafting this many rounds at once leaves `verify` as the main cost, in bounded memory.
_BATCH = 128


@dataclass(frozen=True)
class RoundStart:
    """The place in an output at which a round begins."""

    position: int  # in the output; it keys the noise and the coins, so no two rounds share one
    token: int  # the last committed one


@dataclass
class _DraftTree:
    """One round's tree, with the draws that `rejection` needs."""

    start: RoundStart
    tree: TokenTree = field(default_factory=TokenTree)
    draws: list[Draws] = field(default_factory=list)

    def token(self, node: int) -> int:
        return self.start.token if node == ROOT else self.tree.tokens[node]


def run_rounds(
    pair: ModelPair, widths: Sequence[int], starts: Sequence[RoundStart], rule: Rule, seed: int
) -> Iterator[list[int]]:
    """Yields what a round from each start commits: its accepted path, then the bonus."""
    sampling = Sampling(len(pair.target), seed, temperature=1.0, verification=rule)
    target_logits, draft_logits = pair.target.log().float(), pair.draft.log().float()
    for first in range(0, len(starts), _BATCH):
        drafts = [_DraftTree(start) for start in starts[first : first + _BATCH]]
        _grow(drafts, widths, draft_logits, sampling)
        for draft in drafts:
            tree = draft.tree
            nodes = range(ROOT, len(tree))
            # With no penalties, only the context's length is read.
            rows = Rows(range(draft.start.position), 0, [tree.path_tokens(node) for node in nodes])
            logits = target_logits[[draft.token(node) for node in nodes]]
            verdict = verify([Proposal(tree, rows, sampling, draft.draws)], logits)[0].get()
            yield [*(tree.tokens[node] for node in verdict.path), verdict.bonus]


def _grow(
    drafts: list[_DraftTree], widths: Sequence[int], table: Tensor, sampling: Sampling
) -> None:
    leaves = [(draft, ROOT) for draft in drafts]
    for level, width in enumerate(widths):
        logits = table[[draft.token(node) for draft, node in leaves]]
        if sampling.rejects:
            rows = Rows((), 0, [draft.tree.path_tokens(node) for draft, node in leaves])
            salt = f"{drafts[0].start.position} {level}"
            draws = rejection.draw(logits, rows, sampling, width, salt).get()
            for (draft, _), of_leaf in zip(leaves, draws, strict=True):
                draft.draws.append(of_leaf)
            guesses = [of_leaf.drawn for of_leaf in draws]
        else:
            places = [(sampling.seed, draft.start.position + level) for draft, _ in leaves]
            guesses = score(logits, places, sampling).topk(width).indices.tolist()
        leaves = [
            (draft, draft.tree.add(node, token))
            for (draft, node), tokens in zip(leaves, guesses, strict=True)
            for token in tokens
        ]
