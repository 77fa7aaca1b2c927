"""Turns the body of a response into a request, and keeps what its answer repeats of it."""

import time
from dataclasses import replace

from specfleet.gateway.endpoints import fields
from specfleet.gateway.endpoints.answer import encode
from specfleet.gateway.endpoints.base import EXTENSIONS, Endpoint
from specfleet.gateway.endpoints.responses.answer import ID_PREFIX, ResponseAnswer, ResponseSetup
from specfleet.gateway.endpoints.responses.body import (
    AllowedFunctions,
    FunctionChoice,
    FunctionTool,
    NamespaceTool,
    PlainFormat,
    ResponsesBody,
    SchemaFormat,
)
from specfleet.gateway.endpoints.responses.conversation import (
    Piece,
    Recall,
    as_pieces,
    flat_name,
    split_input,
)
from specfleet_common.protocol.events import Json
from specfleet_common.protocol.raw_json import dump_json, join_lists

_LOGPROBS = "message.output_text.logprobs"
_STAND_IN = [{"role": "user", "content": ""}]  # for a conversation that is all recalled


class ResponsesEndpoint(Endpoint[ResponsesBody]):
    """OpenAI's Responses dialect: items in, and a response or its events out.

    Its request is whole only after `set_conversation`, since stored responses may be part of it.
    """

    path = "/v1/responses"
    operation = "create_response"
    body_type = ResponsesBody
    request_fields = EXTENSIONS | {"stop"}
    harmless = fields.HARMLESS | {
        *("stream_options", "background_options", "context_management"),
        *("max_tool_calls", "access_programs", "image"),  # for hosted tools and images
    }
    unsupported = fields.UNSUPPORTED | {
        "conversation": "previous_response_id",
        "prompt": "instructions",
        "messages": "input",
        "response_format": "text",
        "reasoning_effort": "reasoning",
        **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
    }

    def translate(self, body: ResponsesBody, shared: Json) -> list[Json]:
        self.is_stored = body.store
        self.renamed |= {"messages": "input", "response_format": "text.format"}
        self._namespaces: dict[str, str] = {}
        request = fields.with_reasoning(shared, body.reasoning.effort) | self._tools(body)
        request |= {"max_tokens": body.max_output_tokens, "clip_max_tokens": True}
        if not body.store:
            request["store"] = False
        request["response_format"] = _response_format(body.text.format)
        if _LOGPROBS in body.include or body.top_logprobs > 0:
            request |= {"logprobs": True, "top_logprobs": body.top_logprobs}
        self.setup = ResponseSetup(_echo(body, shared).decode(), body.background, self._namespaces)
        return [request | {"messages": self._read_conversation(body)}]

    def set_conversation(self, messages: bytes) -> None:
        """Takes the JSON list that `parts` make, once their gaps are filled."""
        self.requests[0]["messages"] = join_lists([self._instructions, messages])

    def answer(self, call_id: str, fleet: Json) -> ResponseAnswer:
        setup = replace(self.setup, model=fleet["model"], created_at=int(time.time()))
        return ResponseAnswer(call_id, setup)

    def _read_conversation(self, body: ResponsesBody) -> list[Json]:
        """Sets `parts`, and gives the messages that are known now, to be checked."""
        parts = list(split_input(body.input))
        if name := body.previous_response_id:
            parts.insert(0, Recall("previous_response_id", name, name.removeprefix(ID_PREFIX)))
        self.parts: list[Recall | Piece] = []
        for part in parts:
            self.parts += [part] if isinstance(part, Recall) else as_pieces(part)
        # They are no part of the conversation that a later response goes on from.
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        self._instructions = dump_json(system)
        known = [*system, *(one for part in parts if isinstance(part, list) for one in part)]
        return known or _STAND_IN * any(isinstance(part, Recall) for part in parts)

    def _tools(self, body: ResponsesBody) -> Json:
        tools: list[Json] = []

        def add(function: FunctionTool, namespace: str | None, field: str) -> None:
            name = flat_name(namespace, function.name)
            self.renamed[f"tools[{len(tools)}]"] = field
            self.renamed[f"tools[{len(tools)}].function.parameters"] = f"{field}.parameters"
            if namespace:
                self._namespaces[name] = namespace
            described = function.description, function.parameters, function.strict
            tools.append(fields.function_tool(name, *described))

        for index, tool in enumerate(body.tools):
            if isinstance(tool, NamespaceTool):
                for place, function in enumerate(tool.tools):
                    add(function, tool.name, f"tools[{index}].tools[{place}]")
            else:
                add(tool, None, f"tools[{index}]")
        choice = self._tool_choice(body.tool_choice, [tool["function"]["name"] for tool in tools])
        return {
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": body.parallel_tool_calls,
        }

    def _tool_choice(
        self, choice: str | FunctionChoice | AllowedFunctions, names: list[str]
    ) -> object:
        def named(function: FunctionChoice) -> Json:
            """A function's own name will do, if only one namespace has it."""
            name = flat_name(function.namespace, function.name)
            within = [
                flat for flat, space in self._namespaces.items() if flat == flat_name(space, name)
            ]
            return fields.named_tool(within[0] if len(within) == 1 and name not in names else name)

        if isinstance(choice, AllowedFunctions):
            allowed = {"mode": choice.mode, "tools": list(map(named, choice.tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        return choice if isinstance(choice, str) else named(choice)


def _response_format(wanted: PlainFormat | SchemaFormat) -> Json:
    if isinstance(wanted, SchemaFormat):
        return fields.schema_format(wanted.body)
    return {"type": wanted.type}


def _echo(body: ResponsesBody, shared: Json) -> bytes:
    """Writes the fields that a response repeats of its body."""
    echoed = body.model_dump(
        by_alias=True,
        serialize_as_any=True,
        exclude={"input", "include", "stream", "store"},
    )
    for name in ("temperature", "top_p"):  # a wrong one is refused later
        echoed[name] = (
            value
            if isinstance(value := shared.get(name), int | float) and 0 <= value <= 2
            else None
        )
    return encode(echoed)
