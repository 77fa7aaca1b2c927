from common.tree import ROOT
from workers.calibration import Calibration, Guess
from workers.growth import Growth


def grow(confidences, max_nodes=7, max_depth=9, end_tokens=(), calibration=None):
    """Every node gets the same guesses, token 0 first."""
    guesses = [Guess(rank, rank, c, greedy=True) for rank, c in enumerate(confidences)]
    growth = Growth(max_nodes, max_depth, end_tokens, calibration or Calibration())
    frontier = [ROOT]
    while frontier:
        for node in frontier:
            growth.extend(node, guesses)
        frontier = growth.frontier()
    return growth


def test_a_sure_drafter_grows_a_chain():
    assert grow([0.98, 0.01]).tree().parents == [ROOT, 0, 1, 2, 3, 4, 5]


def test_an_unsure_drafter_branches_and_keeps_the_likeliest_nodes():
    tree = grow([0.6, 0.35], max_nodes=4).tree()
    paths = {tuple(tree.tokens[n] for n in tree.path(node)) for node in range(len(tree))}
    assert paths == {(0,), (1,), (0, 0), (0, 0, 0)}


def test_growth_ends_at_the_depth_limit_and_at_an_end_token():
    assert len(grow([0.98], max_depth=3).tree()) == 3
    assert len(grow([0.98], end_tokens=(0,)).tree()) == 1
    assert len(grow([0.98], max_nodes=0).tree()) == 0


def test_outcomes_overrule_the_drafters_own_confidence():
    modest, boastful = Calibration(), Calibration()
    assert len(grow([0.02], calibration=modest).tree()) == 1
    for _ in range(20):
        grow([0.02], calibration=modest).learn([0] * 8)
        grow([0.98], calibration=boastful).learn([5])
    assert len(grow([0.02], calibration=modest).tree()) == 7
    assert len(grow([0.98], calibration=boastful).tree()) == 1
