"""Recognises a speculator by its config or its GGUF header, and reads those that can run."""

import re

from specfleet_common.errors import quote
from specfleet_common.model.card import ModelCard
from specfleet_common.model.gguf.architectures import sizes
from specfleet_common.model.gguf.architectures.expected import Values
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.heads.dflash import read_dflash, read_dflash_gguf
from specfleet_common.model.heads.eagle3 import read_eagle3, read_eagle3_gguf
from specfleet_common.model.heads.speculator import SpeculatorCard
from specfleet_common.model.heads.verifier import check_verifier

GGUF_READERS = {"eagle3": read_eagle3_gguf, "dflash": read_dflash_gguf}

_READERS = {"eagle3": read_eagle3, "dflash": read_dflash}
_ARCHITECTURES = {
    "DFlashDraftModel": "dflash",
    **dict.fromkeys(("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM"), "eagle3"),
    **dict.fromkeys(("Qwen3ForCausalLMEagle3", "Eagle3Qwen3ForCausalLM"), "eagle3"),
}
_RELATIVES = re.compile("eagle|dflash|dspark|domino|medusa|lilicorr|speculator", re.IGNORECASE)


def speculator_kind(values: Values) -> str | None:
    """Names a config's kind of speculator: `eagle3`, `dflash`, or another in its own word."""
    if kind := values.get("speculators_model_type"):
        return str(kind)
    listed = values.get("architectures")
    architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    if _RELATIVES.search(architecture):
        return _ARCHITECTURES.get(architecture, architecture)
    if "dflash_config" in values:
        return "dflash"
    # The first EAGLE-3 heads call themselves Llamas.
    return "eagle3" if "draft_vocab_size" in values or "eagle_config" in values else None


def read_speculator(
    name: str, revision: str | None, values: Values, target: ModelCard
) -> SpeculatorCard:
    if not (kind := speculator_kind(values)):
        raise ValueError("its config is not that of a head")
    if not (read := _READERS.get(kind)):
        raise ValueError(
            f"a head of the kind {quote(kind)} is not supported; EAGLE-3 and DFlash heads are"
        )
    check_verifier(values, target)
    return read(name, revision, values, target)


def read_speculator_gguf(name: str, file: GgufFile, target: ModelCard) -> SpeculatorCard:
    """Takes a file whose architecture is among `GGUF_READERS`."""
    if file.get(".hyper_connection.count", int) or file.get(".attention.kv_lora_rank", int):
        raise file.refusal("has latent attention, which is not supported in a head")
    values = sizes.decoder_values(file, "", rotates_part=file.architecture == "dflash")
    reduced = file.tensors.get("d2t")
    values |= {
        "vocab_size": len(file.items("tokenizer.ggml.tokens", str)) or target.config.vocab_size,
        "draft_vocab_size": reduced.shape[0] if reduced and reduced.shape else None,
        "target_hidden_size": file.get(".target_hidden_size", int),
        "hidden_act": file.get(".hidden_activation", str),
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
    }
    if not (taps := file.items(".target_layers", int)):
        raise file.refusal(f"lacks the key {file.architecture}.target_layers")
    return GGUF_READERS[file.architecture](name, file, values, tuple(taps), target)
