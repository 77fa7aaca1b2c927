"""Switches on each tuned part that is wanted and passes its trial."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import structlog
import torch

from common.errors import FatalError, first_line
from common.settings import WorkerSettings
from workers.engine.attention import TorchDecoder
from workers.engine.engine import Engine
from workers.engine.parallel.ranks import Ranks
from workers.engine.tuned import trial
from workers.engine.tuned.graphs import capturer
from workers.engine.tuned.paged import PagedAttention, PagedDecoder
from workers.engine.tuned.tiers import TieredDecoder, tier_widths

# A grafting round takes 88 rows at the default limits. Much wider passes hide Python's time anyway.
DEFAULT_GRAPH_ROWS = 256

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

    def on_all_ranks(step: Callable[[], T]) -> T:
        try:
            result, cause = step(), ""
        except Exception as error:
            cause = _reason(error)
        if cause := next(filter(None, ranks.exchange(cause)), ""):
            raise _SwitchedOffError(cause)
        return result

    engine, part = portable, "paged attention"
    try:
        paged = PagedDecoder(model, on_all_ranks(lambda: PagedAttention(cache, num_heads)))
        on_all_ranks(lambda: trial.check_attention(portable, paged))
        engine = replace(engine, decoder=paged, tuning=replace(engine.tuning, paged_attention=True))
        if graph_rows:
            part, widths = "graphs", tier_widths(min(graph_rows, cache.capacity))
            tiered = on_all_ranks(
                lambda: TieredDecoder(
                    paged, cache, engine.windows, engine.max_context, widths, capturer(device)
                )
            )
            on_all_ranks(lambda: trial.check_tiers(portable, tiered.tiers))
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
                f"a tuned part left the GPU unusable ({first_line(error)}); "
                "set `attention` to portable to start without them"
            ) from None
        torch.cuda.empty_cache()
