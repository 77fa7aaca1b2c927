"""One tree from several sources, with made-up trees and hints."""

import math
import random

import pytest

from specfleet_common.drafting.acceptance import Acceptance
from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.lookup import Lookup
from specfleet_common.drafting.merge import TreeMerger
from specfleet_common.drafting.sources import Hint
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling

SETUP = RequestSetup(1, Sampling(999, end_tokens=(0,)))
USUAL, LONG = TreeLimits.fixed(7, 23, 999), TreeLimits.fixed(7, 256, 999)


class Text:
    """A source that expects one text."""

    def __init__(self, source, tokens, prior):
        self.hint = lambda token: Hint(token, source, 0, prior)
        self.tokens = list(tokens)

    def hints(self, path, allows):
        is_on_it = list(path) == self.tokens[: len(path)]
        return list(map(self.hint, self.tokens[len(path) :][:is_on_it]))


def tree_of(*nodes):
    tree = TokenTree()
    for parent, token, chance in nodes:
        tree.add(parent, token, math.log(chance), source="model")
    return tree


def never():
    pytest.fail("more rows were priced")


def merger(*hinters, limits=USUAL, stretch=never, acceptance=None, **trees):
    return TreeMerger(limits, stretch, SETUP, acceptance or Acceptance(), None, trees, hinters)


def paths(tree):
    return {tuple(tree.path_tokens(node)): tree.sources[node] for node in range(len(tree))}


def test_a_lone_tree_keeps_the_nodes_that_its_builder_would():
    chance = random.Random(1)
    for _ in range(30):
        tree, reach = TokenTree(), {ROOT: 1.0}
        for token in range(1, 30):
            parent = chance.choice([n for n in reach if tree.parents.count(n) < 2])
            node = tree.add(parent, token, math.log(chance.uniform(0.1, 0.5)))
            reach[node] = reach[parent] * tree.chance(node)
        del reach[ROOT]
        expected = tree.subtree(USUAL.worth_a_row(reach))
        assert paths(merger(model=tree).grow()) == paths(expected)


def test_sources_share_the_rows_best_first():
    model = tree_of((ROOT, 1, 0.4), (0, 2, 0.8), (ROOT, 3, 0.05))
    memory = Text("memory", [1, 2, 4, 5, 6], 0.7)
    tree = merger(
        memory, Text("prediction", [7], 0.1), model=model, limits=TreeLimits((0.01,) * 4, 9)
    )
    assert list(paths(tree.grow())) == [(1,), (1, 2), (1, 2, 4), (1, 2, 4, 5)]


def test_a_text_goes_on_below_a_drafters_leaf_and_each_gets_its_credit():
    tree = merger(Text("memory", [1, 2], 0.3), model=tree_of((ROOT, 1, 0.9))).grow()
    assert paths(tree) == {(1,): "model", (1, 2): "memory"}


def test_agreement_raises_a_chance_and_a_rival_lowers_it():
    def chance(*others):
        return merger(Text("memory", [1], 0.5), *others).grow().chance(0)

    assert chance(Text("lookup", [1], 0.5)) > chance() > chance(Text("lookup", [2], 0.4))


def test_what_is_measured_overrules_each_sources_prior():
    acceptance = Acceptance()
    sources = Text("memory", [1], 0.9), Text("prediction", [2], 0.1)
    for _ in range(30):
        (one := merger(*sources, acceptance=acceptance)).grow()
        one.learn([2])
    assert paths(merger(*sources, acceptance=acceptance).grow()) == {(2,): "prediction"}


@pytest.mark.parametrize("source", ["memory", "prediction"])
def test_a_long_match_passes_the_usual_limit(source):
    text = Text(source, range(1, 101), 0.995)
    assert merger(text, stretch=lambda: LONG).grow().tokens == text.tokens
    assert len(merger(text, stretch=lambda: USUAL).grow()) == 23


def test_a_long_match_can_grow_a_few_nodes_at_a_time():
    text = Text("prediction", range(1, 101), 0.995)
    stepwise = merger(text, stretch=lambda: LONG)
    steps = [(len(stepwise.grow(40)), stepwise.is_grown) for _ in range(3)]
    assert steps == [(40, False), (80, False), (100, True)]
    assert stepwise.grow().tokens == text.tokens


def test_lookup_takes_a_drafters_chain_further_only_in_a_long_match():
    chain = tree_of(*((n - 1, 150 + n, 0.97) for n in range(23)))
    lookup = Lookup([*range(100, 300), *range(100, 150)])
    tree = merger(lookup, model=chain, stretch=lambda: LONG).grow()
    assert len(tree) > 23
    assert tree.tokens == list(range(150, 150 + len(tree)))
    assert merger(Lookup([5, 6, 7, 5, 6]), model=tree_of((ROOT, 9, 0.5))).grow().tokens == [9]


def test_a_worker_alone_gets_no_more_than_the_usual_rows():
    assert len(merger(head=tree_of(*((n - 1, 5, 1.0) for n in range(99)))).grow()) == 23


def test_a_tree_that_is_kept_whole_loses_no_node_to_a_surer_source():
    drawn = tree_of((ROOT, 1, 0.01), (0, 2, 0.01))
    one = merger(Text("prediction", [3, 4, 5], 0.99), model=drawn, limits=TreeLimits((0.1,) * 3, 9))
    one.keep_whole("model")
    assert list(paths(one.grow())) == [(1,), (1, 2), (3,)]


def test_a_chain_ends_at_an_end_token_the_depth_limit_and_the_vocabulary():
    assert merger(Text("memory", [1, 0, 2], 0.9)).grow().tokens == [1, 0]
    assert merger(Text("memory", [1, 999], 0.9)).grow().tokens == [1]
    assert merger(Text("memory", [1, 2], 0.9), limits=TreeLimits((0.1,) * 5, 1)).grow().tokens == [
        1
    ]
