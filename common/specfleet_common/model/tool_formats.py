"""The formats in which models call tools."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["hermes", "list", "llama3", "mistral_list", "mistral", "xml", "gemma", "harmony"]

OPEN_TAG, CLOSE_TAG, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"

MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
MISTRAL_ID_LENGTH = 9

XML_FUNCTION, XML_FUNCTION_END = "<function=", "</function>"
XML_PARAMETER, XML_PARAMETER_END = "<parameter=", "\n</parameter>\n"
XML_NAME_END = ">\n"
XML_NO_VALUE = XML_PARAMETER_END.lstrip()  # ends an empty string that is written without its line

GEMMA_OPEN, GEMMA_CLOSE, GEMMA_QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
GEMMA_CALL = "call:"

START, CHANNEL, CONSTRAIN = "<|start|>", "<|channel|>", "<|constrain|>"
MESSAGE, END = "<|message|>", "<|end|>"
RECIPIENT = " to=functions."

# Templates print these in Python's words, and so do the models that learnt from them.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
# The longest run of whitespace between the parts of a call that Llama spells in its own way.
MAX_SPACES = 40

# For each tool, the values of XML parameters that are JSON and not a string, as a regex for their
# first line: by a parameter's name, and then for any that the schema does not list.
JsonLines = dict[str, tuple[dict[str, str], str]]


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes its tool calls. With C for `{"name": "f", "arguments": {"a": "b"}}`:

    hermes        <tool_call>\\nC\\n</tool_call>\\n<tool_call>\\nC\\n</tool_call>
    list          <tool_call>[C, C]</tool_call>
    llama3        <|python_tag|>C; C   where the tag is optional, and `arguments` is `parameters`
    mistral_list  [TOOL_CALLS][C, C]
    mistral       [TOOL_CALLS]f[ARGS]{"a": "b"}
    xml           <tool_call>\\n<function=f>\\n<parameter=a>\\nb\\n</parameter>\\n</function>\\n...
    gemma         <|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|>
    harmony       <|channel|>commentary to=functions.f<|message|>{"a": "b"}<|call|>
    """

    kind: Kind
    opener: int | str = OPEN_TAG  # a token, or a text if the tokenizer has none for it
    closer: int | str = CLOSE_TAG
    tokens: dict[str, int] = field(default_factory=dict)  # its other tokens, by their names
    stops: tuple[int, ...] = ()  # those that end a reply, though the model does not list them
    shows_calls: bool = True  # the template writes the calls of earlier turns

    @property
    def tags(self) -> list[str]:
        """The texts that open a call wherever they stand. Qwen3-Coder may skip its opener."""
        tags = [self.opener] if isinstance(self.opener, str) else []
        return {"xml": [*tags, XML_FUNCTION], "harmony": []}.get(self.kind, tags)

    def head(self, name: str) -> str:
        """Gives the text of a call in JSON, up to its arguments."""
        return f'{{"name": "{name}", "{"parameters" if self.kind == "llama3" else "arguments"}": '
