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
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.backends.cuda.tiers import TieredDecoder, tier_widths
from specfleet_workers.engine.batch import Model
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
    """A tuned part has failed on some rank. The message is the cause."""


def wants_tuning(settings: WorkerSettings, device: torch.device) -> bool:
    """Tells whether paged attention is wanted, on which all the tuned parts rest."""
    if settings.attention == "auto":
        return device.type == "cuda" or bool(settings.graph_rows)
    return settings.attention == "paged"


def tune(base: Engine, model: Model, settings: WorkerSettings, ranks: Ranks, group: int) -> Engine:
    """Gives the engine with the parts that work on all ranks. They all call this at once."""
    cache, device = base.cache, base.device
    graph_rows = settings.graph_rows
    if graph_rows is None:
        graph_rows = DEFAULT_GRAPH_ROWS if device.type == "cuda" else 0

    def build_tiers(paged: PagedDecoder, widths: list[int]) -> TieredDecoder:
        capture = capturer(device)
        return TieredDecoder(base, paged, widths, lambda run: _on_all_ranks(ranks, capture, run))

    engine = base
    try:
        paged = _on_all_ranks(ranks, PagedDecoder, model, cache, group)
        _on_all_ranks(ranks, trial.check_attention, base, paged)
        engine = replace(engine, decoder=paged, tuning=replace(engine.tuning, paged_attention=True))
        if graph_rows:
            widths = tier_widths(min(graph_rows, cache.capacity))
            tiered = _on_all_ranks(ranks, build_tiers, paged, widths)
            _on_all_ranks(ranks, trial.check_tiers, base, tiered.tiers)
            tuning = replace(engine.tuning, tiers=tuple(widths), graphs=device.type == "cuda")
            engine = replace(engine, decoder=tiered, tuning=tuning)
    except _SwitchedOffError as cause:
        causes = {"graphs" if engine.tuning.paged_attention else "paged attention": str(cause)}
        if graph_rows:
            causes.setdefault("graphs", "they need paged attention")
        for part, why in causes.items():
            log.warning(f"switching off {part}", model=settings.model_name, cause=why)
        engine = replace(engine, tuning=replace(engine.tuning, switched_off=causes))
        _check_device(device)
    return engine


def _on_all_ranks(ranks: Ranks, step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs a step, and raises `_SwitchedOffError` on every rank if it fails on any."""
    try:
        result = step(*args, **kwargs)
        cause = ""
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
    """Gives the innermost cause. Triton wraps an error once for each function."""
    while error.__cause__:
        error = error.__cause__
    return getattr(error, "error_message", None) or first_line(error)


def _check_device(device: torch.device) -> None:
    """Raises if CUDA refuses all further work, as it does after a wrong address."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise FatalError(
                f"a tuned part left the GPU unusable ({first_line(error)}); {_ADVICE}"
            ) from None
        torch.cuda.empty_cache()
