"""Runs quantised matrices on any device, by widening a slab at a time for each product."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from specfleet_workers.engine.backends.torch.stored import StoredBlocks, StoredDense, store
from specfleet_workers.engine.weights.quantised import Weight

# A slab should stay in a processor's cache. On a GPU it has to be worth its launches.
_SLAB_WEIGHTS_A_THREAD = 2**18
_SLAB_WEIGHTS_ON_A_GPU = 2**25


class WideningMatrix:
    """A `PackedMatrix` in torch's own operations. None reads the device, so graphs can hold it."""

    def __init__(
        self, parts: list[Weight], bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._parts = self._hold(parts, device, dtype)
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        output = torch.cat([product for part in self._parts for product in part.products(x)], -1)
        return output if self._bias is None else output.add_(self._bias)

    def look_up(self, tokens: Tensor) -> Tensor:
        outputs = tokens.flatten()
        weights = self._parts[0].look_up(outputs)
        for before, part in zip(self._parts, self._parts[1:], strict=False):
            outputs = outputs - before.height
            weights = torch.where(outputs[:, None] < 0, weights, part.look_up(outputs))
        return weights.view(*tokens.shape, weights.shape[1])

    @staticmethod
    def _hold(weights: list[Weight], device: torch.device, dtype: torch.dtype) -> list["Part"]:
        return [
            Part(store(weight, device, dtype), weight.shape, getattr(weight, "order", None), device)
            for weight in weights
        ]


class Part:
    """One of the weights whose outputs go side by side."""

    def __init__(
        self,
        stored: StoredDense | StoredBlocks,
        shape: tuple[int, ...],
        order: Tensor | None,
        device: torch.device,
    ) -> None:
        self.height, width = shape
        self.stored = stored
        self._order = None if order is None else order.to(device)
        on_cpu = _SLAB_WEIGHTS_A_THREAD * torch.get_num_threads()
        step = max(1, (on_cpu if device.type == "cpu" else _SLAB_WEIGHTS_ON_A_GPU) // width)
        self._slabs = [slice(start, start + step) for start in range(0, self.height, step)]

    def in_order(self, x: Tensor) -> Tensor:
        """Gives the inputs in the order of the stored columns."""
        return x if self._order is None else x.index_select(-1, self._order)

    def products(self, x: Tensor) -> list[Tensor]:
        x = self.in_order(x)
        return [linear(x, self.stored.widen(slab)) for slab in self._slabs]

    def look_up(self, outputs: Tensor) -> Tensor:
        """Gives these outputs' weights. For one that this part lacks, it gives the nearest."""
        weights = self.stored.widen(outputs.clamp(0, self.height - 1))
        if self._order is None:
            return weights
        return torch.empty_like(weights).index_copy_(1, self._order.long(), weights)
