"""Finds the tensors that a config calls for among a file's."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile

from specfleet_common.errors import quote
from specfleet_common.model.gguf.architectures.expected import Changes, Expected, Values
from specfleet_common.model.gguf.config import ARCHITECTURES
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.gguf.header import StoredTensor
from specfleet_common.model.gguf.rope import FACTOR_TENSORS

# A converter may put these layers' outputs side by side, under one name.
_JOINS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(\w+)(.*)")


@dataclass(frozen=True)
class Converted:
    """One of transformers' tensors as a file has it."""

    stored: StoredTensor
    changes: Changes


def match_tensors(file: GgufFile, config: Values) -> dict[str, Converted]:
    """Gives the file's tensors under transformers' names, if they are just those of `config`.

    A tied embedding is there twice. Experts are stacked, as in `mlp.experts.up_proj.weight`.
    """
    listed = ARCHITECTURES[file.architecture].tensors(config)
    return match_listed(file, listed, config["model_type"], partial(_is_of_mtp, file))


def match_listed(
    file: GgufFile,
    listed: Iterable[Expected],
    owner: str,
    is_passed_over: Callable[[str], bool] = lambda name: False,
) -> dict[str, Converted]:
    """As `match_tensors`, for a model or a head that `owner` names in errors."""
    listed = list(listed)
    by_stored = {expected.stored: expected for expected in listed}
    found = dict(_parts_of_joined(file, by_stored))
    for expected in by_stored.values():
        if tensor := file.tensors.get(expected.stored):
            found[expected.stored] = Converted(
                _shaped(file, tensor, expected.shape), expected.changes
            )
        elif expected.stored not in found and not expected.is_spare:
            raise file.refusal(f"lacks the tensor {expected.stored}")
    used = {converted.stored.name for converted in found.values()}
    unused = file.tensors.keys() - used - set(FACTOR_TENSORS)
    if unplaced := [name for name in unused if not is_passed_over(name)]:
        raise file.refusal(f"has the tensor {quote(min(unplaced))}, for which {owner} has no place")
    return {expected.name: found[expected.stored] for expected in listed if not expected.is_spare}


def _parts_of_joined(
    file: GgufFile, expected: dict[str, Expected]
) -> Iterator[tuple[str, Converted]]:
    """Yields the parts of each joined tensor, by the names that they would have alone."""
    for name, tensor in file.tensors.items():
        if not (match := _IN_LAYER.fullmatch(name)) or match[2] not in _JOINS:
            continue
        names = [f"blk.{match[1]}.{part}{match[3]}" for part in _JOINS[match[2]]]
        if any(part in file.tensors or part not in expected for part in names):
            continue
        parts = [expected[part] for part in names]
        axis = int(".experts." in parts[0].name)
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        whole = _shaped(file, tensor, tuple(shape))
        rows = range(0)
        for part in parts:
            rows = range(rows.stop, rows.stop + part.shape[axis])
            yield part.stored, Converted(whole, replace(part.changes, rows=rows))


def _shaped(file: GgufFile, tensor: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    """Checks a tensor's shape, and puts back the leading ones that `llama-quantize` drops."""
    has, wanted = ([*dropwhile(lambda size: size == 1, s)] for s in (tensor.shape, shape))
    if has != wanted:
        raise file.refusal(
            f"has {tensor.name} in the shape {tensor.shape}, and its metadata calls for {shape}"
        )
    return replace(tensor, shape=shape)


def _is_of_mtp(file: GgufFile, name: str) -> bool:
    """Tells whether a tensor is of the layers after the model's own, which only draft."""
    match = _IN_LAYER.fullmatch(name)
    return bool(match and file.num_layers <= int(match[1]) < file.positive(".block_count", int))
