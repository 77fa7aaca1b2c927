"""Mends the families whose layers, as transformers has them, cannot run a tree on our weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

Options = dict[str, Any]


def mend_quirks(model: Any) -> None:
    """Changes transformers' model in place, once it has its packed weights."""
    if mend := _MENDS.get(model.config.model_type):
        mend(model)


def _mend_dropped_options(model: Any) -> None:
    """Gets `attend` past layers that pass no options on to their attention."""

    def hand_over(layer: Any, _: object, options: Options) -> None:
        attention = layer.self_attn
        attention.forward = partial(type(attention).forward, attention, attend=options["attend"])

    for layer in model.model.layers:
        layer.register_forward_pre_hook(hand_over, with_kwargs=True)


def _mend_llama4(model: Any) -> None:
    for layer in model.model.layers:
        attention = layer.self_attn
        if attention.attn_temperature_tuning and not attention.use_rope:
            attention.attn_temperature_tuning = False  # it takes a row's index for its position
            layer.register_forward_pre_hook(_tune_temperature, with_kwargs=True)
        if layer.is_moe_layer:
            layer.feed_forward.forward = partial(_run_chosen_experts, layer.feed_forward)


def _tune_temperature(layer: Any, arguments: Any, options: Options) -> tuple[Any, Options]:
    """Gives a layer of Llama 4 an `attend` whose queries grow with their positions."""
    steps = ((options["position_ids"][0, :, None] + 1.0) / layer.self_attn.floor_scale).floor()
    factors = 1 + layer.self_attn.attn_scale * steps.log1p()

    def attend(index: int, query: Tensor, *others: Any) -> Any:
        return options["attend"](index, (query * factors).to(query.dtype), *others)

    return arguments, options | {"attend": attend}


def _run_chosen_experts(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Runs Llama 4's mixture on `PackedExperts`. A share scales an expert's input."""
    x = hidden_states[0]
    shares, logits = mixture.router(x)
    chosen = logits.topk(mixture.top_k).indices
    inputs = (x[:, None] * shares.gather(1, chosen)[..., None]).flatten(0, 1)  # a row a choice
    outputs = mixture.experts(inputs, chosen.view(-1, 1), inputs.new_ones(len(inputs), 1))
    return mixture.shared_expert(x) + outputs.view(*chosen.shape, -1).sum(1), logits


def _mend_opt(model: Any) -> None:
    """Gives the packed table of positions the arguments and the offset of OPT's own."""
    table = model.model.decoder.embed_positions
    look_up = table.forward
    table.forward = lambda _mask, _length, position_ids: look_up(position_ids + 2)


def _mend_qwen3_next(model: Any) -> None:
    for layer in model.model.layers:
        if net := getattr(layer, "linear_attn", None):
            net.forward = partial(_with_parted_projections, net, net.forward)


def _with_parted_projections(
    net: Any, forward: Callable[..., Tensor], hidden_states: Tensor, **options: Any
) -> Tensor:
    """Runs a delta net that has two joined projections, by lending it Qwen3.5's four."""
    joined = net.in_proj_qkvz(hidden_states), net.in_proj_ba(hidden_states)
    *qkv, z, b, a = (part[0].flatten(1) for part in net.fix_query_key_value_ordering(*joined))
    outputs = {"qkv": torch.cat(qkv, 1), "z": z, "b": b, "a": a}
    for name, output in outputs.items():
        setattr(net, f"in_proj_{name}", lambda _, output=output: output)
    try:
        return forward(hidden_states, **options)
    finally:
        for name in outputs:
            delattr(net, f"in_proj_{name}")


_MENDS: dict[str, Callable[[Any], None]] = {
    "llama4_text": _mend_llama4,
    "nemotron": _mend_dropped_options,
    "opt": _mend_opt,
    "qwen3_next": _mend_qwen3_next,
    "stablelm": _mend_dropped_options,
}
