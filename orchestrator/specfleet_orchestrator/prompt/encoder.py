"""Turns a request's prompt, messages or ids into tokens."""

import inspect
import time
from contextlib import suppress
from pathlib import Path

from specfleet_common.errors import FatalError, RequestError, first_line, invalid
from specfleet_common.grammar.constraint import blaming, check_size
from specfleet_common.model.card import ModelCard
from specfleet_common.protocol.chat import ChatMessage
from specfleet_common.protocol.entry import cannot_fit
from specfleet_common.protocol.request import MAX_COUNTED_TOKENS, Request
from specfleet_orchestrator.prompt.chat_template import CLOCK, ChatTemplate
from specfleet_orchestrator.prompt.control_tokens import without_marks

MAX_PREDICTION_CHARACTERS = 2**18

_PROBE = [{"role": "user", "content": "?"}]
_USUAL_TOKEN_BYTES = 5
_MAX_UNCOUNTED_BYTES = 2**20
_PIECE = 2**15  # in characters
# Far more than a cut between two pieces adds to their tokens, which is one or two.
_TOKENS_OF_A_CUT = 128


class PromptEncoder:
    """Tokenises a request's input, in whichever of the three forms it came.

    An input that cannot fit the context is refused at the earliest step that can tell: by its
    length, by that of its rendering, or by the tokens of its beginning.
    """

    def __init__(self, card: ModelCard, chat_template: str | None = None) -> None:
        self._tokenizer = tokenizer = card.tokenizer
        self._vocab_size = card.vocab_size
        self._max_context = card.max_context
        self._template = _read_template(chat_template) if chat_template else None
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        # These would reach transformers as options, such as another template, not as variables.
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "self", "messages", "conversations"}
        # And these would replace what the template trusts, such as `eos_token`.
        self._reserved |= {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map}
        self._reserved.add(CLOCK)
        if self._template:
            try:
                tokenizer.apply_chat_template(_PROBE, chat_template=self._template)
            except Exception as error:
                raise FatalError(f"wrong setting chat_template: {first_line(error)}") from None
        self._chat = ChatTemplate(tokenizer, self._template, card.eos_tokens)
        self.tool_format = self._chat.tool_format

    def encode(self, request: Request, sent_at: float | None = None) -> list[int]:
        """Gives the prompt's tokens. A template takes its date from `sent_at`, or else today's."""
        field = prompt_field(request)
        limit = max(self._max_context, MAX_COUNTED_TOKENS * request.tokenize_only)
        if request.prompt_token_ids is not None:
            tokens = request.prompt_token_ids
        elif request.prompt is not None:
            self._check_text(field, request.prompt, limit)
            adds = request.add_special_tokens is not False
            tokens = self._tokenizer.encode(request.prompt, add_special_tokens=adds, verbose=False)
        else:
            tokens = self._encode_chat(request, time.time() if sent_at is None else sent_at, limit)
            if request.add_special_tokens:
                tokens = self._with_special_tokens(tokens)
        if not (tokens or request.tokenize_only):
            raise invalid(field, "is empty")
        check_token_ids(field, tokens, self._vocab_size)
        return tokens

    def encode_prediction(self, text: str) -> list[int]:
        """Gives the tokens of as much as is used of a prediction, with plain line ends."""
        text = text[:MAX_PREDICTION_CHARACTERS].replace("\r\n", "\n")
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        tokens: list[int] = self._tokenizer.encode(text, **options)
        return tokens

    def decode(self, tokens: list[int]) -> str:
        """Gives a prompt's text, with its special tokens."""
        text: str = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text

    def warm_up(self) -> None:
        """Compiles the template and the patterns, which each forked child would do again."""
        with suppress(RequestError):
            self.encode(Request.model_validate({"messages": _PROBE}))

    def _with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Adds what the tokenizer puts around a text, such as BOS."""
        probe = self._tokenizer("a", return_special_tokens_mask=True)
        ids, are_added = probe["input_ids"], probe["special_tokens_mask"]
        start = are_added.index(0)
        return [*ids[:start], *tokens, *ids[start + are_added.count(0) :]]

    def _encode_chat(self, request: Request, sent_at: float, limit: int) -> list[int]:
        if not (self._template or self._tokenizer.chat_template):
            raise invalid(
                "messages",
                "the model has no chat template; send a raw prompt (--raw), "
                "or start the fleet with --chat-template",
            )
        if taken := sorted(self._reserved & request.chat_template_kwargs.keys()):
            raise invalid(f"chat_template_kwargs.{taken[0]}", "is reserved")
        self._check_length("messages", sum(map(_least_characters, request.messages or ())), limit)
        with blaming("tools"):
            check_size([tool.model_dump(exclude_defaults=True) for tool in request.tools])
        try:
            self._check_text("messages", text := self._chat.render(request, sent_at), limit)
            return self._chat.control_tokens.encode(text)
        except (RequestError, MemoryError):
            raise
        except Exception as error:  # a template can raise anything
            problem = f"the chat template refused them: {first_line(error)}"
            raise invalid("messages", problem) from None

    def _check_length(self, field: str, num_characters: int, limit: int) -> None:
        if num_characters > limit * self._longest_token:
            raise cannot_fit(field, f"{num_characters} characters", limit)

    def _check_text(self, field: str, text: str, limit: int) -> None:
        """Counts a long text's tokens piece by piece, and stops when they are clearly too many.

        Tokenising it whole would take some 200 bytes of memory for each of its own.
        """
        self._check_length(field, len(text), limit)
        likely_to_fit = min(_USUAL_TOKEN_BYTES * limit, _MAX_UNCOUNTED_BYTES)
        if len(text) <= _PIECE or len(text.encode()) <= likely_to_fit:
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            piece = without_marks(text[start : start + _PIECE])
            tokens = self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
            count += len(tokens) - _TOKENS_OF_A_CUT
            if count > limit:
                raise cannot_fit(field, f"its {len(text)} characters", limit)


def _least_characters(message: ChatMessage) -> int:
    """Counts what any template keeps. It may drop the whitespace and escapes of arguments."""
    count = len(message.content or "")
    for call in message.tool_calls:
        if isinstance(text := call.function.arguments, str):
            count += len(text) - sum(map(text.count, " \t\r\n")) - 5 * text.count("\\")
    return count


def prompt_field(request: Request) -> str:
    if request.prompt is not None:
        return "prompt"
    return "messages" if request.messages is not None else "prompt_token_ids"


def check_token_ids(field: str, tokens: list[int], vocab_size: int) -> None:
    if (largest := max(tokens, default=0)) >= vocab_size:
        problem = f"the token id {largest} is outside the model's vocabulary of {vocab_size}"
        raise invalid(field, problem)


def _read_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise FatalError(f"wrong setting chat_template: cannot read {setting}: {error}") from None
