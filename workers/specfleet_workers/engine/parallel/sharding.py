"""Cuts a model down to one rank's part, by the plan that transformers gives for its architecture.

The plan's styles are carried out here on plain tensors, rather than on torch's distributed ones,
so that the parts run on our own kernels and in graphs.
"""

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from specfleet_common.model.families import RECURRENT, layer_kinds
from specfleet_workers.engine.parallel.joins import join, join_shuffled
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.weights.cutting import cut_columns, cut_outputs, smallest_cut
from specfleet_workers.engine.weights.packing import Join
from specfleet_workers.engine.weights.quantised import QuantisedMatrix, Weight
from specfleet_workers.engine.weights.skeleton import is_transposed
from specfleet_workers.engine.weights.source import WeightSource

# The plan's styles, by what they cut: a weight's first dimension, its second, or nothing.
_COLUMNS = ("colwise", "colwise_gather_output", "embedding_rowwise", "expert_colwise")
_ROWS = ("rowwise", "rowwise_split_input", "expert_rowwise")
_WHOLE = ("replicated_with_grad_allreduce", "local_params")
_EXPERTS = ("ep_dispatch_experts", "moe_tp_experts")
# The layers that give an attention's queries. GPT-NeoX's has each head's keys and values too.
_QUERIES = ("q_proj", "query_key_value")
_IN_LAYER = re.compile(r"\.\d+\.")
_MOST_SUGGESTED = 16


def check_plan(skeleton: Any) -> None:
    """Raises ValueError if no number of ranks can share the model. It needs no weights."""
    name = skeleton.config.model_type
    if RECURRENT in layer_kinds(skeleton.config):
        raise ValueError(f"the recurrent layers of {name} cannot be split among ranks")
    if not any(_IN_LAYER.search(path) for path, _ in _styles(skeleton)):
        raise ValueError(f"transformers has no plan for splitting {name} among ranks")


