"""Takes a request from its entry to its running state, with the slow steps off the event loop."""

import asyncio
import hashlib
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from specfleet_common.drafting.prediction import Prediction
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.grammar.state import GrammarSpec, GrammarState
from specfleet_common.model.card import ModelCard
from specfleet_common.model.tool_formats import ToolFormat
from specfleet_common.protocol.entry import MAX_ENTRY_BYTES, Fields, Submission, read_entry
from specfleet_common.protocol.request import Request
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling
from specfleet_common.sandbox.lines import Line, Lines
from specfleet_common.sandbox.owner import MAX_BYTES, Sandbox
from specfleet_common.sandbox.sized import SMALL_BYTES, LargeInputs
from specfleet_common.settings import Settings
from specfleet_orchestrator.output.reasoning import BlockSplitter, ChannelSplitter, Splitter
from specfleet_orchestrator.output.tool_calls import ToolCallParser, reader_for
from specfleet_orchestrator.prompt.calls.frames import may_skip_tag
from specfleet_orchestrator.prompt.calls.grammar import json_lines_of, write_grammar
from specfleet_orchestrator.prompt.encoder import prompt_field
from specfleet_orchestrator.prompt.large import load_preparer, prepare_entry, read_outline
from specfleet_orchestrator.prompt.preparer import Preparer, Prompt, fit_max_tokens
from specfleet_orchestrator.state import RequestState

# The fields that a model's generation config may set, and their values if it does not.
_DEFAULTS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# The memory that a child may use for each token of the context, which is twice what prose takes.
_BYTES_A_TOKEN = 2**11


@dataclass(frozen=True)
class Prepared:
    """A request that has passed every check but those of its target. It may be an outline."""

    request: Request
    prompt: Prompt
    grammar: GrammarState | None = None


