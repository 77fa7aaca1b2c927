"""Turns a request's prompt, messages or ids into tokens."""

import inspect
from pathlib import Path

from specfleet_common.errors import FatalError, RequestError, first_line, invalid
from specfleet_common.grammar.constraint import blaming, check_size
from specfleet_common.model.card import ModelCard
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.chat_template import ChatTemplate

_PROBE = [{"role": "user", "content": "?"}]


class PromptEncoder:
    """Tokenises a request's input, in whichever of the three forms it came."""

    def __init__(self, card: ModelCard, chat_template: str | None = None) -> None:
        self._card = card
        self._tokenizer = card.tokenizer
        self._template = _read_template(chat_template) if chat_template else None
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        # These would reach transformers as options, such as another template, not as variables.
        options = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "self", "messages", "conversations"}
        if self._template:
            try:
                self._tokenizer.apply_chat_template(_PROBE, chat_template=self._template)
            except Exception as error:
                raise FatalError(f"wrong setting chat_template: {first_line(error)}") from None
        self._chat = ChatTemplate(self._tokenizer, self._template)
        self.tool_format = self._chat.tool_format

    def encode(self, request: Request) -> list[int]:
        field = prompt_field(request)
        if request.prompt_token_ids is not None:
            tokens = request.prompt_token_ids
        elif request.prompt is not None:
            self._check_size(field, len(request.prompt))
            tokens = self._tokenizer.encode(request.prompt, verbose=False)
        else:
            tokens = self._encode_chat(request)
        if not tokens:
            raise invalid(field, "is empty")
        check_token_ids(field, tokens, self._card.vocab_size)
        return tokens

    def _encode_chat(self, request: Request) -> list[int]:
        if not (self._template or self._tokenizer.chat_template):
            raise invalid(
                "messages",
                "the model has no chat template; send a raw prompt (--raw), "
                "or start the fleet with --chat-template",
            )
        if taken := sorted(self._reserved & request.chat_template_kwargs.keys()):
            raise invalid(f"chat_template_kwargs.{taken[0]}", "is reserved")
        self._check_size("messages", sum(len(one.content or "") for one in request.messages or ()))
        with blaming("tools"):
            check_size([tool.model_dump(exclude_defaults=True) for tool in request.tools])
        try:
            return self._chat.encode(request)
        except Exception as error:  # a template can raise anything
            problem = f"the chat template refused them: {first_line(error)}"
            raise invalid("messages", problem) from None

    def _check_size(self, field: str, num_characters: int) -> None:
        """Spares tokenising megabytes that cannot fit however they split."""
        if num_characters > (context := self._card.max_context) * self._longest_token:
            problem = f"{num_characters} characters cannot fit the context of {context} tokens"
            raise RequestError("too_large", problem, field, "context")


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
