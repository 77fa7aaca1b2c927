"""A role behind its scheduler, with no Redis, and the jobs to give it."""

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
from specfleet_workers.scheduler.scheduler import Scheduler
from specfleet_workers.target import Target
from tests.support import models


class Harness:
    def __init__(self, folder, role=Target, prefill_chunk=256, compile_grammar=None, **settings):
        engine = models.load(folder, drafter=role is Drafter, **settings)
        self.passes, self.now, self.sabotage = [], 0.0, lambda batch: None

        def record(batch):
            self.sabotage(batch)
            self.passes.append([part.rows.stop - part.rows.start for part in batch.segments])
            return engine.decoder(batch)

        self.engine = replace(engine, decoder=record)
        self.scheduler = Scheduler(
            "w",
            self.engine,
            role("w", self.engine),
            SimpleNamespace(
                costs=CostCurve((1, 8, 16), (1.0, 1.0, 2.0)), record=lambda *_, **__: None
            ),
            compile_grammar,
            prefill_chunk,
            lambda: self.now,
        )

    def ask(self, *messages):
        for message in messages:
            self.scheduler.receive(message)
        while self.scheduler.step():
            pass
        return self.scheduler.take_replies()


def header(request):
    return {"request": request, "owner": "o", "round": 0, "traceparent": ""}


def context(request, tokens, base):
    own = {
        "base": base,
        "tokens": tokens,
        "setup": None if base else RequestSetup(1, Sampling(300)),
    }
    return header(request) | own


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
