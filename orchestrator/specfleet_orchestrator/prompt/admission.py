"""Checks a request against the served model, and fills in its defaults."""

import hashlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from specfleet_common.errors import RequestError, quote
from specfleet_common.grammar.compiler import GrammarCompiler
from specfleet_common.grammar.constraint import translate
from specfleet_common.grammar.state import GrammarSpec, GrammarState
from specfleet_common.model.card import ModelCard
from specfleet_common.model.reasoning import Reasoning, find_reasoning
from specfleet_common.protocol.request import Request
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling
from specfleet_common.settings import Settings
from specfleet_orchestrator.output.detokenizer import Detokenizer
from specfleet_orchestrator.output.tool_calls import ToolCallParser
from specfleet_orchestrator.prompt.encoder import PromptEncoder, check_token_ids, prompt_field
from specfleet_orchestrator.prompt.tool_grammar import translate_calls, untagged_heads
from specfleet_orchestrator.state import RequestState

# The fields that a model's generation config may set, and their values if it does not.
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Prepared:
    """A request that has passed every check but those of its target."""

    request: Request
    prompt: list[int]
    reasoning: Reasoning | None
    grammar: GrammarState | None


class Admission:
    """Turns a request into a running one: `prepare` does the slow part, and `admit` the rest."""

    def __init__(self, card: ModelCard, settings: Settings) -> None:
        self.card = card
        self.detokenizer = Detokenizer(card.tokenizer)
        self.model_name = settings.target.served_model_name or settings.target.model_name
        self._settings = settings.orchestrator
        self._encoder = PromptEncoder(card, settings.target.chat_template)
        self.compiler = GrammarCompiler(card.tokenizer, card.vocab_size, card.eos_tokens)
        self._reasoning = find_reasoning(card.tokenizer.get_vocab(), card.vocab_size)
        # Apart, so that slow grammars hold up neither plain requests nor running ones.
        self._plain_threads = ThreadPoolExecutor(2)
        self._grammar_threads = ThreadPoolExecutor(8)

    def prepare_in_background(self, request: Request) -> Future[Prepared]:
        threads = self._grammar_threads if request.constraint_field else self._plain_threads
        return threads.submit(self.prepare, request)

    def prepare(self, request: Request) -> Prepared:
        """Makes every check that needs no target. Slow for a long prompt or a large grammar."""
        if request.model not in (None, self.model_name):
            problem = f"this fleet serves {self.model_name!r}, not {quote(request.model)}"
            raise RequestError("model_not_found", problem, "model")
        check_token_ids("stop_token_ids", request.stop_token_ids, self.card.vocab_size)
        check_token_ids("logit_bias", list(map(int, request.logit_bias)), self.card.vocab_size)
        prompt = self._encoder.encode(request)
        fit_max_tokens(request, len(prompt), self.card.max_context)
        reasoning = self._reasoning_block(request, prompt)
        grammar = None
        if field := request.constraint_field:
            constraint = request.constraint()
            if constraint and not request.callable_tools:
                source = translate(constraint)
            else:
                source = translate_calls(request, self._encoder.tool_format, self.compiler)
            is_json = not constraint or constraint.kind == "json_schema"
            spec = GrammarSpec(
                source,
                self.card.vocab_size,
                self.card.eos_tokens,
                ignore_eos=request.ignore_eos,
                is_fixed_json=is_json and request.json_whitespace == "fixed",
                reasoning=reasoning,
            )
            grammar = self.compiler.start(spec, field)
        return Prepared(request, prompt, reasoning, grammar)

    def admit(self, prepared: Prepared, entry_key: str, max_context: int) -> RequestState:
        """Fills in the defaults, and makes the request's state for a context of this length."""
        request, prompt = prepared.request, prepared.prompt
        sampling = self._sampling(request, entry_key)
        grammar = prepared.grammar.detached() if prepared.grammar else None
        spec = grammar.spec if grammar else None
        # Under a grammar, `ignore_eos` bars EOS until nothing else is allowed, and it then ends.
        goes_past_eos = request.ignore_eos and not grammar
        calls = None
        if request.callable_tools:
            form = self._encoder.tool_format
            heads = untagged_heads(request, form)
            calls = ToolCallParser(request, form, heads, f"{sampling.seed} {prompt}")
        return RequestState(
            request,
            prompt,
            RequestSetup(
                len(prompt),
                sampling,
                spec,
                jump=request.jump_forward != "off",
                lookup=self._settings.lookup,
                cache_salt=request.cache_salt,
            ),
            max_tokens=fit_max_tokens(request, len(prompt), max_context),
            stop_tokens=frozenset(request.stop_token_ids if goes_past_eos else sampling.end_tokens),
            detokenize=self.detokenizer,
            grammar=grammar,
            reasoning=prepared.reasoning,
            calls=calls,
        )

    def _sampling(self, request: Request, entry_key: str) -> Sampling:
        # As in vLLM, a model that says `do_sample: false` is still sampled at its temperature.
        chosen: dict[str, Any] = {
            name: next(
                value
                for value in (getattr(request, name), self.card.generation.get(name), default)
                if value is not None
            )
            for name, default in _DEFAULTS.items()
        }
        return Sampling(
            **chosen | {"top_k": max(0, chosen["top_k"])},
            vocab_size=self.card.vocab_size,
            seed=seed_of(entry_key) if request.seed is None else request.seed,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=tuple((int(token), bias) for token, bias in request.logit_bias.items()),
            min_tokens=request.min_tokens,
            end_tokens=tuple(sorted({*self.card.eos_tokens, *request.stop_token_ids})),
            top_logprobs=request.top_logprobs if request.logprobs else None,
            verification=request.verification,
        )

    def _reasoning_block(self, request: Request, prompt: list[int]) -> Reasoning | None:
        """Finds the block to keep out of the text. A raw prompt with no grammar keeps it in."""
        if not (self._reasoning and (request.messages or request.constraint_field)):
            return None
        block = self._reasoning.after_prompt(prompt, self.card.eos_tokens, self.detokenizer)
        is_off = request.chat_template_kwargs.get("enable_thinking") is False
        return None if block and is_off and not block.is_open else block


def fit_max_tokens(request: Request, num_prompt_tokens: int, max_context: int) -> int:
    room = max_context - num_prompt_tokens
    context = f"the context of {max_context}"
    if room < 1:
        problem = f"its {num_prompt_tokens} tokens leave no room for an answer in {context}"
        raise RequestError("too_large", problem, prompt_field(request), "context")
    for field in ("max_tokens", "min_tokens"):
        if (wanted := getattr(request, field) or 0) > room:
            problem = f"{quote(wanted)} and the prompt's {num_prompt_tokens} tokens do not fit"
            problem += f" {context}; at most {room} would"
            raise RequestError("too_large", problem, field, "context")
    return request.max_tokens or room


def seed_of(entry_key: str) -> int:
    """Derives a seed that any owner would, below 2^53 so that any JSON reader keeps it."""
    return int.from_bytes(hashlib.sha256(entry_key.encode()).digest()[:8]) >> 11
