"""Both roles behind the scheduler, with no Redis."""

import re

import pytest

from specfleet_common.drafting.tree import TokenTree
from specfleet_common.errors import FatalError
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.protocol.messages import (
    Ahead,
    Drafted,
    Failed,
    Miss,
    Release,
    Started,
    Verified,
)
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling
from specfleet_workers.draft import Drafter
from specfleet_workers.scheduler.table import FORGOTTEN_S, RUNNING_S, STALE_S
from specfleet_workers.target import Target
from tests.support import models
from tests.support.models import FAMILIES
from tests.support.scheduling import Harness, constrained, draft, header, speculate, verify

KV_GB_PER_TOKEN = 512 / 1e9


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_generation_equals_transformers(family, tmp_path):
    folder = models.save(models.random_model(family), tmp_path)
    prompt = list(range(20, 29))
    output, trees = speculate(Harness(folder), Harness(folder, Drafter), prompt, 40)
    assert output == models.stock_greedy(folder, prompt, 40, eos_token_id=-1)
    assert 0 < len(trees) < 20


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
    worker.now += RUNNING_S
    replies += worker.ask()
    assert sorted(worker.passes[0]) == [1, 2, 32]  # 32 rows cost four plain passes
    assert sorted(reply.request for reply in replies) == ["b", "c", "long"]


def test_a_prompt_rides_on_the_passes_of_running_requests_until_they_end(tiny):
    target, prompt = Harness(tiny, prefill_chunk=40), list(range(3, 123))
    target.ask(verify("running", [5]))
    assert target.ask(verify("new", prompt)) == []
    assert [reply.request for reply in target.ask(verify("running", [6], base=1))] == ["running"]
    (reply,) = target.ask(Release(**header("running")))
    assert target.passes == [[1], [32, 1], [32], [40], [16]]
    assert [reply.bonus] == models.stock_greedy(tiny, prompt, 1)


def test_the_last_part_of_a_prompt_waits_for_running_requests_too(tiny):
    target = Harness(tiny)
    target.ask(verify("running", [5]))
    target.ask(verify("running", [6], base=1), verify("new", list(range(3, 43))))
    target.ask(verify("running", [7], base=2))
    assert target.passes == [[1], [32, 1], [8, 1]]


def test_a_worker_without_the_base_asks_for_the_whole_context(tiny):
    target = Harness(tiny)
    assert isinstance(target.ask(verify("a", [5], base=3))[0], Miss)
    assert target.passes == []


def test_a_job_that_is_sent_twice_has_the_same_answer(tiny):
    target = Harness(tiny)
    (first,) = target.ask(verify("a", [5, 6]), verify("a", [5, 6]))
    assert isinstance(first, Verified)
    assert target.ask(verify("a", [5, 6])) == [first]
    assert target.passes == [[2]]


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
    replies = target.ask(verify("old", old), verify("young", young))
    assert [type(reply) for reply in replies] == [Verified, Verified]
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
    target.table.tidy(dead_owners=())
    assert (len(target.table.requests), target.engine.cache.pages.num_free) == (0, 4)


def test_a_drafter_without_room_answers_at_once_with_no_tree(tiny):
    drafter = Harness(tiny, Drafter, kv_cache_gb=65 * KV_GB_PER_TOKEN)
    drafter.ask(draft("old", [5] * 40))
    for job in (draft("young", [6] * 40), draft("past its context", [6] * 100)):
        (reply,) = drafter.ask(job)
        assert isinstance(reply, Drafted)
        assert len(reply.tree) == 0


@pytest.fixture(scope="module")
def grammars(tiny):
    return GrammarPool(models.tokenizer_of(tiny), 300, [models.EOS])


def test_the_drafter_drafts_under_the_mask_and_steps_over_forced_text(tiny, grammars):
    drafter = Harness(tiny, Drafter, start_grammar=grammars.start)
    (reply,) = drafter.ask(constrained(draft("a", [5]), "[01]:::[01]", jump=True))
    paths = [reply.tree.path_tokens(node) for node in range(len(reply.tree))]
    texts = models.tokenizer_of(tiny).batch_decode(paths, skip_special_tokens=True)
    assert all(re.fullmatch("[01](:{0,3}|:::[01])", text) for text in texts)
    assert max(map(len, texts)) == 5
    assert len(drafter.passes) == 2


def test_the_drafter_runs_what_lookup_expects_in_the_same_step(tiny):
    job = draft("a", [*range(20, 40), *range(20, 28)])
    drafter = Harness(tiny, Drafter)
    (reply,) = drafter.ask(
        job.model_copy(update={"setup": RequestSetup(1, Sampling(300), lookup=True)})
    )
    assert drafter.passes[0] == [len(job.tokens) + 7]
    assert len(reply.tree.follow([28, 29])) == 2


def test_logits_that_are_not_finite_fail_that_request_alone(tmp_path):
    model = models.random_model()
    model.model.embed_tokens.weight.data[66] = float("nan")
    target = Harness(folder := models.save(model, tmp_path))
    failed, good = target.ask(verify("poisoned", [5, 66]), verify("good", [5, 6]))
    assert "not finite" in failed.reason
    assert [good.bonus] == models.stock_greedy(folder, [5, 6], 1)


def test_a_worker_whose_every_pass_fails_leaves(tiny):
    target = Harness(tiny)
    target.sabotage = lambda batch: 1 / 0
    for number in range(4):
        assert isinstance(target.ask(verify(str(number), [5]))[0], Failed)
    with pytest.raises(FatalError, match="every pass fails"):
        target.ask(verify("last", [5]))


def changed(job, **fields):
    return job.model_copy(update=fields)


