"""Trees that a drafter grows on the device, against the host's loop and transformers."""

from dataclasses import replace

import pytest

from specfleet_common.drafting.tree import ROOT
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.protocol.messages import Ahead, Drafted
from specfleet_common.sampling import Sampling
from specfleet_workers.draft import Drafter
from specfleet_workers.sampling.device import sampler
from specfleet_workers.sampling.guessing import MAX_CHILDREN, best_guesses
from tests.support import models
from tests.support.on_device import LIMITS, harness_on, with_sampling
from tests.support.scheduling import Harness, constrained, draft

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

PROMPT = list(range(20, 34))  # so that a tree's nodes cross into the next page
GREEDY = Sampling(300)
SAMPLED = Sampling(300, 5, 1.5, top_k=20, repetition_penalty=1.3, frequency_penalty=2.0)


def job_of(name, tokens, sampling=GREEDY, **fields):
    return with_sampling(draft(name, tokens), sampling, **{"limits": LIMITS} | fields)


def later_job(name, tokens, base, **fields):
    return draft(name, tokens, base).model_copy(update={"limits": LIMITS, "round": 1} | fields)


def held(harness, name):
    return next(one for key, one in harness.table.requests.items() if key.request == name)


def assert_guesses_are_the_hosts(folder, request, count):
    """The host samples transformers' logits, at each node that has been run."""
    context, known = request.context, request.task.known
    assert len(known) == count
    for path, guesses in known.items():
        logits = models.stock_logits(folder, [*context.tokens, *path])[None]
        rows = context.rows([list(path)])
        (ranked,) = best_guesses([logits], [rows], [context.setup.sampling], MAX_CHILDREN)
        (expected,) = ranked.get()
        likely = [pair for pair in expected if pair[1] > 1e-4]
        assert [guess.token for guess in guesses[: len(likely)]] == [token for token, _ in likely]
        assert guesses[0].confidence == pytest.approx(expected[0][1], abs=1e-3)


def test_requests_of_other_settings_and_depths_share_a_loop_and_get_the_hosts_guesses(device, tiny):
    drafter = harness_on(device, tiny, Drafter)
    shallow = replace(LIMITS, max_depth=2)
    replies = drafter.ask(job_of("a", PROMPT[:3], limits=shallow), job_of("b", PROMPT, SAMPLED))
    assert drafter.passes == [[3, 14]]
    assert [max(reply.tree.depths()) for reply in replies] == [2, 3]
    assert_guesses_are_the_hosts(tiny, held(drafter, "a"), 1 + 2)
    assert_guesses_are_the_hosts(tiny, held(drafter, "b"), 1 + 2 + 2)

    # The next round keeps the KV that the device wrote on a side branch.
    side = list(held(drafter, "b").task.known)[-1]
    assert side[1] != held(drafter, "b").task.known[side[:1]][0].token
    drafter.ask(later_job("b", [*side, 77], len(PROMPT)))
    assert drafter.passes[1:] == [[1]]
    assert_guesses_are_the_hosts(tiny, held(drafter, "b"), 5)


def test_a_tree_is_pruned_as_the_hosts_loop_would_have_grown_it(device, tiny):
    limits = replace(LIMITS, prices=(1e-6,) * 5, max_depth=2, step_nodes=4)
    job = job_of("a", PROMPT[:3], limits=limits)
    (ours,), (theirs,) = harness_on(device, tiny, Drafter).ask(job), Harness(tiny, Drafter).ask(job)
    assert (len(ours.tree), max(ours.tree.depths())) == (5, 2)  # of twelve guesses
    assert (ours.tree.tokens, ours.tree.parents) == (theirs.tree.tokens, theirs.tree.parents)
    assert ours.first_guess == theirs.first_guess


