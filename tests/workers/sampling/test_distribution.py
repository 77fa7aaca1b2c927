"""Both rules against exact sequence probabilities, through the real drafter and target.

The models are small tables, so the probability of every sequence can be computed.
"""

import itertools
import math
import random
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from specfleet_common.drafting.acceptance import Acceptance
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.merge import TreeMerger
from specfleet_common.drafting.sources import Hint
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.protocol.messages import DraftJob, VerifyJob
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Draws, Sampling
from specfleet_orchestrator.rounds.graft import graft
from specfleet_orchestrator.rounds.planner import JumpPlanner
from specfleet_workers.context import Context
from specfleet_workers.draft import Drafter
from specfleet_workers.sampling.logits import Rows
from specfleet_workers.sampling.verification import Proposal, verify
from specfleet_workers.target import Target

HEADER = {"request": "r", "owner": "o", "round": 0, "traceparent": ""}
PROMPT, LENGTH, SAMPLES = [0, 1, 2, 0], 3, 700
# Row t is the distribution after token t.
P = torch.tensor([[0.3, 0.4, 0.3], [0.5, 0.3, 0.2], [0.2, 0.25, 0.55]])
Q = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.45, 0.35, 0.2]])
CACHE = SimpleNamespace(capacity=99, pages=SimpleNamespace(max_idle=0))
ENGINE = SimpleNamespace(vocab_size=3, max_context=99, cache=CACHE)


def p_value(observed, expected):
    """Of a chi-square test. An outcome that should never occur fails it outright."""
    total, possible = observed.total(), {k: p for k, p in expected.items() if p > 0}
    if not observed.keys() <= possible.keys():
        return 0.0
    assert total
    chi_square = sum((observed[k] - total * p) ** 2 / (total * p) for k, p in possible.items())
    halves = torch.tensor([len(possible) - 1, chi_square], dtype=torch.float64) / 2
    return float(torch.special.gammaincc(*halves))


class Rule:
    """A grammar state: after a 0 comes a 1, and a 2 is not followed by a 1."""

    spec = SimpleNamespace(eos_tokens=())
    closers = 0
    error = None
    use = SimpleNamespace(impatient=nullcontext)

    def __init__(self, last=None):
        self.mask = {0: 0b010, 2: 0b101}.get(last, 0b111)
        self.forced = 1 if last == 0 else None

    def allows(self, token):
        return bool(self.mask >> token & 1)

    def fetch(self, states, **_):
        pass

    def after(self, token):
        return Rule(token)

    def after_all(self, tokens):
        return Rule(tokens[-1]) if tokens else self


class Tokens:
    """A sequence without KV."""

    num_borrowed = 0

    def commit(self, base, tokens):
        self.tree = TokenTree()


def run(role, table, job, setup, state):
    context = Context(setup, Tokens(), None)
    context.tokens, context.grammar = list(job.tokens), state
    task, num_run, reply = role.begin(job, context, None), ROOT, None
    assert task.start() is None
    while reply is None:
        tree = context.sequence.tree
        last = [job.tokens[-1] if n == ROOT else tree.tokens[n] for n in range(num_run, len(tree))]
        num_run, reply = len(tree), role.advance([task], [table[last].log()])[0].get()
    return reply


class Stubborn:
    """A source that is sure of a 2, wherever it is asked."""

    def hints(self, path, allows):
        return [Hint(2, "prediction", 0, 0.9)]


def merged(draft, setup):
    """Merges as the orchestrator does, with room for more nodes than the drafter had."""
    limits = TreeLimits.fixed(5, 5, 3)
    trees = {"model": draft.tree}
    merger = TreeMerger(limits, lambda: limits, setup, Acceptance(), None, trees, [Stubborn()])
    if draft.draws:
        merger.keep_whole("model")
    return merger.grow()


def generate(drafter, setup, limits, masked, merges=False):
    tokens, accepted = list(PROMPT), 0
    while len(tokens) < len(PROMPT) + LENGTH:
        state = Rule().after_all(tokens[len(PROMPT) :]) if masked else None
        job = HEADER | {"base": 0, "tokens": tokens}
        draft = run(drafter, Q, DraftJob(**job, limits=limits), setup, state)
        tree = merged(draft, setup) if merges else draft.tree
        if masked:
            tree, _ = graft(tree, state, [], JumpPlanner(lambda _: b"x", 9), limits, "exact")
        check = VerifyJob(**job, tree=tree, draws=draft.draws)
        verdict = run(Target("t", ENGINE), P, check, setup, state)
        tokens += [*(tree.tokens[node] for node in verdict.path), verdict.bonus]
        accepted += len(verdict.path)
    return tuple(tokens[len(PROMPT) :][:LENGTH]), accepted


