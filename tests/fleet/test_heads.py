"""A target's head in a whole fleet: no answer changes, and the head loses nothing on the way."""

import time
from unittest.mock import patch

import pytest

from tests.support import models
from tests.support.fleet import PLAIN, Fleet, wait_until
from tests.support.heads.eagle3 import Eagle3
from tests.support.heads.oracle import Oracle
from tests.support.heads.rounds import text

pytestmark = pytest.mark.slow

FLAGS = {"target.tree_rows": 12, "orchestrator.lookup": False, "orchestrator.lease_s": 0.4}
REQUESTS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.8, "seed": 3, "top_k": 30, "repetition_penalty": 1.2},
    "grammar": {"temperature": 0.8, "seed": 3, "regex": "([0-9]{3}#%){20}"},
}


def request(**fields):
    return {"prompt_token_ids": text(40), "max_tokens": 30, "min_tokens": 30} | fields


@pytest.fixture(scope="class")
def fleet(any_redis, roomy):
    """Every target gets a head that is right whenever its slots hold the text."""
    with (
        patch("specfleet_workers.service._choose_head", return_value="oracle"),
        patch("specfleet_workers.engine.building.load_head", lambda *_: Oracle(roomy)),
        patch("specfleet_workers.head_drafter._MASK_WAIT_S", 30),
        Fleet(any_redis, roomy, **FLAGS) as fleet,
    ):
        yield fleet.start()


def is_always_right(stats):
    """Every round but a run's first and last got a token from the head, or a forced one."""
    return stats["accepted_by"]["head"] + stats["forced_tokens"] >= stats["target_passes"] - 2


class TestWithAPerfectHead:
    @pytest.mark.parametrize("kind", REQUESTS)
    def test_its_trees_are_accepted_and_change_no_token(self, fleet, kind):
        stats = fleet.both(**request(**REQUESTS[kind]))["stats"]
        assert stats["accepted_by"]["head"] == stats["accepted_tokens"] > 5
        assert is_always_right(stats)

    def test_it_goes_on_from_a_cached_prefix(self, fleet):
        first, second = (fleet.generate(**request(cache_salt="a", seed=n)) for n in (1, 2))
        assert (first["stats"]["cached_tokens"], second["stats"]["cached_tokens"]) == (0, 32)
        assert is_always_right(second["stats"])

    def test_it_is_not_asked_with_speculation_off(self, fleet):
        with patch.object(Oracle, "step") as step:
            assert fleet.generate(**request(**PLAIN))["stats"]["target_passes"] == 30
        step.assert_not_called()

    @pytest.mark.parametrize("lost", ["target", "orchestrator"])
    def test_it_is_rebuilt_when_a_process_is_replaced(self, fleet, lost):
        fields = request(seed=4, max_tokens=120, min_tokens=120)

        def slowly(*arguments, step=Oracle.step):
            time.sleep(0.2)  # so that the answer is far from its end
            return step(*arguments)

        with patch.object(Oracle, "step", autospec=True, side_effect=slowly) as step:
            request_id = fleet.send(**fields)
            wait_until(lambda: step.call_count > 3)
            getattr(fleet, lost).stop()
        assert fleet.entries(request_id)[-1][1]["type"] != "done"
        add = fleet.add_orchestrator if lost == "orchestrator" else lambda: fleet.add_worker(lost)
        setattr(fleet, lost, add())
        result = fleet.result(request_id)
        assert result["token_ids"] == fleet.generate(**fields | PLAIN)["token_ids"]
        assert result["stats"]["accepted_by"]["head"] >= result["stats"]["target_passes"] - 3


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_all_sources_together_change_no_token(any_redis, tiny, fair, quantize, tmp_path):
    head = Eagle3(tiny, [0, 1, 2], num_outputs=300).save(tmp_path)
    flags = {"target.tree_rows": 48, "draft.model_name": head, "target.quantize": quantize}
    with Fleet(any_redis, tiny, **flags) as fleet:
        fleet.start(draft=fair)
        assert {member["head"] for member in fleet.members()} == {"", head}
        for fields in REQUESTS.values():
            earlier = fleet.both(**request(**fields), tenant="t")
            result = fleet.both(**request(**fields), tenant="t", prediction=earlier["text"][:20])
            assert result["token_ids"] == earlier["token_ids"]
            assert result["stats"]["accepted_tokens"] > 5


def test_a_head_of_another_target_is_refused_by_name(any_redis, tiny, tmp_path, caplog):
    other = models.save(models.random_model(hidden_size=128), tmp_path / "other")
    head = Eagle3(other, [0, 1, 2]).save(tmp_path / "head")
    with Fleet(any_redis, tiny, **{"draft.model_name": head}) as fleet:
        result = fleet.start().generate(**request(temperature=0, min_tokens=0, max_tokens=8))
        assert not any(member["head"] for member in fleet.members())
    assert result["token_ids"] == models.stock_greedy(tiny, text(40), 8)
    (line,) = (line for line in caplog.messages if "serving without that head" in line)
    assert head in line
    assert "another target" in line
