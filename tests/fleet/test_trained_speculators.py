"""A wrongly wired head changes no answer, so these are trained, and their guesses counted."""

from unittest.mock import patch

import pytest

from tests.support.fleet import Fleet
from tests.support.heads.accepting import LENGTH, PROMPTS, accepts_as_its_reference
from tests.support.heads.dflash import DFlash
from tests.support.heads.eagle3 import Eagle3
from tests.support.heads.training import answered, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "num_steps"), [(Eagle3, 40), (DFlash, 12)])
def test_the_fleet_accepts_what_the_reference_accepts(any_redis, tiny, kind, num_steps, tmp_path):
    texts = answered(tiny, PROMPTS, LENGTH)
    reference = train(kind(tiny, [1, 2], num_outputs=300, ends=["lm_head"]), texts, num_steps)
    accepts_as_its_reference(any_redis, tiny, reference.save(tmp_path), reference, texts)


def test_a_block_steps_over_forced_text_and_changes_no_token(any_redis, tiny, tmp_path, caplog):
    flags = {"target.tree_rows": 12, "orchestrator.lookup": False}
    flags["draft.model_name"] = DFlash(tiny, [1, 2], windows=(6, None)).save(tmp_path)
    with (
        patch("specfleet_workers.head_drafter._MASK_WAIT_S", 30),
        Fleet(any_redis, tiny, **flags) as fleet,
    ):
        ask = {"prompt_token_ids": PROMPTS[0], "max_tokens": 40, "seed": 3, "temperature": 2}
        result = fleet.start().both(**ask, regex="([01]{2}#%;~){20}")
    assert result["stats"]["accepted_by"]["head"] > 0
    assert "the head failed" not in caplog.text
