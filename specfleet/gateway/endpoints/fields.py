"""What the dialects' bodies share: fields that change nothing, and ways to read and rewrite."""

import operator
from collections.abc import Iterable
from functools import reduce
from typing import Annotated, Any, get_args

from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator

from specfleet_common.errors import quote
from specfleet_common.protocol.events import Json
from specfleet_common.validation import Strict

# Clients send these for billing, storage and routing. They cannot change an answer.
HARMLESS = frozenset(
    (
        *("user", "safety_identifier", "store", "service_tier", "request_id"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"),
        *("verbosity", "client_metadata", "storage_routing"),
        "prediction",  # where nothing is generated
    )
)
# These would change it, unless they ask for what we do anyway.
NEUTRAL: dict[str, object] = {
    "modalities": ["text"],
    "suffix": "",
    "best_of": 1,
    "echo": False,
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False,
    "include_reasoning": True,
    "return_token_strs": False,
    "return_tokens_as_token_ids": False,
    "typical_p": 1,
    "mirostat": 0,
}
# Those of OpenAI, vLLM, SGLang and llama.cpp. To call one a misspelling of ours would mislead.
UNSUPPORTED = {
    "functions": "tools",
    "function_call": "tool_choice",
    **{f"guided_{kind}": "structured_outputs" for kind in ("json", "regex", "choice", "grammar")},
    "json_schema": "response_format",
    "ebnf": "grammar",
    "n_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_probs": "logprobs",
    "repeat_penalty": "repetition_penalty",
    "allowed_token_ids": "logit_bias",
    **dict.fromkeys(
        (
            *("audio", "web_search_options", "moderation", "truncate_prompt_tokens", "bad_words"),
            *("chat_template", "documents", "prompt_embeds", "mm_processor_kwargs", "vllm_xargs"),
            *("logits_processors", "kv_transfer_params", "structural_tag", "truncation_side"),
            *("guided_decoding_backend", "guided_whitespace_pattern", "thinking_token_budget"),
            *("lora_path", "no_stop_trim", "return_hidden_states", "separate_reasoning"),
            *("mirostat_tau", "mirostat_eta", "repeat_last_n", "samplers", "n_keep", "id_slot"),
            *("dry_multiplier", "xtc_probability", "dynatemp_range", "top_n_sigma", "top_a"),
            "reasoning_format",
        ),
        "",
    ),
}


class Lenient(Strict):
    """A part of a conversation or of its tools. Clients keep keys of their own in those."""

    model_config = ConfigDict(extra="ignore")


def by_type(*models: type[Lenient], key: str = "type") -> PlainValidator:
    """Reads an object as the model that its `key` names, and refuses any other by name.

    pydantic's own unions would put that name in the path of the field at fault.
    """
    fields = {model: model.model_fields[key] for model in models}
    kinds = {kind: model for model, field in fields.items() for kind in get_args(field.annotation)}
    default = next((field.default for field in fields.values() if not field.is_required()), None)

    def read(value: object) -> Lenient:
        if not isinstance(value, dict):
            raise ValueError(f"should be an object, got {quote(value)}")
        kind = value.get(key) or default
        if not isinstance(kind, str) or kind not in kinds:
            problem = f"the {key} {quote(kind)} is not supported" if kind else f"needs a {key}"
            raise ValueError(f"{problem}; here it may be {', '.join(kinds)}")
        return kinds[kind].model_validate(value)

    return PlainValidator(read, json_schema_input_type=reduce(operator.or_, models))


def text_or_list(item: Any, key: str = "text", **head: str) -> BeforeValidator:
    """Lets a text stand for a list of one item, which has it under `key`."""
    return BeforeValidator(
        lambda value: [head | {key: value}] if isinstance(value, str) else value,
        json_schema_input_type=str | Annotated[list[item], Field(min_length=1)],
    )


def needs_one_of(keyword: str, **types: str | list[str]) -> ConfigDict:
    """Tells /openapi.json what a validator checks: `anyOf` or `oneOf` these fields is given."""
    cases: list[Any] = [
        {"required": [name], "properties": {name: {"type": kind}}} for name, kind in types.items()
    ]
    return ConfigDict(json_schema_extra={keyword: cases})


def whole_number(value: object) -> object:
    """Reads 16.0 as 16, which it is to JSON and to the languages that have only floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def join_texts(texts: Iterable[str]) -> str:
    """Joins the parts of one message. All dialects do so alike, and so give the same prompt."""
    return "\n".join(texts)


def function_tool(name: str, description: str | None, schema: Json | None, strict: bool) -> Json:
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": function}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str | None, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def schema_format(schema: object) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def with_reasoning(request: Json, effort: str | None, is_on: bool | None = None) -> Json:
    """Tells the chat template whether and how hard to think. The caller's own variables win."""
    if is_on is None and effort:
        is_on = effort != "none"
    wanted = {"reasoning_effort": effort, "enable_thinking": is_on}
    wanted = {name: value for name, value in wanted.items() if value is not None}
    variables = request.get("chat_template_kwargs", {})
    if wanted and isinstance(variables, dict):
        return request | {"chat_template_kwargs": wanted | variables}
    return request
