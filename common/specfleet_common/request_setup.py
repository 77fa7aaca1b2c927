"""What stays the same through a request's rounds, and so is sent to a worker only once."""

from dataclasses import dataclass

from specfleet_common.grammar.state import GrammarSpec
from specfleet_common.sampling import Sampling


@dataclass(frozen=True)
class RequestSetup:
    """What a worker needs to know of a request besides its tokens."""

    num_prompt_tokens: int
    sampling: Sampling
    grammar: GrammarSpec | None = None
    jump: bool = False  # drafting steps over forced text
    lookup: bool = False
    cache_salt: str = ""  # requests share cached prefixes only under the same salt

    @property
    def kind(self) -> tuple[bool, ...]:
        """A key for requests that are about as easy to guess, and so share a calibration."""
        return self.sampling.greedy, self.sampling.rejects, self.grammar is None
