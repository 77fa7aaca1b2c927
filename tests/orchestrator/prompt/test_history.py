"""Earlier calls, results and reasoning, under templates that each want them in their own way."""

import json
import re
from functools import cache

import pytest

from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.chat_template import ChatTemplate
from tests.support.grammars import as_format
from tests.support.templates import MODELS
from tests.support.tools import tokenizer_for, tool

TOOLS = [tool("one", a={"type": "string"}), tool("two")]
# It has no place for tools or a system message, and its users and assistants alternate.
ALTERNATING = (
    "{% for m in messages %}"
    "{{ m.content if m.role == loop.cycle('user', 'assistant') else raise_exception('no') }} "
    "{% endfor %}"
)

every_format = pytest.mark.parametrize("form", MODELS)


@cache
def template_of(form):
    if form == "no tools":
        return ChatTemplate(tokenizer_for("list"), ALTERNATING)
    return ChatTemplate(tokenizer_for(form), None)


def render(form, messages, **fields):
    request = Request.model_validate({"messages": messages, "tools": TOOLS} | fields)
    return template_of(form).render(request, 0)


def said(role, content):
    return {"role": role, "content": content}


def called(ids=("call_1", "toolu_2"), arguments='{"a": "ARGUMENT"}', **fields):
    calls = [
        {"id": ids[0], "function": {"name": "one", "arguments": arguments}},
        {"id": ids[1], "function": {"name": "two"}},
    ]
    results = [said("tool", f"RESULT{n}") | {"tool_call_id": id_} for n, id_ in enumerate(ids)]
    return [{"role": "assistant", "tool_calls": calls} | fields, *results]


SYSTEM, ASK, AGAIN = said("system", "SYSTEM"), said("user", "ASK"), said("user", "AGAIN")
REPLY = said("assistant", "REPLY")
CHATS = {
    "results last": [SYSTEM, ASK, *called(content="PREAMBLE")],
    "a user after results": [SYSTEM, ASK, *called(), AGAIN],
    "a user after a call": [ASK, called()[0], AGAIN],
    "no ids": [ASK, *called(ids=(None, None))],
    "arguments cut short": [ASK, *called(arguments='{"a": "ARGUMENT')],
    "a greeting, and runs": [SYSTEM, said("assistant", "HELLO"), ASK, REPLY, REPLY, AGAIN, AGAIN],
    "replies around calls": [ASK, REPLY, *called(), REPLY, AGAIN],
    "an empty reply": [ASK, said("assistant", ""), AGAIN],
}


@pytest.mark.parametrize("form", [*MODELS, "no tools"])
def test_an_agents_chat_is_served_with_all_its_texts_in_order(form):
    words = re.compile(r"SYSTEM|HELLO|ASK|AGAIN|REPLY|PREAMBLE|ARGUMENT|RESULT\d")
    for name, chat in CHATS.items():
        texts = [{key: one.get(key) for key in ("content", "tool_calls")} for one in chat]
        assert words.findall(render(form, chat)) == words.findall(json.dumps(texts)), name


@pytest.mark.parametrize(
    ("form", "ending"),
    [
        ("xml", "<think>hm\n</think>\n\nSo:<tool_call>\n<function=one>"),
        (
            "smol",
            'So:<tool_call>\n{"name": "one", "arguments": {"a": "ARGUMENT"}}\n</tool_call>\n<',
        ),
        ("gemma", "<|channel>thought\nhm\n<channel|>So:<|tool_call>call:one{"),
        ("harmony", "analysis<|message|>hm\n\n\nSo:<|end|><|start|>assistant to=functions.one"),
        ("mistral", "[THINK]hm\n[/THINK]So:[TOOL_CALLS]one[ARGS]"),
    ],
)
def test_reasoning_and_text_stand_before_their_calls(form, ending):
    text = render(form, [ASK, *called(content="So:", reasoning="hm\n")])
    assert ending in text
    assert text.count("hm\n") == (form != "smol")


@pytest.mark.parametrize("ids", [("call_1", "abcDEF123"), (None, None)])
def test_mistrals_results_have_their_calls_ids_in_every_turn(ids):
    text = render("mistral with ids", [ASK, *called(ids)])
    of_calls = re.findall(r"\[CALL_ID\](\w+)", text)
    assert re.findall(r"\[RESULT\](\w+)=", text) == of_calls
    assert len(set(of_calls)) == 2
    assert ids[1] in (None, of_calls[1])
    assert render("mistral with ids", [ASK, *called(ids), REPLY, AGAIN]).startswith(text)