def test_a_kept_tree_grows_on_below_its_likeliest_leaf(device, tiny):
    drafter = harness_on(device, tiny, Drafter)
    limits = replace(LIMITS, step_nodes=1, max_depth=2)
    (first,) = drafter.ask(job_of("a", PROMPT[:3], limits=limits))
    (second,) = drafter.ask(later_job("a", [first.first_guess], 3))
    assert drafter.passes == [[3], [2]]  # two of the new root's children
    assert max(second.tree.depths()) == 3
    assert_guesses_are_the_hosts(tiny, held(drafter, "a"), 1 + 2 + 2)


def test_under_a_grammar_or_rejection_it_steps_while_a_neighbour_loops(device, tiny):
    grammars = GrammarPool(models.tokenizer_of(tiny), 300, [models.EOS])
    limits = replace(LIMITS, max_depth=2)
    jobs = (
        constrained(draft("digits", PROMPT[:2]), "[0-9]*").model_copy(update={"limits": limits}),
        job_of("draws", PROMPT[:2], Sampling(300, 1, 1.0, verification="rejection"), limits=limits),
        job_of("free", PROMPT[:2], limits=limits),
    )
    trees = []
    try:
        for harness in (
            harness_on(device, tiny, Drafter, start_grammar=grammars.start),
            Harness(tiny, Drafter, start_grammar=grammars.start),
        ):
            harness.receive(*jobs)
            replies = harness.ask()
            trees.append({one.request: (one.tree.tokens, one.tree.parents) for one in replies})
            if harness.parts.model_loop:
                assert replies[0].request == "free"
                assert [len(rows) for rows in harness.passes[:2]] == [3, 2]
    finally:
        grammars.close()
    ours, theirs = trees
    assert (ours["digits"], ours["draws"]) == (theirs["digits"], theirs["draws"])
    text = models.tokenizer_of(tiny).decode(ours["digits"][0], skip_special_tokens=True)
    assert text.isdigit()


def test_drafting_ahead_goes_on_from_the_devices_tree_a_step_at_a_time(device, tiny):
    drafter = harness_on(device, tiny, Drafter)
    limits = replace(LIMITS, step_nodes=1, max_depth=2)
    drafter.receive(job_of("a", PROMPT[:2], limits=limits, ahead=True))
    for _ in range(2):
        drafter.scheduler.step()
    assert [type(reply) for reply in drafter.scheduler.take_replies()] == [Drafted, Ahead]
    assert_guesses_are_the_hosts(tiny, held(drafter, "a"), 3)


def test_without_pages_for_a_level_the_tree_ends_above_it(device, tiny):
    drafter = harness_on(device, tiny, Drafter, kv_cache_gb=16 * 512 / 1e9)
    assert drafter.engine.cache.capacity == 16
    (reply,) = drafter.ask(job_of("a", PROMPT[:13]))
    assert max(reply.tree.depths()) == 2
    assert_guesses_are_the_hosts(tiny, held(drafter, "a"), 3)


def test_with_more_requests_than_a_step_has_rows_each_takes_the_hosts_steps(device, tiny):
    drafter = harness_on(device, tiny, Drafter, graph_rows=1)
    limits = replace(LIMITS, prices=(1e-6,) * 2, max_depth=2, step_nodes=1)
    replies = drafter.ask(*(job_of(name, PROMPT[:2], limits=limits) for name in "ab"))
    assert drafter.passes[:2] == [[2, 2], [1, 1]]
    assert all(reply.tree.child(ROOT, reply.first_guess) is not None for reply in replies)


def test_settings_too_large_for_the_graphs_table_still_loop(device, tiny, monkeypatch):
    monkeypatch.setattr(sampler, "_MIN_ROWS", 1)
    monkeypatch.setattr(sampler, "_SPARE_NUMBERS", 0)
    drafter = harness_on(device, tiny, Drafter, graph_rows=1)
    biased = Sampling(300, logit_bias=tuple((token, token / 50) for token in range(300)))
    assert len(drafter.parts.sampler.fixed.numbers) < 3 * 300
    drafter.ask(job_of("a", PROMPT[:2], biased))
    assert drafter.passes == [[2]]
    assert_guesses_are_the_hosts(tiny, held(drafter, "a"), 3)
