"""Reads the config of a PEFT adapter, and refuses what cannot be merged into the weights."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from math import sqrt
from pathlib import Path
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    FiniteFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from specfleet_common.errors import cause, field_path, quote
from specfleet_common.model.quantisation import checked_pattern

ADAPTER_CONFIG = "adapter_config.json"

# The others, such as PiSSA and LoftQ, change the base before training.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# Options by what they do, for which a merge has no way, or we have none.
_REFUSED = {
    "alora_invocation_tokens": "applies only after certain tokens",
    "arrow_config": "chooses among adapters for each token",
    "kasa_config": "changes the base before training",
    "layer_replication": "adds layers",
    "monteclora_config": "samples its weights",
    "trainable_token_indices": "trains single tokens",
    "use_bdlora": "has block-diagonal factors",
    "use_qalora": "is made for a quantised base",
}
_Value = TypeVar("_Value")


class LoraConfig(BaseModel):
    """What `adapter_config.json` says that the adapter's tensors do not."""

    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}  # by a pattern of the end of a layer's name
    alpha_pattern: dict[str, FiniteFloat] = {}
    base_model_name_or_path: str = ""
    peft_version: str = ""

    @model_validator(mode="before")
    @classmethod
    def _check_variant(cls, config: dict[str, Any]) -> dict[str, Any]:
        if (kind := config.get("peft_type")) != "LORA":
            raise ValueError(f"its peft_type is {quote(kind)}, and only LORA is supported")
        if (task := config.get("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
            raise ValueError(f"its task_type is {quote(task)}, which does not generate text")
        if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise ValueError(
                f"its init_lora_weights {quote(start)} may change the base before training; "
                "convert it to a plain LoRA with peft"
            )
        for key, effect in _REFUSED.items():
            if config.get(key):
                raise ValueError(f"it {effect} ({key}), which is not supported")
        return config

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _check_patterns(cls, patterns: dict[str, _Value]) -> dict[str, _Value]:
        return {checked_pattern(pattern): value for pattern, value in patterns.items()}

    def is_from(self, major: int, minor: int) -> bool:
        """Tells whether that release of peft wrote it, or a later one."""
        return [int(number) for number in re.findall(r"\d+", self.peft_version)] >= [major, minor]

    def rank_of(self, layer: str) -> int:
        return _by_pattern(self.rank_pattern, layer, self.r)

    def scale_of(self, layer: str) -> float:
        """Gives what multiplies the product of a layer's two factors."""
        rank = self.rank_of(layer)
        alpha = _by_pattern(self.alpha_pattern, layer, self.lora_alpha)
        return alpha / (sqrt(rank) if self.use_rslora else rank)


def read_lora_config(values: Mapping[str, Any]) -> LoraConfig:
    """Raises ValueError, in one line, for an adapter that is not served."""
    try:
        return LoraConfig.model_validate({k: v for k, v in values.items() if v is not None})
    except ValidationError as error:
        fault = error.errors()[0]
        field = f"in {ADAPTER_CONFIG}, {path}: " if (path := field_path(fault)) else ""
        raise ValueError(field + cause(fault)) from None


def adapter_as_model(name: str, config_path: str) -> ValueError:
    """Words the refusal of an adapter that was named as the model."""
    base = "BASE"
    with suppress(ValueError, TypeError, KeyError):
        base = json.loads(Path(config_path).read_bytes())["base_model_name_or_path"] or base
    return ValueError(
        f"it is an adapter, not a whole model; use --target-model {base} --target-lora {name}"
    )


def _by_pattern(values: Mapping[str, _Value], layer: str, default: _Value) -> _Value:
    matching = (value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", layer))
    return next(matching, default)
