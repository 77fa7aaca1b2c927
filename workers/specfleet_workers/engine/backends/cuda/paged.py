"""Gives a model paged attention: one call a layer for the whole batch."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from specfleet_workers.engine.backends.cuda.checks import check_can_run
from specfleet_workers.engine.backends.cuda.layout import HEADER_SIZE, BatchLayout
from specfleet_workers.engine.batch import Attend, Batch, Model, Tensors
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.transfer import upload

_PROGRAMS_A_PROCESSOR = 8


class PagedDecoder:
    """A `Decoder` that attends with the Triton kernel. This rank has `num_heads` query heads."""

    def __init__(self, model: Model, cache: KVCache, num_heads: int) -> None:
        # Triton comes only with torch's CUDA build.
        from specfleet_workers.engine.backends.cuda import kernel

        check_can_run(cache.device, kernel.IS_INTERPRETED)
        self.model = model
        self._kernels = {
            (kv_heads, dim): kernel.AttentionKernel(
                num_heads // kv_heads, kv_heads, dim, cache.shape.dtype
            )
            for kv_heads, dim in {state.slot_shape for state in cache.shape.paged.values()}
        }
        self._tile_rows = min(launcher.tile_rows for launcher in self._kernels.values())
        self.spare_programs = 0
        if cache.device.type == "cuda":
            processors = torch.cuda.get_device_properties(cache.device).multi_processor_count
            self.spare_programs = _PROGRAMS_A_PROCESSOR * processors // max(self._kernels)[0]

    def __call__(self, batch: Batch) -> Tensor:
        tensors, attend = self.unpadded(batch)
        logits = self.model(tensors, attend)
        batch.keep_hidden(tensors.tapped)
        return logits

    def variants(self) -> list[Self]:
        """Gives a decoder for each way to share out keys. Only a busy GPU takes the last itself."""
        looping = copy(self)
        looping.spare_programs = 0
        return [self, looping] if self.spare_programs else [self]

    def layout(self, width: int, num_logit_rows: int) -> BatchLayout:
        return BatchLayout(width, num_logit_rows, self._tile_rows, self.spare_programs)

    def unpadded(self, batch: Batch) -> tuple[Tensors, Attend]:
        """Gives the model's arguments for this batch, at its own width."""
        layout = self.layout(len(batch.tokens), len(batch.logit_rows))
        host = layout.write(batch)
        _, num_programs = host[:HEADER_SIZE].tolist()
        numbers = upload(host, batch.cache.device)
        tensors, attend = self.arguments(batch.cache, numbers, layout, num_programs)
        return replace(tensors, walks=batch.walks), attend

    def arguments(
        self, cache: KVCache, numbers: Tensor, layout: BatchLayout, num_programs: int
    ) -> tuple[Tensors, Attend]:
        """Gives the model's arguments for whatever batch `numbers` holds when it runs."""
        tensors = layout.tensors(numbers)

        def attend(
            layer: int,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None,
        ) -> Tensor:
            state = cache.shape.paged[layer]
            launch = partial(self._kernels[state.slot_shape], numbers, num_programs)
            pools = cache.write(layer, tensors.slots, key, value)
            return launch(layout.max_results, query, *pools, scale, state, softcap, sinks)

        return tensors, attend
