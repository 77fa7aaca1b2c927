"""A layer's experts as packed matrices, which may be quantised."""

from typing import Any

import torch
from torch import Tensor

from specfleet_workers.engine.weights.packing import Packer


class PackedExperts:
    """The forward function of transformers' module of experts, on a pair of matrices for each.

    It reads the router's choice on the host, so that only the chosen experts' weights are read.
    No graph can capture that: on a GPU the trial finds it out, and passes run without graphs.
    """

    def __init__(self, path: str, packer: Packer) -> None:
        self._module: Any = packer.source.skeleton.get_submodule(path)
        experts = [f"{path}.{index}" for index in range(self._module.num_experts)]
        self._gate_ups = packer.pack([[f"{e}.gate_proj", f"{e}.up_proj"] for e in experts])
        self._downs = packer.pack([[f"{e}.down_proj"] for e in experts])

    def __call__(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Takes rows, and each row's experts and their shares in its output, as [rows, top k]."""
        experts, places = chosen.flatten().sort(stable=True)
        used, counts = experts.unique_consecutive(return_counts=True)
        sizes = counts.tolist()
        rows_by_expert = (places // chosen.shape[1]).split(sizes)
        shares_by_expert = shares.flatten()[places, None].split(sizes)
        output = torch.zeros_like(x)
        # In the order of the experts' numbers, so that a row's sum is the same in any batch.
        for expert, rows, share in zip(
            used.tolist(), rows_by_expert, shares_by_expert, strict=True
        ):
            gate, up = self._gate_ups[expert](x[rows]).chunk(2, -1)
            part = self._downs[expert](self._gated(gate, up)) * share
            output.index_add_(0, rows, part.to(x.dtype))
        return output

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        if getattr(self._module, "is_concatenated", True):
            activated: Tensor = self._module.act_fn(gate)
            return activated * up
        # gpt-oss has a gate of its own, which takes the two interleaved.
        gated: Tensor = self._module._apply_gate(torch.stack([gate, up], -1).flatten(-2))
        return gated
