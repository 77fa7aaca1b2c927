"""Cuts a model down to one rank's part, by the plan that transformers gives for its architecture.

The plan's styles are carried out here on plain tensors, rather than on torch's distributed ones,
so that the parts run on our own kernels and in graphs.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from specfleet_workers.engine.backends.torch.kernels import Linear
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.weights.packing import Join, Joins

_MOST_SUGGESTED = 16


def check_split(model: Any, size: int) -> None:
    name = model.config.model_type
    if not model.tp_plan:
        raise ValueError(f"transformers has no plan for splitting {name} among ranks")
    counts: dict[str, int] = {}
    for path, module, style in _planned(model):
        if style not in _STYLES:
            raise ValueError(f"its plan for {name} has the style {style!r}, which is not supported")
        # These go in pairs, and a head has to stay whole. The other styles can be left out.
        if style == "colwise":
            owner, _, own = path.rpartition(".")
            head_dim = getattr(model.get_submodule(owner), "head_dim", None)
            unit = "heads" if own == "q_proj" else "KV heads" if head_dim else "inner width"
            counts[unit] = len(module.weight) // (head_dim or 1)
        elif style == "ep_dispatch_experts":
            counts["experts' inner width"] = module.down_proj.shape[-1]
    for unit, count in counts.items():
        if count % size:
            sizes = range(1, _MOST_SUGGESTED + 1)
            fitting = [str(n) for n in sizes if not any(own % n for own in counts.values())]
            raise ValueError(
                f"tensor_parallel {size} does not divide its {unit} ({count}); "
                f"these would do: {', '.join(fitting)}"
            )


def num_head_parts(model: Any, size: int) -> int:
    """Phi-3's plan gathers its joined q, k and v, so that every rank attends with all heads."""
    is_split = any(p.endswith("k_proj") and s == "colwise" for p, _, s in _planned(model))
    return size if is_split else 1


def shard(model: Any, ranks: Ranks) -> Joins:
    """The weights become views, so that a rank reads only its own part of a mapped file."""
    joins = {module: _STYLES[style](module, ranks) for _, module, style in _planned(model)}
    return {module: join for module, join in joins.items() if join}


def _planned(model: Any) -> Iterator[tuple[str, Any, str]]:
    plan = model.tp_plan | (model.ep_plan or {})
    for path, module in model.named_modules():
        if style := plan.get(re.sub(r"\.\d+\.", ".*.", path)):
            yield path, module, style


def _keep(module: Any, name: str, tensor: Tensor) -> None:
    setattr(module, name, nn.Parameter(tensor, requires_grad=False))


def _whole(module: Any, ranks: Ranks) -> None:
    return None


def _columns(module: Any, ranks: Ranks) -> None:
    for name, parameter in list(module.named_parameters()):
        _keep(module, name, ranks.part(parameter.detach(), 0))


def _rows(module: Any, ranks: Ranks) -> Join:
    _keep(module, "weight", ranks.part(module.weight.detach(), 1))
    if ranks.rank:
        module.bias = None  # the sum needs it once
    return lambda linear: lambda x: ranks.sum(linear(x))


def _gathered_columns(module: Any, ranks: Ranks) -> Join | None:
    if len(module.weight) % ranks.size:
        return None
    _columns(module, ranks)
    return lambda linear: lambda x: ranks.side_by_side(linear(x))


def _rows_of_whole_input(module: Any, ranks: Ranks) -> Join | None:
    if module.weight.shape[1] % ranks.size:
        return None
    summed = _rows(module, ranks)
    return lambda linear: summed(lambda x: linear(ranks.part(x, -1).contiguous()))


def _embedding(module: Any, ranks: Ranks) -> Join | None:
    if len(module.weight) % ranks.size:
        return None
    _columns(module, ranks)
    module.padding_idx, size = None, len(module.weight)

    def join(embed: Linear) -> Linear:
        def look_up(tokens: Tensor) -> Tensor:
            is_own = tokens // size == ranks.rank
            return ranks.sum(embed(tokens % size) * is_own[..., None])

        return look_up

    return join


def _experts(module: Any, ranks: Ranks) -> None:
    """The plan deals whole experts out. A part of each keeps the ranks' work equal and static."""
    halves = module.gate_up_proj.detach().chunk(2, 1)
    _keep(module, "gate_up_proj", torch.cat([ranks.part(half, 1) for half in halves], 1))
    _keep(module, "down_proj", ranks.part(module.down_proj.detach(), 2))
    module.register_forward_hook(lambda _module, _inputs, output: ranks.sum(output))


_STYLES: dict[str, Callable[[Any, Ranks], Join | None]] = {
    "colwise": _columns,
    "rowwise": _rows,
    "colwise_gather_output": _gathered_columns,
    "rowwise_split_input": _rows_of_whole_input,
    "embedding_rowwise": _embedding,
    "replicated_with_grad_allreduce": _whole,
    "ep_dispatch_experts": _experts,
}
