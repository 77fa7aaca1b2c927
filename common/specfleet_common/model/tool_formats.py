"""The formats in which models call tools."""

from dataclasses import dataclass
from typing import Literal

OPEN_TAG, CLOSE_TAG, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes its tool calls. With C for `{"name": ..., "arguments": ...}`:

    hermes  <tool_call>\\nC\\n</tool_call>\\n<tool_call>\\nC\\n</tool_call>
    list    <tool_call>[C, C]</tool_call>
    llama3  <|python_tag|>C; C   where the tag is optional, and `arguments` is `parameters`
    """

    kind: Literal["hermes", "list", "llama3"]
    opener: int | str = OPEN_TAG  # a token, or a text if the tokenizer has none for it
    closer: int | str = CLOSE_TAG

    def head(self, name: str) -> str:
        """Gives a call's text up to its arguments."""
        return f'{{"name": "{name}", "{"parameters" if self.kind == "llama3" else "arguments"}": '
