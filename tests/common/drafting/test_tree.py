import pytest

from specfleet_common.drafting.tree import ROOT, TokenTree, ancestry


@pytest.fixture
def tree():
    #  5 - 7 - 9
    #    \ 8
    #  6
    return TokenTree([5, 6, 7, 8, 9], [ROOT, ROOT, 0, 0, 2], [-0.1] * 5, [False] * 5)


def test_paths_depths_and_ancestry_agree(tree):
    assert tree.path(4) == [0, 2, 4]
    assert [tree.depth(node) for node in range(ROOT, 5)] == [0, 1, 1, 2, 2, 3]
    for node, row in enumerate(ancestry(tree.parents)):
        assert [other for other, is_above in enumerate(row) if is_above] == tree.path(node)


def test_follow_ends_at_the_first_token_without_a_child(tree):
    assert tree.follow([5, 8, 9]) == [0, 3]
    assert tree.follow([7]) == []


def test_add_reuses_a_child_that_carries_the_token(tree):
    assert (tree.add(0, 8), tree.add(1, 8), len(tree)) == (3, 5, 6)


def test_subtree_drops_nodes_whose_parent_is_gone(tree):
    kept = tree.subtree([4, 3, 1, 0])
    assert (kept.tokens, kept.parents) == ([5, 6, 8], [ROOT, ROOT, 0])


@pytest.mark.parametrize(
    ("tokens", "parents", "problem"),
    [
        ([1, 2], [ROOT], "length"),
        ([1, 2], [1, ROOT], "before its parent"),
        ([1, 2], [ROOT, -2], "before its parent"),
        ([1, 1], [ROOT, ROOT], "siblings"),
        ([1, -1], [ROOT, 0], "negative"),
    ],
)
def test_a_malformed_tree_is_refused(tokens, parents, problem):
    with pytest.raises(ValueError, match=problem):
        TokenTree(tokens, parents, [0.0, 0.0], [False, False])
