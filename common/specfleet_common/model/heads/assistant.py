"""Gemma 4's assistant: a few narrow layers, which attend to the target's own keys and values."""

from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from specfleet_common.model.card import ModelCard
from specfleet_common.model.families import layer_kinds
from specfleet_common.model.heads.base import HeadCard, check_fit, misfit
from specfleet_common.model.layer_states import PagedState, layer_states
from specfleet_common.model.multimodal import QUANTISATION_KEYS

if TYPE_CHECKING:
    from specfleet_common.model.gguf.file import GgufFile
    from specfleet_common.model.gguf.tensors import Converted

ASSISTANT_ARCHITECTURE = "gemma4-assistant"

# By its `model_type`, that of its layers. Either suits both kinds of target.
_LAYERS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}


@dataclass(frozen=True)
class Clusters:
    """Equal parts of the vocabulary, of which a guess scores only the likeliest few."""

    count: int
    num_chosen: int


@dataclass(frozen=True)
class AssistantCard(HeadCard):
    """A Gemma 4 assistant."""

    target_width: int
    kv_layers: dict[str, int]  # for each kind of its layers, the target's layer whose KV it reads
    clusters: Clusters | None = None
    gguf: "dict[str, Converted] | None" = None  # where its weights lie, unless in a checkpoint


def is_assistant(values: dict[str, Any]) -> bool:
    return values.get("model_type") in _LAYERS


def read_assistant(
    name: str, revision: str | None, values: dict[str, Any], target: ModelCard
) -> AssistantCard:
    from transformers import AutoConfig

    if not isinstance(values.get("text_config"), dict):
        raise ValueError("its config.json has no text_config")
    whole = AutoConfig.for_model(**deepcopy(values))
    config = whole.text_config
    for key in QUANTISATION_KEYS:
        if value := values.get(key):
            setattr(config, key, value)
    clusters = None
    if whole.use_ordered_embeddings:
        clusters = Clusters(whole.num_centroids, whole.centroid_intermediate_top_k)
        if not 0 < clusters.num_chosen <= clusters.count or config.vocab_size % clusters.count:
            raise ValueError(
                f"it cannot choose {clusters.num_chosen} of {clusters.count} equal clusters "
                f"among {config.vocab_size} tokens"
            )
    width = whole.backbone_hidden_size
    kv_layers = _fit(config, width, target)
    return AssistantCard(name, revision, config, _taps(target), width, kv_layers, clusters)


def read_assistant_file(
    name: str, revision: str | None, file: "GgufFile", target: ModelCard
) -> AssistantCard:
    """llama.cpp's converter leaves out the clusters, so such a head scores every token."""
    from transformers import AutoConfig

    from specfleet_common.model.gguf.architectures import gemma
    from specfleet_common.model.gguf.tensors import match_listed

    values = gemma.assistant_values(file)
    width = file.positive(".embedding_length_out", int)
    config = AutoConfig.for_model(**deepcopy(values))
    kv_layers = _fit(config, width, target)
    tensors = match_listed(
        file,
        gemma.assistant_tensors(values, width),
        "an assistant",
        lambda name: name.startswith("masked_embd_"),
    )
    return AssistantCard(name, revision, config, _taps(target), width, kv_layers, gguf=tensors)


def _taps(target: ModelCard) -> tuple[int, ...]:
    return (target.config.num_hidden_layers,)


def _fit(config: Any, width: int, target: ModelCard) -> dict[str, int]:
    """Gives the target's last layer of each kind. Raises ValueError unless their keys fit."""
    if target.config.model_type not in _LAYERS.values():
        raise misfit(target, f"it reads the KV of Gemma 4, not of {target.config.model_type}")
    check_fit(target, (), width, config.vocab_size)
    states = layer_states(target.config)
    last = {kind: index for index, kind in enumerate(layer_kinds(target.config))}
    for index, kind in enumerate(config.layer_types):
        if kind not in last:
            raise misfit(target, f"it reads a layer of {kind}, and the target has none")
        sizes, state = config.per_layer_config[index], states[last[kind]]
        assert isinstance(state, PagedState)
        if (shape := (sizes.num_key_value_heads, sizes.head_dim)) != state.slot_shape:
            read, kept = ("{} KV heads of {}".format(*each) for each in (shape, state.slot_shape))
            raise misfit(target, f"its {kind} reads {read}, not {kept}")
    return {kind: last[kind] for kind in config.layer_types}
