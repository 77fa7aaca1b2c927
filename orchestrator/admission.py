"""Checks a request against the served model, and fills in its defaults."""

import hashlib

from common.errors import RequestError, quote
from common.model_card import ModelCard
from common.request import Request
from common.sampling import Sampling
from common.settings import TargetSettings
from orchestrator.prompt import PromptEncoder, check_token_ids, prompt_field
from orchestrator.spelling import Spelling
from orchestrator.state import RequestState


class Admission:
    def __init__(self, card: ModelCard, settings: TargetSettings) -> None:
        self.card = card
        self.model_name = settings.served_model_name or settings.model_name
        self._encoder = PromptEncoder(card, settings.chat_template)
        self._spelling = Spelling(card.tokenizer)

    def read_prompt(self, request: Request) -> list[int]:
        """Makes every check that needs no target. Slow for a long prompt."""
        if request.model not in (None, self.model_name):
            raise RequestError(
                "model_not_found",
                f"model: this fleet serves {self.model_name!r}, not {quote(request.model)}",
            )
        check_token_ids("stop_token_ids", request.stop_token_ids, self.card.vocab_size)
        prompt = self._encoder.encode(request)
        fit_max_tokens(request, len(prompt), self.card.max_context)
        return prompt

    def admit(
        self, request: Request, prompt: list[int], entry_id: str, max_context: int
    ) -> RequestState:
        defaults = self.card.generation
        # As in vLLM, a model that says `do_sample: false` is still sampled at its temperature.
        chosen = {
            name: value if (value := getattr(request, name)) is not None else defaults.get(name)
            for name in ("temperature", "top_k", "top_p")
        }
        end_tokens = frozenset({*self.card.eos_tokens, *request.stop_token_ids})
        sampling = Sampling(
            vocab_size=self.card.vocab_size,
            seed=seed_of(entry_id) if request.seed is None else request.seed,
            temperature=1.0 if chosen["temperature"] is None else chosen["temperature"],
            top_k=max(0, chosen["top_k"] or 0),
            top_p=chosen["top_p"] or 1.0,
            min_tokens=request.min_tokens,
            end_tokens=tuple(sorted(end_tokens)),
        )
        return RequestState(
            request,
            prompt,
            sampling,
            max_tokens=fit_max_tokens(request, len(prompt), max_context),
            stop_tokens=frozenset(request.stop_token_ids) if request.ignore_eos else end_tokens,
            spell=self._spelling,
        )


def fit_max_tokens(request: Request, num_prompt_tokens: int, max_context: int) -> int:
    room = max_context - num_prompt_tokens
    if room < 1:
        raise RequestError(
            "too_large",
            f"{prompt_field(request)}: its {num_prompt_tokens} tokens leave no room for an answer "
            f"in the context of {max_context}",
        )
    for field in ("max_tokens", "min_tokens"):
        if (wanted := getattr(request, field) or 0) > room:
            raise RequestError(
                "too_large",
                f"{field}: {quote(wanted)} and the prompt's {num_prompt_tokens} tokens do not fit "
                f"the context of {max_context}; at most {room} would",
            )
    return request.max_tokens or room


def seed_of(entry_id: str) -> int:
    """The same for whoever serves the entry, and below 2^53 so that any JSON reader keeps it."""
    return int.from_bytes(hashlib.sha256(entry_id.encode()).digest()[:8]) >> 11
