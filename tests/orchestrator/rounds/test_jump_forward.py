"""The planner and grafting, with no model."""

import json
import math
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.drafting.limits import TreeLimits
from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_orchestrator.rounds.graft import graft
from tests.support import models
from tests.support.grammars import SCHEMAS, Grammars, allowed

WIDE = TreeLimits.fixed(40, 40, 40)
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "population": {"type": "integer"}},
    "required": ["name", "population"],
}


@pytest.fixture(scope="module", params=[models.byte_level_tokenizer, models.word_marker_tokenizer])
def grammars(request):
    return Grammars(request.param())


@pytest.fixture(scope="module")
def smol():
    return Grammars(models.tokenizer_of("HuggingFaceTB/SmolLM2-135M-Instruct"))


def tree_of(grammars, *texts, chance=1.0):
    tree = TokenTree()
    for text in texts:
        node = ROOT
        for token in grammars.encode(text):
            node = tree.add(node, token, math.log(chance))
    return tree


def grafted(grammars, regex, draft, limits=WIDE, mode="exact"):
    """Each leaf's text, with forced tokens in brackets."""
    tree, skips = graft(draft, grammars.start(regex), [], grammars.planner(), limits, mode)
    shown = [grammars.text([token]) for token in tree.tokens]
    shown = [
        f"[{text}]" if forced else text for text, forced in zip(shown, tree.forced, strict=True)
    ]
    leaves = set(range(len(tree))) - set(tree.parents)
    return sorted("".join(shown[node] for node in tree.path(leaf)) for leaf in leaves), dict(skips)


def test_a_plan_is_split_as_the_tokenizer_splits_the_joined_text(grammars):
    text = "red a b green"
    state = grammars.start(text)
    mask = state.mask
    plan = grammars.planner().plan(state, [], 99)
    joined = grammars.tokenizer.encode(f"#{text}")[len(grammars.tokenizer.encode("#")) :]
    assert plan.tokens == [*joined, grammars.eos]
    assert state.mask == mask


def test_a_last_token_that_may_merge_is_left_to_the_model(smol):
    plan = smol.planner().plan(smol.start(PERSON).after_all(smol.encode('{"')), [], 99)
    assert smol.text(plan.tokens) == 'name":'


def test_a_plan_keeps_to_its_limits_and_to_whole_characters(grammars):
    state = grammars.start("0123歪5")
    lengths = [len(grammars.planner().plan(state, [], room).tokens) for room in range(9)]
    assert lengths == [0, 1, 2, 3, 4, 4, 4, 7, 8]
    assert len(grammars.planner(max_jump_tokens=3).plan(state, [], 99).tokens) == 3
    assert grammars.planner().plan(state, [], 0).skip == "length"
    assert grammars.planner().plan(grammars.start("é|è"), [], 9).skip == "partial_character"


def test_a_very_long_forced_text_comes_in_capped_jumps(smol):
    state = smol.start("(ab1 ){5000}")
    assert 1 <= len(smol.planner(max_jump_tokens=8).plan(state, [], 10**6).tokens) <= 8


def test_refused_subtrees_and_siblings_of_forced_nodes_go_and_children_are_reused(grammars):
    draft = tree_of(grammars, "0:;1", "0!1", "1:", "7:;")
    assert grafted(grammars, "[01]:;[01]", draft) == (["0[:][;]1", "1[:][;]"], {})


def test_a_chain_stays_a_chain_and_a_draft_that_outruns_the_plan_stays_whole(grammars):
    regex = "[01]:[01]{3};;;[01]"
    assert grafted(grammars, regex, tree_of(grammars, "0!11"))[0] == ["0[:]"]
    narrow = TreeLimits.fixed(6, 6, 40)
    assert grafted(grammars, regex, tree_of(grammars, "0:101"), narrow) == (
        ["0[:]101"],
        {"no_room": 1},
    )


