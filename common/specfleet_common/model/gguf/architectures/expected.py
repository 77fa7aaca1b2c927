"""The words in which an architecture lists its tensors, and the converter's changes to them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from specfleet_common.model.gguf.file import GgufFile

Values = dict[str, Any]  # of transformers' config


@dataclass(frozen=True)
class Shuffle:
    """A new order of outputs or inputs, from the one at `start` on.

    transformers has them as [any number, outer, inner, size], and the file as [any number, inner,
    outer, size].
    """

    outer: int
    inner: int
    size: int = 1
    start: int = 0


@dataclass(frozen=True)
class Changes:
    """What the converter did to one of transformers' tensors."""

    outputs: Shuffle | None = None
    inputs: Shuffle | None = None
    values: Literal["kept", "plus one", "minus exp"] = "kept"
    is_squeezed: bool = False  # a convolution's [channels, 1, taps] lost its middle
    rows: range | None = None  # where its outputs lie, if it was joined with others


UNCHANGED = Changes()
PLUS_ONE = Changes(values="plus one")  # for a norm to whose weights transformers adds 1


@dataclass(frozen=True)
class Expected:
    """A tensor that a config calls for."""

    stored: str  # its name in GGUF
    name: str  # in transformers. Experts are stacked, as in `mlp.experts.up_proj.weight`
    shape: tuple[int, ...]  # in GGUF
    changes: Changes = UNCHANGED
    is_spare: bool = False  # a file may have it, and the model makes no use of it


@dataclass(frozen=True)
class Architecture:
    """How to read the files that have one `general.architecture`."""

    model_types: tuple[str, ...]  # those that `config` can give
    config: Callable[[GgufFile], Values]
    tensors: Callable[[Values], Iterable[Expected]]


def module(
    stored: str,
    name: str,
    shape: tuple[int, ...],
    changes: Changes = UNCHANGED,
    *,
    has_bias: bool = False,
) -> Iterator[Expected]:
    """Yields the weight of a linear layer, a norm or an embedding, and its bias."""
    yield Expected(f"{stored}.weight", f"{name}.weight", shape, changes)
    if has_bias:
        yield Expected(f"{stored}.bias", f"{name}.bias", shape[:-1] or shape, changes)


def embedding_and_head(config: Values, name: str, width: int) -> Iterator[Expected]:
    """A tied embedding comes twice."""
    shape = (config["vocab_size"], width)
    yield from module("token_embd", name, shape)
    yield from module("token_embd" if config["tie_word_embeddings"] else "output", "lm_head", shape)
