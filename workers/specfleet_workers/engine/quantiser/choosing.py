"""Chooses the recipe that a worker's settings call for."""

import torch

from specfleet_common.settings import DraftSettings, TargetSettings, WorkerSettings
from specfleet_workers.engine.backends.backend import has_fast_native_kernels
from specfleet_workers.engine.quantiser.recipe import DRAFT_RECIPES, TARGET_RECIPES, Recipe


def choose_recipe(settings: WorkerSettings, device: torch.device) -> Recipe | None:
    """Says how a dense model is to be quantised, if it is."""
    if isinstance(settings, TargetSettings) and settings.quantize:
        return TARGET_RECIPES[settings.quantize]
    if isinstance(settings, DraftSettings) and settings.quantize != "none":
        would_pay = has_fast_native_kernels(settings, device)
        return (
            DRAFT_RECIPES[settings.quantize] if would_pay or settings.quantize != "auto" else None
        )
    return None