def test_a_graft_keeps_to_the_path_limit_and_is_worth_its_rows(grammars):
    regex, draft = "[01]:;:[01]", tree_of(grammars, "0")
    assert grafted(grammars, regex, draft, TreeLimits.fixed(9, 9, 3)) == (["0[:][;]"], {})
    assert grafted(grammars, regex, draft, TreeLimits.fixed(9, 9, 1)) == (["0"], {"length": 1})
    unlikely = tree_of(grammars, "0", chance=0.2)
    assert grafted(grammars, regex, unlikely, TreeLimits.fixed(2, 9, 9)) == (["0"], {"unlikely": 1})


def test_off_prunes_and_does_not_graft(grammars):
    draft = tree_of(grammars, "0:", "7")
    assert grafted(grammars, "[01]:;[01]", draft, mode="off") == (["0:"], {})


def test_respell_joins_the_sampled_token_to_the_forced_text(smol):
    before, (quote,) = smol.encode('{"name": "Paris'), smol.encode('"')
    state, planner = smol.start(PERSON).after_all(before), smol.planner()
    tokens = planner.respell(state, before, quote, 99)
    assert tokens[0] == smol.encode('",')[0]
    assert smol.text(tokens).startswith('", "population')
    assert len(planner.respell(state, before, quote, 1)) == 1
    assert planner.respell(state, before, tokens[0], 99) == []
    assert planner.respell(state, before, smol.encode("ian")[0], 99) == []

    draft = TokenTree([quote], [ROOT], [0.0], [False])
    tree, skips = graft(draft, state, before, planner, WIDE, "respell")
    assert (len(tree), skips) == (0, {"respelling": 1})


def test_respell_joins_a_space_to_its_word_in_either_kind_of_tokenizer(grammars):
    state, (space,) = grammars.start("1|( b0[12])"), grammars.encode(" ")
    assert grammars.planner().respell(state, [], space, 9) == grammars.encode(" b0")


@settings(max_examples=40)
@given(SCHEMAS, st.integers(), st.integers(1, 12), st.integers(1, 12))
def test_jumps_and_any_grafted_tree_give_what_masked_decoding_gives(
    grammars, schema, seed, width, max_jump_tokens
):
    def model(state, tokens):
        return random.Random(f"{seed} {tokens}").choice(allowed(state))

    expected, state = [], grammars.start(schema, is_fixed_json=True)
    while grammars.eos not in expected:
        expected.append(model(state, expected))
        state = state.after(expected[-1])
    jsonschema.validate(json.loads(grammars.text(expected)), schema)

    tokens, start, guess = [], grammars.start(schema, is_fixed_json=True), random.Random(seed)
    planner, limits = (
        grammars.planner(max_jump_tokens),
        TreeLimits.fixed(width, width, width // 2 + 1),
    )
    while grammars.eos not in tokens:
        root = start.after_all(tokens)
        if jump := planner.plan(root, tokens, 99).tokens:
            tokens += jump
            continue
        draft = TokenTree()
        for _ in range(width):
            parent = guess.randrange(max(ROOT, len(draft) - 3), len(draft))
            if (depth := draft.depth(parent)) < limits.max_depth:
                right = expected[len(tokens) + depth :][:1]
                draft.add(parent, guess.choice([*right * 2, guess.randrange(3, 250)]))
        tree, _ = graft(draft, root, tokens, planner, limits, "exact")
        assert len(tree) <= width
        for node in range(len(tree)):
            above = root.after_all(tree.path_tokens(tree.parents[node]))
            assert above.allows(tree.tokens[node])
            assert tree.forced[node] == (len(allowed(above)) == 1)
            assert tree.depth(node) <= limits.max_depth
        node = ROOT
        while node is not None:
            tokens.append(model(root.after_all(tree.path_tokens(node)), tokens))
            node = tree.child(node, tokens[-1])
    assert tokens == expected
