"""Whose request ends when log-probabilities fill an orchestrator."""

import pytest

from specfleet_common.errors import RequestError
from specfleet_orchestrator.queue.held_scores import FEW_BYTES, MAX_BYTES, HeldScores


def test_a_tenant_gets_half_of_what_others_leave_and_an_ending_frees_its_part():
    scores = HeldScores()
    with scores.account("a") as first, scores.account("b") as other:
        first(MAX_BYTES // 2)
        with pytest.raises(RequestError, match="top_logprobs"), scores.account("a") as second:
            second(FEW_BYTES + 1)
        with scores.account("a") as short:
            short(FEW_BYTES)
        other(MAX_BYTES // 4)
        with pytest.raises(RequestError):
            other(MAX_BYTES // 4 + 1)
    with scores.account("b") as alone:
        alone(MAX_BYTES // 2)
