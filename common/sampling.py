"""How a request's tokens are chosen, with every default filled in."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

# Below this, dividing by the temperature overflows, and the sample is the top token anyway.
MIN_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class Sampling:
    vocab_size: Annotated[int, Field(ge=1)]  # ids from here on are padding, and never chosen
    seed: int = 0
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    top_k: Annotated[int, Field(ge=0)] = 0  # 0 keeps all
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_tokens: int = 0
    end_tokens: tuple[Annotated[int, Field(ge=0)], ...] = ()  # barred before `min_tokens`

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE
