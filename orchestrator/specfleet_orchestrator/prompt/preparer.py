"""The part of admission whose cost grows with a request: its prompt, and what goes with that."""

import pickle
from array import array
from dataclasses import dataclass, field, replace

from specfleet_common.drafting.prediction import PredictedText
from specfleet_common.errors import RequestError, quote
from specfleet_common.grammar.constraint import blaming, check_size
from specfleet_common.model.card import ModelCard
from specfleet_common.model.detokenizer import Detokenizer
from specfleet_common.model.reasoning import Reasoning, find_reasoning
from specfleet_common.protocol.entry import cannot_fit
from specfleet_common.protocol.request import Request
from specfleet_common.sampling import LogitBias
from specfleet_orchestrator.prompt.encoder import PromptEncoder, check_token_ids, prompt_field

_BLANK = Request(prompt="")
_GRAMMAR_FIELDS = (
    *("response_format", "regex", "choice", "grammar", "json_whitespace"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)
# The models of these formats may open a call without closing their reasoning.
_CALL_FROM_THOUGHT = ("xml", "gemma", "mistral")

_SUPPRESSED = -100.0  # the lowest bias that a request may give


@dataclass(frozen=True)
class Prompt:
    """A request's prompt, and its other fields that may be large.

    All are flat, so that they cross from a child process at once and take little room in a queue.
    """

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    reasoning: Reasoning | None = None
    stop_tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logit_bias: LogitBias = field(default_factory=LogitBias)
    constraint: bytes | None = None  # a pickled `Request` with only what its grammar is made of
    text: str | None = None  # with `return_prompt`
    prediction: PredictedText | None = None


class Preparer:
    """Checks a request against the served model, and makes its prompt. For one thread at a time."""

    def __init__(self, card: ModelCard, model_name: str, chat_template: str | None) -> None:
        self.encoder = PromptEncoder(card, chat_template)
        self.detokenizer = Detokenizer(card.tokenizer)
        self.max_context = card.max_context
        self._model_name = model_name
        self._vocab_size = card.vocab_size
        self._eos_tokens = card.eos_tokens
        suppressed = card.generation.get("suppress_tokens") or ()
        self._biases = {token: _SUPPRESSED for token in suppressed if 0 <= token < card.vocab_size}
        self.reasoning = find_reasoning(card.tokenizer, card.vocab_size, self.detokenizer)

    def prepare(self, request: Request, sent_at: float) -> Prompt:
        """Makes every check that needs neither a target nor the grammar, the cheap ones first."""
        if request.model not in (None, self._model_name):
            problem = f"this fleet serves {self._model_name!r}, not {quote(request.model)}"
            raise RequestError("model_not_found", problem, "model")
        biased_tokens = list(map(int, request.logit_bias))
        check_token_ids("stop_token_ids", request.stop_token_ids, self._vocab_size)
        check_token_ids("logit_bias", biased_tokens, self._vocab_size)
        if constraint := request.constraint():
            with blaming(constraint.field):
                check_size(constraint.value)
        tokens = self.encoder.encode(request, sent_at)
        fit_max_tokens(request, len(tokens), self.max_context)
        has_grammar = request.constraint_field and not request.tokenize_only
        biases = self._biases | dict(zip(biased_tokens, request.logit_bias.values(), strict=True))
        return Prompt(
            tokens=array("i", tokens),
            reasoning=self._reasoning_block(request, tokens),
            stop_tokens=array("i", set(request.stop_token_ids)),
            logit_bias=LogitBias(biases, biases.values()),
            constraint=_pickle_constraint(request) if has_grammar else None,
            text=self.encoder.decode(tokens) if request.return_prompt else None,
            prediction=self._predicted(request),
        )

    def _predicted(self, request: Request) -> PredictedText | None:
        if request.prediction is None or request.tokenize_only:
            return None
        tokens = self.encoder.encode_prediction(request.prediction)
        return PredictedText.of(tokens, self.detokenizer)

    def _reasoning_block(self, request: Request, prompt: list[int]) -> Reasoning | None:
        """Finds the block to keep out of the text. A raw prompt with no grammar keeps it in."""
        form = self.encoder.tool_format
        is_wanted = form.kind != "harmony" if request.messages else request.constraint_field
        if not (self.reasoning and is_wanted):
            return None
        block = self.reasoning.after_prompt(prompt, self._eos_tokens, self.detokenizer)
        is_off = request.chat_template_kwargs.get("enable_thinking") is False
        # With thinking off, Gemma still writes an empty block wherever its template has none.
        if not block or (is_off and not block.is_open and form.kind != "gemma"):
            return None
        if request.callable_tools and form.kind in _CALL_FROM_THOUGHT:
            return replace(block, call=form.opener if isinstance(form.opener, int) else None)
        return block


def _pickle_constraint(request: Request) -> bytes:
    kept = {name: getattr(request, name) for name in _GRAMMAR_FIELDS}
    return pickle.dumps(_BLANK.model_copy(update=kept))


def fit_max_tokens(request: Request, num_prompt_tokens: int, max_context: int) -> int:
    if request.tokenize_only:
        return 0
    room = max_context - num_prompt_tokens
    context = f"the context of {max_context}"
    if room < 0 and request.max_tokens == 0:
        raise cannot_fit(prompt_field(request), f"its {num_prompt_tokens} tokens", max_context)
    if room < 1 and request.max_tokens != 0:
        problem = f"its {num_prompt_tokens} tokens leave no room for an answer in {context}"
        raise RequestError("too_large", problem, prompt_field(request), "context")
    if (wanted := request.promised_tokens) > room:
        name = "max_tokens" if wanted == request.max_tokens else "min_tokens"
        problem = f"{quote(wanted)} and the prompt's {num_prompt_tokens} tokens do not fit"
        problem += f" {context}; at most {room} would"
        raise RequestError("too_large", problem, name, "context")
    return room if request.max_tokens is None else min(request.max_tokens, room)
