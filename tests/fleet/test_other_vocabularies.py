"""A drafter with another vocabulary changes speed, never the answer."""

import pytest

from tests.support import models
from tests.support.fleet import Fleet
from tests.support.grammars import as_format

pytestmark = pytest.mark.slow

PROMPT = list(range(20, 29))
RECORD = {
    "type": "object",
    "properties": {"red": {"type": "string", "maxLength": 20}, "blue": {"type": "boolean"}},
    "required": ["red", "blue"],
}
CHAT = {"messages": [{"role": "user", "content": "the quick 歪 fox"}], "max_tokens": 40}


@pytest.fixture(scope="module", params=[("permuted", "always"), ("stranger", "never")])
def case(request):
    return request.param


@pytest.fixture(scope="module")
def fleet(request, any_redis, tiny, case):
    flags = {
        "target.tree_rows": 8,
        "draft.quantize": "none",
        "orchestrator.lookup": False,
        "orchestrator.draft_ahead": case[1],
        "orchestrator.draft_timeout_s": 60,
    }
    with Fleet(any_redis, tiny, **flags) as fleet:
        yield fleet.start(request.getfixturevalue(case[0]))


def test_greedy_output_equals_transformers(fleet, case, tiny):
    result = fleet.generate(prompt_token_ids=PROMPT, temperature=0, max_tokens=40)
    assert result["token_ids"] == models.stock_greedy(tiny, PROMPT, 40)
    assert result["stats"]["drafted_tokens"] > 0
    assert case[0] == "stranger" or result["stats"]["accepted_tokens"] >= 20


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 1, "temperature": 0.7, "ignore_eos": True},
        {"seed": 2, "temperature": 1, "frequency_penalty": 0.5, "min_tokens": 40},
        {"seed": 3, "temperature": 1, "response_format": as_format(RECORD)},
        {"temperature": 0, "regex": "((red|green|歪|[0-9]{2}) ){30}"},
    ],
)
def test_seeded_and_constrained_output_equals_plain_decoding(fleet, case, options):
    stats = fleet.both(**CHAT | options)["stats"]
    assert stats["accepted_tokens" if case[0] == "permuted" else "drafted_tokens"] > 0
