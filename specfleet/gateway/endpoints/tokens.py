"""vLLM's routes from text to tokens and back. The fleet does the work, since it has the model."""

from collections.abc import Callable, Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from specfleet.gateway.endpoints.answer import Answer, encode
from specfleet.gateway.endpoints.base import Endpoint
from specfleet.gateway.endpoints.choices.bodies import Message, clean_tools
from specfleet.gateway.endpoints.fields import needs_one_of, whole_number
from specfleet_common.errors import invalid
from specfleet_common.protocol.events import DoneEvent, Event, Json, StartEvent
from specfleet_common.protocol.request import TokenId
from specfleet_common.validation import Strict

_ONLY_THE_PROMPT = {"tokenize_only": True, "return_prompt": True}
_ADDRESS = frozenset(("model", "tenant"))


class PromptAnswer(Answer):
    """An answer that is made of the `start` event alone."""

    def __init__(self, write: Callable[[StartEvent], Json]) -> None:
        self._write = write
        self._whole: Json = {}

    def note(self, index: int, event: Event) -> None:
        if isinstance(event, StartEvent):
            self._whole = self._write(event)

    def encode_whole(self, dones: Sequence[DoneEvent]) -> bytes:
        return encode(self._whole)


class TokenizeBody(Strict):
    """A text, or a chat to put through the template."""

    model_config = needs_one_of("oneOf", prompt="string", messages="array")

    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1, fail_fast=True)

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "give either it or messages")
        return self


class TokenizeEndpoint(Endpoint[TokenizeBody]):
    """Gives the tokens that a completion or a chat would have as its prompt."""

    path = "/tokenize"
    operation = "tokenize"
    body_type = TokenizeBody
    request_fields = _ADDRESS | {
        *("add_special_tokens", "add_generation_prompt", "continue_final_message"),
        *("tools", "chat_template_kwargs"),
    }
    only_tokenizes = True

    def translate(self, body: TokenizeBody, shared: Json) -> list[Json]:
        messages = [message.request_fields() for message in body.messages or ()]
        given: Json = {"messages": messages} if messages else {"prompt": body.prompt}
        return [clean_tools(shared) | given | _ONLY_THE_PROMPT]

    def answer(self, call_id: str, fleet: Json) -> Answer:
        return PromptAnswer(
            lambda start: {
                "count": start.prompt_tokens,
                "max_model_len": fleet["max_context"],
                "tokens": start.prompt_token_ids,
            }
        )


class DetokenizeBody(Strict):
    """Token ids."""

    tokens: list[Annotated[TokenId, BeforeValidator(whole_number)]] = Field(fail_fast=True)


class DetokenizeEndpoint(Endpoint[DetokenizeBody]):
    """Gives the text of some tokens, special ones included."""

    path = "/detokenize"
    operation = "detokenize"
    body_type = DetokenizeBody
    request_fields = _ADDRESS
    only_tokenizes = True

    def translate(self, body: DetokenizeBody, shared: Json) -> list[Json]:
        self.renamed["prompt_token_ids"] = "tokens"
        nothing = {"prompt": "", "add_special_tokens": False}
        given = {"prompt_token_ids": body.tokens} if body.tokens else nothing
        return [shared | given | _ONLY_THE_PROMPT]

    def answer(self, call_id: str, fleet: Json) -> Answer:
        return PromptAnswer(lambda start: {"prompt": start.prompt_text})
