"""Works out the parts of a target's `Fingerprint`."""

import hashlib
import json
from typing import Any

import torch

from specfleet_common.model.card import ModelCard
from specfleet_common.settings import DraftSettings, WorkerSettings
from specfleet_workers.engine.backends.backend import Backend
from specfleet_workers.engine.backends.native.decoder import NativeDecoder
from specfleet_workers.engine.engine import Engine
from specfleet_workers.engine.weights.source import WeightSource, is_quantised

# Keys of a config that say where it was read from, and by what.
_ORIGIN = ("_name_or_path", "transformers_version")
_MAX_SHOWN = 40  # characters of a value; a longer one is given as a digest


def digest_weights(
    source: WeightSource, settings: WorkerSettings, backend: Backend, device: torch.device
) -> str:
    """Gives the source's fingerprint, changed by each choice that rounds more than its dtype."""
    plain = source.fingerprint(device, backend.dtype)
    choices = [f"KV in {backend.kv_dtype}"] if backend.kv_dtype != backend.dtype else []
    if is_quantised(source) and backend.kernels[0].name == "native":
        choices.append("8-bit inputs")
    if not choices or isinstance(settings, DraftSettings):  # whose rounding reaches no answer
        return plain
    return _digest(f"{plain} {choices}")


def list_details(card: ModelCard, engine: Engine, checksums: list[str]) -> dict[str, str]:
    """Gives all else that can change a token. `checksums` are those of each rank's weights."""
    # Without its defaults, a config is the same under a later transformers that has more keys.
    defaults = type(card.config)().to_dict()
    details: dict[str, Any] = {
        f"the config's {key}": value
        for key, value in card.config.to_dict().items()
        if key not in _ORIGIN and value != defaults.get(key)
    }
    if engine.tuning.same_bits:
        details |= {"the same bits": "on"} | _list_gpu_stack(engine.device)
    if engine.tuning.fused_layers:
        details["fused layers"] = "on"
    attention = "paged" if engine.tuning.paged_attention else "portable"
    details |= {  # causes before their effects, since a refusal names the first difference
        "the end tokens": card.eos_tokens,
        "the number of ranks": engine.tuning.tensor_parallel,
        "the weights' checksum": " ".join(checksums),
        "the kernel": engine.kernel,
        "the attention": "native" if isinstance(engine.decoder, NativeDecoder) else attention,
    }
    return {name: _show(value) for name, value in details.items()}


def _list_gpu_stack(device: torch.device) -> dict[str, str]:
    """Each generation of tensor cores rounds its own way, and each compiler may order a sum so."""
    import triton  # which a CPU's worker may lack

    return {
        "the GPU's architecture": _architecture(device),
        "torch's version": str(torch.__version__),
        "Triton's version": triton.__version__,
    }


def _architecture(device: torch.device) -> str:
    if device.type != "cuda":
        return "none"
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def _show(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return text if len(text) <= _MAX_SHOWN else _digest(text)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
