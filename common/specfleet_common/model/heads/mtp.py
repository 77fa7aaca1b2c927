"""MTP: one more layer of the target's own kind, which was trained with it."""

from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from specfleet_common.model.card import ModelCard
from specfleet_common.model.heads.base import HeadCard, check_fit, misfit
from specfleet_common.model.heads.mtp_files import find_mtp_files

if TYPE_CHECKING:
    from specfleet_common.model.gguf.file import GgufFile
    from specfleet_common.model.gguf.tensors import Converted

_MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_ARCHITECTURES = ("qwen35", "qwen35moe")


@dataclass(frozen=True)
class MtpCard(HeadCard):
    """A model's first MTP layer. Its config is that of a model of this one layer."""

    files: tuple[str, ...] = ()  # of a checkpoint, if it shares one with the target
    gguf: "dict[str, Converted] | None" = None  # where its weights lie, unless in a checkpoint


def has_mtp(target: ModelCard, revision: str | None) -> bool:
    if target.config.model_type not in _MODEL_TYPES:
        return False
    if target.gguf:
        return target.gguf.has_mtp
    return bool(find_mtp_files(target.identity.name, revision))


def is_mtp(values: dict[str, Any]) -> bool:
    """Knows the layers that the `speculators` package has taken out of a checkpoint."""
    return values.get("speculators_model_type") == "mtp"


def read_targets_mtp(revision: str | None, target: ModelCard) -> MtpCard:
    name = target.identity.name
    _check_family(target.config.model_type, _MODEL_TYPES)
    if target.gguf:
        from specfleet_common.model.gguf.file import open_file

        return read_mtp_file(name, revision, open_file(target.gguf.path), target)
    if not (files := find_mtp_files(name, revision)):
        raise ValueError("its files hold no MTP layers")
    return MtpCard(name, revision, _one_layer(target.config), _taps(target), tuple(files))


def read_mtp(name: str, revision: str | None, values: dict[str, Any], target: ModelCard) -> MtpCard:
    from transformers import AutoConfig

    layers = values.get("transformer_layer_config")
    if not isinstance(layers, dict):
        raise ValueError("its config.json has no transformer_layer_config")
    _check_family(layers.get("model_type"), _MODEL_TYPES)
    config = AutoConfig.for_model(**layers)
    _check_made_for(target, config)
    return MtpCard(name, revision, _one_layer(config), _taps(target))


def read_mtp_file(name: str, revision: str | None, file: "GgufFile", target: ModelCard) -> MtpCard:
    """Reads the layer from a whole model's file, or from one that holds no other."""
    from transformers import AutoConfig

    from specfleet_common.model.gguf.architectures import qwen
    from specfleet_common.model.gguf.tensors import match_listed

    _check_family(file.architecture, _ARCHITECTURES)
    if not file.has_mtp:
        raise file.refusal("has no MTP layers")
    values = qwen.ARCHITECTURES[file.architecture].config(file)
    values["vocab_size"] = len(file.items("tokenizer.ggml.tokens", str)) or target.vocab_size
    config = AutoConfig.for_model(**deepcopy(values))
    _check_made_for(target, config)
    layer = f"blk.{file.num_layers}."
    listed = qwen.mtp_tensors(
        values, has_norm=f"{layer}nextn.shared_head_norm.weight" in file.tensors
    )
    tensors = match_listed(file, listed, "an MTP layer", lambda name: not name.startswith(layer))
    return MtpCard(name, revision, _one_layer(config), _taps(target), gguf=tensors)


def _check_family(family: object, known: tuple[str, ...]) -> None:
    if family not in known:
        raise ValueError(f"MTP layers are read of {', '.join(known)}, and not of {family}")


def _check_made_for(target: ModelCard, config: Any) -> None:
    """Models of one family and width differ in depth, or in having experts."""
    check_fit(target, (), config.hidden_size, config.vocab_size)
    made_for, served = (
        f"{each.model_type} of {each.num_hidden_layers} layers" for each in (config, target.config)
    )
    if made_for != served:
        raise misfit(target, f"a {made_for}, not a {served}")


def _taps(target: ModelCard) -> tuple[int, ...]:
    return (target.config.num_hidden_layers,)


def _one_layer(config: Any) -> Any:
    config = deepcopy(config)
    config.num_hidden_layers = 1
    config.layer_types = ["full_attention"]
    return config
