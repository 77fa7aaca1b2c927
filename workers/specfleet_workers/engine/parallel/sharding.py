"""Cuts a model down to one rank's part, by the plan that transformers gives for its architecture.

The plan's styles are carried out here on plain tensors, rather than on torch's distributed ones,
so that the parts run on our own kernels and in graphs.
"""

import re
from collections.abc import Iterator
from functools import partial

import torch

from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.weights.packing import Join, Linear
from specfleet_workers.engine.weights.source import WeightSource

# The plan's styles, by what they cut: a weight's first dimension, its second, or nothing.
_COLUMNS = ("colwise", "colwise_gather_output", "embedding_rowwise")
_ROWS = ("rowwise", "rowwise_split_input")
_WHOLE = "replicated_with_grad_allreduce"
_EXPERTS = "ep_dispatch_experts"
_MOST_SUGGESTED = 16


def check_split(source: WeightSource, size: int) -> None:
    """Raises ValueError, with the sizes that would do, if `size` ranks cannot share the model."""
    name = source.skeleton.config.model_type
    if not source.skeleton.tp_plan:
        raise ValueError(f"transformers has no plan for splitting {name} among ranks")
    counts: dict[str, int] = {}
    for path, style in _planned(source):
        if style not in (*_COLUMNS, *_ROWS, _WHOLE, _EXPERTS):
            raise ValueError(f"its plan for {name} has the style {style!r}, which is not supported")
        # These go in pairs, and a head has to stay whole. The other styles can be left out.
        if style == "colwise":
            owner, _, layer = path.rpartition(".")
            head_dim = getattr(source.skeleton.get_submodule(owner), "head_dim", None)
            unit = "heads" if layer == "q_proj" else "KV heads" if head_dim else "inner width"
            counts[unit] = len(source.tensors[f"{path}.weight"]) // (head_dim or 1)
        elif style == _EXPERTS:
            counts["experts' inner width"] = source.tensors[f"{path}.down_proj"].shape[-1]
    for unit, count in counts.items():
        if count % size:
            sizes = range(1, _MOST_SUGGESTED + 1)
            fitting = [str(n) for n in sizes if not any(other % n for other in counts.values())]
            raise ValueError(
                f"tensor_parallel {size} does not divide its {unit} ({count}); "
                f"these would do: {', '.join(fitting)}"
            )


def num_head_parts(source: WeightSource, size: int) -> int:
    """Gives the number of shares that the heads are split into.

    Phi-3's plan gathers its joined q, k and v, so that every rank attends with all heads.
    """
    is_split = any(p.endswith("k_proj") and style == "colwise" for p, style in _planned(source))
    return size if is_split else 1


def shard(source: WeightSource, ranks: Ranks) -> dict[str, Join]:
    """Leaves the source with this rank's part, and gives the join of each layer that needs one.

    The weights become views, so that a rank reads only its part of a mapped file.
    """
    joins: dict[str, Join] = {}
    for path, style in _planned(source):
        if style == _EXPERTS:
            _split_experts(source, path, ranks)
        elif style in _COLUMNS + _ROWS and (size := _split(source, path, style, ranks)):
            joins[path] = partial(_join, style, ranks, size)
    return joins


def _planned(source: WeightSource) -> Iterator[tuple[str, str]]:
    plan = source.skeleton.tp_plan | (source.skeleton.ep_plan or {})
    for path, _ in source.skeleton.named_modules():
        if style := plan.get(re.sub(r"\.\d+\.", ".*.", path)):
            yield path, style


def _split(source: WeightSource, path: str, style: str, ranks: Ranks) -> int:
    """Keeps this rank's part of a layer, and gives its size. It is 0 if the layer stays whole."""
    weight, bias = f"{path}.weight", f"{path}.bias"
    dim = 1 if style in _ROWS else 0
    if source.tensors[weight].shape[dim] % ranks.size:
        return 0
    source.tensors[weight] = ranks.part(source.tensors[weight], dim)
    if style in _COLUMNS and bias in source.tensors:
        source.tensors[bias] = ranks.part(source.tensors[bias], 0)
    elif ranks.rank:
        source.tensors.pop(bias, None)  # the sum needs it once
    return source.tensors[weight].shape[dim]


def _join(style: str, ranks: Ranks, size: int, part: Linear) -> Linear:
    """Makes the layer that the model expects from this rank's part of it."""
    if style == "rowwise":
        return lambda x: ranks.sum(part(x))
    if style == "rowwise_split_input":
        return lambda x: ranks.sum(part(ranks.part(x, -1).contiguous()))
    if style == "colwise_gather_output":
        return lambda x: ranks.side_by_side(part(x))
    if style == "embedding_rowwise":  # each token is looked up by the rank that holds it
        return lambda ids: ranks.sum(part(ids % size) * (ids // size == ranks.rank)[..., None])
    return part  # "colwise": a "rowwise" layer takes the part as it is


def _split_experts(source: WeightSource, path: str, ranks: Ranks) -> None:
    """Keeps a part of each expert, so that the ranks' work is equal and static.

    The plan would deal out whole experts.
    """
    gate_up, down = f"{path}.gate_up_proj", f"{path}.down_proj"
    halves = source.tensors[gate_up].chunk(2, 1)
    source.tensors[gate_up] = torch.cat([ranks.part(half, 1) for half in halves], 1)
    source.tensors[down] = ranks.part(source.tensors[down], 2)
    experts = source.skeleton.get_submodule(path)
    experts.register_forward_hook(lambda _module, _inputs, output: ranks.sum(output))
