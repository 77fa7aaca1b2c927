"""Switches on the kernels whose sums have one order, and tells whether a target has the same bits.

Those rest on the Triton matmul with float32 logits, on paged attention, and on one order for the
sums in norms, in recurrent layers and among ranks. A drafter, or a target that has traded the same
bits away, still takes the matmul for quantised weights, and the kernel for recurrent layers.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import structlog
import torch

from specfleet_common.model.families import can_fuse
from specfleet_common.settings import TargetSettings, WorkerSettings
from specfleet_workers.engine.backends.cuda import delta_trial, matmul_trial
from specfleet_workers.engine.backends.cuda.matrix import TRITON, Matmuls
from specfleet_workers.engine.backends.cuda.switching import Trials
from specfleet_workers.engine.backends.cuda.tuning import SAME_BITS, wants_tuning
from specfleet_workers.engine.cache.states import States
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.models.delta_net import delta_nets
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.weights.skeleton import expert_modules

Tune = Callable[[Engine], Engine]

MATMUL = "the Triton matmul"
WIDE_TILES = "the matmul's wide tiles"
RECURRENT_KERNEL = "the recurrent layers' kernel"

log = structlog.get_logger()


def wants_triton(settings: WorkerSettings, device: torch.device) -> bool:
    return settings.kernel == TRITON or (settings.kernel == "auto" and device.type == "cuda")


def takes_dense(
    settings: WorkerSettings, device: torch.device, dtype: torch.dtype, model: Any
) -> bool:
    """Tells whether dense matrices too go to the Triton matmul, and not to cuBLAS."""
    could_gain = _wants_same_bits(settings, device) and not _obstacle(settings, dtype, model)
    return could_gain or settings.kernel == TRITON


def _wants_same_bits(settings: WorkerSettings, device: torch.device) -> bool:
    """A drafter's rounding reaches no answer, and torch's attention would undo all the rest."""
    is_asked = isinstance(settings, TargetSettings) and settings.same_bits
    return is_asked and wants_tuning(settings, device)


def _obstacle(settings: WorkerSettings, dtype: torch.dtype, model: Any) -> str | None:
    """Says why no trial could give this model the same bits."""
    if expert_modules(model):
        return "a mixture's routers and experts sum in an order that follows the batch"
    if settings.kv_dtype != "auto" and getattr(torch, settings.kv_dtype) != dtype:
        return "they need paged attention, and so a kv_dtype that equals the dtype"
    return None


def tune_in_order(
    base: Engine, tune: Tune, matmuls: Matmuls, model: Any, settings: WorkerSettings, ranks: Ranks
) -> Engine:
    """Switches on each kernel that passes its trial, and then lets `tune` try the other parts.

    `model` is transformers'. All ranks call this at once.
    """
    trials = Trials(ranks)
    causes = trials.causes
    passes = trials.passes
    if matmuls.matrices and not passes(MATMUL, _use_matmul, matmuls, base.device):
        matmuls.switch_off()
        base = replace(base, kernel="portable")
    states = base.cache.states
    if states is not None:
        passes(RECURRENT_KERNEL, _use_delta_kernel, model, states, base.dtype)

    is_wanted = _wants_same_bits(settings, base.device)
    if is_wanted and (obstacle := _obstacle(settings, base.dtype, model)):
        causes[SAME_BITS] = obstacle
    elif is_wanted and causes:
        causes[SAME_BITS] = f"they need {next(iter(causes))}"
    elif is_wanted:
        is_ordered = passes(SAME_BITS, _order_other_sums, base, model)
        if is_ordered and not passes(WIDE_TILES, matmul_trial.check_order, matmuls):
            matmuls.keep_to_one_tile()
            passes(SAME_BITS, matmul_trial.check_order, matmuls)
    ranks.sums_in_order = is_promised = is_wanted and SAME_BITS not in causes

    engine = tune(replace(base, tuning=replace(base.tuning, same_bits=is_promised)))
    tuning = engine.tuning
    for part, why in causes.items():
        log.warning(f"switching off {part}", model=settings.model_name, cause=why)
    return replace(engine, tuning=replace(tuning, switched_off=causes | tuning.switched_off))


# Triton comes only with torch's CUDA build, so each of these imports its kernels itself.


def _use_matmul(matmuls: Matmuls, device: torch.device) -> None:
    matmuls.switch_on(device)
    matmul_trial.check_products(matmuls)


def _use_delta_kernel(model: Any, states: States, dtype: torch.dtype) -> None:
    from specfleet_workers.engine.backends.cuda.delta_kernel import DeltaKernel

    nets = delta_nets(model)
    kernel = DeltaKernel(states.shape, states.empty.state.device)
    delta_trial.check_delta_net(kernel.mix, nets[0], states, dtype)
    for net in nets:
        net.mix = kernel.mix


def _order_other_sums(engine: Engine, model: Any) -> None:
    if (states := engine.cache.states) is not None:
        net = delta_nets(model)[0]
        delta_trial.check_delta_order(net.mix, net, states, engine.dtype)
    if not can_fuse(model.config):  # or else its norms are a part of its layers' kernels
        from specfleet_workers.engine.backends.cuda.means import use_row_means

        use_row_means(model, engine.device)
