"""EAGLE-3: one layer, on a mix of the target's hidden states."""

from collections.abc import Iterator
from dataclasses import dataclass

from specfleet_common.errors import quote
from specfleet_common.model.card import ModelCard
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

_TAPS = "eagle_aux_hidden_state_layer_ids"
_REFUSED = {
    **dict.fromkeys(("ptd_token_id", "pard_token"), "parallel drafting (P-EAGLE)"),
    "use_mtp_layernorm": "the norms of an MTP layer",
}


class Eagle3Config(SpeculatorConfig):
    """The options of EAGLE-3 and of 3.1, under the names that their configs have."""

    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    use_aux_hidden_state: bool = True  # or else it takes the target's last state as it is
    norm_before_fc: bool = False  # one norm over all tapped states
    fc_norm: bool = False  # a norm for each
    norm_before_residual: bool = False
    norm_output: bool = False  # the next step starts from the final norm's output
    use_input_layernorm_in_first_layer: bool = True
    use_last_layernorm: bool = True
    parallel_draft_step: int = 1

    def check(self) -> None:
        super().check()
        if self.num_hidden_layers > 1:
            raise unsupported(f"{self.num_hidden_layers} layers of EAGLE-3")
        if not (self.use_input_layernorm_in_first_layer and self.use_last_layernorm):
            raise unsupported("the layer of EAGLE 1 or 2")
        if self.parallel_draft_step > 1:
            raise unsupported("parallel drafting (P-EAGLE)")
        if not self.use_aux_hidden_state and self.hidden_size != self.target_hidden_size:
            raise unsupported("another width than its target's, and no fc")


@dataclass(frozen=True)
class Eagle3Card(SpeculatorCard):
    """An EAGLE-3 head."""

    config: Eagle3Config
    norms_heads: bool = False  # whether its config calls for Qwen3's norms of queries and keys

    def parts(self) -> Iterator[Part]:
        config = self.config
        width = config.hidden_size
        tapped = config.target_hidden_size
        yield from self._ends()
        yield from self._layer(0, 2 * width, norms_heads=self.norms_heads, is_paired=True)
        yield Part(module("blk.0.attn_norm_2", "layers.0.hidden_norm", (width,)))
        if config.use_aux_hidden_state:
            weight, bias = module("fc", "fc", (width, len(self.taps) * tapped), has_bias=True)
            yield from (Part([weight]), Part([bias], is_needed=False))
        if config.norm_before_fc:
            yield Part(module("enc.output_norm", "input_norm", (len(self.taps) * tapped,)))
        for index in range(len(self.taps) if config.fc_norm else 0):
            yield Part(module(f"fc_norm.{index}", f"fc_norm.{index}", (tapped,)))


def read_eagle3(name: str, revision: str | None, values: Values, target: ModelCard) -> Eagle3Card:
    """Reads the layout of `speculators`, or the original, which others add an `eagle_config` to."""
    layer = section(values, "transformer_layer_config")
    if (kind := layer.get("model_type", "qwen3")) not in ("llama", "qwen3"):
        raise unsupported(f"a layer of {quote(kind)}")
    stated = {key: value for key, value in values.items() if value is not None and value != []}
    config = parse_config(Eagle3Config, section(values, "eagle_config") | layer | stated, _REFUSED)
    depth = target.config.num_hidden_layers
    taps = config.eagle_aux_hidden_state_layer_ids or (2, depth // 2, depth - 3)
    # In an `eagle_config`, SpecForge and NVIDIA count the layers whose outputs they take, from
    # layer 1 on. Others count inputs there too, from 2 on. SGLang tells them apart in this way.
    if _TAPS not in stated and taps[0] == 1:
        taps = tuple(tap + 1 for tap in taps)
    if not config.use_aux_hidden_state:
        taps = (depth,)
    check_sizes(config, taps, target)
    return Eagle3Card(
        name,
        revision,
        config,
        taps,
        norms_last=not config.use_aux_hidden_state,
        gguf=None,
        is_speculators=bool(layer),
        norms_heads=bool(layer) and kind == "qwen3",
    )


def read_eagle3_gguf(
    name: str, file: GgufFile, values: Values, taps: tuple[int, ...], target: ModelCard
) -> Eagle3Card:
    flags = {key: file.flag(f".{key}", False) for key in ("norm_before_fc", "norm_before_residual")}
    config = parse_config(Eagle3Config, values | flags, _REFUSED)
    check_sizes(config, taps, target)
    return Eagle3Card(name, None, config, taps, norms_last=False, gguf=file)
