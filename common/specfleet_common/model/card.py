"""All that the fleet needs to know of a model besides its weights."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specfleet_common.errors import FatalError, first_line, quote
from specfleet_common.model.adapter import ADAPTER_CONFIG, adapter_as_model
from specfleet_common.model.families import check_supported, context_length
from specfleet_common.model.gguf.names import ask_for_type, is_gguf, is_local
from specfleet_common.model.hub_cache import cached_snapshot, is_cached, may_lack_card_files
from specfleet_common.model.multimodal import text_config
from specfleet_common.model.stamps import Stamps
from specfleet_common.settings import WorkerSettings

if TYPE_CHECKING:
    from specfleet_common.model.gguf.model import GgufWeights

# What decides the answers, among a config's keys. Others vary with the folder or the library.
_SHAPE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rope_parameters"),
)


@dataclass(frozen=True)
class ModelIdentity:
    """What the members of a fleet compare, to tell whether they serve the same model."""

    name: str
    token_map: str  # a digest of the tokenizer's vocabulary
    config: str  # a digest of the architecture and its sizes


@dataclass(frozen=True)
class ModelCard:
    """A model's config, tokenizer and limits, which load without its weights."""

    identity: ModelIdentity
    config: Any  # transformers' PreTrainedConfig. Of a multimodal checkpoint, the text model's
    tokenizer: Any  # transformers' tokenizer
    vocab_size: int  # ids that both the tokenizer and the model have
    max_context: int
    eos_tokens: tuple[int, ...]
    generation: dict[str, Any]  # the values that the model's generation config sets
    gguf: "GgufWeights | None" = None  # where the weights lie, unless it is a checkpoint
    is_multimodal: bool = False  # so the checkpoint holds more than this model
    auto_drafter: str | None = None  # what `auto` chooses for this target, if that is known
    stamps: Stamps = field(default_factory=dict)  # of its files, if it was opened with a store

    @cached_property
    def hidden_size(self) -> int:
        return int(self.config.get_text_config().hidden_size)

    @cached_property
    def added_tokens(self) -> list[int]:
        return list(self.tokenizer.added_tokens_decoder)

    @cached_property
    def tokenizer_json(self) -> str:
        return str(self.tokenizer.backend_tokenizer.to_str())


def load_card(settings: WorkerSettings) -> ModelCard:
    name = settings.model_name
    revision = settings.revision
    gguf = None
    is_multimodal = False
    with explain_failure(name, revision):
        if is_gguf(name):
            # Importing numpy and gguf takes time, which `status` and `--help` should not pay.
            from specfleet_common.model.gguf.model import read_model

            config, tokenizer, generation, gguf = read_model(name, revision)
        else:
            whole, tokenizer, generation = _read_checkpoint(name, revision)
            config = text_config(whole)
            is_multimodal = config is not whole

    vocab = tokenizer.get_vocab()
    vocab_size = min(config.vocab_size, max(vocab.values()) + 1)
    eos = generation.get("eos_token_id")
    eos_tokens = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id} - {None}
    max_context = context_length(config)
    return ModelCard(
        identity=ModelIdentity(name, _digest(vocab), _digest(_shape_of(config))),
        config=config,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        max_context=min(max_context, settings.max_context or max_context),
        eos_tokens=tuple(sorted(token for token in eos_tokens if token < vocab_size)),
        generation=generation,
        gguf=gguf,
        is_multimodal=is_multimodal,
    )


