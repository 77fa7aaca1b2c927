"""Settings: flags, then the environment, then a YAML or JSON file, then defaults."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import ErrorDetails
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from specfleet_common.errors import FatalError, cause, did_you_mean, field_path, first_line, quote
from specfleet_common.setting_lists import Listed, read_keys, split_list

ENV_PREFIX = "SPECFLEET_"
LOCAL_REDIS_URL = "redis://localhost:6379"
MAX_TREE_NODES = 256

_NAMESPACE = r"[A-Za-z0-9_.:{}-]{1,128}"


Name = Annotated[str, Field(min_length=1)]


class _Section(BaseModel):
    """A group of settings, which refuses unknown names."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class OrchestratorSettings(_Section):
    """The settings under `orchestrator`."""

    max_running: int = Field(64, ge=1)
    max_backlog: int = Field(1024, ge=1)
    lease_s: float = Field(10.0, ge=0.2, le=3600)
    max_tree_nodes: int | None = Field(None, ge=0, le=MAX_TREE_NODES)
    max_jump_tokens: int = Field(64, ge=1, le=4096)
    lookup: bool = True
    memory_tokens: int = Field(200_000, ge=0, le=10**7)
    memory_shared: bool = False
    draft_ahead: Literal["auto", "always", "never"] = "auto"
    draft_timeout_s: float = Field(2.0, gt=0)


class WorkerSettings(_Section):
    """The settings that drafters and targets both have."""

    model_name: Name
    revision: Name | None = None
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    kernel: Literal["auto", "native", "triton", "int8", "fp16", "onednn", "portable"] = "auto"
    threads: int | None = Field(None, ge=1, le=1024)
    attention: Literal["auto", "paged", "portable"] = "auto"
    graph_rows: int | None = Field(None, ge=0, le=2048)
    kv_dtype: Literal["auto", "float32", "float16"] = "auto"
    kv_cache_gb: float | None = Field(None, gt=0)
    kv_cache_fraction: float | None = Field(None, gt=0, le=0.95)
    max_context: int | None = Field(None, ge=2)
    prefill_chunk: int = Field(256, ge=1)
    prefix_cache: float = Field(1.0, ge=0, le=1)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        kind, colon, index = device.partition(":")
        if device in ("auto", "cpu") or (kind == "cuda" and (not colon or index.isdecimal())):
            return device
        raise ValueError(f"should be auto, cpu, cuda or cuda:N, got {quote(device)}")

    @field_validator("graph_rows")
    @classmethod
    def _has_paged_attention(cls, rows: int | None, info: ValidationInfo) -> int | None:
        if rows and info.data.get("attention") == "portable":
            raise ValueError("graphs need paged attention, and `attention` is portable")
        return rows


class DraftSettings(WorkerSettings):
    """The settings under `draft`."""

    model_name: Name = "auto"  # or "none"; model/drafters.py chooses
    quantize: Literal["auto", "none", "int8", "int4"] = "auto"


class TargetSettings(WorkerSettings):
    """The settings under `target`."""

    model_name: Name = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    kernel: Literal["auto", "native", "triton", "fp16", "onednn", "portable"] = "auto"
    quantize: Literal["int8", "int4"] | None = None
    lora: Name | None = None
    served_model_name: Name | None = None
    chat_template: Name | None = None
    tree_rows: int | None = Field(None, ge=1)
    tensor_parallel: int = Field(1, ge=1, le=64)
    same_bits: bool = True


class GatewaySettings(_Section):
    """The settings under `gateway`."""

    host: Name = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    namespaces: Listed = None
    cors_origins: Listed = None
    api_keys: Listed = Field(None, repr=False)

    @field_validator("namespaces")
    @classmethod
    def _usable_names(cls, names: str | None) -> str | None:
        if wrong := [name for name in split_list(names) if not re.fullmatch(_NAMESPACE, name)]:
            raise ValueError(f"each should match {_NAMESPACE}, got {quote(wrong[0])}")
        return names

    @field_validator("cors_origins")
    @classmethod
    def _whole_origins(cls, origins: str | None) -> str | None:
        for origin in split_list(origins):
            if not re.fullmatch(r"\*|[A-Za-z][A-Za-z0-9+.-]*://[^/*\s]+/?", origin):
                raise ValueError(f"each should be * or like https://host:port, got {quote(origin)}")
        return origins

    @field_validator("api_keys")
    @classmethod
    def _named_keys(cls, keys: str | None) -> str | None:
        read_keys(keys)
        return keys

    def tenants_by_key(self) -> dict[str, str]:
        return read_keys(self.api_keys)


class RedisSettings(BaseSettings):
    """Where the fleet is. A client has no other settings."""

    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_nested_delimiter="_",
        env_nested_max_split=1,
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
    )

    redis_url: str | None = Field(None, repr=False)
    namespace: str = Field("specfleet", pattern=f"^{_NAMESPACE}$")

    @field_validator("redis_url")
    @classmethod
    def _known_scheme(cls, url: str | None) -> str | None:
        schemes = ("redis://", "rediss://", "unix://", "redis+sentinel://", "rediss+sentinel://")
        if url is None or url.startswith(schemes):
            return url
        raise ValueError(f"should start with {', '.join(schemes[:-1])} or {schemes[-1]}")


