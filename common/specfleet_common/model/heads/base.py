"""What every kind of head has."""

from dataclasses import dataclass
from typing import Any

from specfleet_common.model.card import ModelCard


@dataclass(frozen=True)
class HeadCard:
    """All that is known of a head but its weights. Each kind adds its options."""

    name: str
    revision: str | None
    config: Any  # of its layers
    # The target's hidden states that it reads, as transformers numbers them: n is the input of
    # layer n, and the last is the output of the final norm, unless its kind says otherwise.
    taps: tuple[int, ...]


def misfit(target: ModelCard, cause: str) -> ValueError:
    """Words the refusal of a head that was made for another target."""
    return ValueError(f"it was made for another target than {target.identity.name}: {cause}")


def check_fit(
    target: ModelCard, taps: tuple[int, ...], hidden_size: int, vocab_size: int | None
) -> None:
    """Raises ValueError if a head that expects these was made for another target."""
    config = target.config
    if hidden_size != config.hidden_size:
        cause = f"it reads hidden states of {hidden_size} numbers, not {config.hidden_size}"
    elif (ends := getattr(config, "word_embed_proj_dim", hidden_size)) != hidden_size:  # OPT's
        cause = f"it reads an embedding of {hidden_size} numbers, not {ends}"
    elif not all(0 <= tap <= config.num_hidden_layers for tap in taps):
        cause = f"it reads layers {list(taps)}, and the target has {config.num_hidden_layers}"
    elif vocab_size is not None and not target.vocab_size <= vocab_size <= config.vocab_size:
        cause = f"its target has {vocab_size} tokens, not {config.vocab_size}"
    else:
        return
    raise misfit(target, cause)
