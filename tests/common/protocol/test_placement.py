import pytest

from specfleet_common.protocol.placement import Placement


@pytest.mark.parametrize(
    ("other", "competes"),
    [
        (Placement("a", (0, 1, 2, 3), 4), True),
        (Placement("a", (0, 1, 2, 3), 2), False),
        (Placement("a", (4, 5), 8), False),
        (Placement("b", (0, 1, 2, 3), 4), False),
        (Placement("a", (0, 1, 2, 3), 4, "card"), False),
    ],
)
def test_workers_compete_only_for_the_same_cores_or_card(other, competes):
    assert Placement("a", (0, 1, 2, 3), 2).competes_with(other) == competes
    assert other.competes_with(other) == (other.threads > 2)


def test_a_target_on_two_cards_competes_with_a_drafter_on_either():
    target = Placement("a", (0,), 1, "first,second")
    drafters = [Placement("a", (0,), 1, gpu) for gpu in ("first", "second", "third", "")]
    assert [target.competes_with(drafter) for drafter in drafters] == [True, True, False, False]
