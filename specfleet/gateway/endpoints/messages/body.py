"""The body of a call to the Messages API. It lists the blocks and tools that are served."""

from typing import Annotated, Literal

from pydantic import FailFast, Field, JsonValue

from specfleet.gateway.endpoints.fields import Lenient, by_type, text_or_list
from specfleet_common.protocol.chat import MAX_TOOLS, ToolName
from specfleet_common.protocol.request import MAX_STOP_STRINGS, StopString
from specfleet_common.validation import Strict

_FAST = FailFast()


class TextBlock(Lenient):
    """Text."""

    type: Literal["text"]
    text: str


class ToolReference(Lenient):
    """A tool that a search has found. The model is shown all tools, so it needs only the name."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_ResultBlock = Annotated[TextBlock | ToolReference, by_type(TextBlock, ToolReference)]


class ToolResultBlock(Lenient):
    """What a tool gave."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_ResultBlock], _FAST, text_or_list(_ResultBlock, type="text")] = Field(
        []
    )
    is_error: bool = False


class ToolUseBlock(Lenient):
    """An earlier call of a tool."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, JsonValue]


class ThinkingBlock(Lenient):
    """Earlier reasoning. Its signature is not checked, and a redacted one has nothing to read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_SystemBlock = Annotated[TextBlock, by_type(TextBlock)]
_UserBlock = Annotated[TextBlock | ToolResultBlock, by_type(TextBlock, ToolResultBlock)]
_AssistantBlock = Annotated[
    TextBlock | ToolUseBlock | ThinkingBlock, by_type(TextBlock, ToolUseBlock, ThinkingBlock)
]
_SystemBlocks = Annotated[list[_SystemBlock], _FAST, text_or_list(_SystemBlock, type="text")]


class SystemTurn(Lenient):
    """Instructions in the middle of a conversation."""

    role: Literal["system"]
    content: _SystemBlocks


class UserTurn(Lenient):
    """What the user says, and what tools gave."""

    role: Literal["user"]
    content: Annotated[list[_UserBlock], _FAST, text_or_list(_UserBlock, type="text")]


class AssistantTurn(Lenient):
    """An earlier answer or, as the last turn, the beginning of this one."""

    role: Literal["assistant"]
    content: Annotated[list[_AssistantBlock], _FAST, text_or_list(_AssistantBlock, type="text")]


_Turn = Annotated[
    UserTurn | AssistantTurn | SystemTurn, by_type(UserTurn, AssistantTurn, SystemTurn, key="role")
]


class ClientTool(Lenient):
    """A tool that the caller describes and runs."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, JsonValue]
    strict: bool = False


class ToolUse(Lenient):
    """Whether the model may, must or must not call a tool."""

    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class OneToolUse(Lenient):
    """The tool that the model must call."""

    type: Literal["tool"]
    name: ToolName


class Thinking(Lenient):
    """Whether the model should reason. Its budget is not enforced."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Lenient):
    """The schema of the answer."""

    type: Literal["json_schema"]
    body: dict[str, JsonValue] = Field(alias="schema")


class OutputConfig(Strict):
    """The answer's form, and the effort to spend on it."""

    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: JsonValue = None  # only advice


class CountTokensBody(Strict):
    """All that makes the prompt."""

    messages: list[_Turn] = Field(min_length=1, fail_fast=True)
    system: _SystemBlocks = Field([])
    tools: list[Annotated[ClientTool, by_type(ClientTool)]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolUse | OneToolUse, by_type(ToolUse, OneToolUse)] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where betas had it


class MessagesBody(CountTokensBody):
    """The body of a message."""

    max_tokens: int = Field(ge=0)
    stop_sequences: list[StopString] = Field([], max_length=MAX_STOP_STRINGS, fail_fast=True)
    stream: bool = False
