"""Requests that are sampled together against each one alone."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.protocol.messages import Failed
from specfleet_common.sampling import Sampling
from specfleet_workers.context import Context
from specfleet_workers.draft import Drafter
from specfleet_workers.sampling import guessing, verification
from specfleet_workers.scheduler import sampler
from specfleet_workers.scheduler.table import RUNNING_S
from specfleet_workers.target import Target
from tests.support import models
from tests.support.scheduling import FREE_ROWS, Harness, constrained, draft, verify

PENALTIES = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 0.3}
SAMPLINGS = [
    Sampling(300, top_logprobs=2, min_tokens=3, end_tokens=(2,), **PENALTIES),
    Sampling(300, 0, 0.7, top_k=4, top_p=0.9, logit_bias=((7, 9.0), (8, 9.0)), **PENALTIES),
    Sampling(300, 0, 1.0, verification="rejection"),
]


@pytest.fixture
def in_torch(monkeypatch):
    """Samples as on a GPU."""
    for module in (guessing, verification):
        monkeypatch.setattr(module, "can_sample_natively", lambda logits: False)


def jobs(role, samplings, count):
    """Of different seeds, prompts, outputs so far and trees, and some with a grammar."""
    for number in range(count):
        tokens, size = [7, 8, 20 + number, 8, 9][: 2 + number % 4], number % 5
        tree = TokenTree([7, 8, 8, 7], [ROOT, ROOT, 0, 1], [0.0] * 4, [False] * 4)
        job = draft(str(number), tokens)
        if role is Target:
            job = verify(str(number), tokens, tree=tree.subtree(range(size)))
        if number % 5 == 0:
            job = constrained(job, "[a-z%&]*")
        sampling = replace(samplings[number // 2 % len(samplings)], seed=number)
        yield job.model_copy(update={"setup": replace(job.setup, sampling=sampling)})


def harness_of(folder, role):
    grammars = GrammarPool(models.tokenizer_of(folder), 300, [models.EOS])
    return Harness(folder, role, start_grammar=grammars.start, costs=FREE_ROWS)


@pytest.mark.parametrize("role", [Target, Drafter])
@pytest.mark.parametrize("is_native", [False, True])
def test_a_request_gets_in_a_group_what_it_gets_alone(tiny, role, is_native, request, monkeypatch):
    if not is_native:
        request.getfixturevalue("in_torch")

    def replies(max_logits):
        monkeypatch.setattr(sampler, "_MAX_CPU_LOGITS", max_logits)
        harness = harness_of(tiny, role)
        harness.receive(*jobs(role, SAMPLINGS, 32))
        return {reply.request: reply.model_dump(exclude={"busy_s"}) for reply in harness.ask()}

    alone = replies(1)
    assert len(alone) == 32
    assert not any("reason" in reply for reply in alone.values())
    assert role is Drafter or any(len(reply["path"]) == 2 for reply in alone.values())
    assert replies(3000) == replies(2**20) == alone


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += 1
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("role", [Target, Drafter])
def test_more_requests_of_one_kind_take_no_more_operations(tiny, in_torch, role, monkeypatch):
    counts = []

    def counting(*arguments):
        with Operations() as operations:
            finishes = sampler.sample(*arguments)
        counts.append(operations.count)
        return finishes

    monkeypatch.setattr("specfleet_workers.scheduler.runner.sample", counting)
    for count in (3, 24):
        harness = harness_of(tiny, role)
        for job in jobs(role, SAMPLINGS[1:2], count):
            if not job.setup.grammar:
                harness.scheduler.receive(job)
        harness.scheduler.step()
        assert len(harness.passes[0]) > count / 2
        assert not any(isinstance(reply, Failed) for reply in harness.scheduler.take_replies())
    assert counts[0] == counts[1] > 0


def test_a_request_that_cannot_be_sampled_fails_alone(tiny, monkeypatch):
    rows = Context.rows

    def poisoned(context, paths):
        if 66 in context.tokens:
            raise ValueError("a bad matcher")
        return rows(context, paths)

    monkeypatch.setattr(Context, "rows", poisoned)
    replies = Harness(tiny).ask(*(verify(str(token), [5, token]) for token in (65, 66, 67)))
    assert {reply.request: isinstance(reply, Failed) for reply in replies} == {
        "65": False,
        "66": True,
        "67": False,
    }


def test_a_tree_too_large_to_sample_is_dropped_and_not_the_request(tiny, in_torch, monkeypatch):
    process, spoiled = verification.process, []

    def short_of_memory(logits, *arguments):
        assert not any(tensor() is not None for tensor in spoiled)
        if len(logits) > 1:
            spoiled.append(weakref.ref(half_done := logits.clone()))
            raise torch.OutOfMemoryError(f"no room beside {half_done.shape}")
        return process(logits, *arguments)

    truth = models.stock_greedy(tiny, prompt := list(range(20, 52)), 2)
    monkeypatch.setattr(verification, "process", short_of_memory)
    tree = TokenTree(truth[:1], [ROOT], [0.0], [False])
    target = Harness(tiny)
    replies = target.ask(verify("tree", prompt, tree=tree), verify("plain", prompt))
    target.now += RUNNING_S  # a first pass waits for those of running requests
    replies += target.ask()
    assert spoiled
    assert [(reply.path, reply.bonus) for reply in replies] == [([], truth[0])] * 2
