from specfleet.console.status import FleetStatus
from specfleet_common.model.card import ModelIdentity
from specfleet_common.protocol.member import Member


def test_a_targets_head_stands_beside_its_model():
    model = ModelIdentity("big", "", "")
    members = [Member(name="t", role="target", model=model, head=h) for h in ("", "big", "eagle")]
    cells = FleetStatus("fleet", 0, 0, members).member_table().columns[2].cells
    assert list(map(str, cells)) == ["big", "big, with its own head", "big, with the head eagle"]
