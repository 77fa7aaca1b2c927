"""Runs a decoder on paged attention: one call a layer for the whole batch."""

from functools import partial

import torch
from torch import Tensor

from specfleet_workers.engine.backends.cuda.layout import HEADER_SIZE, Layout
from specfleet_workers.engine.backends.torch.attention import Attend, TorchDecoder
from specfleet_workers.engine.batch import Batch, Tensors
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.transfer import upload

_PROGRAMS_A_PROCESSOR = 2


class PagedAttention:
    def __init__(self, cache: KVCache, num_heads: int) -> None:
        from specfleet_workers.engine.backends.cuda import (
            kernel,  # Triton comes only with torch's CUDA build
        )

        shape, device = cache.shape, cache.device
        if device.type == "cpu" and not kernel.IS_INTERPRETED:
            raise ValueError("on a CPU it runs only in Triton's interpreter (TRITON_INTERPRET=1)")
        self._cache = cache
        self._kernel = kernel.Kernel(num_heads, shape.num_kv_heads, shape.head_dim, shape.dtype)
        self.spare_programs = 0
        if device.type == "cuda":
            processors = torch.cuda.get_device_properties(device).multi_processor_count
            self.spare_programs = _PROGRAMS_A_PROCESSOR * processors // shape.num_kv_heads

    def layout(self, width: int, num_logit_rows: int) -> Layout:
        return Layout(width, num_logit_rows, self._kernel.tile_rows, self.spare_programs)

    def unpadded(self, batch: Batch) -> tuple[Tensors, Attend]:
        layout = self.layout(len(batch.tokens), len(batch.logit_rows))
        host = layout.write(batch)
        _, num_programs = host[:HEADER_SIZE].tolist()
        return self.reading(upload(host, self._cache.device), layout, batch.windows, num_programs)

    def reading(
        self, numbers: Tensor, layout: Layout, windows: list[int | None], num_programs: int
    ) -> tuple[Tensors, Attend]:
        """A decoder's arguments for whatever batch `numbers` holds when it runs."""
        tensors = layout.tensors(numbers)
        launch = partial(self._kernel, numbers, num_programs, layout.max_results)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None
        ) -> Tensor:
            keys, values = self._cache.write(layer, tensors.slots, key, value)
            return launch(query, keys, values, scale, windows[layer], cap)

        return tensors, attend


class PagedDecoder:
    def __init__(self, model: TorchDecoder, attention: PagedAttention) -> None:
        self.model, self.attention = model, attention

    def __call__(self, batch: Batch) -> Tensor:
        return self.model.forward(*self.attention.unpadded(batch))
