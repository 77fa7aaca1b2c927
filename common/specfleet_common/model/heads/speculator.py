"""What EAGLE-3 and DFlash share: speculators, which are trained apart from their target."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from specfleet_common.errors import cause, field_path, quote
from specfleet_common.model.card import ModelCard
from specfleet_common.model.gguf.architectures import layers
from specfleet_common.model.gguf.architectures.expected import (
    UNCHANGED,
    Changes,
    Expected,
    Shuffle,
    Values,
    module,
)
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.heads.base import HeadCard, check_fit

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")
# Options that no head here has, and what each of them stands for.
_UNSUPPORTED = {
    "quantization_config": "quantised safetensors (name the dense head, or a GGUF file)",
    "kv_lora_rank": "latent attention",
}


class SpeculatorConfig(BaseModel):
    """The sizes of a speculator's layers, which are Llama's or Qwen3's, and of its two ends."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: int = Field(ge=1, le=64)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = Field(default_factory=lambda v: v["num_attention_heads"])
    head_dim: PositiveInt = Field(
        default_factory=lambda v: v["hidden_size"] // v["num_attention_heads"]
    )
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    hidden_act: str = "silu"

    max_position_embeddings: PositiveInt = 2048
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = 1.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    layer_types: list[str] = []
    sliding_window: PositiveInt | None = None

    vocab_size: PositiveInt  # the target's
    draft_vocab_size: PositiveInt = Field(default_factory=lambda v: v["vocab_size"])
    target_hidden_size: PositiveInt = Field(default_factory=lambda v: v["hidden_size"])

    @property
    def rope(self) -> dict[str, Any]:
        """As transformers' `rope_parameters`, from any of the ways that configs state them."""
        stated = self.rope_scaling or self.rope_parameters
        stated = stated.get("sliding_attention", stated)  # which `speculators` gives all layers
        kind = stated.get("rope_type") or stated.get("type") or "default"
        defaults = self.model_dump(include={"rope_theta", "partial_rotary_factor"})
        # In text, M-RoPE's three positions are the same.
        plain = {key: value for key, value in stated.items() if "mrope" not in key}
        plain = {key: value for key, value in plain.items() if key != "type" and value is not None}
        return defaults | plain | {"rope_type": "default" if kind == "mrope" else kind}

    @property
    def windows(self) -> list[int | None]:
        """Each layer's. Many configs keep their target's `sliding_window`, and no layer has it."""
        kinds = self.layer_types or ["full_attention"] * self.num_hidden_layers
        windows = [self.sliding_window if "sliding" in kind else None for kind in kinds]
        return windows[: self.num_hidden_layers]

    def check(self) -> None:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        kinds = self.layer_types[: self.num_hidden_layers]
        if heads % kv_heads or self.head_dim % 2:
            raise ValueError(
                f"it cannot have {heads} heads of {self.head_dim} with {kv_heads} KV heads"
            )
        if kinds and len(kinds) < self.num_hidden_layers:
            raise ValueError(f"it has {self.num_hidden_layers} layers, and fewer layer_types")
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise unsupported(f"layers of the type {quote(min(others))}")
        if self.hidden_act != "silu":
            raise unsupported(f"the activation {quote(self.hidden_act)}")
        part = self.rope["partial_rotary_factor"]
        if not (isinstance(part, int | float) and 2 <= part * self.head_dim <= self.head_dim):
            raise ValueError(f"its RoPE cannot turn {quote(part)} of a head")
        if self.rope["rope_type"] not in _ROPE_TYPES:
            raise unsupported(f"the RoPE scaling {quote(self.rope['rope_type'])}")


@dataclass(frozen=True)
class Part:
    """Tensors that a head has all of, or, unless they are needed, may have none of."""

    tensors: Iterable[Expected]
    is_needed: bool = True


@dataclass(frozen=True)
class SpeculatorCard(HeadCard, ABC):
    """An EAGLE-3 or DFlash head. Its tensors have the names of the `speculators` package."""

    config: SpeculatorConfig
    norms_last: bool  # whether a tap after the target's last layer is also after its final norm
    gguf: GgufFile | None
    # That package trains a window as one that ends at the root, for all rows below the root too.
    is_speculators: bool = False

    @abstractmethod
    def parts(self) -> Iterator[Part]:
        """Yields its tensors, but for `d2t`."""

    @property
    def unread(self) -> tuple[str, ...]:
        """The tensors that its checkpoint may hold to no purpose."""
        return ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")

    def _ends(self) -> Iterator[Part]:
        """The target's embedding and output layer serve only a head of their width."""
        config = self.config
        width = config.hidden_size
        is_needed = width != config.target_hidden_size
        yield Part(module("token_embd", "embed_tokens", (config.vocab_size, width)), is_needed)
        yield Part(module("output", "lm_head", (config.draft_vocab_size, width)), is_needed)
        yield Part(module("output_norm", "norm", (width,)))

    def _layer(
        self, index: int, inputs: int, *, norms_heads: bool, is_paired: bool = False
    ) -> Iterator[Part]:
        """With `is_paired`, a converter interleaves the halves of each head of queries and keys."""
        config = self.config
        values = config.model_dump()
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        rotated = Changes(Shuffle(2, config.head_dim // 2)) if is_paired else UNCHANGED
        qkv = [
            tensor
            for part, outputs in (("q", queries), ("k", keys), ("v", keys))
            for tensor in module(
                f"attn_{part}",
                f"self_attn.{part}_proj",
                (outputs, inputs),
                UNCHANGED if part == "v" else rotated,
                has_bias=True,
            )
        ]
        shape = (config.hidden_size, queries)
        output, output_bias = module("attn_output", "self_attn.o_proj", shape, has_bias=True)
        mlp = layers.mlp(values, config.intermediate_size)
        for part in (
            Part([*layers.norms(values, layers.TWO_NORMS), *qkv[::2], output, *mlp]),
            Part(qkv[1::2], config.attention_bias),
            Part([output_bias], is_needed=False),
            Part(layers.head_norms(values), norms_heads),
        ):
            tensors = [
                replace(t, stored=f"blk.{index}.{t.stored}", name=f"layers.{index}.{t.name}")
                for t in part.tensors
            ]
            yield Part(tensors, part.is_needed)


Config = TypeVar("Config", bound=SpeculatorConfig)


def parse_config(kind: type[Config], values: Values, refused: dict[str, str]) -> Config:
    """Checks a head's values. `refused` says what its kind's unsupported options stand for."""
    for key, meaning in (_UNSUPPORTED | refused).items():
        if values.get(key):
            raise unsupported(meaning)
    if False in (values.get("is_neox_style"), values.get("rope_is_neox_style")):
        raise unsupported("RoPE that turns neighbouring pairs")
    try:
        config = kind.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        detail = error.errors()[0]
        raise ValueError(f"{field_path(detail)} in its config {cause(detail)}") from None
    config.check()
    return config


def check_sizes(config: SpeculatorConfig, taps: tuple[int, ...], target: ModelCard) -> None:
    """As `check_fit`. A fine-tune may have added a few tokens, or dropped the padding."""
    is_near = abs(config.vocab_size - target.vocab_size) <= target.vocab_size // 100
    check_fit(target, taps, config.target_hidden_size, None if is_near else config.vocab_size)


def section(values: Values, key: str) -> Values:
    """Gives an object within a config, which is empty if there is none."""
    if not isinstance(found := values.get(key) or {}, dict):
        raise ValueError(f"{key} in its config should be an object, got {quote(found)}")
    return found


def unsupported(thing: str) -> ValueError:
    return ValueError(f"a head with {thing} is not supported")
