"""Reads how a safetensors checkpoint says that it is quantised, and refuses what is not served.

The tensors show which layers are quantised, so a config's lists of those that are not go unread.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    Field,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from specfleet_common.errors import cause, field_path, quote

_Block = tuple[PositiveInt, PositiveInt]  # outputs and inputs that share a scale


def _require(what: str, value: object, served: tuple[object, ...]) -> None:
    if value not in served:
        names = ", ".join(map(str, served))
        raise ValueError(f"{what} {quote(value)} is not supported; these are: {names}")


def _refuse(features: Mapping[str, object]) -> None:
    if feature := next((name for name, is_used in features.items() if is_used), None):
        raise ValueError(f"{feature} are not supported")


class GptqLayer(BaseModel):
    """What GPTQ's config may say of each layer."""

    bits: Literal[2, 3, 4, 8] = 4
    group_size: int = Field(default=128, ge=-1)  # -1 is a whole row


class Gptq(GptqLayer):
    """The config of AutoGPTQ, GPTQModel and their like."""

    format: str = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    dynamic: dict[str, GptqLayer] = {}  # by a pattern of layers' names
    model_file_base_name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_variant(cls, config: dict[str, Any]) -> dict[str, Any]:
        _require("GPTQ's pack_dtype", config.get("pack_dtype", "int32"), ("int32",))
        _refuse(
            {
                "weights in marlin's format": config.get("is_marlin_format"),
                "rotated weights": config.get("rotation"),
                "weights with an adapter": config.get("adapter"),
            }
        )
        return config

    @field_validator("dynamic")
    @classmethod
    def _check_patterns(cls, dynamic: dict[str, GptqLayer]) -> dict[str, GptqLayer]:
        """Leaves out the patterns after "-:", which name the layers that stay dense."""
        kept: dict[str, GptqLayer] = {}
        for pattern, layer in dynamic.items():
            if not pattern.startswith("-:"):
                kept.setdefault(checked_pattern(pattern.removeprefix("+:")), layer)
        return kept

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        _require("GPTQ's format", self.format, ("gptq", "gptq_v2"))
        return self

    def of_layer(self, name: str) -> GptqLayer:
        matching = (layer for pattern, layer in self.dynamic.items() if re.match(pattern, name))
        return self.model_copy(update=next(matching, GptqLayer()).model_dump(exclude_unset=True))


class Awq(BaseModel):
    """The config of AutoAWQ."""

    bits: Literal[4] = 4
    group_size: int = Field(default=128, ge=-1)

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, config: dict[str, Any]) -> dict[str, Any]:
        format = config.get("version") or config.get("format", "gemm")
        is_original = config.get("backend") == "llm-awq"
        _require("AWQ's format", "llm-awq" if is_original else str(format).lower(), ("gemm",))
        return config


class Fp8(BaseModel):
    """The config of `fp8` and `fbgemm_fp8`."""

    weight_block_size: _Block = (128, 128)
    fmt: Literal["e4m3"] = "e4m3"


class Mxfp4(BaseModel):
    """The config of gpt-oss, whose format has nothing to choose."""


class CompressedWeights(BaseModel):
    """How compressed-tensors quantises the weights of one config group."""

    num_bits: int = Field(default=8, ge=2, le=8)
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int | None = Field(default=None, ge=-1)
    block_structure: _Block | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "float":
            _require("a float's width of", self.num_bits, (4, 8))
            _refuse({"floats with zero points": not self.symmetric})
        return self


class CompressedGroup(BaseModel):
    """A config group of compressed-tensors."""

    targets: list[str]  # layers' names, patterns after "re:", or classes
    weights: CompressedWeights | None = None
    format: str | None = None

    @field_validator("targets")
    @classmethod
    def _check_patterns(cls, targets: list[str]) -> list[str]:
        for target in targets:
            if target.startswith("re:"):
                checked_pattern(target.removeprefix("re:"))
        return targets


_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)


class Compressed(BaseModel):
    """The config of compressed-tensors, which llm-compressor writes."""

    config_groups: dict[str, CompressedGroup] = {}
    format: str = "fakequant"
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        sparse_format = self.sparsity_config.get("format", "dense")
        _refuse(
            {
                f"sparse weights ({quote(sparse_format)})": sparse_format != "dense",
                "transforms, such as rotations,": self.transform_config,
            }
        )
        for group in self.config_groups.values():
            if group.weights:
                format = group.format or self.format
                _require("compressed-tensors' format", format, _COMPRESSED_FORMATS)
        return self

    def of_layer(self, name: str, class_name: str) -> CompressedWeights | None:
        """Finds a layer's group as the library does: by its name, a pattern, or else its class."""
        groups = self.config_groups.values()
        by_target = {target: group.weights for group in groups for target in group.targets}
        patterns = (t for t in sorted(by_target) if t.startswith("re:") and re.match(t[3:], name))
        return next((by_target[t] for t in (name, *patterns, class_name) if t in by_target), None)


Quantisation = Gptq | Awq | Fp8 | Mxfp4 | Compressed
_METHODS: dict[str, type[Quantisation]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": Compressed,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "mxfp4": Mxfp4,
}


def fewest_bits(quantisation: Quantisation) -> int:
    """Gives the fewest bits that a weight takes in memory. Codes of 2 and 3 bits take 4."""
    widths = [8 if isinstance(quantisation, Fp8) else 4]
    if isinstance(quantisation, Gptq):
        widths = [layer.bits for layer in (quantisation, *quantisation.dynamic.values())]
    elif isinstance(quantisation, Compressed):
        widths = [g.weights.num_bits for g in quantisation.config_groups.values() if g.weights]
    return max(4, min(widths, default=4))


def declared_quantisation(config: Any) -> dict[str, Any]:
    """Gives the part of a model's config that is about quantisation. A dense model's is empty."""
    if getattr(config, "quantization", None):
        return {"quant_method": "mlx"}
    early = getattr(config, "compression_config", None) or {}  # compressed-tensors' first name
    declared = getattr(config, "quantization_config", None)
    declared = declared or (early if early.get("config_groups") else {})
    return {key: value for key, value in declared.items() if value is not None}


def read_quantisation(declared: Mapping[str, Any]) -> Quantisation:
    """Raises ValueError, in one line, for a method or a variant that is not served."""
    values = {key: value for key, value in declared.items() if value is not None}
    is_bitsandbytes = values.get("load_in_4bit") or values.get("load_in_8bit")
    method = str(values.get("quant_method", "bitsandbytes" if is_bitsandbytes else "")).lower()
    _require("the quantisation method", method, tuple(_METHODS))
    try:
        return _METHODS[method].model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        field = f"{path} " if (path := field_path(fault)) and fault["type"] != "value_error" else ""
        raise ValueError(f"in its quantisation config, {field}{cause(fault)}") from None


def checked_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the pattern {quote(pattern)} is wrong: {error}") from None
    return pattern
