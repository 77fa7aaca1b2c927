"""Counts what a fleet accepts of a trained head's best guesses, beside its reference."""

from unittest.mock import patch

from specfleet_common.drafting.limits import TreeLimits
from tests.support.fleet import Fleet
from tests.support.heads.training import accepted_by_round

DEPTH = 4
PROMPTS = [[(37 * row + 11 * n * n) % 297 + 3 for n in range(6)] for row in range(4)]
LENGTH = 32


def _free_chain(cheap_nodes, max_nodes, max_depth):
    return TreeLimits((0.0,) * max_nodes, min(max_depth, DEPTH), step_price=0.0)


def accepts_as_its_reference(url, target, head, reference, texts):
    """`texts` are the target's answers to `PROMPTS`. A tree would stop at an end token in them."""
    flags = {"target.tree_rows": 12, "orchestrator.lookup": False}
    flags |= {"draft.model_name": head, "draft.quantize": "none"}
    with (
        patch.object(TreeLimits, "fixed", _free_chain),
        patch("specfleet_workers.head_drafter.MAX_CHILDREN", 1),
        Fleet(url, target, **flags) as fleet,
    ):
        fleet.start()
        ask = {"max_tokens": LENGTH, "temperature": 0, "ignore_eos": True}
        results = [fleet.generate(prompt_token_ids=prompt, **ask) for prompt in PROMPTS]
    seen = set()
    for prompt, text, result in zip(PROMPTS, texts.tolist(), results, strict=True):
        counts = accepted_by_round(reference, text, len(prompt), DEPTH)
        assert result["token_ids"] == text[len(prompt) :]
        assert result["stats"]["accepted_by"]["head"] == sum(counts) >= LENGTH // 3
        assert result["stats"]["target_passes"] == 1 + len(counts)
        seen.update(counts[:-1])
    # The head has learned enough to be right at every depth, and too little to be always right.
    assert DEPTH in seen
    assert len(seen) > 2