def check_split(source: WeightSource, size: int) -> None:
    """Raises ValueError, with the sizes that would do, if `size` ranks cannot share the model."""
    check_plan(source.skeleton)
    name = source.skeleton.config.model_type
    counts: list[tuple[str, int]] = []
    later: list[tuple[str, int]] = []  # the others make a plainer reason
    for path, style in _planned(source):
        if style not in _COLUMNS + _ROWS + _WHOLE + _EXPERTS:
            raise ValueError(f"its plan for {name} has the style {style!r}, which is not supported")
        # These go in pairs, and a head has to stay whole. The other styles can be left out.
        if style == "colwise":
            counts.append(_count_outputs(source, path))
        elif style in _EXPERTS and f"{path}.down_proj" in source.tensors:
            inner = source.tensors[f"{path}.down_proj"].shape[_inputs_dim(source, path)]
            counts.append(("experts' inner width", inner))
        elif style in ("rowwise", "expert_rowwise"):
            weight = source.tensors[f"{path}.weight"]
            block = _block(weight, 1)
            unit = "inputs" if block == 1 else f"quantised blocks of {block} inputs"
            later.append((f"{unit} in {path}", weight.shape[1] // block))
    counts += later
    for unit, count in counts:
        if count % size:
            sizes = range(1, _MOST_SUGGESTED + 1)
            fitting = [str(n) for n in sizes if not any(other % n for _, other in counts)]
            raise ValueError(
                f"tensor_parallel {size} does not divide its {unit} ({count}); "
                f"these would do: {', '.join(fitting)}"
            )


def _count_outputs(source: WeightSource, path: str) -> tuple[str, int]:
    """Gives the unit of a layer's outputs that has to stay whole, and how many it has."""
    owner, _, layer = path.rpartition(".")
    if layer in _QUERIES:
        return "heads", source.skeleton.config.num_attention_heads
    head_dim = getattr(source.skeleton.get_submodule(owner), "head_dim", None)
    height = len(source.tensors[f"{path}.weight"])
    return ("KV heads", height // head_dim) if head_dim else ("inner width", height)


def num_head_parts(source: WeightSource, size: int) -> int:
    """Gives the number of shares that the heads are split into.

    Phi-3's plan gathers its joined q, k and v, so that every rank attends with all heads.
    """
    is_split = any(p.endswith(_QUERIES) and style == "colwise" for p, style in _planned(source))
    return size if is_split else 1


def shard(source: WeightSource, ranks: Ranks) -> dict[str, Join]:
    """Leaves the source with this rank's part, and gives the join of each layer that needs one.

    The weights become views, so that a rank reads only its part of a mapped file.
    """
    joins: dict[str, Join] = {}
    cut = cache(partial(_cut, ranks))  # so that tied weights stay one object
    for path, style in _planned(source):
        if style in _EXPERTS:
            _split_experts(source, path, ranks)
        if style == "colwise" and path.endswith(_QUERIES):
            _split_by_head(source, path.rpartition(".")[0], ranks)
        if style not in _COLUMNS + _ROWS:
            continue
        dim = 1 if style in _ROWS else 0
        weight = source.tensors[f"{path}.weight"]
        if weight.shape[dim] % (_block(weight, dim) * ranks.size):
            continue  # it stays whole, which `check_split` has allowed
        source.tensors[f"{path}.weight"] = part = cut(weight, dim)
        _split_bias(source, path, dim, ranks)
        if dim and isinstance(weight, QuantisedMatrix) and weight.order is not None:
            inputs = ranks.part(weight.order, 0).to(ranks.device)
            joins[path] = partial(join_shuffled, style, ranks, inputs)
        else:
            joins[path] = partial(join, style, ranks, len(part))
    return joins


def _styles(skeleton: Any) -> Iterator[tuple[str, str]]:
    """Gives the style of each layer that has one in transformers' plan."""
    plan = skeleton.tp_plan | (skeleton.ep_plan or {})
    for path, _ in skeleton.named_modules():
        if style := plan.get(_IN_LAYER.sub(".*.", path)):
            yield path, style


def _planned(source: WeightSource) -> Iterator[tuple[str, str]]:
    """Gives each layer's style. Experts that have matrices of their own get styles of ours."""
    for path, style in _styles(source.skeleton):
        yield path, style
        if style in _EXPERTS and f"{path}.down_proj" not in source.tensors:
            for index in range(source.skeleton.get_submodule(path).num_experts):
                yield f"{path}.{index}.gate_proj", "expert_colwise"
                yield f"{path}.{index}.up_proj", "expert_colwise"
                yield f"{path}.{index}.down_proj", "expert_rowwise"


def _block(weight: Weight, dim: int) -> int:
    """Gives the number of outputs or inputs of which a part has to have a multiple."""
    return smallest_cut(weight) if dim and isinstance(weight, QuantisedMatrix) else 1


def _cut(ranks: Ranks, weight: Weight, dim: int) -> Weight:
    if isinstance(weight, Tensor):
        return ranks.part(weight, dim)
    return (cut_columns if dim else cut_outputs)(weight, ranks.rank, ranks.size)


def _split_bias(source: WeightSource, path: str, dim: int, ranks: Ranks) -> None:
    bias = f"{path}.bias"
    if dim == 0 and bias in source.tensors:
        source.tensors[bias] = _cut(ranks, source.tensors[bias], 0)
    elif ranks.rank:
        source.tensors.pop(bias, None)  # the sum needs it once


def _split_by_head(source: WeightSource, attention: str, ranks: Ranks) -> None:
    """Keeps this rank's heads of an attention's sinks, and of Cohere's norms for each head."""
    for name, num_dims in (("sinks", 1), ("q_norm.weight", 2), ("k_norm.weight", 2)):
        weight = source.tensors.get(key := f"{attention}.{name}")
        if weight is not None and len(weight.shape) == num_dims:
            source.tensors[key] = _cut(ranks, weight, 0)


def _inputs_dim(source: WeightSource, experts: str) -> int:
    """Gives the dimension of the inputs in the stacks of a layer's experts: 1 or 2."""
    return 1 if is_transposed(source.skeleton.get_submodule(experts)) else 2


def _split_experts(source: WeightSource, path: str, ranks: Ranks) -> None:
    """Keeps a part of each expert, so that the ranks' work is equal and static.

    The plan would deal out whole experts.
    """
    experts = source.skeleton.get_submodule(path)
    inputs = _inputs_dim(source, path)
    # Where gate and up are interleaved, one cut leaves them in pairs.
    num_runs = 2 if getattr(experts, "is_concatenated", True) else 1
    for name, dim in ((f"{path}.gate_up_proj", 3 - inputs), (f"{path}.gate_up_proj_bias", 1)):
        if isinstance(stack := source.tensors.get(name), Tensor):
            parts = [ranks.part(run, dim) for run in stack.chunk(num_runs, dim)]
            source.tensors[name] = torch.cat(parts, dim)
    if isinstance(stack := source.tensors.get(name := f"{path}.down_proj"), Tensor):
        source.tensors[name] = ranks.part(stack, inputs)
    if ranks.rank and isinstance(stack := source.tensors.get(f"{name}_bias"), Tensor):
        source.tensors[f"{name}_bias"] = torch.zeros_like(stack)  # the sum needs it once
    experts.register_forward_hook(lambda _module, _inputs, output: ranks.sum(output))
