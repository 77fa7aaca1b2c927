"""DFlash: a few layers that fill in a block of masks, with keys from the target's hidden states."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from specfleet_common.errors import quote
from specfleet_common.model.card import ModelCard
from specfleet_common.model.gguf.architectures import sizes
from specfleet_common.model.gguf.architectures.expected import Values, module
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.heads.speculator import (
    Part,
    SpeculatorCard,
    SpeculatorConfig,
    check_sizes,
    parse_config,
    section,
    unsupported,
)

_REFUSED = {
    "markov_rank": "a Markov layer (DSpark)",
    **dict.fromkeys(("conv_kernel_size", "selector_rank"), "a selector (DFlash2)"),
    "lilicorr_hidden_size": "a corrector (LiLiCorr)",
    **dict.fromkeys(("attention_sink_bias", "add_swa_attention_sink_bias"), "attention sinks"),
    **dict.fromkeys(("attention_value_scale", "attention_scale"), "rescaled attention"),
}


class DFlashConfig(SpeculatorConfig):
    """The options of DFlash, under the names that its configs have."""

    aux_hidden_state_layer_ids: tuple[int, ...] = ()  # of `speculators`: these layers' inputs
    target_layer_ids: tuple[int, ...] = ()  # of z-lab: these layers' outputs
    block_size: int = Field(16, ge=2, le=256)
    mask_token_id: NonNegativeInt
    sample_from_anchor: bool = False  # each row guesses the next place's token, and not its own
    is_causal: bool | None = None  # within the block; by default, where a layer has a window
    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: NonNegativeFloat = 0.0


@dataclass(frozen=True)
class DFlashCard(SpeculatorCard):
    """A DFlash head."""

    config: DFlashConfig

    @property
    def unread(self) -> tuple[str, ...]:
        """`speculators` replaces any copy of the embedding, or of the whole output layer."""
        if not self.is_speculators or self.config.hidden_size != self.config.target_hidden_size:
            return super().unread
        is_reduced = self.config.draft_vocab_size != self.config.vocab_size
        return (*super().unread, "embed_tokens.weight", *(() if is_reduced else ["lm_head.weight"]))

    def parts(self) -> Iterator[Part]:
        config = self.config
        width = config.hidden_size
        yield from self._ends()
        yield Part(module("fc", "fc", (width, len(self.taps) * config.target_hidden_size)))
        yield Part(module("enc.output_norm", "hidden_norm", (width,)))
        for index in range(config.num_hidden_layers):
            yield from self._layer(index, width, norms_heads=True)


def read_dflash(name: str, revision: str | None, values: Values, target: ModelCard) -> DFlashCard:
    is_speculators = "speculators_model_type" in values
    values = _speculators_values(values) if is_speculators else _z_lab_values(values, target)
    if projector := values.get("projector_type"):
        raise unsupported(f"the projector {quote(projector)}")
    config = parse_config(DFlashConfig, values, _REFUSED)
    taps = config.aux_hidden_state_layer_ids or [layer + 1 for layer in config.target_layer_ids]
    if not taps:
        raise ValueError("its config names none of the target's layers")
    card = DFlashCard(
        name,
        revision,
        config,
        tuple(taps),
        norms_last=not is_speculators,
        gguf=None,
        is_speculators=is_speculators,
    )
    return _checked(card, target)


def read_dflash_gguf(
    name: str, file: GgufFile, values: Values, taps: tuple[int, ...], target: ModelCard
) -> DFlashCard:
    if file.has_array(".attention.rope_pattern"):
        raise unsupported("layers without RoPE")
    if sizes.window(file):
        values |= sizes.window_values(file, period=1)
    values |= {
        "block_size": file.get(".block_size", int),
        "mask_token_id": file.need("tokenizer.ggml.mask_token_id", int),
        "sample_from_anchor": file.flag(".sample_from_anchor", False),
        "is_causal": file.flag(".attention.causal", False),
        "input_embedding_scale": file.get(".embedding_scale", float),
        "output_multiplier": file.get(".logit_scale", float),
        "final_logit_softcapping": file.get(".final_logit_softcapping", float),
        # These are refused.
        "markov_rank": "markov_w1.weight" in file.tensors,
        "selector_rank": "selector_hidden.weight" in file.tensors,
        "lilicorr_hidden_size": any("lilicorr" in key for key in file.metadata),
        "attention_value_scale": file.get(".attention.value_scale", float),
        "attention_scale": file.get(".attention.scale", float),
    }
    config = parse_config(DFlashConfig, values, _REFUSED)
    return _checked(DFlashCard(name, None, config, taps, norms_last=True, gguf=file), target)


def _speculators_values(values: Values) -> Values:
    is_causal = False if values.get("sliding_window_non_causal") else None
    layer = section(values, "transformer_layer_config")
    # These may be left over from the verifier's config, and `speculators` does not read them.
    unread = dict.fromkeys(("final_logit_softcapping", "output_multiplier", "target_layer_ids"))
    return {"block_size": 8} | layer | values | unread | {"is_causal": is_causal}


def _z_lab_values(values: Values, target: ModelCard) -> Values:
    options = section(values, "dflash_config")
    values = values | options
    is_gemma = target.config.model_type.startswith("gemma")  # which scales its embedding so
    defaults: Values = {
        "is_causal": options.get("causal"),
        "input_embedding_scale": target.config.hidden_size**0.5 if is_gemma else None,
    }
    values |= {key: value for key, value in defaults.items() if values.get(key) is None}
    values["sliding_window"] = options.get("swa_window_size") or values.get("sliding_window")
    if options.get("use_swa") and "sliding_attention" not in (values.get("layer_types") or ()):
        values["layer_types"] = ["sliding_attention"] * 64
        values["is_causal"] = bool(values["is_causal"])
    return values


def _checked(card: DFlashCard, target: ModelCard) -> DFlashCard:
    config = card.config
    check_sizes(config, card.taps, target)
    if config.mask_token_id >= min(config.vocab_size, target.config.vocab_size):
        raise ValueError(f"its mask, token {config.mask_token_id}, is outside the vocabulary")
    return card
