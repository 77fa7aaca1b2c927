"""Compares a target with the one that a speculator's config names, its verifier.

A target may be a folder, a GGUF file or a fine-tune, so only a plain contradiction counts.
"""

import re

from specfleet_common.errors import quote
from specfleet_common.model.card import ModelCard
from specfleet_common.model.families import FAMILIES
from specfleet_common.model.gguf.architectures.expected import Values
from specfleet_common.model.gguf.config import ARCHITECTURES
from specfleet_common.model.heads.base import misfit
from specfleet_common.model.heads.speculator import section

# As in Qwen3-14B, 1.7b, 1_7B, A3B and E4B.
_BILLIONS = re.compile(r"(?:(\d+)[._-])?(?<![a-z\d])[ae]?(\d+)b(?![a-z\d])")


def check_verifier(values: Values, target: ModelCard) -> None:
    """Raises ValueError if the config tells of another family, depth or size than the target's."""
    verifier = section(section(values, "speculators_config"), "verifier")
    name = str(verifier.get("name_or_path") or "")
    listed = verifier.get("architectures")
    family = listed[0] if isinstance(listed, list) and listed else ""
    depth = values.get("num_target_layers")
    sizes = [_sizes_in(each) for each in (name, target.identity.name)]
    if _is_other_family(str(family), target):
        cause = f"its target is a {quote(family)}, not a {quote(target.config.model_type)}"
    elif depth and depth != target.config.num_hidden_layers:
        cause = f"its target has {quote(depth)} layers, not {target.config.num_hidden_layers}"
    elif all(sizes) and sizes[0].isdisjoint(sizes[1]):
        cause = f"its target is {quote(name)}"
    else:
        return
    raise misfit(target, cause)


def _is_other_family(family: str, target: ModelCard) -> bool:
    kind = target.config.model_type
    alike = {kind}
    if target.gguf:  # whose architecture may stand for several
        alike.update(*(a.model_types for a in ARCHITECTURES.values() if kind in a.model_types))
    # Tools have written Llama for any verifier.
    return _stem(family) in set(map(_stem, FAMILIES)) - set(map(_stem, alike)) - {"llama"}


def _stem(family: str) -> str:
    """Gives the same for a `model_type` and for its class."""
    return re.sub("for(causallm|conditionalgeneration)$|unified|_text$|[\\W_]", "", family.lower())


def _sizes_in(name: str) -> set[str]:
    """Gives each way to read the sizes in a name's last part: 3-8B is 8 or 3.8."""
    found = _BILLIONS.findall(name.rstrip("/").rpartition("/")[2].lower())
    return {size for before, last in found for size in (last, f"{before}.{last}".lstrip("."))}
