"""Gives a model paged attention: one call a layer for the whole batch."""

from functools import partial

import torch
from torch import Tensor

from specfleet_workers.engine.backends.cuda.layout import HEADER_SIZE, BatchLayout
from specfleet_workers.engine.batch import Attend, Batch, Model, Tensors
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.transfer import upload

_PROGRAMS_A_PROCESSOR = 2


class PagedDecoder:
    """A `Decoder` that attends with the Triton kernel. `group` query heads share a KV head."""

    def __init__(self, model: Model, cache: KVCache, group: int) -> None:
        # Triton comes only with torch's CUDA build.
        from specfleet_workers.engine.backends.cuda import kernel

        if cache.device.type == "cpu" and not kernel.IS_INTERPRETED:
            raise ValueError("on a CPU it runs only in Triton's interpreter (TRITON_INTERPRET=1)")
        self.model = model
        num_kv_heads, dim = cache.shape.slot_shape
        self._kernel = kernel.AttentionKernel(group, num_kv_heads, dim, cache.shape.dtype)
        self.spare_programs = 0
        if cache.device.type == "cuda":
            processors = torch.cuda.get_device_properties(cache.device).multi_processor_count
            self.spare_programs = _PROGRAMS_A_PROCESSOR * processors // num_kv_heads

    def __call__(self, batch: Batch) -> Tensor:
        return self.model(*self.unpadded(batch))

    def layout(self, width: int, num_logit_rows: int) -> BatchLayout:
        return BatchLayout(width, num_logit_rows, self._kernel.tile_rows, self.spare_programs)

    def unpadded(self, batch: Batch) -> tuple[Tensors, Attend]:
        """Gives the model's arguments for this batch, at its own width."""
        layout = self.layout(len(batch.tokens), len(batch.logit_rows))
        host = layout.write(batch)
        _, num_programs = host[:HEADER_SIZE].tolist()
        return self.arguments(batch.cache, upload(host, batch.cache.device), layout, num_programs)

    def arguments(
        self, cache: KVCache, numbers: Tensor, layout: BatchLayout, num_programs: int
    ) -> tuple[Tensors, Attend]:
        """Gives the model's arguments for whatever batch `numbers` holds when it runs."""
        tensors = layout.tensors(numbers)
        launch = partial(self._kernel, numbers, num_programs, layout.max_results)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None
        ) -> Tensor:
            keys, values = cache.write(layer, tensors.slots, key, value)
            return launch(query, keys, values, scale, cache.shape.layers[layer].window, cap)

        return tensors, attend
