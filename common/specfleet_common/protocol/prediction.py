"""The request field `prediction`: a text, or OpenAI's object around one."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from specfleet_common.errors import quote
from specfleet_common.validation import Strict


class PredictedPart(Strict):
    """A piece of a prediction. Clients keep other keys in it, such as marks for a cache."""

    model_config = ConfigDict(extra="ignore")

    type: Literal["text"]
    text: str


def _as_parts(content: object) -> object:
    if not isinstance(content, str | list):
        raise ValueError(f"should be a text or a list of text parts, got {quote(content)}")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class PredictedContent(Strict):
    """A prediction as OpenAI's API takes it."""

    type: Literal["content"]
    content: Annotated[
        list[PredictedPart],
        Field(fail_fast=True),
        BeforeValidator(_as_parts, json_schema_input_type=str | list[PredictedPart]),
    ]


def _as_text(value: object) -> object:
    if isinstance(value, dict):
        return "".join(part.text for part in PredictedContent.model_validate(value).content)
    if not isinstance(value, str):
        form = '{"type": "content", "content": ...}'
        raise ValueError(f"should be a text or {form}, got {quote(value)}")
    return value


def is_wrapped(value: object) -> bool:
    """Whether some JSON is OpenAI's object, rather than a predicted document."""
    if not isinstance(value, dict):
        return False
    return value.keys() == {"type", "content"} and value["type"] == "content"


PredictionField = Annotated[
    str, BeforeValidator(_as_text, json_schema_input_type=str | PredictedContent)
]
