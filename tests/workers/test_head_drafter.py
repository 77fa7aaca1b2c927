"""The trees that ride on a target's verdicts."""

from unittest.mock import patch

import pytest
import torch

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling
from specfleet_workers.head_drafter import try_head
from tests.support import models
from tests.support.heads.eagle3 import Eagle3
from tests.support.heads.oracle import Oracle
from tests.support.heads.rounds import text
from tests.support.scheduling import FREE_ROWS, Harness, constrained, verify

LIMITS = TreeLimits((0.01,) * 16, max_depth=7, step_price=0.0)


def asking(job, limits=LIMITS):
    return job.model_copy(update={"head_limits": limits})


def with_oracle(folder, block=0, **options):
    with patch("specfleet_workers.engine.building.load_head", return_value=Oracle(folder, block)):
        return Harness(folder, head="oracle", **options)


def decode(target, first, num_rounds):
    """Verifies each tree that the head gives. Gives the output and the verdicts."""
    tokens, verdicts, job = list(first.tokens), [], first
    for _ in range(num_rounds):
        verdicts += target.ask(asking(job))
        verdict, base = verdicts[-1], len(tokens)
        tokens += [*(job.tree.tokens[node] for node in verdict.path), verdict.bonus]
        job = verify("a", tokens[base:], base, verdict.next_tree)
    return tokens[len(first.tokens) :], verdicts


@pytest.mark.parametrize("block", [0, 4])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_head_that_knows_the_target_is_right_at_every_depth(tiny, temperature, block):
    sampling = Sampling(300, temperature=temperature, seed=5, frequency_penalty=0.7)
    first = verify("a", text(9)).model_copy(update={"setup": RequestSetup(9, sampling)})
    tokens, verdicts = decode(with_oracle(tiny, block), first, 8)
    plain, _ = decode(Harness(tiny), first, len(tokens))
    assert tokens == plain
    done = 0
    for verdict in verdicts[:-1]:
        done += len(verdict.path) + 1
        assert verdict.first_guess == tokens[done]
    depths = [len(verdict.path) for verdict in verdicts]
    assert max(depths) == block if block else max(depths) > 4


def test_under_rejection_it_guesses_the_likeliest_token(tiny):
    sampling = Sampling(300, temperature=2.0, seed=5, verification="rejection")
    first = verify("a", text(9)).model_copy(update={"setup": RequestSetup(9, sampling)})
    tokens, verdicts = decode(with_oracle(tiny), first, 4)
    done = 0
    for verdict in verdicts:
        done += len(verdict.path) + 1
        assert verdict.first_guess == models.stock_logits(tiny, text(9) + tokens[:done]).argmax()


@pytest.mark.slow
def test_a_tree_keeps_to_the_grammar_and_steps_over_forced_text(tiny):
    grammars = GrammarPool(models.tokenizer_of(tiny), 300, (models.EOS,))
    first = constrained(verify("a", text(9)), "([0-9]{2}#%){20}", jump=True)
    try:
        with patch("specfleet_workers.head_drafter._MASK_WAIT_S", 30):
            tokens, verdicts = decode(with_oracle(tiny, start_grammar=grammars.start), first, 6)
        plain, _ = decode(Harness(tiny, start_grammar=grammars.start), first, len(tokens))
    finally:
        grammars.close()
    assert tokens == plain
    assert max(len(verdict.path) for verdict in verdicts) > 4
    guessed = {
        token for verdict in verdicts if verdict.next_tree for token in verdict.next_tree.tokens
    }
    assert set(models.tokenizer_of(tiny).decode(list(guessed))) <= set("0123456789#%")


def test_requests_share_the_steps_and_only_those_that_ask_get_a_tree(tiny, tmp_path):
    reference = Eagle3(tiny, [0, 1, 2])
    target = Harness(tiny, head=reference.save(tmp_path))
    jobs = asking(verify("a", text(9))), verify("b", text(4)), asking(verify("c", text(6)))
    with patch.object(target.engine.head, "step", wraps=target.engine.head.step) as step:
        verdicts = {verdict.request: verdict for verdict in target.ask_once(*jobs)}
    assert len(step.call_args_list[0].args[0]) == 2
    assert verdicts["b"].next_tree is None
    for job in jobs[::2]:
        verdict = verdicts[job.request]
        with torch.no_grad():
            best = int(reference([*job.tokens, verdict.bonus], ()).argmax())
        assert verdict.first_guess == best
        assert verdict.next_tree.child(ROOT, best) is not None
        assert verdict.head_s > 0


@pytest.mark.parametrize(("block", "length"), [(0, 100), (100, 9)])
def test_trees_that_would_take_much_memory_grow_a_few_at_a_time(tiny, block, length):
    target = with_oracle(tiny, block, kv_cache_gb=0.00045, prefill_chunk=1024, costs=FREE_ROWS)
    assert target.engine.cache.capacity == 864
    head, held = target.engine.head, set()

    def step(asked, wanted):
        held.update(asked)
        for stem in asked:
            stem.memo = "kept"
        counts.append(sum(stem.memo is not None for stem in held))
        return Oracle.step(head, asked, wanted)

    counts = []
    limits = TreeLimits((0.01,), max_depth=1, step_price=0.0)
    target.receive(*(asking(verify(name, text(length)), limits) for name in "abcde"))
    with patch.object(head, "step", step):
        verdicts = target.ask()
    assert counts == [2, 2, 1]
    after = models.stock_greedy(tiny, text(length), 2)[1]
    assert [verdict.first_guess for verdict in verdicts] == [after] * 5


def test_no_tree_goes_past_the_context_or_an_end_token(tiny):
    target = with_oracle(tiny)
    (verdict,) = target.ask(asking(verify("a", text(125))))
    assert max(map(verdict.next_tree.depth, range(len(verdict.next_tree)))) == 2
    setup = RequestSetup(125, Sampling(300, end_tokens=(verdict.bonus,)))
    (ended,) = target.ask_once(asking(verify("b", text(125)).model_copy(update={"setup": setup})))
    assert (ended.bonus, ended.next_tree) == (verdict.bonus, None)


@pytest.mark.parametrize(
    "fault", [RuntimeError("broken"), lambda asked, _: torch.full((1, 300), torch.nan)]
)
def test_a_head_that_fails_costs_only_the_tree(tiny, fault):
    target = with_oracle(tiny)
    with patch.object(target.engine.head, "step", side_effect=fault):
        (verdict,) = target.ask(asking(verify("a", text(9))))
    assert verdict.bonus == models.stock_greedy(tiny, text(9), 1)[0]
    assert (verdict.next_tree or TokenTree()) == TokenTree()


def test_a_head_that_fails_within_a_pass_costs_no_request_and_one_warning(tiny, tmp_path, caplog):
    target = Harness(tiny, head=Eagle3(tiny, [0, 1, 2]).save(tmp_path))
    target.engine.cache.head_slots.fill_(torch.nan)  # as memory that was never written may be
    with patch.object(target.engine.head, "absorb", side_effect=RuntimeError("broken")):
        tokens, _ = decode(target, verify("a", text(9)), 6)
    assert tokens == models.stock_greedy(tiny, text(9), 6)
    assert caplog.text.count("the head failed") == 1


@pytest.mark.parametrize("method", ["absorb", "step"])
def test_a_head_that_cannot_run_is_left_out_at_the_start(tiny, method, caplog):
    engine = with_oracle(tiny).engine
    setattr(engine.head, method, None)
    assert try_head(engine, ()) is None
    assert "serving without that head" in caplog.text
