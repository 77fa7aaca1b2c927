"""Qwen3.5's recurrent layers, gated delta nets, in torch's operations and over trees.

A step decays a head's matrix S, and corrects it so that the step's key gives its value:
S += k u', where u = beta * (v - S'k). Each u depends on those of the step's ancestors alone, so a
block of steps is one triangular system, and no step needs a matrix of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from specfleet_common.drafting.tree import ROOT, ancestry
from specfleet_workers.engine.cache.recurrence import Walk
from specfleet_workers.engine.transfer import upload

PROJECTIONS = ("in_proj_qkv", "in_proj_b", "in_proj_a")  # which give a step's inputs, in this order
_BLOCK = 64  # tokens
NORM_EPS = 1e-6

# Takes a net, its index among the recurrent layers, its rows' inputs and the pass's walks.
# Fills in the walks, and gives [rows, value heads, dim].
Mix = Callable[[Any, int, Tensor, list[Walk]], Tensor]


def delta_nets(model: Any) -> list[Any]:
    return [module for path, module in model.named_modules() if path.endswith(".linear_attn")]


def replace_delta_nets(model: Any) -> None:
    """Makes each delta net in transformers' model follow the `walks` that it is called with.

    A backend may then put another `Mix` in each net's `mix`.
    """
    for layer, net in enumerate(delta_nets(model)):
        net.forward = partial(_forward, net, layer)
        net.mix = mix_in_torch


def mix_in_torch(net: Any, layer: int, inputs: Tensor, walks: list[Walk]) -> Tensor:
    inputs = inputs.float()
    return torch.cat([_walk(net, layer, walk, inputs[walk.rows]) for walk in walks])


def _forward(net: Any, layer: int, hidden_states: Tensor, walks: list[Walk], **_: Any) -> Tensor:
    x = hidden_states[0]
    inputs = torch.cat([getattr(net, name)(x) for name in PROJECTIONS], 1)
    mixed = net.mix(net, layer, inputs, walks).to(x.dtype)
    gated = net.norm(mixed, net.in_proj_z(x).view_as(mixed))
    output: Tensor = net.out_proj(gated.flatten(1))
    return output[None]


def _walk(net: Any, layer: int, walk: Walk, rows: Tensor) -> Tensor:
    """Runs one sequence's steps, and gives its rows' outputs as [rows, value heads, dim]."""
    walk.inputs[:, layer] = rows[len(rows) - len(walk.inputs) :]
    inputs = torch.cat([*(old[layer, None] for old in walk.replayed), rows])
    channels, beta, rate = inputs.split([net.conv_dim, net.num_v_heads, net.num_v_heads], 1)
    num_before = net.conv_kernel_size - 1
    matrices, window = walk.state[layer].tensor_split([-num_before * net.conv_dim])
    matrices = matrices.view(net.num_v_heads, net.head_k_dim, net.head_v_dim)
    channels = torch.cat([window.view(num_before, -1), channels])
    convolved = silu(_convolve(channels, net.conv1d.weight[:, 0].float(), walk.parents))
    q, k, v = convolved.split([net.key_dim, net.key_dim, net.value_dim], 1)
    steps = (  # each [value heads, steps, ...]
        _unit_heads(q, net) * net.head_k_dim**-0.5,
        _unit_heads(k, net),
        v.view(len(v), net.num_v_heads, -1).transpose(0, 1),
        beta.sigmoid().t()[..., None],
        (-net.A_log.float().exp() * softplus(rate + net.dt_bias)).t()[..., None],
    )
    outputs = []
    ends = sorted({*range(_BLOCK, walk.num_tokens, _BLOCK), *walk.stops, len(walk.parents)})
    for start, end in zip([0, *ends], ends, strict=False):
        parents = [parent - start for parent in walk.parents[start:end]]
        above = upload(torch.tensor(ancestry(parents)), rows.device)
        output, matrices = _run_block(matrices, above, *(part[:, start:end] for part in steps))
        outputs.append(output)
        if end in walk.stops:
            window = channels[end : end + num_before]
            walk.stops[end][layer] = torch.cat([matrices.flatten(), window.flatten()])
    return torch.cat(outputs, 1)[:, len(walk.replayed) :].transpose(0, 1)


def _convolve(channels: Tensor, taps: Tensor, parents: list[int]) -> Tensor:
    """Sums each step's channels with its ancestors'. The state's window comes before the steps."""
    num_before = taps.shape[1] - 1
    before = [*range(ROOT, num_before - 1), *(num_before + parent for parent in parents)]
    earlier = upload(before, channels.device)
    places = torch.arange(num_before, len(channels), device=channels.device)
    sums = channels[num_before:] * taps[:, num_before]
    for tap in reversed(range(num_before)):
        places = earlier[places]
        sums.addcmul_(channels[places], taps[:, tap])
    return sums


def _unit_heads(x: Tensor, net: Any) -> Tensor:
    heads = x.view(len(x), net.num_k_heads, -1).transpose(0, 1)
    heads = heads * (heads.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()
    return heads.repeat_interleave(net.num_v_heads // net.num_k_heads, 0)


def _run_block(
    matrices: Tensor, above: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives the steps' outputs, and the matrices after the last. `decay` is a logarithm."""
    # In doubles, since a difference of two long sums would lose the digits of a short one.
    sums = above.double() @ decay.double()
    from_start = sums.exp().float()
    between = (sums - sums.mT).float().masked_fill_(~above, -torch.inf).exp_()
    corrections = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT),
        beta * (v - from_start * (k @ matrices)),
        upper=False,
        unitriangular=True,
    )
    outputs = from_start * (q @ matrices) + (between * (q @ k.mT)) @ corrections
    return outputs, from_start[:, -1:] * matrices + (k.mT * between[:, -1:]) @ corrections
