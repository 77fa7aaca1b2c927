"""Turns the names that a checkpoint gives its tensors into those of the text-only model."""

import re
from collections.abc import Iterable

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings

from specfleet_workers.engine.weights.skeleton import Skeleton

# Where a multimodal checkpoint keeps its text model. Each release of transformers has its own way.
_TEXT_MODEL = re.compile(r"^(model\.)?((language_model|text_model)\.(model\.)?)+")
_UNUSED = re.compile(
    # For quantising activations and the KV, which we do in our own way or not at all; and buffers.
    r"(\.|_proj_)((input|output|activation|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)"
    r"|inv_freq|attn\.(masked_)?bias)$"
    r"|^(model\.)?mtp\."  # layers that predict further tokens, which a head reads
)
_EXPERT_MATRIX = re.compile(r"(\.experts\.\d+\.)(w[123])(?=\.)")
_EXPERT_MATRICES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def text_names(names: Iterable[str], skeleton: Skeleton) -> dict[str, str]:
    """Gives the model's name for each of a checkpoint's names, but for those it has no use for.

    A name that is merely unknown is kept, for `Skeleton.check` to refuse.
    """
    model = skeleton.model
    paths = {path for path, _ in model.named_modules()}
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    # Such as the keys and values of Gemma 4's layers that share another's.
    leftovers = model._keys_to_ignore_on_load_unexpected or ()
    renamed = {}
    for original, name in _within_text_model(list(names)).items():
        if name not in skeleton.shapes:
            name = apply_renamings(name, renamings)
            name = _EXPERT_MATRIX.sub(lambda match: match[1] + _EXPERT_MATRICES[match[2]], name)
        path = name.rpartition(".")[0]
        if f"{model.base_model_prefix}.{path}.weight" in skeleton.shapes:
            name = f"{model.base_model_prefix}.{name}"
        elif path not in paths and any(re.search(pattern, name) for pattern in leftovers):
            continue
        if not is_unused(name):
            renamed[original] = name
    return renamed


def is_unused(name: str) -> bool:
    return bool(_UNUSED.search(name))


def _within_text_model(names: list[str]) -> dict[str, str]:
    """Leaves out all that a multimodal checkpoint has for images and sound."""
    if not any(map(_TEXT_MODEL.match, names)):
        return {name: name for name in names}
    return {
        name: _TEXT_MODEL.sub("model.", name).replace("model.lm_head.", "lm_head.")
        for name in names
        if _TEXT_MODEL.match(name) or name.startswith("lm_head.")
    }
