"""What the trials of the sampler and the loops let through, and what a worker then says."""

from unittest.mock import patch

import pytest
import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.sampling import Sampling
from specfleet_workers.device_loop.parts import NO_PARTS, choose_parts
from specfleet_workers.device_loop.trial import check_model_loop
from specfleet_workers.draft import Drafter
from specfleet_workers.sampling.device import table
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.device.trial import check_sampler
from specfleet_workers.target import Target
from tests.support import models
from tests.support.on_device import LIMITS, TRIALS, harness_on, target_and_head, with_sampling
from tests.support.scheduling import Harness, draft, verify

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_without_paged_attention_the_engine_is_left_as_it_is(tiny):
    engine = models.load(tiny)
    assert choose_parts(engine, is_drafter=True) == (engine, NO_PARTS)


@pytest.mark.slow
def test_sound_parts_are_named_and_leave_nothing_in_the_cache(device, tiny):
    engine = harness_on(device, tiny, Drafter, TRIALS, prefix_cache=1).engine
    assert engine.tuning.switched_off == {}
    assert "sampling kernels, the draft loop" in str(engine.tuning)
    assert engine.details["the sampler"] == "triton"
    assert not any(engine.cache.pages._taken)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"kv_cache_gb": 16 * 512 / 1e9}, {"max_context": 2}])
def test_the_loops_trial_fits_the_smallest_cache(device, tiny, options):
    assert harness_on(device, tiny, Drafter, TRIALS[1:], **options).engine.tuning.draft_loop


@pytest.mark.slow
def test_the_loops_trial_reaches_its_widest_step(device, tiny):
    options = {"graph_rows": 9, "dtype": "bfloat16"}
    drafter = harness_on(device, tiny, Drafter, TRIALS[1:], **options)
    sampler, loop = drafter.parts.sampler, drafter.parts.model_loop
    assert loop.widths == [1, 8, 9]
    loop._steps[-1] = loop._steps[-1][0], lambda: None
    with pytest.raises(ValueError, match="at 1 of 1 nodes"):
        check_model_loop(drafter.engine, sampler, loop)


@pytest.mark.slow
def test_a_sampler_with_other_noise_is_switched_off_and_torch_samples(device, tiny):
    with patch.object(table, "noise_key", return_value=12345):
        target = harness_on(device, tiny, Target, TRIALS, graph_rows=0, attention="paged")
    tuning = target.engine.tuning
    assert tuning.switched_off == {
        "sampling kernels": "it scores tokens otherwise than the portable path"
    }
    assert not tuning.sampling_kernels
    assert "the sampler" not in target.engine.details
    job = with_sampling(verify("a", [5, 6]), Sampling(300, 1, 1.0))
    assert target.ask(job)[0].bonus == Harness(tiny).ask(job)[0].bonus


@pytest.mark.slow
def test_sound_sampling_kernels_pass_their_trial_at_qwens_vocabulary(device):
    check_sampler(DeviceSampler(151_936, torch.device(device), (), lambda forward: forward))


@pytest.mark.slow
def test_a_sampling_graph_that_replays_nothing_fails_the_trial(device):
    def capture(forward):
        output = forward()
        return (lambda: output) if forward.args == (1,) else forward

    with pytest.raises(ValueError, match="not finite"):
        check_sampler(DeviceSampler(300, torch.device(device), (1, 4), capture))


@pytest.mark.slow
@pytest.mark.parametrize("role", [Drafter, Target])
def test_a_loop_that_feeds_wrong_tokens_is_switched_off_and_the_host_steps(
    device, role, tiny, tmp_path
):
    from specfleet_workers.sampling.device.buffers import Buffers

    def next_step(buffers, tokens, right=Buffers.next_step):
        right(buffers, tokens)
        tokens.zero_()

    limits = LIMITS.fixed(2, 2, max_depth=2)
    job = draft("a", [5, 6]).model_copy(update={"limits": limits})
    options = {}
    if role is Target:
        job = verify("a", [5, 6]).model_copy(update={"head_limits": limits})
        options = {"head": target_and_head("eagle3", tiny, tmp_path)[1]}
    with patch.object(Buffers, "next_step", next_step):
        harness = harness_on(device, tiny, role, TRIALS[1:], **options)
    tuning = harness.engine.tuning
    assert "otherwise than the host's loop" in tuning.switched_off["the draft loop"]
    assert (tuning.sampling_kernels, tuning.draft_loop) == (True, False)
    (ours,), (theirs,) = harness.ask(job), Harness(tiny, role, **options).ask(job)
    trees = [one.tree if role is Drafter else one.next_tree for one in (ours, theirs)]
    assert trees[0].tokens == trees[1].tokens != []


@pytest.mark.slow
def test_a_target_gives_requests_of_any_settings_the_portable_verdicts(device, tiny):
    samplings = (
        Sampling(300, min_tokens=2, end_tokens=(2,)),
        Sampling(300, 2, 0.7, top_k=20, top_p=0.8, repetition_penalty=1.05),
        Sampling(300, 4, 1.0, verification="rejection"),
    )
    tree = TokenTree(models.stock_greedy(tiny, [5, 6], 1), [ROOT], [0.0], [False])
    jobs = [
        with_sampling(verify(str(n), [5, 6], tree=tree), one) for n, one in enumerate(samplings)
    ]
    ours, theirs = harness_on(device, tiny, Target).ask(*jobs), Harness(tiny).ask(*jobs)
    assert [(one.path, one.bonus) for one in ours] == [(one.path, one.bonus) for one in theirs]
    assert ours[0].path == [0]
