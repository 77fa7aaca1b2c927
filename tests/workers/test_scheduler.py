"""Both roles behind the scheduler, with no Redis."""

from dataclasses import replace

import pytest

from common.families import SUPPORTED
from common.messages import Drafted, DraftJob, Failed, Miss, Release, Verified, VerifyJob
from common.sampling import Sampling
from common.tree import TokenTree
from tests.support import models
from workers.draft import Drafter
from workers.scheduler import FORGOTTEN_S, STALE_S, Scheduler
from workers.target import Target

KV_GB_PER_TOKEN = 512 / 1e9


class Harness:
    def __init__(self, folder, role=Target, prefill_chunk=256, **settings):
        engine = models.load(folder, drafter=role is Drafter, **settings)
        self.passes, self.now = [], 0.0

        def record(batch):
            self.passes.append([part.rows.stop - part.rows.start for part in batch.segments])
            return engine.decoder(batch)

        self.engine = replace(engine, decoder=record)
        self.scheduler = Scheduler(
            "w", self.engine, role("w", self.engine), prefill_chunk, lambda: self.now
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
    own = {"base": base, "tokens": tokens, "num_prompt_tokens": 1, "sampling": Sampling(300)}
    return header(request) | own


def verify(request, tokens, base=0, tree=None):
    return VerifyJob(**context(request, tokens, base), tree=tree or TokenTree())


def draft(request, tokens, base=0, max_depth=7):
    return DraftJob(**context(request, tokens, base), max_nodes=7, max_depth=max_depth)


def speculate(target, drafter, prompt, count):
    tokens, base, trees = list(prompt), 0, []
    while len(tokens) < len(prompt) + count:
        trees.append(tree := drafter.ask(draft("a", tokens[base:], base))[0].tree)
        (verdict,) = target.ask(verify("a", tokens[base:], base, tree))
        base = len(tokens)
        tokens += [*(tree.tokens[node] for node in verdict.path), verdict.bonus]
    return tokens[len(prompt) :][:count], trees


@pytest.mark.parametrize("family", SUPPORTED)
def test_a_whole_generation_equals_transformers(family, tmp_path):
    folder = models.save(models.random_model(family), tmp_path)
    prompt = list(range(20, 29))
    output, trees = speculate(Harness(folder), Harness(folder, Drafter), prompt, 40)
    assert output == models.stock_greedy(folder, prompt, 40, eos_token_id=-1)
    assert len(trees) < 20


def test_trees_branch_and_no_committed_token_is_run_twice(tiny, fair):
    target, prompt = Harness(tiny), list(range(20, 29))
    output, trees = speculate(target, Harness(fair, Drafter), prompt, 80)
    assert output == models.stock_greedy(tiny, prompt, 80, eos_token_id=-1)
    assert any(len(set(tree.parents)) < len(tree) for tree in trees)
    assert target.passes[1:] == [[1 + len(tree)] for tree in trees[1:]]


@pytest.mark.parametrize(("role", "job"), [(Target, verify), (Drafter, draft)])
def test_whatever_waits_shares_a_pass_and_a_long_prompt_goes_in_chunks(tiny, role, job):
    worker = Harness(tiny, role, prefill_chunk=40)
    replies = worker.ask(job("long", list(range(3, 103))), job("b", [5, 6]), job("c", [7]))
    assert worker.passes[0] == [40, 2, 1]
    assert [rows[0] for rows in worker.passes[:3]] == [40, 40, 20]
    assert sorted(reply.request for reply in replies) == ["b", "c", "long"]


def test_a_worker_without_the_base_asks_for_the_whole_context(tiny):
    target = Harness(tiny)
    assert isinstance(target.ask(verify("a", [5], base=3))[0], Miss)
    assert target.passes == []


def test_a_job_that_is_sent_twice_has_the_same_answer(tiny):
    target = Harness(tiny)
    (first,) = target.ask(verify("a", [5, 6]), verify("a", [5, 6]))
    assert target.ask(verify("a", [5, 6])) == [first]


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        (verify("bad", [10**9]), "vocabulary"),
        (verify("bad", [5] * 129), "context"),
        (verify("bad", []), "empty"),
        (draft("bad", [5]), "verify jobs"),
    ],
)
def test_a_bad_job_fails_alone(tiny, job, problem):
    failed, verified = Harness(tiny).ask(job, verify("good", [5]))
    assert isinstance(failed, Failed)
    assert problem in failed.reason
    assert isinstance(verified, Verified)


def test_when_kv_is_full_the_younger_waits_or_is_rebuilt(tiny):
    target = Harness(tiny, kv_cache_gb=65 * KV_GB_PER_TOKEN)
    old, young = list(range(3, 35)), list(range(50, 82))
    assert len(target.ask(verify("old", old), verify("young", young))) == 2
    replies = target.ask(verify("young", [9], base=32), verify("old", [9], base=32))
    assert [reply.request for reply in replies] == ["old"]
    (reply,) = target.ask(Release(**header("old")))
    assert [reply.bonus] == models.stock_greedy(tiny, [*young, 9], 1)


def test_a_request_whose_owner_has_gone_quiet_gives_way_and_is_forgotten(tiny):
    target = Harness(tiny, kv_cache_gb=65 * KV_GB_PER_TOKEN)
    target.ask(verify("orphan", [5] * 60))
    assert target.ask(verify("next", [6] * 60)) == []
    target.now += STALE_S + 1
    assert [reply.request for reply in target.ask()] == ["next"]
    target.now += FORGOTTEN_S + 1
    target.ask()
    assert (len(target.scheduler), target.engine.cache.num_free_pages) == (0, 4)


def test_a_drafter_without_room_answers_at_once_with_no_tree(tiny):
    drafter = Harness(tiny, Drafter, kv_cache_gb=65 * KV_GB_PER_TOKEN)
    drafter.ask(draft("old", [5] * 40))
    for job in (draft("young", [6] * 40), draft("past its context", [6] * 100)):
        (reply,) = drafter.ask(job)
        assert isinstance(reply, Drafted)
        assert len(reply.tree) == 0
