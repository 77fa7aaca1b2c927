"""Runs transformers' own model class, with our kernels and our attention inside it."""

from typing import Any

from torch import Tensor, nn

from specfleet_workers.engine.backends.torch.attention import Attend, TorchDecoder
from specfleet_workers.engine.batch import Tensors
from specfleet_workers.engine.weights.packing import PackedLinear, Packer, matrices


class StockDecoder(TorchDecoder):
    def __init__(self, model: Any, packer: Packer) -> None:
        linears = matrices(model)
        # Largest first: its float32 copy then comes while the least is in memory.
        names = sorted(linears, key=lambda name: -linears[name].weight.numel())
        for name, linear in zip(names, packer.pack([[linears[n]] for n in names]), strict=True):
            model.set_submodule(name, PackedLinear(linear))
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Embedding):
                model.set_submodule(name, packer.embedding(module))
            else:
                packer.place_own([module])
        self._model = model

    def forward(self, tensors: Tensors, attend: Attend) -> Tensor:
        output = self._model(
            input_ids=tensors.tokens[None],
            position_ids=tensors.positions[None],
            use_cache=False,
            logits_to_keep=tensors.logit_rows,
            attend=attend,
        )
        logits: Tensor = output.logits[0]
        return logits
