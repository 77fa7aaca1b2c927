"""The target role: verifies a whole tree in one pass, or scores a piece of a prompt."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, cast

from torch import Tensor

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.protocol.messages import Job, Reply, Scored, ScoreJob, Verified, VerifyJob
from specfleet_common.sampling import PromptScore
from specfleet_common.settings import MAX_TREE_NODES
from specfleet_workers.context import Context
from specfleet_workers.device_loop.parts import NO_PARTS, DeviceParts
from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.cache.score_cache import ScoreCache, name_pages
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.transfer import Deferred
from specfleet_workers.role import Task, reply_to
from specfleet_workers.sampling.device.table import Wish
from specfleet_workers.sampling.logits import stacked
from specfleet_workers.sampling.scores import score_tokens
from specfleet_workers.sampling.verification import Proposal, Verdict, verify

# A score job is answered once it has this many scores, so that no worker holds a whole prompt's.
_PIECE = 128


class Target:
    """The role that verifies trees, and scores prompts.

    A tree too large for the cache loses its last nodes.
    """

    jobs_wait: ClassVar[bool] = True

    def __init__(self, name: str, engine: Engine, parts: DeviceParts = NO_PARTS) -> None:
        self.name = name
        self.engine = engine
        self.sampler = parts.sampler
        self._scores = ScoreCache(engine.cache.pages.max_idle)

    def begin(self, job: Job, context: Context, previous: Task | None) -> Task:
        if not isinstance(job, VerifyJob | ScoreJob):
            raise ValueError("a target takes only verify jobs and score jobs")
        tree = job.tree if isinstance(job, VerifyJob) else TokenTree()
        length = job.base + len(job.tokens)
        if max([*job.tokens, *tree.tokens], default=0) >= self.engine.vocab_size:
            raise ValueError(f"a token id is outside the vocabulary of {self.engine.vocab_size}")
        if length + max(map(tree.depth, range(len(tree))), default=0) > self.engine.max_context:
            raise ValueError(f"the context would pass {self.engine.max_context} tokens")
        context.commit(job.base, job.tokens, self.engine.vocab_size)
        if isinstance(job, ScoreJob):
            return _Scoring(self.name, job, context, self._scores, previous)
        # Any first part of a tree is a tree, with the same node numbers.
        room = self.engine.cache.capacity - length
        task = _Verification(self.name, job, context)
        task.ask_for(tree.subtree(range(min(len(tree), room, MAX_TREE_NODES))))
        return task

    def advance(self, tasks: list[Task], logits: list[Tensor]) -> list[Deferred[Reply | None]]:
        checks = cast(list[_Verification], tasks)
        steps: list[Deferred[Reply | None]] = []
        proposals: dict[int, Proposal] = {}
        for place, task in enumerate(tasks):
            if isinstance(task, _Scoring):
                steps.append(task.score(logits[place]))
                continue
            check = checks[place]
            tree = check.tree_to_run_again()
            steps.append(Deferred((), partial(check.run_again, tree or TokenTree())))
            if tree is None:
                proposals[place] = check.proposal()
        if proposals:
            contexts = [checks[place].context for place in proposals]
            verdicts = self._verify([*proposals.values()], contexts, [logits[n] for n in proposals])
            for place, verdict in zip(proposals, verdicts, strict=True):
                steps[place] = verdict.then(checks[place].reply)
        return steps

    def _verify(
        self, proposals: list[Proposal], contexts: list[Context], logits: list[Tensor]
    ) -> list[Deferred[Verdict]]:
        if not self.sampler or proposals[0].sampling.rejects:
            return verify(proposals, stacked(logits, [proposal.rows for proposal in proposals]))
        wishes = [
            Wish(proposal.rows, proposal.sampling, listed=context.listed)
            for proposal, context in zip(proposals, contexts, strict=True)
        ]
        return self.sampler.verify(wishes, logits)


@dataclass(frozen=True)
class _Verification(Task):
    """One verify job. The pass that reaches its tree ends it, if its masks have come."""

    worker: str
    job: VerifyJob
    context: Context

    def ask_for(self, tree: TokenTree) -> None:
        """Asks for the rows of the root and `tree`, and for their masks."""
        context = self.context
        context.sequence.tree = tree
        if context.grammar and context.masks:
            paths = map(tree.path_tokens, range(ROOT, len(tree)))
            context.masks.ask_for([context.grammar.after_all(path) for path in paths])

    def tree_to_run_again(self) -> TokenTree | None:
        """Gives the tree for another pass, unless the masks of this one can be used."""
        masks, tree = self.context.masks, self.context.sequence.tree
        if masks and not masks.collect():
            return tree
        # A failure counts only if the answer gets there, which the root alone will show.
        return TokenTree() if masks and tree and masks.has_failed_below_root else None

    def run_again(self, tree: TokenTree) -> None:
        sequence = self.context.sequence
        sequence.commit(len(sequence.tokens), [])
        self.ask_for(tree)

    def proposal(self) -> Proposal:
        if self.context.grammar and (error := self.context.grammar.error):
            raise error
        tree = self.context.sequence.tree
        rows = self.context.rows([tree.path_tokens(node) for node in range(ROOT, len(tree))])
        return Proposal(tree, rows, self.context.setup.sampling, self.job.draws)

    def reply(self, verdict: Verdict) -> Verified:
        sequence = self.context.sequence
        self.context.accepted = [*(sequence.tree.tokens[n] for n in verdict.path), verdict.bonus]
        num_cached = sequence.num_borrowed
        return Verified(
            **reply_to(self.job, self.worker), **vars(verdict), cached_tokens=num_cached
        )


class _Scoring(Task):
    """One score job. Row n of the prompt scores token n + 1, so the last row scores nothing.

    Each pass's logits become scores at once. A page that was scored before needs no pass.
    """

    def __init__(
        self, worker: str, job: ScoreJob, context: Context, cache: ScoreCache, previous: Task | None
    ) -> None:
        if job.start >= len(context.tokens):
            raise ValueError("the context has no token to score")
        self._worker = worker
        self._job = job
        self._context = context
        self._cache = cache
        self._row = job.start - 1  # the next to give a score
        self._scores: list[PromptScore] = []
        self._names: list[bytes]
        self._open_page: list[PromptScore] = []  # the latest scores, back to their page's start
        if isinstance(previous, _Scoring) and previous._row == self._row and not job.tokens:
            self._names = previous._names
            self._open_page = previous._open_page
        else:
            self._names = name_pages(context.tokens, context.setup.cache_salt, job.num_top)
        context.sequence.score_from(self._row)

    def recall(self) -> Reply | None:
        while len(self._scores) < _PIECE and (page := self._row // PAGE_SIZE) < len(self._names):
            if (known := self._cache.get(self._names[page])) is None:
                break
            self._scores += known[self._row % PAGE_SIZE :]
            self._row = (page + 1) * PAGE_SIZE
            self._open_page = []
        return self._move_on()

    def score(self, logits: Tensor) -> Deferred[Reply | None]:
        """Scores a pass's rows, without waiting for the device."""
        tokens = self._context.tokens[self._row + 1 : self._row + 1 + len(logits)]
        return score_tokens(logits[: len(tokens)], tokens, self._job.num_top).then(self._take)

    def _take(self, scores: list[PromptScore]) -> Reply | None:
        self._scores += scores
        for score in scores:
            self._open_page.append(score)
            self._row += 1
            if self._row % PAGE_SIZE == 0:
                if len(self._open_page) == PAGE_SIZE:  # or the job began within it
                    self._cache.add(self._names[self._row // PAGE_SIZE - 1], self._open_page)
                self._open_page = []
        return self._move_on()

    def _move_on(self) -> Scored | None:
        """Asks for the rows that are left, and replies if it has a piece or the prompt's end."""
        sequence = self._context.sequence
        is_done = self._row == len(sequence.tokens) - 1
        if is_done and not sequence.num_uncached:
            return self._reply()  # its last row has run too, and that KV stays
        sequence.score_from(self._row)
        sequence.borrow()
        return self._reply() if is_done or len(self._scores) >= _PIECE else None

    def _reply(self) -> Scored:
        num_cached = self._context.sequence.num_borrowed
        header = reply_to(self._job, self._worker)
        return Scored(**header, scores=self._scores, cached_tokens=num_cached)
