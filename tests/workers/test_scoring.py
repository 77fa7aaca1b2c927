"""A target's scores of a prompt, against transformers."""

from contextlib import closing

import pytest
import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.protocol.messages import Failed, Scored, Verified
from specfleet_workers.engine.cache.score_cache import ScoreCache
from specfleet_workers.sampling.scores import score_tokens
from tests.support import models
from tests.support.scheduling import FREE_ROWS, Harness, verify
from tests.support.scoring import assert_stock_scores, prompt_of, score, score_all

PROMPT = prompt_of(200)
KV_GB_PER_TOKEN = 512 / 1e9


def check(target, folder, prompts, start=1, num_top=2, **options):
    """Returns the rows that it took."""
    target.passes.clear()
    scores = score_all(target, prompts, start, num_top, **options)
    for name, tokens in prompts.items():
        assert_stock_scores(folder, tokens, scores[name], num_top, start)
    return sum(map(sum, target.passes))


@pytest.mark.parametrize(("kernel", "chunk"), [("auto", 7), ("auto", 256), ("portable", 50)])
def test_scores_equal_transformers_in_chunks_of_any_size(roomy, kernel, chunk):
    target = Harness(roomy, prefill_chunk=chunk, kernel=kernel)
    prompts = {str(n): prompt_of(n, seed=n) for n in (2, 16, 17, 130)}
    assert check(target, roomy, prompts, num_top=20) <= 2 + 16 + 17 + 130


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_stock_model_is_scored_too(family, tmp_path):
    folder = models.save(models.random_model(family), tmp_path)
    check(Harness(folder, prefill_chunk=16), folder, {"a": PROMPT[:40]})


@pytest.mark.slow
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_scores_equal_transformers_on_the_tuned_path(interpreter, roomy, num_ranks):
    target = Harness(roomy, prefill_chunk=24, graph_rows=16, tensor_parallel=num_ranks)
    with closing(target.engine):
        assert target.engine.tuning.tiers
        check(target, roomy, {"a": PROMPT[:60], "b": PROMPT[60:65]})
        assert check(target, roomy, {"c": [*PROMPT[:50], 7, 8, 9]}) == 5


def test_cached_kv_gives_no_scores_so_its_rows_run_again(roomy):
    target = Harness(roomy)
    target.ask(verify("plain", PROMPT))
    target.table.forget(("o", "plain"))
    assert check(target, roomy, {"a": PROMPT}) >= 199
    # As after a takeover. The page of the row before `start` has to run too.
    assert check(target, roomy, {"b": PROMPT}, start=96, num_top=3) == 200 - 80
    assert check(target, roomy, {"c": PROMPT}, start=97, num_top=4) == 200 - 96


def test_a_context_is_scored_once_for_all_its_endings(roomy):
    target = Harness(roomy, prefill_chunk=32)
    context = prompt_of(400)
    prompts = {str(n): context + prompt_of(5, seed=n) for n in range(1, 5)}
    assert check(target, roomy, prompts) < 1.5 * 400
    # The last row of a page scores the first token of the next, which is the ending's.
    assert check(target, roomy, {"later": [*context, 7, 8]}) == 18


def test_scores_are_shared_only_as_prefixes_are(roomy):
    target, without = Harness(roomy), Harness(roomy, prefix_cache=0)
    prompts = {"a": PROMPT[:40]}
    assert [check(target, roomy, prompts, salt=salt) for salt in "aba"] == [40, 40, 8]
    assert [check(without, roomy, prompts) for _ in range(2)] == [40, 40]


def test_the_scores_that_were_used_longest_ago_are_forgotten():
    cache = ScoreCache(2)
    for name in (b"a", b"b", b"c"):
        cache.add(name, [])
        cache.get(b"a")
    assert [cache.get(name) for name in (b"a", b"b", b"c")] == [[], None, []]


def test_an_evicted_prompt_is_rebuilt_and_no_token_is_scored_twice(roomy):
    target = Harness(roomy, prefill_chunk=24, prefix_cache=0)

    def evict():
        if len(target.passes) in (3, 9):
            target.table.requests["o", "a"].sequence.evict(1)

    assert check(target, roomy, {"a": PROMPT}, between=evict) > 300


def test_prompts_that_do_not_fit_together_are_scored_in_turn(roomy):
    target = Harness(roomy, prefill_chunk=24, kv_cache_gb=129 * KV_GB_PER_TOKEN)
    check(target, roomy, {str(n): prompt_of(128 - n, seed=n) for n in range(3)})


@pytest.mark.parametrize(("vocab_size", "most"), [(300, 256), (2**20, 32)])
def test_a_pass_has_few_logits_whatever_the_chunk(roomy, monkeypatch, vocab_size, most):
    monkeypatch.setattr(
        "specfleet_workers.scheduler.scheduler._MAX_SCORED_LOGITS", 2**25 * 300 // vocab_size
    )
    target = Harness(roomy, prefill_chunk=4096, costs=FREE_ROWS)
    num_rows = []
    target.sabotage = lambda batch: num_rows.append(len(batch.logit_rows))
    score_all(target, {"long": prompt_of(600)} | {str(n): prompt_of(20, n) for n in range(16)})
    assert max(num_rows) == most


def test_a_tree_shares_a_pass_with_scores_and_the_answer_follows_them(roomy):
    target = Harness(roomy)
    prompt, other = PROMPT[:32], [5, 6]
    first, second = models.stock_greedy(roomy, other, 2)
    tree = TokenTree([first], [ROOT], [0.0], [False])
    scored, verified = target.ask(score("a", prompt), verify("b", other, tree=tree))
    assert target.passes == [[32, 3]]
    assert (type(scored), verified.path, verified.bonus) == (Scored, [0], second)
    target.table.forget(("o", "b"))
    (verdict,) = target.ask(verify("a", [], base=32))
    assert (type(verdict), [verdict.bonus]) == (Verified, models.stock_greedy(roomy, prompt, 1))


def test_a_job_with_nothing_to_score_fails(roomy):
    (reply,) = Harness(roomy).ask(score("a", [5, 6], start=2))
    assert isinstance(reply, Failed)


def test_tied_tokens_share_a_rank_and_logits_must_be_finite():
    logits = torch.tensor([[1.0, 1.0, 0.0, -torch.inf]] * 2)
    first, second = score_tokens(logits, [1, 2], 20).get()
    assert (first.rank, second.rank, len(first.top)) == (1, 3, 3)
    with pytest.raises(ValueError, match="not finite"):
        score_tokens(torch.tensor([[0.0, torch.nan]]), [0], 0).get()