def _read_checkpoint(name: str, revision: str | None) -> tuple[Any, Any, dict[str, Any]]:
    """Gives a folder's or a repo's config, tokenizer and the values of its generation config."""
    if not Path(name).is_dir() and name.startswith(("/", ".", "~")):
        raise ValueError("there is no such folder")
    # A repository whose weights were fetched for another use may lack its tokenizer.
    snapshot = cached_snapshot(name, revision)
    has_tokenizer = bool(snapshot and any(snapshot.glob("tokenizer*")))
    is_whole = has_tokenizer and not may_lack_card_files(name, revision)
    is_offline = is_whole and is_cached(name, revision)
    config = _read_config(name, revision, is_offline)
    check_supported(text := text_config(config))
    # Such a checkpoint has another head in the place of the one that gives tokens.
    other_tasks = [a for a in config.architectures or () if a.endswith("Classification")]
    if other_tasks and not text.tie_word_embeddings:
        raise ValueError(f"it is a {other_tasks[0]}, which does not generate text")
    tokenizer = _read_tokenizer(name, revision, is_offline)

    from transformers import GenerationConfig

    try:
        generation = GenerationConfig.from_pretrained(
            name, revision=revision or "main", local_files_only=is_offline
        )
    except OSError:
        generation = GenerationConfig.from_model_config(config)
    return config, tokenizer, generation.to_diff_dict()


def _read_config(name: str, revision: str | None, is_offline: bool) -> Any:
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise _lacking("the folder has no config.json", name, revision)

    # Importing transformers takes seconds, which `status` and `--help` should not pay.
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    try:
        return AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False, local_files_only=is_offline
        )
    except ValueError:  # whose advice is to trust remote code, or to upgrade transformers
        values, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        if not values:
            raise _lacking("it has no config.json", name, revision) from None
        if (kind := values.get("model_type")) is None:
            raise ValueError("its config.json has no model_type") from None
        if kind in CONFIG_MAPPING:
            raise
        own_code = ", and a model's own code is never run" if "auto_map" in values else ""
        raise ValueError(
            f"the architecture {quote(kind)} is not supported: transformers lacks it{own_code}"
        ) from None


def _read_tokenizer(name: str, revision: str | None, is_offline: bool) -> Any:
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        # Where mistral-common is installed, transformers would prefer its tokenizer to this kind.
        tokenizer = AutoTokenizer.from_pretrained(
            name,
            revision=revision,
            trust_remote_code=False,
            mistral_format=False,
            local_files_only=is_offline,
        )
        if not hasattr(tokenizer, "backend_tokenizer"):  # its config names another class
            tokenizer = TokenizersBackend.from_pretrained(
                name, revision=revision or "main", local_files_only=is_offline
            )
    except ValueError as error:
        if "instantiate the backend tokenizer" not in str(error):
            raise
        tokenizer = None
    # Without tokenizer files, transformers may make up one that has only special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise _lacking("it has no tokenizer.json", name, revision)
    return tokenizer


def _lacking(problem: str, name: str, revision: str | None) -> ValueError:
    """Words the lack of a file, which is no fault in an adapter."""
    if Path(name).is_dir():
        path = Path(name, ADAPTER_CONFIG)
        return adapter_as_model(name, str(path)) if path.is_file() else ValueError(problem)

    from transformers.utils.hub import cached_file

    with suppress(OSError):
        if found := cached_file(name, ADAPTER_CONFIG, revision=revision):
            return adapter_as_model(name, found)
    return ValueError(problem)


@contextmanager
def explain_failure(
    model_name: str, revision: str | None = None, *, kind: str = "model"
) -> Iterator[None]:
    """Turns any error into one line that names the model.

    The hub, the parsers and torch raise many types for a model that does not load.
    """
    try:
        yield
    except FatalError:
        raise
    except Exception as error:
        from_hub = isinstance(error, OSError) and not is_local(model_name)
        hint = f" Check the name; a private {kind} needs HF_TOKEN." if from_hub else ""
        cause = ask_for_type(model_name, revision) or first_line(error) + hint
        raise FatalError(f"cannot load the {kind} {model_name}: {cause}") from error


def _shape_of(config: Any) -> dict[str, Any]:
    if config.is_heterogeneous:  # which refuses to give one value for what varies by layer
        values = config.to_dict()
        return {key: values.get(key) for key in (*_SHAPE, "per_layer_config")}
    return {key: getattr(config, key, None) for key in _SHAPE}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
