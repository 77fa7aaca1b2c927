"""A role behind its scheduler, with no Redis, and the jobs to give it."""

from concurrent.futures import wait
from dataclasses import replace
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
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling
from specfleet_workers.draft import Drafter
from specfleet_workers.scheduler.runner import PassRunner
from specfleet_workers.scheduler.scheduler import Scheduler
from specfleet_workers.scheduler.table import JobTable
from specfleet_workers.target import Target
from tests.support import models

COSTS = CostCurve((1, 8, 16), (1.0, 1.0, 2.0))


class Harness:
    """A scheduler on a fake clock. `passes` has the rows of each job in each pass."""

    def __init__(self, folder, role=Target, prefill_chunk=256, compile_grammar=None, **settings):
        engine = models.load(folder, drafter=role is Drafter, **settings)
        self.passes = []
        self.now = 0.0
        self.sabotage = lambda batch: None

        def record(batch):
            self.sabotage(batch)
            self.passes.append([part.rows.stop - part.rows.start for part in batch.segments])
            return engine.decoder(batch)

        self.engine = replace(engine, decoder=record)
        self.table = JobTable("w", engine.cache, compile_grammar, lambda: self.now)
        cost_model = SimpleNamespace(costs=COSTS, record=lambda *_, **__: None)
        runner = PassRunner(
            self.table, self.engine, role("w", self.engine), cost_model, engine.max_rows
        )
        self.scheduler = Scheduler(self.table, runner, prefill_chunk)

    def receive(self, *jobs):
        """Hands over the jobs and waits for their grammars, so that all share the next pass."""
        for job in jobs:
            self.scheduler.receive(job)
        wait(held.context.start for held in self.table.requests.values() if held.context.start)

    def ask(self, *messages):
        for message in messages:
            self.scheduler.receive(message)
        while self.scheduler.step():
            pass
        return self.scheduler.take_replies()


def header(request):
    return {"request": request, "owner": "o", "round": 0, "traceparent": ""}


def context(request, tokens, base):
    fields = {
        "base": base,
        "tokens": tokens,
        "setup": None if base else RequestSetup(1, Sampling(300)),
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