def exact(temperature, top_k, masked):
    def step(before):
        p = [float(x) ** (1 / temperature) for x in P[(PROMPT + before)[-1]]]
        if masked:
            p = [x * Rule().after_all(before).allows(token) for token, x in enumerate(p)]
        p = [x * (x >= sorted(p)[-top_k]) for x in p]
        return [x / sum(p) for x in p]

    return {
        tokens: math.prod(step(list(tokens[:place]))[tokens[place]] for place in range(LENGTH))
        for tokens in itertools.product(range(3), repeat=LENGTH)
    }


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["match", "rejection"])
@pytest.mark.parametrize(
    ("limits", "temperature", "top_k", "masked"),
    [
        pytest.param(TreeLimits.fixed(1, 2, 2), 1.0, 3, False, id="short chains"),
        pytest.param(TreeLimits.fixed(5, 5, 2), 1.0, 3, False, id="pruned trees"),
        pytest.param(TreeLimits.fixed(4, 6, 3), 1.0, 3, True, id="masks and grafts"),
        pytest.param(TreeLimits.fixed(5, 5, 2), 0.7, 2, False, id="truncation"),
    ],
)
def test_sequences_have_the_targets_probabilities(rule, limits, temperature, top_k, masked):
    drafter, observed, accepted = Drafter("d", ENGINE), Counter(), 0
    for seed in range(SAMPLES):
        sampling = Sampling(3, seed, temperature, top_k, verification=rule)
        setup = RequestSetup(len(PROMPT), sampling, jump=True, lookup=True)
        tokens, count = generate(drafter, setup, limits, masked)
        observed[tokens] += 1
        accepted += count
    assert p_value(observed, exact(temperature, top_k, masked)) > 0.001
    assert accepted > SAMPLES / 2


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["match", "rejection"])
def test_another_sources_nodes_leave_those_probabilities_alone(rule):
    drafter, observed = Drafter("d", ENGINE), Counter()
    for seed in range(SAMPLES):
        setup = RequestSetup(len(PROMPT), Sampling(3, seed, 1.0, verification=rule))
        tokens, _ = generate(drafter, setup, TreeLimits.fixed(1, 2, 2), masked=False, merges=True)
        observed[tokens] += 1
    assert p_value(observed, exact(1.0, 3, masked=False)) > 0.001


def first_tokens(p, q, rule, children):
    """`children` gives the drawn siblings; `rule` is one of ours or a function."""
    observed = Counter()
    for seed in range(SAMPLES):
        coin = random.Random(seed)
        drawn = children(coin)
        if callable(rule):
            observed[rule(drawn, coin)] += 1
            continue
        tree = TokenTree()
        for token in drawn:
            tree.add(ROOT, token)
        draws = [Draws([], [0, 1], [math.log(x) for x in q], tree.tokens[:])] if q else []
        rows = Rows([0], 1, [tree.path_tokens(node) for node in range(ROOT, len(tree))])
        logits = torch.tensor([p] * (len(tree) + 1)).log()
        verdict = verify(
            [Proposal(tree, rows, Sampling(2, seed, 1.0, verification=rule), draws)], logits
        )[0].get()
        observed[tree.tokens[verdict.path[0]] if verdict.path else verdict.bonus] += 1
    return observed


def sampled_siblings(coin):
    return [0, 1] if coin.random() < 0.9 else [1, 0]


@pytest.mark.parametrize("rule", ["match", "rejection"])
def test_top_children_and_sampled_siblings_leave_the_distribution_alone(rule):
    observed = first_tokens([0.51, 0.49], None, rule, lambda coin: [0, 1])
    assert p_value(observed, {0: 0.51, 1: 0.49}) > 0.001
    observed = first_tokens([0.5, 0.5], [0.9, 0.1], rule, sampled_siblings)
    assert p_value(observed, {0: 0.5, 1: 0.5}) > 0.001


def test_the_same_test_rejects_a_coin_a_node_and_the_longest_path():
    p, q = [0.5, 0.5], [0.9, 0.1]

    def longest_path(drawn, coin):
        accepted = [token for token in drawn if coin.random() < p[token] / q[token]]
        return accepted[0] if accepted else 1  # all that is left of p - q

    def two_samples(coin):
        return coin.choices([0, 1], q, k=2)

    assert p_value(first_tokens(p, q, longest_path, two_samples), {0: 0.5, 1: 0.5}) < 1e-9
