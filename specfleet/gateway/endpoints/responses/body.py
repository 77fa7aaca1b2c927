"""The body of a call to the Responses API. It lists the items and tools that are served."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from specfleet.gateway.endpoints.fields import Lenient, by_type, needs_one_of, text_or_list
from specfleet_common.errors import invalid, quote
from specfleet_common.protocol.chat import MAX_TOOLS, ToolName
from specfleet_common.validation import Strict

_MODES = ("none", "auto", "required")


class TextPart(Lenient):
    """Text, whoever wrote it."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Lenient):
    """An earlier refusal, which is text to us."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Part = Annotated[TextPart | RefusalPart, by_type(TextPart, RefusalPart)]
_Parts = Annotated[list[_Part], Field(fail_fast=True), text_or_list(_Part, type="text")]


class MessageItem(Lenient):
    """A message."""

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts


class CallItem(Lenient):
    """An earlier call of a function."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CallOutputItem(Lenient):
    """What a function gave."""

    type: Literal["function_call_output"]
    call_id: str | None = None
    output: _Parts


class ReasoningItem(Lenient):
    """Earlier reasoning: its text if the caller has that, or else its summary."""

    type: Literal["reasoning"]
    content: list[_Part] = Field([], fail_fast=True)
    summary: list[_Part] = Field([], fail_fast=True)


class ItemReference(Lenient):
    """An item of a stored response's output."""

    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    is_reference = (
        isinstance(item, dict) and item.keys() - {"type"} == {"id"} and not item.get("type")
    )
    return item | {"type": "item_reference"} if is_reference else item


Item = Annotated[
    MessageItem | CallItem | CallOutputItem | ReasoningItem | ItemReference,
    by_type(MessageItem, CallItem, CallOutputItem, ReasoningItem, ItemReference),
    BeforeValidator(_typed),
]


class FunctionTool(Lenient):
    """A function that the caller describes and runs."""

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None
    strict: bool = False


class NamespaceTool(Lenient):
    """A group of functions."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[FunctionTool, by_type(FunctionTool)]] = Field(max_length=MAX_TOOLS)


class FunctionChoice(Lenient):
    """A function, by name."""

    type: Literal["function"]
    name: ToolName
    namespace: str | None = Field(None, exclude=True)


class AllowedFunctions(Lenient):
    """Some of the functions, and whether one of them must be called."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[FunctionChoice, by_type(FunctionChoice)]] = Field(min_length=1)


class PlainFormat(Lenient):
    """Any text, or any JSON object."""

    type: Literal["text", "json_object"]


class SchemaFormat(Lenient):
    """JSON that follows a schema, which is enforced whether or not it is `strict`."""

    type: Literal["json_schema"]
    name: str = "response"
    body: dict[str, JsonValue] = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


class TextConfig(Strict):
    """The form of the answer."""

    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat, SchemaFormat)] = Field(
        default_factory=lambda: PlainFormat(type="text")
    )
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(Lenient):
    """How hard to think. The reasoning always comes whole, and never as a summary."""

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


_read_choice = by_type(FunctionChoice, AllowedFunctions).func


class ResponsesBody(Strict):
    """The body of a response."""

    model_config = needs_one_of("anyOf", input=["string", "array"], previous_response_id="string")

    input: Annotated[
        list[Item], Field(fail_fast=True), text_or_list(Item, "content", role="user")
    ] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Annotated[FunctionTool | NamespaceTool, by_type(FunctionTool, NamespaceTool)]] = (
        Field([], max_length=MAX_TOOLS)
    )
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: int | None = Field(None, ge=1)
    top_logprobs: int = Field(0, ge=0, le=20)
    include: list[str] = Field([])
    metadata: dict[str, str] = Field({})
    truncation: Literal["auto", "disabled"] = "disabled"  # either way, nothing is dropped
    stream: bool = False
    background: bool = False
    store: bool = True

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _mode_or_object(cls, choice: object, _: object) -> object:
        if isinstance(choice, dict):
            return _read_choice(choice)  # type: ignore[call-arg]
        if choice not in _MODES:
            raise ValueError(f"should be {', '.join(_MODES)} or an object, got {quote(choice)}")
        return choice

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if not (self.input or self.previous_response_id or self.instructions):
            raise invalid("input", "is required")
        if self.background and not self.store:
            raise invalid("store", "must be true for a background response, which is read later")
        return self
