"""Opens the weights of an EAGLE-3 or DFlash head: safetensors, a torch file or GGUF."""

import pickle
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor, nn

from specfleet_common.model.gguf.architectures.expected import Expected
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.gguf.tensors import match_listed
from specfleet_common.model.heads.speculator import SpeculatorCard, unsupported
from specfleet_workers.engine.heads.source import HeadSource
from specfleet_workers.engine.weights.gguf.source import read_tensors
from specfleet_workers.engine.weights.quantised import Weight
from specfleet_workers.engine.weights.safetensors.files import Repository

TOKENS = "tokens"  # the tensor that has the target's token for each output, if there are fewer

_TORCH_FILE = "pytorch_model.bin"
_INTEGERS = {Kind.I64: torch.int64, Kind.I32: torch.int32}


def open_speculator(card: SpeculatorCard) -> HeadSource:
    tensors: dict[str, Weight]
    if file := card.gguf:
        file_name = file.name
        listed = _listed(card, lambda tensor: tensor.stored in file.tensors)
        tensors = read_tensors(match_listed(file, listed, "the head", lambda name: name == "d2t"))
        tokens = _gguf_tokens(file)
    else:
        file_name, stored = _read_checkpoint(card)
        listed = _listed(card, lambda tensor: tensor.name in stored)
        # A checkpoint has the distance from each output's number to its token's.
        if (tokens := stored.pop("d2t", None)) is not None and tokens.dim() == 1:
            tokens = tokens + torch.arange(len(tokens))
        tensors = dict(stored)
    shapes = {tensor.name: tensor.shape for tensor in listed}
    if (tokens := _checked_tokens(tokens, card, file_name)) is not None:
        tensors[TOKENS] = tokens
        shapes[TOKENS] = (len(tokens),)
    return HeadSource(_skeleton(card, shapes), tensors, file_name)


def _listed(card: SpeculatorCard, is_there: Callable[[Expected], bool]) -> list[Expected]:
    parts = ((list(part.tensors), part.is_needed) for part in card.parts())
    return [t for part, is_needed in parts if is_needed or any(map(is_there, part)) for t in part]


def _read_checkpoint(card: SpeculatorCard) -> tuple[str, dict[str, Tensor]]:
    def rename(names: Collection[str]) -> dict[str, str]:
        plain = {n: re.sub("^midlayer", "layers.0", n.removeprefix("model.")) for n in names}
        read = (name for name in names if not name.endswith("rotary_emb.inv_freq"))
        return {name: plain[name] for name in read if plain[name] not in card.unread}

    repository = Repository(card.name, card.revision)
    if repository.find("mask_embedding.pt"):
        raise unsupported("a mask_embedding.pt")
    has_safetensors = any(repository.find(f"model.safetensors{end}") for end in ("", ".index.json"))
    if not has_safetensors and (path := repository.find(_TORCH_FILE)):
        stored = _read_torch_file(path)
        return _TORCH_FILE, {new: stored[old] for old, new in rename(stored).items()}
    file_name, mapped = repository.map_checkpoint(["model"], rename)
    return file_name, {name: tensor.values for name, tensor in mapped.items()}


def _read_torch_file(path: str) -> dict[str, Tensor]:
    """Runs none of the code that a pickle may hold."""
    try:
        stored = torch.load(path, "cpu", weights_only=True, mmap=is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError):
        stored = None
    if not isinstance(stored, dict) or not all(isinstance(t, Tensor) for t in stored.values()):
        raise ValueError(f"{Path(path).name} is truncated or damaged, or holds more than tensors")
    return {name: tensor.detach() for name, tensor in stored.items()}


def _gguf_tokens(file: GgufFile) -> Tensor | None:
    if not (stored := file.tensors.get("d2t")):
        return None
    if stored.kind not in _INTEGERS:
        raise file.refusal(f"has d2t in the type {stored.kind.name}, which should be I64")
    return torch.frombuffer(stored.read(0, stored.num_bytes), dtype=_INTEGERS[stored.kind])


def _checked_tokens(tokens: Tensor | None, card: SpeculatorCard, file_name: str) -> Tensor | None:
    """On a GPU, an index that is out of range would end the target's process."""
    count = card.config.draft_vocab_size
    size = card.config.vocab_size
    if tokens is None:
        if count != size:
            raise ValueError(f"{file_name} lacks d2t, which names its {count} tokens among {size}")
        return None
    is_listed = tokens.shape == (count,) and not tokens.is_floating_point()
    if not is_listed or tokens.min() < 0 or tokens.max() >= size or len(tokens.unique()) < count:
        raise ValueError(f"d2t in {file_name} should name {count} different tokens below {size}")
    return None if tokens.equal(torch.arange(size, dtype=tokens.dtype)) else tokens


def _skeleton(card: SpeculatorCard, shapes: dict[str, tuple[int, ...]]) -> Any:
    """Builds modules that only hold these tensors' names and shapes, for `HeadSource`."""
    model: Any = nn.Module()
    model.config = card.config
    for name, shape in shapes.items():
        *path, leaf = name.split(".")
        module = model
        for step in path:
            if not hasattr(module, step):
                is_linear = step == path[-1] and len(shape) == 2 and step != "embed_tokens"
                made = nn.Linear(1, 1, bias=False, device="meta") if is_linear else nn.Module()
                module.add_module(step, made)
            module = getattr(module, step)
        setattr(module, leaf, nn.Parameter(torch.empty(shape, device="meta")))
    return model
