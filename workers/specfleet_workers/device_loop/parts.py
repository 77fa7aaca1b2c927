"""Switches on the device's sampler, and the loop that rests on it, if they pass their trials."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import structlog

from specfleet_common.errors import FatalError
from specfleet_workers.device_loop.head import HeadLoop
from specfleet_workers.device_loop.model import ModelLoop
from specfleet_workers.device_loop.trial import check_head_loop, check_model_loop
from specfleet_workers.engine.backends.cuda.graphs import capturer
from specfleet_workers.engine.backends.cuda.switching import check_device, reason_for
from specfleet_workers.engine.backends.cuda.tiers import TieredDecoder
from specfleet_workers.engine.engine import Engine
from specfleet_workers.sampling.device.sampler import DeviceSampler
from specfleet_workers.sampling.device.trial import check_sampler

# The steps' graphs keep the memory of the widest, with its logits. Past this, trees narrow instead.
_MAX_LOOP_ROWS = 128

T = TypeVar("T")

log = structlog.get_logger()


@dataclass(frozen=True)
class DeviceParts:
    """What a role leaves to the device. Whatever is missing, torch and the host do."""

    sampler: DeviceSampler | None = None
    model_loop: ModelLoop | None = None
    head_loop: HeadLoop | None = None


NO_PARTS = DeviceParts()


def choose_parts(engine: Engine, *, is_drafter: bool) -> tuple[Engine, DeviceParts]:
    """Gives the parts that work, and the engine with those named in its tuning and details."""
    if not engine.tuning.paged_attention:  # so Triton is not wanted, or does not work
        return engine, NO_PARTS
    causes: dict[str, str] = {}

    def attempt(part: str, make: Callable[[], T]) -> T | None:
        try:
            return make()
        except FatalError:
            raise
        except Exception as error:
            causes[part] = reason_for(error)
        log.warning(f"switching off {part}", cause=causes[part])
        check_device(engine.device)
        return None

    parts = NO_PARTS
    if sampler := attempt("sampling kernels", lambda: _make_sampler(engine)):
        model_loop = head_loop = None
        if is_drafter and engine.tuning.tiers:
            model_loop = attempt("the draft loop", lambda: _make_model_loop(engine, sampler))
        elif engine.head:
            head_loop = attempt("the draft loop", lambda: _make_head_loop(engine, sampler))
        parts = DeviceParts(sampler, model_loop, head_loop)
    tuning = replace(
        engine.tuning,
        sampling_kernels=bool(sampler),
        draft_loop=bool(parts.model_loop or parts.head_loop),
        switched_off=engine.tuning.switched_off | causes,
    )
    # It sums in another order than torch, which can move the edge of `top_p`.
    details = engine.details | ({"the sampler": "triton"} if sampler else {})
    return replace(engine, tuning=tuning, details=details), parts


def _make_sampler(engine: Engine) -> DeviceSampler:
    device = engine.device
    sampler = DeviceSampler(engine.vocab_size, device, engine.tuning.tiers, capturer(device))
    check_sampler(sampler)
    return sampler


def _make_model_loop(engine: Engine, sampler: DeviceSampler) -> ModelLoop:
    assert isinstance(engine.decoder, TieredDecoder)
    tiers = [tier for tier in engine.decoder.tiers if tier.layout.width <= _MAX_LOOP_ROWS]
    loop = ModelLoop(engine.cache, tiers, sampler, capturer(engine.device))
    check_model_loop(engine, sampler, loop)
    return loop


def _make_head_loop(engine: Engine, sampler: DeviceSampler) -> HeadLoop:
    assert engine.head
    loop = HeadLoop(engine.head, sampler)
    check_head_loop(engine, loop)
    return loop
