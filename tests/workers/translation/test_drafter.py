"""A drafter that says what the target says, in other tokens, should nearly always be right."""

from dataclasses import replace
from functools import cache

import pytest

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.grammar.constraint import Constraint, translate
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.grammar.state import GrammarSpec
from specfleet_common.model.card import load_card
from specfleet_common.protocol.messages import Ahead, Release
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import LogitBias, Sampling
from specfleet_common.settings import TargetSettings
from specfleet_workers.translation.drafter import TranslatingDrafter
from specfleet_workers.translation.translator import Translator
from tests.support import models, vocabularies
from tests.support.scheduling import Harness, draft, header, verify

DEPTH = 3
LIMITS = TreeLimits((0.0,) * 12, DEPTH, step_price=0.0)


@cache
def card_of(folder):
    return load_card(TargetSettings(model_name=folder))


class Pair:
    """A target and a translating drafter."""

    def __init__(self, target, drafter, pool=None, **settings):
        self.card = card_of(target)
        translator = Translator(card_of(drafter), self.card)
        start = pool and pool.start
        self.target = Harness(target, start_grammar=start, kv_cache_gb=0.02)
        self.drafter = Harness(
            drafter,
            lambda name, engine: TranslatingDrafter(name, engine, translator),
            start_grammar=start,
            kv_cache_gb=0.02,
            **settings,
        )

    def decode(self, prompt, count, grammar=None, *, limits=LIMITS, ahead=False, **sampling):
        """Gives the answer, and each round's replies from the drafter with its accepted path."""
        setup = RequestSetup(len(prompt), Sampling(self.card.vocab_size, **sampling), grammar)
        tokens, base, rounds = list(prompt), 0, []
        while len(tokens) < len(prompt) + count:
            fields = {"setup": None if base else setup, "round": len(rounds)}
            job = draft("a", tokens[base:], base)
            self.drafter.receive(job.model_copy(update=fields | {"limits": limits, "ahead": ahead}))
            replies = self.drafter.ask()
            tree = replies[0].tree
            self.target.receive(verify("a", tokens[base:], base, tree).model_copy(update=fields))
            (verdict,) = self.target.ask()
            base = len(tokens)
            tokens += [*(tree.tokens[node] for node in verdict.path), verdict.bonus]
            rounds.append((replies, verdict.path))
        for worker in (self.target, self.drafter):
            worker.ask(Release(**header("a")))
        return tokens[len(prompt) :][:count], rounds


def share_accepted(rounds, depth=DEPTH):
    return sum(len(path[:depth]) for _, path in rounds) / len(rounds) / depth


@pytest.fixture(scope="module")
def speakers(tmp_path_factory):
    @cache
    def save(name, is_byte_level=True):
        merges = getattr(vocabularies, f"{name}_MERGES")
        folder = tmp_path_factory.mktemp("speaker")
        return vocabularies.save_speaker(folder, merges, is_byte_level=is_byte_level)

    return save


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1, "seed": 5},
        {"temperature": 0.8, "seed": 6, "top_p": 0.9, "presence_penalty": 1.5},
        {"repetition_penalty": 1.5, "logit_bias": LogitBias([40, 41, 270], [6, 5, 7])},
    ],
)
def test_the_target_itself_under_shuffled_ids_is_accepted(tiny, permuted, sampling):
    pair = Pair(tiny, permuted)
    prompt = models.tokenizer_of(tiny).encode("the quick brown fox")
    tokens, rounds = pair.decode(prompt, 80, **sampling)
    assert tokens == pair.decode(prompt, 80, limits=replace(LIMITS, max_depth=0), **sampling)[0]
    assert share_accepted(rounds) > 0.9


@pytest.mark.slow
def test_a_grammar_steers_it_to_tokens_that_it_thinks_unlikely(tiny, permuted):
    card = card_of(tiny)
    pool = GrammarPool(card.tokenizer, card.vocab_size, card.eos_tokens)
    source = translate(Constraint("regex", "regex", "([0-4] (red|blue|[x-z]),){40}"))
    try:
        pair = Pair(tiny, permuted, pool)
        _, rounds = pair.decode([5, 6], 60, GrammarSpec(source, 300, (models.EOS,)))
    finally:
        pool.close()
    assert share_accepted(rounds) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        (("FIRST",), ("SECOND",)),
        (("SECOND",), ("FIRST",)),
        (("FIRST",), ("SECOND", False)),
        (("SECOND", False), ("FIRST",)),
    ],
)
def test_the_same_language_under_other_merges_is_accepted_with_the_shared_noise(
    speakers, target, drafter
):
    pair = Pair(speakers(*target), speakers(*drafter))
    prompt = pair.card.tokenizer.encode("ab cd")
    tokens, rounds = pair.decode(prompt, 120, temperature=1, seed=1)
    assert {f" {word}" for word in pair.card.tokenizer.decode(tokens).split()[1:-1]} == set(
        vocabularies.WORDS
    )
    # A leaf has no row, and only its row could tell that it begins a longer token.
    assert share_accepted(rounds, DEPTH - 1) > 0.9


@pytest.mark.slow
def test_a_round_runs_few_rows_however_long_the_text_and_a_repeat_borrows_its_prompt(speakers):
    pair = Pair(speakers("FIRST"), speakers("SECOND"))
    prompt = pair.card.tokenizer.encode("".join(vocabularies.WORDS) * 12)
    rows = []
    for count in (1, 1, 40):
        pair.drafter.passes.clear()
        _, rounds = pair.decode(prompt, count, temperature=1)
        rows.append(sum(size for (size,) in pair.drafter.passes) / len(rounds))
    assert rows[0] > 3 * 48
    assert max(rows[1:]) < 48


@pytest.mark.slow
def test_what_it_drafted_ahead_holds_the_next_tokens_and_spares_the_next_job_a_pass(tiny, permuted):
    pair = Pair(tiny, permuted)
    limits = replace(LIMITS, prices=(0.0, 0.0), max_depth=2)
    tokens, rounds = pair.decode([5, 6], 30, limits=limits, ahead=True, temperature=0.3)
    start = num_held = 0
    for (*_, last), path in rounds:
        num_held += isinstance(last, Ahead) and len(last.tree.follow(tokens[start:])) > len(path)
        start += len(path) + 1
    num_spared = sum(replies[0].busy_s == 0 for replies, _ in rounds)
    assert min(num_held, num_spared) > len(rounds) / 2


@pytest.mark.slow
def test_under_rejection_it_guesses_and_draws_nothing(speakers):
    pair = Pair(speakers("SECOND"), speakers("FIRST"))
    prompt = pair.card.tokenizer.encode(" ab")
    _, rounds = pair.decode(prompt, 60, temperature=1, verification="rejection")
    assert [replies[0].draws for replies, _ in rounds] == [[]] * len(rounds)
    assert share_accepted(rounds) > 0.2


@pytest.mark.slow
def test_it_stops_where_its_own_tokens_fill_its_context(speakers):
    pair = Pair(speakers("FIRST"), speakers("SECOND"), max_context=40)
    prompt = pair.card.tokenizer.encode(" cde" * 10)
    assert len(prompt) == 10  # and 30 of the drafter's
    _, rounds = pair.decode(prompt, 20, temperature=1)
    assert len(rounds[0][0][0].tree) > 0
    assert (len(rounds[-1][0][0].tree), rounds[-1][0][0].first_guess) == (0, None)
