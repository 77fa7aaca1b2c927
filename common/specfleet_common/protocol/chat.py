"""A chat's messages and tools, in the shapes of OpenAI's API."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from specfleet_common.validation import Strict

MAX_TOOLS = 128

# Such a name needs no escape in JSON, and holds no tag.
ToolName = Annotated[str, Field(pattern=r'^[^"\\<>\x00-\x1f]{1,128}$')]


class Function(Strict):
    """A function that the model may call. Its parameters are a JSON schema."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, JsonValue] | None = None
    strict: bool = False


class Tool(Strict):
    """One of a request's tools."""

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Strict):
    """The name of the function that a request insists on."""

    name: ToolName


class NamedChoice(Strict):
    """A `tool_choice` that names one tool."""

    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Strict):
    """Some of a request's tools, and whether one of them must be called."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class AllowedChoice(Strict):
    """A `tool_choice` that allows only some tools."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class FunctionCall(Strict):
    """The name and arguments of a call."""

    name: str
    arguments: JsonValue = "{}"  # JSON text, or the object itself


class ToolCall(Strict):
    """A call that the assistant made earlier in the chat."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Strict):
    """One turn of a chat."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        for field, role in (
            ("tool_calls", "assistant"),
            ("reasoning", "assistant"),
            ("tool_call_id", "tool"),
        ):
            if getattr(self, field) and self.role != role:
                raise ValueError(f"{field} needs the role {role!r}, got {self.role!r}")
        return self
