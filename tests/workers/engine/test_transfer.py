"""A pass waits for the device once, whatever its requests ask for."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.errors import FatalError
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.protocol.messages import Verified
from specfleet_common.sampling import Draws, Sampling
from specfleet_workers.draft import Drafter
from specfleet_workers.engine.transfer import Deferred, download
from specfleet_workers.target import Target
from tests.support import models
from tests.support.scheduling import FREE_ROWS, Harness, constrained, draft, verify
from tests.support.traffic import Waits, count_cuda_waits

CPU = torch.device("cpu")
TREE = TokenTree([7, 8, 9], [ROOT, ROOT, 1], [0.0] * 3, [False] * 3)
SAMPLINGS = [
    Sampling(300),
    Sampling(300, 1, 0.8, top_p=0.9, top_logprobs=2),
    Sampling(300, 2, 0.7, top_k=20, top_p=0.8, min_p=0.05, repetition_penalty=1.05),
    Sampling(300, 3, 1.0, presence_penalty=1, logit_bias=((4, 2.0),)),
    Sampling(300, min_tokens=9, end_tokens=(2,)),
    Sampling(300, 4, 1.0, verification="rejection"),
]


def jobs(role):
    draws = [Draws([], [7, 8], [0.0, 0.0], [8, 7])]
    for number, sampling in enumerate(SAMPLINGS * 2):
        job = draft(str(number), [5, 6, number])
        if role is Target:
            job = verify(str(number), [5, 6, number], tree=TREE).model_copy(update={"draws": draws})
        if number >= len(SAMPLINGS):
            job = constrained(job, r"\[[0-9]*\]")
        yield job.model_copy(update={"setup": replace(job.setup, sampling=sampling)})


def about_to_run(folder, role, **options):
    grammars = GrammarPool(models.tokenizer_of(folder), 300, [models.EOS])
    harness = Harness(
        folder, role, start_grammar=grammars.start, costs=FREE_ROWS, kernel="portable", **options
    )
    harness.receive(*jobs(role))
    harness.engine.cache.move([1], [0])
    return harness


@pytest.mark.parametrize("role", [Target, Drafter])
@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_a_pass_of_every_kind_of_request_makes_one_transfer(role, family, tmp_path):
    with patch("specfleet_workers.engine.loading._use_device", return_value=torch.device("meta")):
        harness = about_to_run(models.save(models.random_model(family), tmp_path), role)
    with Waits(byte=role is Target) as waits:
        harness.scheduler.step()
    assert [len(rows) for rows in harness.passes] == [2 * len(SAMPLINGS)]
    assert waits.count == 1
    # Zeros in place of the values make no valid draws. Nothing else may fail.
    failures = [getattr(reply, "reason", "") for reply in harness.scheduler.take_replies()]
    assert sum(map(bool, failures)) == (2 if role is Drafter else 0), failures
    assert all("Draws" in reason for reason in failures if reason)


@pytest.mark.gpu
@pytest.mark.parametrize("role", [Target, Drafter])
def test_cuda_itself_counts_one_wait_a_pass(tiny, role):
    harness = about_to_run(tiny, role, device="cuda")
    assert count_cuda_waits(harness.scheduler.step) == 1
    assert [len(rows) for rows in harness.passes] == [2 * len(SAMPLINGS)]
    assert not any(hasattr(reply, "reason") for reply in harness.scheduler.take_replies())


@pytest.mark.gpu
def test_a_gpu_samples_what_a_cpu_does(tiny):
    on_cpu, on_gpu = (about_to_run(tiny, Target, device=name).ask() for name in ("cpu", "cuda"))
    assert {type(reply) for reply in on_gpu} == {Verified}
    assert [(r.path, r.bonus) for r in on_gpu] == [(r.path, r.bonus) for r in on_cpu]


def test_values_of_any_dtype_and_shape_come_down_unchanged():
    flags, table = torch.tensor([True, False, True]), torch.arange(6).view(2, 3)
    groups = [
        [flags, torch.tensor([2**62 + 1])],
        [],
        [torch.empty(3, 0), torch.tensor([[1.5, -torch.inf], [0.1, 3]]).T],
        [table[:1, 1], table[:, 1], flags],
    ]
    values = [Deferred(group, lambda *lists: list(lists)) for group in groups]
    *finishes, last = download([*values, Deferred([flags], list, slice(1, 3))], CPU)
    assert [finish() for finish in finishes] == [[t.tolist() for t in g] for g in groups]
    assert last() == [False, True]
    assert download([], CPU) == []


def test_a_device_that_has_failed_ends_the_worker_and_blames_no_request(tiny):
    def fail(batch):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    target = Harness(tiny)
    target.sabotage = fail
    with pytest.raises(FatalError, match="the device failed: CUDA error: an illegal"):
        target.ask(verify("a", [5]))
    assert target.scheduler.take_replies() == []
