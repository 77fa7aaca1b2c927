"""All that a GGUF model's file says, in transformers' terms."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specfleet_common.model.gguf.config import config_values
from specfleet_common.model.gguf.file import GgufFile, open_file
from specfleet_common.model.gguf.names import find_file
from specfleet_common.model.gguf.tensors import Converted, match_tensors
from specfleet_common.model.gguf.tokenizer import read_tokenizer

# Each default's name in a generation config, its key under `general.sampling`, and its range.
_SAMPLING = (
    ("temperature", "temp", 0, 2),
    ("top_p", "top_p", 1e-9, 1),
    ("min_p", "min_p", 0, 1),
    ("repetition_penalty", "penalty_repeat", 1e-2, 100),
)


@dataclass(frozen=True)
class GgufWeights:
    """Where a model's weights lie. They fit its config."""

    tensors: dict[str, Converted]  # under transformers' names
    config_text: str  # the config as the file has it, which no release of transformers changes
    has_mtp: bool  # the file also holds layers that predict further tokens

    @property
    def path(self) -> Path:
        """The file's, or a shard's."""
        return next(iter(self.tensors.values())).stored.path


def read_model(name: str, revision: str | None) -> tuple[Any, Any, dict[str, Any], GgufWeights]:
    """Gives the config, the tokenizer, the values of a generation config, and the weights."""
    file = open_file(find_file(name, revision))
    values = config_values(file)
    config_text = json.dumps(values, sort_keys=True)
    weights = GgufWeights(match_tensors(file, values), config_text, file.has_mtp)

    from transformers import AutoConfig

    tokenizer, end_tokens = read_tokenizer(file)
    generation = _sampling_defaults(file) | {"eos_token_id": end_tokens}
    return AutoConfig.for_model(**copy.deepcopy(values)), tokenizer, generation, weights


def _sampling_defaults(file: GgufFile) -> dict[str, Any]:
    defaults: dict[str, Any] = {"top_k": file.get("general.sampling.top_k", int)}
    defaults["suppress_tokens"] = file.items("tokenizer.ggml.suppress_tokens", int) or None
    for name, key, lowest, highest in _SAMPLING:
        defaults[name] = value = file.get(f"general.sampling.{key}", float)
        if value is not None and not lowest <= value <= highest:
            raise file.refusal(f"has {value} for general.sampling.{key}, which is out of range")
    return {name: value for name, value in defaults.items() if value is not None}
