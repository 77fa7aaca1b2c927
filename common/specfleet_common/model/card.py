"""All that the fleet needs to know of a model besides its weights."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specfleet_common.errors import FatalError, first_line
from specfleet_common.model.families import check_supported, context_length
from specfleet_common.settings import WorkerSettings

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
    config: Any  # transformers' PreTrainedConfig
    tokenizer: Any  # transformers' tokenizer
    vocab_size: int  # ids that both the tokenizer and the model have
    max_context: int
    eos_tokens: tuple[int, ...]
    generation: dict[str, Any]  # the values that the model's generation config sets


def load_card(settings: WorkerSettings) -> ModelCard:
    name = settings.model_name
    revision = settings.revision
    folder = Path(name)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise FatalError(f"cannot load the model {name}: the folder has no config.json")
    if not folder.is_dir() and (name.startswith(("/", ".", "~")) or folder.exists()):
        raise FatalError(f"cannot load the model {name}: there is no such folder")

    # Importing transformers takes seconds, which `status` and `--help` should not pay.
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    with explain_failure(name):
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        check_supported(config)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        vocab = tokenizer.get_vocab()
        # Without tokenizer files, transformers makes up one that has only special tokens.
        if not hasattr(tokenizer, "backend_tokenizer") or len(vocab) <= len(
            tokenizer.added_tokens_decoder
        ):
            raise ValueError("it has no tokenizer.json")
        try:
            generation = GenerationConfig.from_pretrained(name, revision=revision or "main")
        except OSError:
            generation = GenerationConfig.from_model_config(config)

    vocab_size = min(config.vocab_size, max(vocab.values()) + 1)
    eos = generation.eos_token_id
    eos_tokens = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id} - {None}
    max_context = context_length(config)
    return ModelCard(
        identity=ModelIdentity(
            name, _digest(vocab), _digest({key: getattr(config, key, None) for key in _SHAPE})
        ),
        config=config,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        max_context=min(max_context, settings.max_context or max_context),
        eos_tokens=tuple(sorted(token for token in eos_tokens if token < vocab_size)),
        generation=generation.to_diff_dict(),
    )


@contextmanager
def explain_failure(model_name: str) -> Iterator[None]:
    """Turns any error into one line that names the model.

    The hub, the parsers and torch raise many types for a model that does not load.
    """
    try:
        yield
    except FatalError:
        raise
    except Exception as error:
        from_hub = isinstance(error, OSError) and not Path(model_name).is_dir()
        hint = " Check the name; a private model needs HF_TOKEN." if from_hub else ""
        raise FatalError(
            f"cannot load the model {model_name}: {first_line(error)}{hint}"
        ) from error


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
