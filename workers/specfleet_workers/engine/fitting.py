"""Tells a model that cannot fit in memory so, before its weights download.

A refusal sets the least that the weights can take against the most that the machine can give.
"""

import sys
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import psutil
import structlog
import torch

from specfleet_common.model.card import explain_failure
from specfleet_common.model.gguf.listing import choose, list_types, names_quantised, shard_names
from specfleet_common.model.gguf.names import find_cached_file, is_gguf
from specfleet_common.model.quantisation import (
    declared_quantisation,
    fewest_bits,
    read_quantisation,
)
from specfleet_common.settings import DraftSettings, TargetSettings, WorkerSettings
from specfleet_workers.engine.cache.memory import GB, free_bytes

_QUANTISED_BITS = {"int8": 8.5, "int4": 4.5}  # the fewest that a weight takes, with its scales
_HEADROOM = 1.2  # that a suggestion leaves, for wider matrices and a KV cache
_USED_SHARE = 0.9  # of a GGUF file, which also has a tokenizer and may have unused layers
_MOST_GROWTH = 4  # from a checkpoint's files to the least that its weights take
_HUB_TIMEOUT_S = 10
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")

log = structlog.get_logger()


@dataclass(frozen=True)
class Room:
    """The memory for a model's weights, in bytes."""

    place: str
    free: float
    most: float  # if all other processes were to end


def room_on(device: torch.device, num_ranks: int) -> Room:
    free = free_bytes(device)
    if device.type == "cuda":
        place = "the GPU has" if num_ranks == 1 else f"{num_ranks} GPUs have"
        return Room(place, free * num_ranks, free * num_ranks)
    most: float = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no container, or one without a limit
        most = min(most, int(_CGROUP_LIMIT.read_text()))
    # Other systems add swap as it is needed.
    swap = psutil.swap_memory().total if sys.platform == "linux" else float("inf")
    return Room("this machine has", free, most + swap)


def check_checkpoint_fits(config: Any, settings: WorkerSettings, device: torch.device) -> None:
    """Raises ValueError if it cannot, or if transformers cannot build the config's model."""
    # These import transformers, which a stored model's start does without.
    from specfleet_workers.engine.models.stock import ATTENTION
    from specfleet_workers.engine.weights.safetensors.files import Repository
    from specfleet_workers.engine.weights.skeleton import make_skeleton

    room = room_on(device, _num_ranks(settings))
    if (folder := Path(settings.model_name)).is_dir():
        size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
        if size * _MOST_GROWTH < room.free:
            return
    skeleton = make_skeleton(config, ATTENTION, split_experts=False)
    sizes = {n: prod(shape) for n, shape in skeleton.shapes.items() if n not in skeleton.tied}
    count = sum(sizes.values())
    need = count * _dense_bits(settings) / 8
    if _dense_bits(settings) == 16 and _holds_float32(settings, device):
        need += 2 * sum(sizes.get(f"{layer}.weight", 0) for layer in skeleton.matrices)
    choices = _quantised_sizes(count, settings)
    declared = declared_quantisation(config)
    repository = Repository(settings.model_name, settings.revision)
    if declared or (need > room.free and repository.find("quantize_config.json")):  # GPTQ's own
        need = count * (fewest_bits(read_quantisation(declared)) if declared else 4) / 8
        choices = {"a checkpoint in 4 bits": count * _QUANTISED_BITS["int4"] / 8}
    _check(need, choices, room)


def check_gguf_fits(settings: WorkerSettings) -> None:
    """Judges a GGUF model by the size of its files, since its card is read from them."""
    if not is_gguf(settings.model_name):
        return
    try:
        files, chosen = _list_gguf(settings)
        is_cpu = settings.device == "cpu" or not torch.cuda.is_available()
        name = "cpu" if is_cpu else settings.device.replace("auto", "cuda")
        room = room_on(torch.device(name), _num_ranks(settings))
    except Exception:  # loading names the cause, or finds the file in the cache
        return

    def size_of(file: str) -> int:
        return sum(files.get(shard, 0) for shard in shard_names(file))

    place = settings.model_name.rpartition(":")[0]
    choices: dict[str, float] = {}
    for kind in list_types(list(files)).split(", "):
        with suppress(ValueError):  # several files have that type
            choices[f"{place}:{kind}"] = size_of(choose(list(files), kind))
    need = size_of(chosen) * _USED_SHARE
    kind = list_types([chosen])
    if not names_quantised(chosen):
        count = need / (2 if kind in ("BF16", "F16", "FP16") else 4)  # or a name that does not say
        need = count * _dense_bits(settings) / 8
        choices = choices if kind == chosen else choices | _quantised_sizes(count, settings)
    with explain_failure(settings.model_name, settings.revision):
        _check(need, choices, room)


def _list_gguf(settings: WorkerSettings) -> tuple[dict[str, int], str]:
    """Gives the sizes of the files in the model's repository, and the name of its own."""
    place, _, wanted = settings.model_name.rpartition(":")
    if path := find_cached_file(settings.model_name, settings.revision):
        shards = map(path.with_name, shard_names(path.name))
        return {shard.name: shard.stat().st_size for shard in shards}, path.name
    from huggingface_hub import model_info

    revision = settings.revision or "main"
    info = model_info(place, revision=revision, files_metadata=True, timeout=_HUB_TIMEOUT_S)
    files = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    return files, choose(list(files), wanted)


def _check(need: float, choices: dict[str, float], room: Room) -> None:
    """`choices` are the sizes of other forms of the model. The largest that fits is suggested."""
    if need <= room.free:
        return
    smaller = {name: size for name, size in choices.items() if 0 < size < need}
    fitting = [name for name, size in smaller.items() if size * _HEADROOM <= room.free]
    if fitting:
        best = max(fitting, key=smaller.__getitem__)
        advice = f"{best} would fit, in about {_show(smaller[best])}"
    elif smaller:
        best = min(smaller, key=smaller.__getitem__)
        advice = f"even {best} takes about {_show(smaller[best])}"
    else:
        advice = "choose a smaller model or quantisation"
    problem = f"its weights need at least {_show(need)}, and {room.place} {_show(room.free)} free"
    if need > room.most:
        raise ValueError(f"{problem}; {advice}")
    log.warning(f"the model may not load: {problem}; {advice}")


def _dense_bits(settings: WorkerSettings) -> float:
    """Gives the fewest that a dense model's weight may take. The kernels narrow a float32."""
    quantize = getattr(settings, "quantize", None)
    if isinstance(settings, DraftSettings) and quantize not in _QUANTISED_BITS:
        return _QUANTISED_BITS["int4"] if quantize == "auto" else 8  # on the int8 kernel
    return _QUANTISED_BITS[quantize] if quantize else 16


def _holds_float32(settings: WorkerSettings, device: torch.device) -> bool:
    if device.type == "cuda":
        return settings.dtype == "float32"
    return settings.dtype in ("auto", "float32") and settings.kernel in ("onednn", "portable")


def _quantised_sizes(count: float, settings: WorkerSettings) -> dict[str, float]:
    role = "draft" if isinstance(settings, DraftSettings) else "target"
    return {f"--{role}-quantize {name}": count * bits / 8 for name, bits in _QUANTISED_BITS.items()}


def _num_ranks(settings: WorkerSettings) -> int:
    return settings.tensor_parallel if isinstance(settings, TargetSettings) else 1


def _show(size: float) -> str:
    return f"{size / GB:.3g} GB" if size < 100 * GB else f"{size / GB:,.0f} GB"
