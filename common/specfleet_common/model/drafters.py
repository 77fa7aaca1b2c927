"""Chooses what drafts for a target: its own head, a known small relative, or nothing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specfleet_common.errors import FatalError
from specfleet_common.model.card import ModelCard, ModelIdentity, load_card
from specfleet_common.model.heads.card import has_head, is_head
from specfleet_common.settings import DraftSettings, TargetSettings

AUTO = "auto"
NONE = "none"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Fine-tunes add tokens, and GGUF files pad the vocabulary.
_SPARE_TOKENS = 1024


@dataclass(frozen=True)
class Relative:
    """A small model or a head, and the targets that it is known to suit.

    They are told by their configs, so a folder, a GGUF file or a fine-tune gets one too.
    """

    name: str
    model_types: tuple[str, ...]
    vocab_size: int
    min_weights: float = 0  # that a token of the target reads; a smaller one would gain nothing
    hidden_size: int | None = None  # only of a head, which fits one size

    def suits(self, target: ModelCard) -> bool:
        config = target.config
        return (
            config.model_type in self.model_types
            and abs(target.vocab_size - self.vocab_size) <= _SPARE_TOKENS
            and self.hidden_size in (None, config.hidden_size)
            and (not self.min_weights or _count_active_weights(config) >= self.min_weights)
        )


_GEMMA4 = ("gemma4_text", "gemma4_unified_text")
_GEMMA4_WIDTHS = {"E2B": 1536, "E4B": 2560, "12B": 3840, "26B-A4B": 2816, "31B": 5376}
RELATIVES = (
    Relative(DEFAULT_DRAFTER, ("llama",), 49_152, 0.3e9),
    Relative(DEFAULT_DRAFTER, ("smollm3",), 128_256, 1e9),
    Relative("meta-llama/Llama-3.2-1B-Instruct", ("llama",), 128_256, 5e9),
    Relative("Qwen/Qwen2.5-0.5B-Instruct", ("qwen2", "qwen2_moe"), 151_665, 2e9),
    Relative("Qwen/Qwen3-0.6B", ("qwen3", "qwen3_moe", "qwen3_next"), 151_669, 2.4e9),
    Relative("Qwen/Qwen3.5-0.8B", ("qwen3_5_text", "qwen3_5_moe_text"), 248_320, 3.2e9),
    Relative("google/gemma-3-270m-it", ("gemma3_text",), 262_144, 2e9),
    *(
        Relative(f"google/gemma-4-{size}-it-assistant", _GEMMA4, 262_144, hidden_size=width)
        for size, width in _GEMMA4_WIDTHS.items()
    ),
    Relative("distilbert/distilgpt2", ("gpt2",), 50_257, 0.3e9),
)


def choose_drafter(
    settings: DraftSettings, target: ModelCard, target_revision: str | None = None
) -> str | None:
    """Names the model or head that drafts, if any. The target's own head has the target's name."""
    if name := target.auto_drafter if settings.model_name == AUTO else settings.model_name:
        return None if name == NONE else name
    with suppress(OSError, ValueError):  # the target's loader reports files that it cannot read
        if has_head(target, target_revision):
            return target.identity.name
    return next((relative.name for relative in RELATIVES if relative.suits(target)), None)


def names_head(name: str, revision: str | None) -> bool:
    """Tells a head from a model. What cannot be read is a model, whose loader words the cause."""
    if known := next((relative for relative in RELATIVES if relative.name == name), None):
        return known.hidden_size is not None
    with suppress(Exception):
        return is_head(name, revision)
    return False


def load_target_card(
    settings: TargetSettings,
    served: ModelIdentity | None,
    load: Callable[[TargetSettings], ModelCard] = load_card,
) -> ModelCard:
    """Reads a target's card for a drafter: that of the fleet's model, or else the settings' one.

    The settings are tried first, since a fleet's name for its model may be a path elsewhere.
    """
    if served is None:
        return load(settings)
    if "model_name" in settings.model_fields_set and settings.model_name != served.name:
        card = load(settings)
        if card.identity.token_map == served.token_map:
            return card
        settings = TargetSettings()
    card = load(settings.model_copy(update={"model_name": served.name}))
    if card.identity.token_map != served.token_map:
        raise FatalError(f"{served.name} has another tokenizer here than in the fleet")
    return card


def _count_active_weights(config: Any) -> int:
    """Estimates the weights that one token reads, to within a third or so."""
    width = config.hidden_size
    num_experts = getattr(config, "num_experts_per_tok", None)  # which merged models keep unused
    if num_experts and hasattr(config, "moe_intermediate_size"):
        shared = getattr(config, "shared_expert_intermediate_size", 0)
        inner = num_experts * config.moe_intermediate_size + shared
    else:
        inner = getattr(config, "intermediate_size", None) or 3 * width
    layer = 3 * width * (width + inner)
    return int(config.num_hidden_layers * layer + config.vocab_size * width)
