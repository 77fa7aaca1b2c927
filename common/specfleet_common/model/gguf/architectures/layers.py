"""The tensors of the parts that most architectures are made of."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from specfleet_common.model.gguf.architectures.expected import (
    UNCHANGED,
    Changes,
    Expected,
    Shuffle,
    Values,
    embedding_and_head,
    module,
)

# The names of a layer's norms in GGUF and in transformers: before attention and the MLP.
TWO_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
# The same two, as newer architectures name them.
RENAMED_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}


def decoder(
    config: Values,
    layer: Callable[[Values, int], Iterable[Expected]],
    norm_changes: Changes = UNCHANGED,
) -> Iterator[Expected]:
    """Yields a whole model's tensors. `layer` gives those of one, named from within it."""
    width = config["hidden_size"]
    yield from embedding_and_head(config, "model.embed_tokens", width)
    yield from module("output_norm", "model.norm", (width,), norm_changes)
    for index in range(config["num_hidden_layers"]):
        for tensor in layer(config, index):
            stored = f"blk.{index}.{tensor.stored}"
            yield replace(tensor, stored=stored, name=f"model.layers.{index}.{tensor.name}")


def norms(
    config: Values, names: dict[str, str], changes: Changes = UNCHANGED
) -> Iterator[Expected]:
    for stored, name in names.items():
        yield from module(stored, name, (config["hidden_size"],), changes)


def head_norms(config: Values, changes: Changes = UNCHANGED) -> Iterator[Expected]:
    for part in "qk":
        shape = (config["head_dim"],)
        yield from module(f"attn_{part}_norm", f"self_attn.{part}_norm", shape, changes)


def attention(
    config: Values, *, is_paired: bool = False, is_gated: bool = False, has_qkv_bias: bool = False
) -> Iterator[Expected]:
    """With `is_paired`, the converter interleaved the halves of each head of queries and keys.

    With `is_gated`, the queries' matrix also gives a gate for each of attention's outputs.
    """
    width = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    has_bias = config.get("attention_bias", False)
    yield from module("attn_output", "self_attn.o_proj", (width, queries), has_bias=has_bias)
    rotated = Changes(Shuffle(2, config["head_dim"] // 2)) if is_paired else UNCHANGED
    for part, outputs, changes in (
        ("q", 2 * queries if is_gated else queries, rotated),
        ("k", keys, rotated),
        ("v", keys, UNCHANGED),
    ):
        names = (f"attn_{part}", f"self_attn.{part}_proj")
        yield from module(*names, (outputs, width), changes, has_bias=has_bias or has_qkv_bias)


def mlp(config: Values, inner: int, path: str = "mlp", suffix: str = "") -> Iterator[Expected]:
    has_bias = config.get("mlp_bias", False)
    for part, shape in _mlp_shapes(config, inner).items():
        yield from module(f"ffn_{part}{suffix}", f"{path}.{part}_proj", shape, has_bias=has_bias)


def joined_mlp(config: Values) -> Iterator[Expected]:
    """Yields an MLP that has its gate and its up in one matrix, in transformers too."""
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    yield from module("ffn_up", "mlp.gate_up_proj", (2 * inner, width))
    yield from module("ffn_down", "mlp.down_proj", (width, inner))


def mixture(
    config: Values,
    count: int,
    inner: int,
    router: str = "mlp.gate",
    path: str = "mlp.experts",
    *,
    has_bias: bool = False,
) -> Iterator[Expected]:
    yield from module("ffn_gate_inp", router, (count, config["hidden_size"]), has_bias=has_bias)
    for part, shape in _mlp_shapes(config, inner).items():
        names = (f"ffn_{part}_exps", f"{path}.{part}_proj")
        yield from module(*names, (count, *shape), has_bias=has_bias)


def _mlp_shapes(config: Values, inner: int) -> dict[str, tuple[int, int]]:
    width = config["hidden_size"]
    return {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