def test_a_request_that_breaks_its_pass_fails_alone(tiny):
    target = Harness(tiny)
    target.sabotage = lambda batch: 1 / (66 not in batch.tokens)
    replies = target.ask_once(*(verify(str(token), [5, token]) for token in range(60, 70)))
    assert [reply.request for reply in replies if isinstance(reply, Failed)] == ["66"]
    bonuses = {int(reply.request): [reply.bonus] for reply in replies if reply.request != "66"}
    assert bonuses == {t: models.stock_greedy(tiny, [5, t], 1) for t in range(60, 70) if t != 66}


def test_out_of_memory_shrinks_batches_prompts_and_trees(tiny):
    def run_out(batch):
        if len(batch.tokens) > 4:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    target, prompts = Harness(tiny), [list(range(n, n + 25)) for n in (10, 20, 30)]
    target.sabotage = run_out
    chain = TokenTree([7] * 6, list(range(-1, 5)), [0.0] * 6, [False] * 6)
    replies = target.ask_once(*(verify(str(p[0]), p, tree=chain) for p in prompts))
    assert [[reply.bonus] for reply in replies] == [
        models.stock_greedy(tiny, p, 1) for p in prompts
    ]


def test_a_quarantined_job_is_announced_first_and_shares_no_pass(tiny):
    target, steps = Harness(tiny), []
    for name, quarantined in (("plain", False), ("first", True), ("second", True)):
        target.scheduler.receive(changed(verify(name, [5]), quarantined=quarantined))
    while target.scheduler.step():
        steps.append([(type(reply), reply.request) for reply in target.scheduler.take_replies()])
    assert steps[:4] == [[(kind, n)] for n in ("first", "second") for kind in (Started, Verified)]
    assert target.passes == [[1], [1], [1]]


def test_others_get_their_passes_between_two_quarantined_jobs(tiny):
    target = Harness(tiny)
    target.sabotage = lambda batch: setattr(target, "now", target.now + 1)
    jobs = [
        changed(verify(name, [5]), quarantined=name != "plain")
        for name in ("first", "second", "plain")
    ]
    verdicts = [reply.request for reply in target.ask(*jobs) if isinstance(reply, Verified)]
    assert verdicts == ["first", "plain", "second"]


def test_a_bulk_request_gives_its_kv_to_a_later_interactive_one(tiny):
    target = Harness(tiny, kv_cache_gb=65 * KV_GB_PER_TOKEN)
    target.ask(
        changed(verify("bulk", [5] * 30), bulk=True), changed(verify("more", [7] * 30), bulk=True)
    )
    assert target.engine.cache.pages.num_free == 0
    (reply,) = target.ask(verify("interactive", [6] * 30))
    assert (type(reply), reply.request) == (Verified, "interactive")


def test_a_dead_owners_requests_are_freed(tiny):
    target = Harness(tiny)
    target.ask(verify("a", [5] * 20), changed(verify("b", [5]), owner="alive"))
    target.table.tidy(dead_owners={"o"})
    assert target.table.owners == {"alive"}
    assert target.engine.cache.pages.num_free == len(target.engine.cache.pages) - 1


def test_a_job_that_overtakes_another_brings_its_tokens_along(tiny):
    target = Harness(tiny)
    (reply,) = target.ask(verify("a", [5, 6]), changed(verify("a", [7], base=2), round=1))
    assert (reply.round, [reply.bonus]) == (1, models.stock_greedy(tiny, [5, 6, 7], 1))


def test_what_was_drafted_ahead_survives_the_commit(tmp_path):
    model = models.random_model()
    model.lm_head.weight.data *= 20  # so that it is sure of its guesses
    tiny = models.save(model, tmp_path)
    drafter, prompt = Harness(tiny, Drafter, kernel="portable"), list(range(20, 29))
    truth = models.stock_greedy(tiny, prompt, 8, eos_token_id=-1)
    first, *later = drafter.ask(changed(draft("a", prompt, max_depth=2), ahead=True))
    assert isinstance(first, Drafted)
    assert {type(reply) for reply in later} == {Ahead}
    committed = truth[: len(first.tree.follow(truth)) + 1]
    assert len(later[-1].tree.follow(truth)) > len(committed)

    drafter.passes.clear()
    job = changed(draft("a", committed, base=len(prompt), max_depth=1), round=1)
    (reply,) = drafter.ask(job)
    assert (drafter.passes, reply.first_guess) == ([], truth[len(committed)])
    (reply,) = drafter.ask(
        changed(draft("a", truth[len(committed) : 7], base=len(prompt + committed)), round=2)
    )
    assert reply.first_guess == truth[7]  # from KV that has moved twice


def test_a_request_that_fills_the_cache_lends_its_end_to_a_small_one(tiny):
    target = Harness(tiny, kv_cache_gb=129 * KV_GB_PER_TOKEN, prefix_cache=0)
    large = list(range(3, 123))
    target.ask(verify("large", large))
    (reply,) = target.ask(verify("small", [5] * 20), verify("large", [9], base=120))
    assert [reply.bonus] == models.stock_greedy(tiny, [5] * 20, 1)
    (reply,) = target.ask(Release(**header("small")))
    assert target.passes[-1] == [121 - 96]
    assert [reply.bonus] == models.stock_greedy(tiny, [*large, 9], 1)


def test_small_requests_cannot_keep_a_large_one_from_the_cache_for_ever(tiny, monkeypatch):
    monkeypatch.setattr("specfleet_workers.scheduler.table.STARVED_PASSES", 5)
    target = Harness(tiny, kv_cache_gb=65 * KV_GB_PER_TOKEN)
    target.receive(verify("large", [6] * 60))
    answered = [reply.request for reply in target.ask(verify("small", [5]))]
    for base in range(1, 6):
        answered += [reply.request for reply in target.ask(verify("small", [5], base=base))]
    assert answered == [*["small"] * 5, "large"]
