"""A delta net's own weights, without a model around them."""

from types import SimpleNamespace

import torch


def random_net(shape, device, dtype):
    def drawn(*sizes):
        return torch.randn(sizes).to(device, dtype)

    return SimpleNamespace(
        num_k_heads=shape.num_key_heads,
        num_v_heads=shape.num_value_heads,
        head_k_dim=shape.key_dim,
        head_v_dim=shape.value_dim,
        key_dim=shape.num_key_heads * shape.key_dim,
        value_dim=shape.num_value_heads * shape.value_dim,
        conv_dim=shape.num_channels,
        conv_kernel_size=shape.num_taps,
        conv1d=SimpleNamespace(weight=drawn(shape.num_channels, 1, shape.num_taps) / 2),
        A_log=drawn(shape.num_value_heads) - 3,  # or a state would fade within a token or two
        dt_bias=drawn(shape.num_value_heads),
    )
