"""What the client's methods take: a chat, and the protocol's request fields by name."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from pydantic import BaseModel

Object = Mapping[str, Any]
Chat = str | Sequence[Object] | None


class Fields(TypedDict, total=False):
    """A request's fields, for type checkers only. The fleet judges them, and may take more."""

    prompt: str | None
    messages: Sequence[Object] | None
    prompt_token_ids: Sequence[int] | None
    chat_template_kwargs: Object | None
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    add_special_tokens: bool | None
    return_prompt: bool | None
    tokenize_only: bool | None
    max_tokens: int | None
    clip_max_tokens: bool | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: int | None
    return_origins: bool | None
    response_format: Object | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    json_whitespace: Literal["fixed", "flexible"] | None
    tools: Sequence[Object] | None
    tool_choice: str | Object | None
    parallel_tool_calls: bool | None
    prediction: str | Object | None
    speculation: Literal["auto", "off"] | None
    jump_forward: Literal["exact", "respell", "off"] | None
    verification: Literal["match", "rejection"] | None
    id: str | None
    model: str | None
    timeout_s: float | None
    reply_to: str | None
    tenant: str | None
    priority: int | None
    cache_salt: str | None
    store: bool | None
    traceparent: str | None
    metadata: Any


def make_request(chat: Chat, fields: Fields) -> dict[str, Any]:
    if chat is None:
        return dict(fields)
    if fields.get("messages") is not None:
        raise TypeError("give the messages as the first argument or by name, not both")
    messages = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
    return {**fields, "messages": messages}


def held_to(model: type[BaseModel], fields: Fields) -> Fields:
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise TypeError("parse takes a pydantic model class first, and then the chat")
    if fields.get("response_format") is not None:
        raise TypeError("parse sets response_format itself")
    wrapper = {"schema": model.model_json_schema()}
    return {**fields, "response_format": {"type": "json_schema", "json_schema": wrapper}}
