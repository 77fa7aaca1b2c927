"""Switches on each tuned part that is wanted and passes its trial."""

from dataclasses import replace
from typing import Any

import structlog
import torch

from specfleet_common.settings import WorkerSettings
from specfleet_workers.engine.backends.cuda import trial
from specfleet_workers.engine.backends.cuda.graphs import capturer
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.backends.cuda.rounds import RoundsTrial
from specfleet_workers.engine.backends.cuda.switching import Trials
from specfleet_workers.engine.backends.cuda.tiers import TieredDecoder, tier_widths
from specfleet_workers.engine.backends.torch.attention import PortableDecoder
from specfleet_workers.engine.batch import Decoder
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.models.fused import FusedModel
from specfleet_workers.engine.models.steps import Steps
from specfleet_workers.engine.parallel.ranks import Ranks

SAME_BITS = "the same bits"

# A grafting round takes 88 rows at the default limits. Much wider passes hide Python's time anyway.
DEFAULT_GRAPH_ROWS = 256
_TREE_ROWS = 8  # of the pass that tries the same bits, if no tier is wider than one row


log = structlog.get_logger()


def wants_tuning(settings: WorkerSettings, device: torch.device) -> bool:
    """Tells whether paged attention is wanted, on which all the tuned parts rest."""
    if settings.attention == "auto":
        return device.type == "cuda" or bool(settings.graph_rows)
    return settings.attention == "paged"


def tune(base: Engine, settings: WorkerSettings, ranks: Ranks, num_heads: int) -> Engine:
    """Gives the engine with the parts that work on all ranks. They all call this at once."""
    graph_rows = settings.graph_rows
    if graph_rows is None:
        graph_rows = DEFAULT_GRAPH_ROWS if base.device.type == "cuda" else 0
    widths = tier_widths(min(graph_rows, base.cache.capacity)) if graph_rows else []

    tuner = _Tuner(base, ranks)
    if paged := tuner.try_attention(num_heads):
        tuner.try_fused_layers(paged)
        tuner.try_same_bits(paged, widths)
        tuner.try_tiers(paged, widths)
    else:
        wanted = {SAME_BITS: base.tuning.same_bits, "graphs": bool(widths)}
        tuner.causes |= {part: "they need paged attention" for part in wanted if wanted[part]}
        tuner.switch(same_bits=False)
    for part, why in tuner.causes.items():
        log.warning(f"switching off {part}", model=settings.model_name, cause=why)
    tuner.switch(switched_off=tuner.causes)
    return tuner.engine


class _Tuner(Trials):
    """An engine that gains each part that passes its trial."""

    def __init__(self, base: Engine, ranks: Ranks) -> None:
        super().__init__(ranks)
        self.engine = base
        self._base = base

    def switch(self, decoder: Decoder | None = None, **parts: Any) -> None:
        tuning = replace(self.engine.tuning, **parts)
        self.engine = replace(self.engine, decoder=decoder or self.engine.decoder, tuning=tuning)

    def try_attention(self, num_heads: int) -> PagedDecoder | None:
        base = self._base
        assert isinstance(base.decoder, PortableDecoder)
        with self.trying("paged attention"):
            paged = self.step(PagedDecoder, base.decoder.model, base.cache, num_heads)
            self.step(trial.check_attention, base, paged)
            self.switch(paged, paged_attention=True)
            return paged
        return None

    def try_fused_layers(self, paged: PagedDecoder) -> None:
        if isinstance(model := paged.model, FusedModel):
            with self.trying("fused layers"):
                steps = self.step(_triton_steps, model, self._base.cache)
                self.step(trial.check_steps, self._base, model, steps)
                paged.model = model.with_steps(steps)
                self.switch(fused_layers=True)

    def try_same_bits(self, paged: PagedDecoder, widths: list[int]) -> None:
        """Tries them without graphs, so that a tier is not blamed for a kernel's fault."""
        if not self.engine.tuning.same_bits:
            return
        with self.trying(SAME_BITS):
            rounds = self.step(RoundsTrial, self.engine, is_exact=True)
            for width in [width for width in widths if width > 1] or [_TREE_ROWS]:
                for variant in paged.variants():
                    self.step(rounds.check, variant, width)
        self.switch(same_bits=SAME_BITS not in self.causes)

    def try_tiers(self, paged: PagedDecoder, widths: list[int]) -> None:
        """After a fault in one tier, drops them all, and captures the narrower ones anew."""
        if widths and self._base.cache.shape.recurrent:
            self.causes["graphs"] = "a recurrent layer's work follows the shape of each tree"
            return
        while widths and (faulty := self._capture_all(paged, widths)):
            widths = [width for width in widths if width < faulty]
        if widths and "graphs" in self.causes:
            self.causes[f"graphs wider than {widths[-1]}"] = self.causes.pop("graphs")

    def _capture_all(self, paged: PagedDecoder, widths: list[int]) -> int | None:
        """Switches on these tiers, in a new pool. Gives the width of the one that fails, if any."""
        base, is_exact = self._base, self.engine.tuning.same_bits
        width = widths[-1]
        with self.trying("graphs"):
            tiered = self.step(lambda: TieredDecoder(base, paged, width, capturer(base.device)))
            for width in reversed(widths):
                self.step(tiered.add_narrower, width)
            rounds = self.step(RoundsTrial, self.engine if is_exact else base, is_exact=is_exact)
            for width, tier in zip(widths, tiered.tiers, strict=True):
                self.step(rounds.check, tier, width)
            self.switch(tiered, tiers=tuple(widths), graphs=base.device.type == "cuda")
            return None
        return width


def _triton_steps(model: FusedModel, cache: KVCache) -> Steps:
    # Triton comes only with torch's CUDA build.
    from specfleet_workers.engine.backends.cuda.steps import TritonSteps

    return TritonSteps(model.portable_steps, cache)
