"""Switches on each tuned part that is wanted and passes its trial."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeVar

import structlog
import torch

from specfleet_common.errors import FatalError, first_line
from specfleet_common.settings import WorkerSettings
from specfleet_workers.engine.backends.cuda import trial
from specfleet_workers.engine.backends.cuda.graphs import capturer
from specfleet_workers.engine.backends.cuda.paged import PagedAttention, PagedDecoder
from specfleet_workers.engine.backends.cuda.tiers import TieredDecoder, tier_widths
from specfleet_workers.engine.backends.torch.attention import TorchDecoder
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.parallel.ranks import Ranks

# A grafting round takes 88 rows at the default limits. Much wider passes hide Python's time anyway.
DEFAULT_GRAPH_ROWS = 256

# A rank that fails alone may leave the others waiting in a collective, from which none returns.
_PATIENCE_S = 30.0
_ADVICE = "set `graph_rows` to 0, or `attention` to portable, to start without it"

P = ParamSpec("P")
T = TypeVar("T")

log = structlog.get_logger()


class _SwitchedOffError(Exception):
    pass


def wants_tuning(settings: WorkerSettings, device: torch.device) -> bool:
    """All of it rests on paged attention."""
    if settings.attention == "auto":
        return device.type == "cuda" or bool(settings.graph_rows)
    return settings.attention == "paged"


def tune(portable: Engine, settings: WorkerSettings, num_heads: int, ranks: Ranks) -> Engine:
    """Every rank does this at once, and they keep only what works on all."""
    model, cache, device = portable.decoder, portable.cache, portable.device
    assert isinstance(model, TorchDecoder)
    graph_rows = settings.graph_rows
    if graph_rows is None:
        graph_rows = DEFAULT_GRAPH_ROWS if device.type == "cuda" else 0

    def build_tiers(paged: PagedDecoder, widths: list[int]) -> TieredDecoder:
        capture = capturer(device)
        return TieredDecoder(
            *(paged, cache, portable.windows, portable.max_context, widths),
            capture=lambda forward: _on_all_ranks(ranks, capture, forward),
        )

    engine, part = portable, "paged attention"
    try:
        paged = PagedDecoder(model, _on_all_ranks(ranks, PagedAttention, cache, num_heads))
        _on_all_ranks(ranks, trial.check_attention, portable, paged)
        engine = replace(engine, decoder=paged, tuning=replace(engine.tuning, paged_attention=True))
        if graph_rows:
            part, widths = "graphs", tier_widths(min(graph_rows, cache.capacity))
            tiered = _on_all_ranks(ranks, build_tiers, paged, widths)
            _on_all_ranks(ranks, trial.check_tiers, portable, tiered.tiers)
            tuning = replace(engine.tuning, tiers=tuple(widths), graphs=device.type == "cuda")
            engine = replace(engine, decoder=tiered, tuning=tuning)
    except _SwitchedOffError as cause:
        causes = {part: str(cause)}
        if graph_rows:
            causes.setdefault("graphs", "they need paged attention")
        for name, why in causes.items():
            log.warning(f"switching off {name}", model=settings.model_name, cause=why)
        engine = replace(engine, tuning=replace(engine.tuning, switched_off=causes))
        _check_device(device)
    return engine


def _on_all_ranks(ranks: Ranks, step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        result, cause = step(*args, **kwargs), ""
    except FatalError:
        raise
    except Exception as error:
        cause = _reason(error)
    try:
        causes = ranks.exchange(cause, _PATIENCE_S if cause else math.inf)
    except TimeoutError:
        raise FatalError(
            f"a tuned part failed on rank {ranks.rank} alone, within a pass ({cause}); {_ADVICE}"
        ) from None
    if any(causes):
        raise _SwitchedOffError(next(filter(None, causes)))
    return result


def _reason(error: BaseException) -> str:
    """Triton wraps an error once for each function, in messages that open with a line number."""
    while error.__cause__:
        error = error.__cause__
    return getattr(error, "error_message", None) or first_line(error)


def _check_device(device: torch.device) -> None:
    """After some faults, such as a wrong address, CUDA refuses all further work of the process."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise FatalError(
                f"a tuned part left the GPU unusable ({first_line(error)}); {_ADVICE}"
            ) from None
        torch.cuda.empty_cache()
