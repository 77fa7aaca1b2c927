"""From a GGUF file's metadata to the values of transformers' config."""

import re

from specfleet_common.errors import quote
from specfleet_common.model.families import FAMILIES
from specfleet_common.model.gguf.architectures import gemma, glm, gpt, llama, olmo, phi, qwen
from specfleet_common.model.gguf.architectures.expected import Architecture, Values
from specfleet_common.model.gguf.file import GgufFile

ARCHITECTURES: dict[str, Architecture] = {
    name: architecture
    for group in (gemma, glm, gpt, llama, olmo, phi, qwen)
    for name, architecture in group.ARCHITECTURES.items()
}
# The values of `model_type` that a GGUF file can give.
GGUF_MODEL_TYPES = frozenset(name for a in ARCHITECTURES.values() for name in a.model_types)

_NOT_MODELS = {
    "adapter": "is a LoRA adapter, not a model; merge it into its model first",
    "imatrix": "is an importance matrix, not a model",
    **dict.fromkeys(("mmproj", "clip"), "is a vision or audio projector (mmproj), not a model"),
    **dict.fromkeys(
        ("dflash", "eagle3", "gemma4-assistant"),
        "is a drafting head, not a model; name it as the draft model",
    ),
}
# The architectures whose names differ from their `model_type` by more than punctuation.
_OTHER_NAMES = {
    "chatglm": "glm",
    "command-r": "cohere",
    "deepseek2": "deepseek_v3",
    "hunyuan-dense": "hunyuan_v1_dense",
    "hunyuan-moe": "hunyuan_v1_moe",
    "phi2": "phi",
    "starcoder": "gpt_bigcode",
}


def config_values(file: GgufFile) -> Values:
    """Gives `model_type` and all else that decides the model's answers, besides its weights."""
    kind = file.get("general.type", str) or ""
    if problem := _NOT_MODELS.get(kind) or _NOT_MODELS.get(file.architecture):
        raise file.refusal(problem)
    if file.architecture not in ARCHITECTURES:
        raise file.refusal(_why_not(file.architecture))
    if not file.flag(".attention.causal", True):
        raise file.refusal("has attention that is not causal")
    if "prism.hadamard.version" in file.metadata:  # its tensors look like any others
        raise file.refusal(
            "has a Hadamard rotation folded into its weights, which is not supported"
        )
    if not file.tensors:
        raise file.refusal("has no tensors")
    if file.has_only_mtp:
        raise file.refusal("has only the MTP layers of a model; name the model's own file")
    if (num_layers := file.positive(".block_count", int)) > len(file.tensors):
        raise file.refusal(f"claims {num_layers} layers, and has {len(file.tensors)} tensors")
    if not (vocab_size := len(file.items("tokenizer.ggml.tokens", str))):
        raise file.refusal("has no tokenizer")
    return ARCHITECTURES[file.architecture].config(file) | {
        "vocab_size": vocab_size,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # The tokenizer has these. A family's defaults may lie outside the vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _why_not(architecture: str) -> str:
    def plain(name: str) -> str:
        return re.sub("_text$|[-_]", "", name)

    is_served = plain(_OTHER_NAMES.get(architecture, architecture)) in map(plain, FAMILIES)
    return f"has the architecture {quote(architecture)}, which " + (
        "is served only from safetensors; name the checkpoint that it was made from"
        if is_served
        else f"is not supported; these are: {', '.join(sorted(ARCHITECTURES))}"
    )
