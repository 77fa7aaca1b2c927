"""Chooses the source of a model's weights."""

from pathlib import Path
from typing import Any

import structlog
import torch

from specfleet_common.model.card import ModelCard, explain_failure
from specfleet_common.model.families import family_of
from specfleet_common.model.quantisation import declared_quantisation
from specfleet_common.settings import DraftSettings, TargetSettings, WorkerSettings
from specfleet_workers.engine.backends.backend import has_fast_native_kernels
from specfleet_workers.engine.backends.cuda.tuning import wants_tuning
from specfleet_workers.engine.fitting import check_checkpoint_fits
from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.parallel.sharding import check_plan
from specfleet_workers.engine.quantiser.choosing import choose_recipe
from specfleet_workers.engine.quantiser.source import QUANTISED_ALREADY, QuantisingSource
from specfleet_workers.engine.weights.experts import split_experts
from specfleet_workers.engine.weights.gguf.source import GgufSource
from specfleet_workers.engine.weights.lora.adapter import Adapter
from specfleet_workers.engine.weights.lora.source import AdaptedSource
from specfleet_workers.engine.weights.rope import ExactPowers
from specfleet_workers.engine.weights.safetensors.choosing import open_checkpoint
from specfleet_workers.engine.weights.skeleton import make_skeleton
from specfleet_workers.engine.weights.source import WeightSource, is_quantised

log = structlog.get_logger()


def open_source(card: ModelCard, settings: WorkerSettings, device: torch.device) -> WeightSource:
    """Opens the model's weights, to be adapted and quantised as they are read.

    Whatever the configs alone can refuse, they do before the weights download.
    """
    recipe = choose_recipe(settings, device)
    is_optional = isinstance(settings, DraftSettings) and settings.quantize == "auto"
    declared = declared_quantisation(card.config)
    if declared and recipe and not is_optional:
        raise ValueError(QUANTISED_ALREADY)
    if isinstance(settings, TargetSettings) and settings.tensor_parallel > 1:
        check_plan(make_skeleton(card.config, ATTENTION, split_experts=False).model)
    lora = settings.lora if isinstance(settings, TargetSettings) else None
    if lora:
        with explain_failure(lora, kind="adapter"):
            adapter = _read_adapter(lora, card, declared)
    if not card.gguf:
        check_checkpoint_fits(card.config, settings, device)
    with ExactPowers():
        source: WeightSource = (
            GgufSource(card.gguf, card.config, ATTENTION)
            if card.gguf
            else open_checkpoint(
                card.config,
                settings,
                ATTENTION,
                is_multimodal=card.is_multimodal,
                wants_split_experts=bool(recipe) or _runs_natively(card, settings, device),
            )
        )
    if lora:
        with explain_failure(lora, kind="adapter"):
            source = AdaptedSource(source, adapter)
    if recipe and not (is_optional and is_quantised(source)):
        return QuantisingSource(split_experts(source), recipe)
    return source


def _read_adapter(name: str, card: ModelCard, quantisation: dict[str, Any]) -> Adapter:
    # gpt-oss is published with only its experts quantised, and is mostly adapted in the rest.
    if quantisation and quantisation.get("quant_method") != "mxfp4":
        raise ValueError("the model is quantised; name the dense one, with --target-quantize")
    adapter = Adapter(name, make_skeleton(card.config, ATTENTION))
    base = adapter.config.base_model_name_or_path
    if base and Path(base).name.lower() not in card.identity.name.lower():
        log.warning("the adapter fits, but names another model as its base", base=base)
    return adapter


def _runs_natively(card: ModelCard, settings: WorkerSettings, device: torch.device) -> bool:
    """Foresees the native decoder, which takes experts one by one. A wrong guess costs memory."""
    is_whole = not isinstance(settings, TargetSettings) or settings.tensor_parallel == 1
    is_native = family_of(card.config).is_native and not wants_tuning(settings, device)
    return is_whole and is_native and has_fast_native_kernels(settings, device)
