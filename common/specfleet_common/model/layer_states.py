"""What each layer of a model keeps of a sequence, going by the model's config."""

from dataclasses import dataclass
from typing import Any

from specfleet_common.model.families import (
    CHUNKED,
    RECURRENT,
    SLIDING,
    family_of,
    head_dim,
    layer_kinds,
    num_kv_heads,
)


@dataclass(frozen=True)
class PagedState:
    """What an attention layer keeps of a sequence: keys and values, in pages."""

    num_kv_heads: int
    head_dim: int
    window: int | None  # how many positions a token sees, itself included; None is all
    is_chunked: bool = False  # the window does not slide: it starts at each multiple of its size
    source: int | None = None  # the earlier layer whose pages it reads, if it has none of its own

    @property
    def slot_shape(self) -> tuple[int, int]:
        """One token's keys."""
        return self.num_kv_heads, self.head_dim


@dataclass(frozen=True)
class RecurrentState:
    """What a gated delta net keeps: a matrix for each value head, and its convolution's window."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    num_taps: int  # of the convolution

    @property
    def num_channels(self) -> int:
        """Of the convolution: a token's queries, keys and values."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def num_inputs(self) -> int:
        """The numbers that take the state past one token: the channels, and two gates a head."""
        return self.num_channels + 2 * self.num_value_heads

    @property
    def size(self) -> int:
        """The numbers in the matrices and the window."""
        matrices = self.num_value_heads * self.key_dim * self.value_dim
        return matrices + (self.num_taps - 1) * self.num_channels


LayerState = PagedState | RecurrentState


def layer_states(config: Any, head_parts: int = 1) -> list[LayerState]:
    """Gives each layer's state, on a rank that holds one of `head_parts` shares of the heads."""
    return [_state_of(config, index, head_parts) for index in range(config.num_hidden_layers)]


def _state_of(config: Any, index: int, head_parts: int) -> LayerState:
    kinds = layer_kinds(config)
    if kinds[index] == RECURRENT:
        return RecurrentState(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        )
    window = getattr(config, "sliding_window", None) if kinds[index] == SLIDING else None
    if is_chunked := kinds[index] == CHUNKED:
        window = config.attention_chunk_size
    # The last layers may read the KV of the last one of their kind before them.
    num_sharing = config.num_kv_shared_layers if family_of(config).has_unlike_layers else 0
    num_storing = config.num_hidden_layers - num_sharing
    alike = [other for other in range(num_storing) if kinds[other] == kinds[index]]
    source = alike[-1] if index >= num_storing else None
    sizes = config.per_layer_config[index] if config.is_heterogeneous else config
    num_heads = num_kv_heads(sizes) // head_parts
    return PagedState(num_heads, head_dim(sizes), window, is_chunked, source)
