"""Roles that sample and draft as on a GPU."""

from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import torch

from specfleet_common.drafting.limits import TreeLimits
from specfleet_workers.device_loop import parts
from specfleet_workers.engine.backends.cuda import tuning
from tests.support import models, recording
from tests.support.heads.assistant import Assistant, calmed
from tests.support.heads.dflash import DFlash
from tests.support.heads.eagle3 import Eagle3
from tests.support.heads.mtp import Mtp
from tests.support.scheduling import FREE_ROWS, Harness

# Every step pays, so a tree is as deep as it may be.
LIMITS = TreeLimits((1e-6,) * 24, max_depth=3, step_price=0.0, step_nodes=2)
TRIALS = ("check_sampler", "check_model_loop", "check_head_loop")
HEADS = ("eagle3", "dflash", "mtp", "assistant")


def harness_on(device, folder, role, trials=(), capture=recording.capture, **options):
    """Without a card, graphs are recordings, and only the named trials take their time."""
    with ExitStack() as stack:
        if device != "cuda":
            for module in (tuning, parts):
                stack.enter_context(patch.object(module, "capturer", return_value=capture))
            for name in ("trial", "RoundsTrial"):
                stack.enter_context(patch.object(tuning, name))
            for name in set(TRIALS) - set(trials):
                stack.enter_context(patch.object(parts, name))
        if device == "meta":
            place = "specfleet_workers.engine.loading._use_device"
            stack.enter_context(patch(place, return_value=torch.device(device)))
        else:
            options["device"] = device
        settings = {"dtype": "float32", "kernel": "portable", "graph_rows": 8, "costs": FREE_ROWS}
        return Harness(folder, role, on_device=True, **settings | options)


def with_sampling(job, sampling, **fields):
    return job.model_copy(update={"setup": replace(job.setup, sampling=sampling), **fields})


def target_and_head(kind, tiny, folder):
    """Saves a random head of this kind, and gives the names of its target and of it."""
    if kind == "mtp":
        target = models.save(models.random_model("qwen3_5_text"), folder / "target")
        return target, Mtp(target).save_as_speculators(folder / "head")
    if kind == "assistant":
        target = models.save(calmed(models.random_model("gemma4_text")), folder / "target")
        return target, Assistant(target).save(folder / "head")
    head = Eagle3(tiny, [0, 1, 2]) if kind == "eagle3" else DFlash(tiny, [1, 2])
    return tiny, head.save(folder)
