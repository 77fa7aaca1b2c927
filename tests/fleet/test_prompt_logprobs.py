"""`prompt_logprobs` through a whole fleet, against transformers."""

from itertools import takewhile

import pytest

from specfleet import Client
from specfleet_common.protocol.member import Member
from specfleet_orchestrator.queue import held_scores
from specfleet_orchestrator.rounds.verifying import VerifyStep
from specfleet_workers.scheduler.scheduler import Scheduler
from specfleet_workers.service import Worker
from tests.support.fleet import Fleet, wait_until
from tests.support.scoring import assert_prompt_logprobs, prompt_of

CONTEXT = 400
FLAGS = {"target.max_context": CONTEXT, "target.prefill_chunk": 48}


def scoring(tokens, num_top=1):
    return {"prompt_token_ids": tokens, "prompt_logprobs": num_top, "max_tokens": 0}


@pytest.fixture(scope="module")
def fleet(any_redis, roomy):
    with Fleet(any_redis, roomy, **FLAGS) as fleet:
        yield fleet.start()


@pytest.mark.parametrize(("length", "num_top"), [(1, 3), (2, 0), (CONTEXT, 20)])
def test_a_prompt_is_scored_with_nothing_generated(fleet, roomy, length, num_top):
    tokens = prompt_of(length)
    result = fleet.generate(**scoring(tokens, num_top))
    assert (result["finish_reason"], result["text"], result["token_ids"]) == ("length", "", [])
    assert result["usage"]["total_tokens"] == length
    assert_prompt_logprobs(roomy, tokens, result["prompt_logprobs"], num_top)
    assert max(len(event["prompt_logprobs"]) for event in result.events[1:-1]) < 2**17


def test_only_a_prompt_without_an_answer_may_fill_the_context(fleet):
    for request in (scoring([5] * (CONTEXT + 1)), scoring([5] * CONTEXT) | {"max_tokens": 1}):
        result = fleet.generate(**request)
        assert (result["code"], result["limit"]) == ("too_large", "context")


@pytest.mark.parametrize("constraint", [{}, {"regex": "red green [a-z]{5}"}])
def test_scores_and_the_answer_do_not_change_each_other(fleet, roomy, constraint):
    tokens = prompt_of(48, seed=len(constraint))
    request = {"prompt_token_ids": tokens, "max_tokens": 9, "seed": 1, "logprobs": True}
    request |= {"temperature": 0.5, "repetition_penalty": 2, "logit_bias": {str(tokens[3]): 5}}
    plain = fleet.generate(**request | constraint)
    result = fleet.generate(**request | constraint, prompt_logprobs=2)
    assert_prompt_logprobs(roomy, tokens, result["prompt_logprobs"], 2)
    assert result["token_ids"] == plain["token_ids"]
    assert not any("prompt_logprobs" in event for event in plain.events)


def test_a_scored_context_counts_as_cached_for_its_next_ending(fleet, roomy):
    context = prompt_of(100, seed=7)
    first, second = (fleet.generate(**scoring([*context, end])) for end in (5, 6))
    assert (first["stats"]["cached_tokens"], second["stats"]["cached_tokens"]) == (0, 96)
    assert_prompt_logprobs(roomy, [*context, 6], second["prompt_logprobs"], 1)


def test_the_client_gives_them_in_pieces_and_whole(fleet, any_redis, roomy):
    tokens = prompt_of(60)
    with (
        Client(any_redis, namespace=fleet.namespace) as client,
        client.stream(**scoring(tokens, 20) | {"max_tokens": 2}) as stream,
    ):
        pieces = list(takewhile(lambda piece: not piece.token_ids, stream))
        whole = stream.result().prompt_logprobs
    assert len(pieces) > 1
    assert [item for piece in pieces for item in piece.prompt_logprobs] == whole
    assert_prompt_logprobs(roomy, tokens, whole, 20)


def test_they_count_among_the_held_log_probabilities(fleet, monkeypatch):
    monkeypatch.setattr(held_scores, "FEW_BYTES", 1000)
    monkeypatch.setattr(held_scores, "MAX_BYTES", 100_000)
    assert fleet.generate(**scoring(prompt_of(300), 20))["code"] == "overloaded"


def test_a_cancel_ends_the_scoring_with_what_was_sent(fleet, roomy, monkeypatch):
    score, tokens = VerifyStep.score, prompt_of(CONTEXT, seed=3)

    async def cancel_midway(step, start, *rest):
        if start > 1:
            fleet.cancel("midway")
            await step._fleet.router.next_update()
        return await score(step, start, *rest) if start == 1 else None

    monkeypatch.setattr(VerifyStep, "score", cancel_midway)
    result = fleet.generate(**scoring(tokens), id="midway")
    items = result["prompt_logprobs"]
    assert (result["finish_reason"], 1 < len(items) < CONTEXT) == ("cancelled", True)
    assert_prompt_logprobs(roomy, tokens[: len(items)], items, 1)


@pytest.mark.slow
def test_targets_that_die_midway_cost_no_score(any_redis, roomy, monkeypatch):
    step, starts = Scheduler.step, []

    def die_at_each_later_piece(self):
        is_busy = step(self)
        for job, *_ in self.last_pass.parts if self.last_pass else ():
            if job.start > max(starts, default=1):
                starts.append(job.start)
                raise SystemError("a segmentation fault")
        return is_busy

    monkeypatch.setattr(Scheduler, "step", die_at_each_later_piece)
    tokens = prompt_of(500)
    with Fleet(any_redis, roomy, **{"member_ttl_s": 2, "target.prefill_chunk": 32}) as fleet:
        fleet.start()
        for _ in range(3):
            fleet.add_worker("target")
        result = fleet.generate(**scoring(tokens))
    assert len(starts) == 3  # which would end a request that got no further between them
    assert_prompt_logprobs(roomy, tokens, result["prompt_logprobs"], 1)


@pytest.mark.slow
def test_a_target_of_an_earlier_release_is_given_no_prompt_to_score(any_redis, roomy, monkeypatch):
    describe, names = Worker.describe, []

    def describe_the_first_as_old(worker):
        names.append(worker.name)
        fields = describe(worker).model_dump(exclude={"scores_prompts"})
        return Member(**fields) if worker.name == names[0] else describe(worker)

    monkeypatch.setattr(Worker, "describe", describe_the_first_as_old)
    with Fleet(any_redis, roomy) as fleet:
        refused = fleet.start().generate(**scoring([5, 6]))
        assert (refused["code"], refused["field"]) == ("unavailable", "prompt_logprobs")
        assert fleet.generate(prompt="red", max_tokens=1)["type"] == "done"
        fleet.add_worker("target")
        wait_until(lambda: fleet.generate(**scoring([5, 6]))["type"] == "done")
        with fleet.target.frozen():
            ids = [fleet.send(**scoring(prompt_of(20, seed))) for seed in range(8)]
            assert {fleet.result(one)["type"] for one in ids} == {"done"}
