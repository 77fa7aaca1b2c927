"""A role behind its scheduler, with no Redis, and the jobs to give it."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from specfleet_common.drafting.costs import CostCurve
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import TokenTree
from specfleet_common.grammar.constraint import Constraint, translate
from specfleet_common.grammar.state import GrammarSpec
from specfleet_common.protocol.messages import (
    DraftJob,
    VerifyJob,
)
from specfleet_common.protocol.share import Share
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling
from specfleet_workers.device_loop.parts import NO_PARTS, choose_parts
from specfleet_workers.draft import Drafter
from specfleet_workers.head_drafter import try_head
from specfleet_workers.scheduler.runner import PassRunner
from specfleet_workers.scheduler.scheduler import Scheduler
from specfleet_workers.scheduler.table import RUNNING_S, JobTable
from specfleet_workers.target import Target
from tests.support import models

COSTS = CostCurve((1, 8, 16), (1.0, 1.0, 2.0))
FREE_ROWS = CostCurve((1, 8), (1.0, 1.0))  # so that every job fits one pass


class Harness:
    """A scheduler on a fake clock. `passes` has the rows of each job in each pass.

    With `on_device` it samples and drafts as a worker on a GPU does.
    """

    def __init__(
        self,
        folder,
        role=Target,
        prefill_chunk=256,
        start_grammar=None,
        costs=COSTS,
        on_device=False,
        **settings,
    ):
        # Unquantised, a model drafts itself perfectly.
        exact = {"quantize": "none"} if role is Drafter else {}
        engine = models.load(folder, drafter=role is Drafter, **exact | settings)
        self.passes = []
        self.now = 0.0
        self.sabotage = lambda batch: None

        def record(batch):
            self.sabotage(batch)
            self.passes.append([part.rows.stop - part.rows.start for part in batch.segments])
            return engine.decoder(batch)

        self.parts = NO_PARTS
        if on_device:
            engine, self.parts = choose_parts(engine, is_drafter=role is Drafter)
            role = partial(role, parts=self.parts)
        self.engine = replace(engine, decoder=record)
        self.table = JobTable("w", engine.cache, start_grammar, lambda: self.now)
        cost_model = SimpleNamespace(costs=costs, record=lambda *_, **__: None)
        head = try_head(engine, (), self.parts)
        runner = PassRunner(
            self.table, self.engine, role("w", self.engine), cost_model, engine.max_rows, head
        )
        self.scheduler = Scheduler(self.table, runner, prefill_chunk)

    def receive(self, *jobs):
        """Hands over the jobs and waits for their grammars, so that all share the next pass."""
        for job in jobs:
            self.scheduler.receive(job)
        for held in self.table.requests.values():
            if held.context.masks:
                held.context.masks.use.grammar.get_ready()

    def ask(self, *messages):
        for message in messages:
            self.scheduler.receive(message)
        while self.scheduler.step():
            pass
        return self.scheduler.take_replies()

    def ask_once(self, *jobs):
        """Gives all the replies, though the requests that are answered send no further job."""
        replies = self.ask(*jobs)
        for _ in jobs:
            self.now += RUNNING_S + 0.01
            replies += self.ask()
        return replies


def header(request):
    return {"request": request, "owner": "o", "round": 0, "traceparent": ""}


def context(request, tokens, base):
    fields = {
        "base": base,
        "tokens": tokens,
        "setup": None if base else RequestSetup(1, Sampling(300)),
        "share": None if base else Share("", request),
    }
    return header(request) | fields


def verify(request, tokens, base=0, tree=None):
    return VerifyJob(**context(request, tokens, base), tree=tree or TokenTree())


def draft(request, tokens, base=0, max_depth=7):
    return DraftJob(**context(request, tokens, base), limits=TreeLimits.fixed(7, 7, max_depth))


def speculate(target, drafter, prompt, count):
    tokens, base, trees = list(prompt), 0, []
    while len(tokens) < len(prompt) + count:
        trees.append(tree := drafter.ask(draft("a", tokens[base:], base))[0].tree)
        (verdict,) = target.ask(verify("a", tokens[base:], base, tree))
        base = len(tokens)
        tokens += [*(tree.tokens[node] for node in verdict.path), verdict.bonus]
    return tokens[len(prompt) :][:count], trees


def constrained(job, regex, **options):
    spec = GrammarSpec(translate(Constraint("regex", "regex", regex)), 300, (models.EOS,))
    return job.model_copy(
        update={"setup": RequestSetup(len(job.tokens), Sampling(300), spec, **options)}
    )