class Admission:
    """The steps from an entry to a running request: `read`, `prompt`, `grammar` and `admit`.

    A large entry is read and tokenised in child processes, which a cancel ends.
    """

    def __init__(self, card: ModelCard, settings: Settings) -> None:
        self.card = card
        self.model_name = settings.target.served_model_name or settings.target.model_name
        self._settings = settings.orchestrator
        self._preparer = preparer = Preparer(card, self.model_name, settings.target.chat_template)
        self._tool_format = preparer.encoder.tool_format
        self.detokenizer = preparer.detokenizer
        imports = (write_grammar.__module__,)
        self.grammars = GrammarPool(card.tokenizer, card.vocab_size, card.eos_tokens, imports)
        # Pickled now, since a large tokenizer would hold up every stream while it is written out.
        max_bytes = max(MAX_BYTES, _BYTES_A_TOKEN * card.max_context)
        sandbox = partial(Sandbox, load_preparer, pickle.dumps(preparer), max_bytes=max_bytes)
        self._large = LargeInputs(sandbox)
        self._thread = ThreadPoolExecutor(1)
        self._thread_lines = Lines(1)
        self.grammars.wait_until_ready()

    @staticmethod
    def is_large(size: int) -> bool:
        """Whether an entry of this many bytes is read in a child, which takes a while."""
        return SMALL_BYTES < size <= MAX_ENTRY_BYTES

    async def read(self, fields: Fields, size: int) -> Submission:
        """Decodes and checks an entry. Of a large request it gives only an outline."""
        if not self.is_large(size):
            return read_entry(fields, size)
        try:
            submission = await self._large.run(Line.of(size), None, read_outline, fields, size)
        except (RequestError, FatalError, OSError):  # even to refuse it, we need its id
            submission = await asyncio.to_thread(read_outline, self._preparer, fields, size)
        return replace(submission, fields=fields)

    async def prompt(self, submission: Submission, sent_at: float) -> Prompt:
        """Makes the prompt of a valid request, as of the Unix time at which that was sent."""
        request = submission.request
        assert isinstance(request, Request)
        line = Line.of(submission.size, request.tenant)
        if fields := submission.fields:
            field = prompt_field(request)
            return await self._large.run(line, field, prepare_entry, fields, sent_at)
        async with self._thread_lines.turn(line):
            run = asyncio.get_running_loop().run_in_executor
            return await run(self._thread, self._preparer.prepare, request, sent_at)

    async def grammar(self, request: Request, prompt: Prompt) -> GrammarState | None:
        """Compiles the request's grammar, if it has one, in a child that a cancel ends."""
        if not (field := request.constraint_field) or prompt.constraint is None:
            return None
        constraint = request.constraint()
        is_json = not constraint or constraint.kind == "json_schema"
        write = partial(
            write_grammar,
            prompt.constraint,
            self._format_of(request),
            is_continued=request.continue_final_message,
        )
        spec = GrammarSpec(
            await self.grammars.compile(write, field, request.tenant),
            self.card.vocab_size,
            self._eos_tokens(request),
            ignore_eos=request.ignore_eos,
            is_fixed_json=is_json and request.json_whitespace == "fixed",
            reasoning=prompt.reasoning,
        )
        return self.grammars.start(spec)

    def admit(self, prepared: Prepared, entry_key: str, max_context: int) -> RequestState:
        """Fills in the defaults, and makes the request's state for a context of this length."""
        request, prompt = prepared.request, prepared.prompt
        tokens = prompt.tokens.tolist()
        sampling = self._sampling(request, prompt, entry_key)
        grammar = prepared.grammar.detached() if prepared.grammar else None
        spec = grammar.spec if grammar else None
        # Under a grammar, `ignore_eos` bars EOS until nothing else is allowed, and it then ends.
        goes_past_eos = request.ignore_eos and not grammar
        calls = self._call_parser(request, spec, sampling.seed, tokens) if spec else None
        text = prompt.prediction
        return RequestState(
            request,
            tokens,
            RequestSetup(
                len(tokens),
                sampling,
                spec,
                jump=request.jump_forward != "off",
                lookup=self._settings.lookup,
                cache_salt=request.cache_salt,
            ),
            max_tokens=fit_max_tokens(request, len(tokens), max_context),
            stop_tokens=frozenset(prompt.stop_tokens if goes_past_eos else sampling.end_tokens),
            detokenize=self.detokenizer,
            name_token=self.detokenizer.shown,
            grammar=grammar,
            reasoning=self._splitter(request, prompt, calls),
            calls=calls,
            prediction=Prediction(text, self.detokenizer, len(tokens)) if text else None,
        )

    def _format_of(self, request: Request) -> ToolFormat | None:
        """A raw prompt's answer is in no format."""
        return self._tool_format if request.messages else None

    def _eos_tokens(self, request: Request) -> tuple[int, ...]:
        form = self._format_of(request)
        return self.card.eos_tokens + (form.stops if form else ())

    def _call_parser(
        self, request: Request, spec: GrammarSpec, seed: int, tokens: list[int]
    ) -> ToolCallParser | None:
        if not (names := [tool.function.name for tool in request.callable_tools]):
            return None
        form = self._tool_format
        origin = f"{seed} {tokens}"
        reader = reader_for(form, origin, json_lines_of(spec.source) if form.kind == "xml" else {})
        return ToolCallParser(request, form, reader, names if may_skip_tag(request, form) else ())

    def _splitter(self, request: Request, prompt: Prompt, calls: ToolCallParser | None) -> Splitter:
        form = self._format_of(request)
        if form and form.kind == "gemma":
            return BlockSplitter(prompt.reasoning, later=self._preparer.reasoning)
        if not form or form.kind != "harmony":
            return BlockSplitter(prompt.reasoning)
        open_call = calls.open_call if calls else None
        return ChannelSplitter(form, open_call, is_continued=request.continue_final_message)

    def _sampling(self, request: Request, prompt: Prompt, entry_key: str) -> Sampling:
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
            logit_bias=prompt.logit_bias,
            min_tokens=request.min_tokens,
            end_tokens=tuple(sorted({*self._eos_tokens(request), *prompt.stop_tokens})),
            top_logprobs=request.top_logprobs if request.logprobs else None,
            verification=request.verification,
        )


def seed_of(entry_key: str) -> int:
    """Derives a seed that any owner would, below 2^53 so that any JSON reader keeps it."""
    return int.from_bytes(hashlib.sha256(entry_key.encode()).digest()[:8]) >> 11