@pytest.mark.parametrize("ids", [("1", "2"), (None, None)])
def test_gemmas_results_have_their_tools_names_and_leave_the_turn_open(ids):
    text = render("gemma", [ASK, *called(ids, content="So:")])
    assert text.endswith("<tool_call|><|tool_response>one=RESULT0<|tool_response>two=RESULT1")
    assert render("gemma", [ASK, *called(ids), AGAIN]).count("<turn|>") == 3


def test_gemmas_reply_and_the_call_after_it_are_one_turn():
    text = render("gemma", [ASK, REPLY, *called(content="So:")])
    assert "<|turn>assistant\nREPLY\n\nSo:<|tool_call>" in text


def test_gemma_is_shown_parameters_that_are_named_like_keywords():
    declares = (
        "{% macro declare(schema) %}{% for name, one in (schema.properties or {}) | items "
        "if name not in ['description', 'type', 'properties'] %}"
        "{{ name }}:{{ one.description }}({{ declare(one) }}){% endfor %}{% endmacro %}"
        "{% for one in tools or [] %}{{ one.function.description }}"
        "{{ declare(one.function.parameters) }}{% endfor %}"
    )
    source = MODELS["gemma"][0].replace("{{ tools | tojson if tools }}", declares)
    inner = {"description": "B", "properties": {"type": {"description": "C"}}}
    tools = [tool("one", description={"description": "A"}, properties=inner)]
    request = Request.model_validate({"messages": [ASK], "tools": tools})
    text = ChatTemplate(tokenizer_for("gemma"), source).render(request, 0)
    assert "description:A()properties:B(type:C())<|turn>" in text


def test_a_template_that_prints_unknown_blocks_gets_no_block_of_reasoning():
    source = (
        "{% for m in messages %}{% for part in [m.content] if part is string %}{{ part }}"
        "{% else %}{% for block in m.content %}{{ block.text or block | tojson }}{% endfor %}"
        "{% endfor %} {% endfor %}"
    )
    request = Request.model_validate({"messages": [ASK, REPLY | {"reasoning": "hm"}, AGAIN]})
    assert ChatTemplate(tokenizer_for("list"), source).render(request, 0) == "ASK REPLY AGAIN "


def test_harmony_has_each_result_after_its_call_and_a_default_of_any_type():
    tools = [tool("one", a={"enum": [1, None], "default": None})]
    text = render("harmony", [ASK, *called()], tools=tools)
    assert re.findall(r"functions\.\w+|RESULT\d|default=null", text) == [
        *("default=null", "functions.one", "RESULT0", "functions.two", "RESULT1")
    ]


@pytest.mark.parametrize(
    ("variables", "effort", "may_think"),
    [
        ({}, "medium", True),
        ({"reasoning_effort": "xhigh"}, "high", True),
        ({"reasoning_effort": "minimal"}, "low", True),
        ({"reasoning_effort": "none", "enable_thinking": False}, "low", False),
        ({"enable_thinking": False}, "low", False),
    ],
)
def test_harmony_gets_an_effort_that_it_knows(variables, effort, may_think):
    text = render("harmony", [ASK], chat_template_kwargs=variables)
    assert text.startswith(f"effort={effort}")
    assert text.endswith("analysis<|message|><|end|><|start|>assistant") != may_think


@every_format
def test_the_last_result_says_what_may_follow_where_the_model_would_not_know(form):
    def after_result(**fields):
        text = render(form, [ASK, *called(), *called()], **fields)
        assert text.count("RESULT1\n\n") <= 1
        return text.rpartition("RESULT1\n\n")[2] if "RESULT1\n\n" in text else ""

    free = "Unless you need another tool, answer in plain words" if form == "smol" else ""
    assert after_result().partition(", using")[0] == free
    assert after_result(tool_choice="none").startswith("Do not call a tool.")
    assert after_result(tool_choice="required").startswith("Now make the next tool call")
    assert '{"ok": ...}' in after_result(response_format=as_format({"properties": {"ok": {}}}))


@every_format
def test_markup_anywhere_in_a_chat_stays_text(form):
    tokenizer = tokenizer_for(form)

    def tokens(text):
        described = tool("one", **{text: {"enum": [text], "default": [text]}})
        described["function"]["description"] = text
        turn = called(arguments=json.dumps({text: text}), content=text, reasoning=text)
        chat = [said("user", text), turn[0], turn[1] | {"content": text}]
        shape = as_format({"properties": {text: {}}})
        rendered = render(form, chat, tools=[described], response_format=shape)
        return template_of(form).control_tokens.encode(rendered)

    added = tokenizer.get_added_vocab()
    marked, plain = tokens("\U000f0003".join(added)), tokens("plain")
    assert [marked.count(one) for one in added.values()] == [
        plain.count(one) for one in added.values()
    ]
