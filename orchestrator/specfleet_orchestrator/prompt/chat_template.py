"""Puts a chat through the model's template, and finds out whether and how that handles tools."""

import json
import time
from collections.abc import Collection
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from specfleet_common.errors import invalid, quote
from specfleet_common.protocol.chat import ChatMessage, ToolCall
from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.control_tokens import ControlTokens
from specfleet_orchestrator.prompt.formats import find_format
from specfleet_orchestrator.prompt.history import finish_prompt, fit_history, fit_options
from specfleet_orchestrator.prompt.plain_tools import in_plain_messages
from specfleet_orchestrator.prompt.turns import TurnRules
from specfleet_orchestrator.prompt.what_next import NO_CALL, after_results

Json = dict[str, Any]

CLOCK = "strftime_now"  # the function by which templates print the date

_sent_at: ContextVar[float] = ContextVar("sent_at")


class ChatTemplate:
    """A model's chat template, and the format of tool calls that it writes."""

    def __init__(
        self, tokenizer: Any, template: str | None, eos_tokens: Collection[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self.control_tokens = ControlTokens(tokenizer, f"{template or tokenizer.chat_template}")
        self._turns = TurnRules.probe(self._try)
        self.tool_format = find_format(self._try, tokenizer.get_added_vocab(), eos_tokens)

    def render(self, request: Request, sent_at: float) -> str:
        """Gives the prompt's text, for `ControlTokens.encode`. Its date is that of `sent_at`."""
        form = self.tool_format
        messages = _messages(request)
        tools, variables = fit_options(form, _tools(request), request.chat_template_kwargs)
        if request.tool_choice == "none" and tools and messages[-1]["role"] == "user":
            messages[-1]["content"] += f"\n\n{NO_CALL}"
        chat = [messages, tools, after_results(request, form)]
        self._set_date(tools if form.kind != "list" else [], sent_at)
        self._check_seams(chat, variables)
        mark = self.control_tokens.mark
        messages, tools = self._fit(*mark(chat))
        text = self._apply(
            messages,
            tools=tools or None,
            continue_final_message=request.continue_final_message,
            add_generation_prompt=not request.continue_final_message
            and request.add_generation_prompt is not False,
            **mark(variables),
        )
        return finish_prompt(form, self.control_tokens.unescape_marks(text), variables)

    def _fit(
        self, messages: list[Json], tools: list[Json], last_words: str
    ) -> tuple[list[Json], list[Json]]:
        """Gives the messages and the tools as the template takes them."""
        if self.tool_format.kind == "list":
            has_system = self._turns.has_system
            plain = in_plain_messages(messages, tools, has_system=has_system, last_words=last_words)
            return self._turns.fit(plain), []
        if last_words and (last := messages[-1])["role"] == "tool":
            messages = [*messages[:-1], last | {"content": f"{last['content']}\n\n{last_words}"}]
        return self._turns.fit(fit_history(self.tool_format, messages)), tools

    def _check_seams(self, chat: list[Any], variables: Json) -> None:
        """Refuses text that the template would put together into a control token."""
        seamed = self.control_tokens.with_seams(chat)
        seamed_variables = self.control_tokens.with_seams(variables, are_variables=True)
        if (seamed, seamed_variables) == (chat, variables):
            return
        messages, tools = self._fit(*seamed)
        trial = self._try(messages, tools=tools or None, **seamed_variables)
        if token := self.control_tokens.find_joined(trial):
            problem = f"the chat template would join text into the control token {quote(token)}"
            raise invalid("chat_template_kwargs" if variables else "messages", problem)

    def _set_date(self, tools: list[Json], sent_at: float) -> None:
        """Replaces the template's clock. transformers passes no function as a variable."""
        source = self._tokenizer.get_chat_template(self._template, tools or None)
        if CLOCK in source:
            from transformers.utils.chat_template_utils import _compile_jinja_template

            _compile_jinja_template(source).globals[CLOCK] = _format_date
            _sent_at.set(sent_at)

    def _try(self, messages: list[Json], /, **options: Any) -> str:
        try:
            return self._apply(messages, **options)
        except MemoryError:
            raise
        except Exception:  # a template can raise anything, and there may be none
            return ""

    def _apply(self, messages: list[Json], /, **options: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages,
            chat_template=self._template,
            tokenize=False,
            **{"add_generation_prompt": True} | options,
        )
        return text


def _format_date(form: str) -> str:
    """Writes when the request was sent. In UTC, so that every orchestrator writes the same."""
    return datetime.fromtimestamp(_sent_at.get(time.time()), UTC).strftime(form)


def _tools(request: Request) -> list[Json]:
    """Lists all the tools, so that a change of `tool_choice` keeps the prompt's prefix."""
    functions = (tool.function for tool in request.tools)
    return [
        {
            "type": "function",
            "function": {
                "name": function.name,
                "description": function.description or "",
                "parameters": function.parameters or {"type": "object", "properties": {}},
            },
        }
        for function in functions
    ]


def _messages(request: Request) -> list[Json]:
    """Lists the messages, with results in their calls' order, since few formats show the ids."""
    messages: list[ChatMessage] = []
    for are_results, run in groupby(request.messages or (), lambda one: one.role == "tool"):
        calls = messages[-1].tool_calls if messages and are_results else ()
        places = {call.id: place for place, call in enumerate(calls)}
        messages += sorted(run, key=lambda one: places.get(one.tool_call_id, len(places)))
    return list(map(_message, messages))


def _message(message: ChatMessage) -> Json:
    fields = {"content": ""} | message.model_dump(exclude_defaults=True)
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = list(map(_call, message.tool_calls))
    return fields


def _call(call: ToolCall) -> Json:
    """Writes a call with its arguments as an object. Those that were cut short stay text."""
    fields = call.model_dump(exclude_none=True)
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments or "{}")
            json.dumps(parsed, ensure_ascii=False).encode()  # half a surrogate pair stays escaped
            fields["function"]["arguments"] = parsed
    return fields