class Settings(RedisSettings):
    """Every setting, as docs/configuration.md lists them."""

    api_key: Name | None = Field(None, repr=False)
    result_ttl_s: int = Field(3600, ge=1, le=10**9)
    member_ttl_s: float = Field(6.0, ge=0.5, le=3600)
    drain_s: float = Field(20.0, ge=0, le=3600)
    data_dir: Path | None = None
    cache_dir: Path | None = None
    cache_gb: float = Field(32.0, ge=0, le=10**6)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["console", "json"] = "console"
    trace_file: Path | None = None
    trace_rounds: int = Field(64, ge=0)
    trace_content: bool = False
    metrics_host: Name = "127.0.0.1"
    metrics_port: int | None = Field(None, ge=0, le=65535)
    orchestrator: OrchestratorSettings = Field(default_factory=OrchestratorSettings)
    draft: DraftSettings = Field(default_factory=DraftSettings)
    target: TargetSettings = Field(default_factory=TargetSettings)
    gateway: GatewaySettings = Field(default_factory=GatewaySettings)

    @field_validator("log_level", mode="before")
    @classmethod
    def _any_case(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level

    def to_environment(self) -> dict[str, str]:
        """Gives the variables that hand a child process these same settings."""
        values = flatten(self.model_dump(exclude_unset=True, exclude_none=True))
        return {variable_name(path): str(value) for path, value in values}


def load_settings(flags: Mapping[str, object], file: Path | None = None) -> Settings:
    """Reads the settings. `flags` maps names such as `target.device` to values, or to None."""
    from_file = _read_file(file) if file else {}

    class Layered(Settings):
        """Settings that fall back on the file's values."""

        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return init_settings, env_settings, InitSettingsSource(settings_cls, from_file)

    given: dict[str, Any] = {}
    for path, value in flags.items():
        if value is not None:
            section, _, key = path.rpartition(".")
            (given.setdefault(section, {}) if section else given)[key] = value
    try:
        return Layered(**given)
    except ValidationError as error:
        raise FatalError(_describe(error.errors()[0], flags, file)) from None
    except SettingsError as error:
        raise FatalError(f"wrong setting: {first_line(error)}") from None


def client_settings(**arguments: Any) -> RedisSettings:
    """Reads a client's two settings, and no variable of a server. Raises ValueError."""
    try:
        return RedisSettings(**{k: v for k, v in arguments.items() if v is not None})
    except ValidationError as error:
        message = _describe(error.errors()[0], arguments, None)
        raise ValueError(message.replace(" (from the command line)", "")) from None


def sources_of(flags: Mapping[str, object], file: Path | None) -> dict[str, str]:
    """Says where each setting that is not at its default comes from."""
    sources = {path: str(file) for path, _ in flatten(_read_file(file) if file else {})}
    variables = {name.upper(): name for name, value in os.environ.items() if value}
    for path in setting_paths():
        if flags.get(path) is not None:
            sources[path] = "the command line"
        elif name := variables.get(variable_name(path)):
            sources[path] = name
    return sources


def setting_paths() -> list[str]:
    return [path for path, _ in flatten(Settings.model_construct().model_dump())]


def variable_name(path: str) -> str:
    return ENV_PREFIX + path.replace(".", "_").upper()


def unknown_variables() -> list[str]:
    """Gives a warning for each of our variables that no setting reads.

    They are no errors, because Kubernetes makes up such names from the names of services.
    """
    known = [variable_name(path) for path in setting_paths()]
    return [
        f"{name} is not a setting{did_you_mean(name, known)}"
        for name in sorted(os.environ)
        if name.upper() not in known
        and difflib.get_close_matches(name.upper().partition("_")[0] + "_", [ENV_PREFIX], 1, 0.85)
    ]


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _read_file(file: Path) -> dict[str, Any]:
    suffix = file.suffix.lower()
    if suffix not in (".yaml", ".yml", ".json"):
        raise FatalError(f"config file {file}: the name should end in .yaml, .yml or .json")
    try:
        # Given bytes, both parsers detect UTF-16 and byte-order marks.
        data = file.read_bytes()
        values = json.loads(data) if suffix == ".json" else yaml.safe_load(data)
    except OSError as error:
        raise FatalError(f"config file {file}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The full message quotes the line, which may hold a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FatalError(f"config file {file}{line}: {error.problem}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise FatalError(f"config file {file}: {first_line(error)}") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise FatalError(f"config file {file}: should hold a mapping of settings")
    return {str(key): value for key, value in values.items() if value is not None}


def _describe(detail: ErrorDetails, flags: Mapping[str, object], file: Path | None) -> str:
    path = field_path(detail)
    variable = variable_name(path)
    if flags.get(path) is not None:
        source = "the command line"
    else:
        source = variable if os.environ.get(variable) or not file else str(file)
    if detail["type"] == "extra_forbidden":
        hint = did_you_mean(path, setting_paths())
        if source == variable:
            hint = did_you_mean(variable, map(variable_name, setting_paths()))
        return f"unknown setting {path} (from {source}){hint}"
    return f"wrong setting {path} (from {source}): {cause(detail)}"
