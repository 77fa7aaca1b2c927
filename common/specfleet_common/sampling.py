"""How a request's tokens are chosen, with every default filled in, and what is told of them."""

from array import array
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator
from pydantic.dataclasses import dataclass

# Below this, dividing by the temperature overflows, and the sample is the top token anyway.
MIN_TEMPERATURE = 1e-5

TokenId = Annotated[int, Field(ge=0)]


class LogitBias:
    """What is added to some tokens' logits. In a message it is a list of pairs.

    It may cover a whole vocabulary, so it is held as two arrays, and hashed once.
    """

    def __init__(self, tokens: Iterable[int] = (), values: Iterable[float] = ()) -> None:
        self.tokens = array("q", tokens)
        self.values = array("d", values)
        self._key = self.tokens.tobytes() + self.values.tobytes()

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(self.tokens, self.values, strict=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LogitBias) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @classmethod
    def of(cls, pairs: Any) -> "LogitBias":
        if isinstance(pairs, LogitBias):
            return pairs
        with suppress(TypeError, ValueError, OverflowError):
            bias = cls([token for token, _ in pairs], [value for _, value in pairs])
            if min(bias.tokens, default=0) >= 0:
                return bias
        raise ValueError("should be pairs of a token id and a number")


def _as_pairs(bias: LogitBias) -> list[tuple[int, float]]:
    return list(bias)


_NO_BIAS = LogitBias()


@dataclass(frozen=True)
class Sampling:
    """A request's sampling settings, with every default filled in."""

    vocab_size: Annotated[int, Field(ge=1)]  # ids from here on are padding, and never chosen
    seed: int = 0
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    top_k: Annotated[int, Field(ge=0)] = 0  # 0 keeps all
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Annotated[LogitBias, PlainValidator(LogitBias.of), PlainSerializer(_as_pairs)] = (
        _NO_BIAS
    )
    min_tokens: int = 0
    end_tokens: tuple[TokenId, ...] = ()  # barred before `min_tokens`
    top_logprobs: int | None = None  # None asks for no log-probabilities at all
    verification: Literal["match", "rejection"] = "match"

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @property
    def rejects(self) -> bool:
        """Whether the `rejection` rule applies. At temperature 0 it is the same as `match`."""
        return self.verification == "rejection" and not self.greedy

    @property
    def group(self) -> Hashable | None:
        """A key for requests that can be sampled at once. With None, it is sampled by itself."""
        settings = (getattr(self, one.name) for one in fields(self) if one.name != "seed")
        return None if self.rejects else tuple(settings)


@dataclass(frozen=True)
class Logprobs:
    """The log-probabilities at one output token, after the mask and before temperature."""

    chosen: float
    top: list[tuple[TokenId, float]]


@dataclass(frozen=True)
class PromptScore(Logprobs):
    """The raw model's log-probabilities at one token of a prompt."""

    rank: Annotated[int, Field(ge=1)]  # one more than the number of likelier tokens


@dataclass(frozen=True)
class Draws:
    """What the drafter drew at one node, for `rejection`.

    It names the node by its tokens, so that pruning and grafting change rows and never draws.
    """

    path: list[TokenId]
    tokens: list[TokenId]  # the support of q
    logits: list[Annotated[float, Field(allow_inf_nan=False)]]  # q is their softmax
    drawn: list[TokenId]  # in order, without replacement

    def __post_init__(self) -> None:
        support = set(self.tokens)
        if not len(support) == len(self.tokens) == len(self.logits):
            raise ValueError("draws need one logit for each of their distinct tokens")
        if not support >= set(self.drawn) or len(set(self.drawn)) < len(self.drawn):
            raise ValueError("draws must be distinct tokens of their own distribution")
