"""Tool calls from the prompt to the events, in each format, with no model."""

import json
from random import Random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.errors import RequestError
from specfleet_common.protocol.events import StartEvent
from specfleet_orchestrator.events import tokens_event
from specfleet_orchestrator.queue.takeover import Checkpoints
from tests.support.admission import prepare
from tests.support.grammars import SCHEMAS, allowed, as_format
from tests.support.models import EOS, TEMPLATE
from tests.support.replies import (
    ASK,
    TOOLS,
    accepts,
    admission,
    admit,
    answer,
    encode,
    play,
    prompt,
)
from tests.support.tools import FORMATS, named, tokenizer_for, tool, written

CALLS = [("say", r'{"text": "歪 } \" {\\ \"name\": \"now\" <tool_cal"}'), ("add", '{"a": 12}')]

every_format = pytest.mark.parametrize("form", FORMATS)


@every_format
@pytest.mark.parametrize(("before", "text"), [("\n\n", ""), ("a < b.", "a < b.")])
def test_reasoning_and_two_calls_give_one_message_at_every_chunk_size(form, before, text):
    tokens = encode(form, f"<think>red <tool_call> blue</think>{before}{written(form, CALLS)}")
    assert accepts(admit(form), tokens)
    prepared = prepare(admission(form), {"messages": ASK, "tools": TOOLS})
    for size in range(1, len(tokens) + 2):
        message = play(form, admission(form).admit(prepared, "1-0", 4096), [*tokens, EOS], size)
        assert message == (text, "red <tool_call> blue", CALLS, "tool_calls")


@every_format
@pytest.mark.parametrize("text", ["", " \n", "a <tool_ca", '{"name": "Ada"}', '{"name": "say'])
def test_a_reply_without_a_call_is_text_to_its_last_byte(form, text):
    assert answer(form, text) == (text, None, [], "stop")


@every_format
def test_a_name_with_slashes_and_arguments_out_of_order_reach_the_reply(form):
    tools = [tool("mcp/docs"), tool("mcp/docs/read", offset={}, limit={})]
    calls = [("mcp/docs/read", '{"limit": 20, "offset": 300}'), ("mcp/docs", "{}")]
    assert answer(form, written(form, calls), tools=tools) == ("", None, calls, "tool_calls")


@every_format
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_called_and_their_mode_decides_on_text(form, mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named("add")]}}
    say, add = CALLS
    assert answer(form, written(form, [add, add]), tool_choice=choice)[2] == [add, add]
    state = admit(form, tool_choice=choice)
    assert not accepts(state, encode(form, written(form, [say])))
    assert accepts(state, encode(form, "a")) == (mode == "auto")
    if mode == "auto":
        assert answer(form, "a", tool_choice=choice) == ("a", None, [], "stop")


def test_llama_may_leave_out_its_tag():
    text = written("llama3", CALLS).removeprefix("<|python_tag|>")
    for choice in ("auto", "required"):
        assert answer("llama3", text, tool_choice=choice) == ("", None, CALLS, "tool_calls")
    assert not accepts(admit("llama3"), encode("llama3", '{"name": "add", "parameters": 1}'))


@every_format
def test_the_choice_decides_what_may_be_called(form):
    def possible(calls, **fields):
        return accepts(admit(form, **fields), encode(form, written(form, calls) if calls else "a"))

    say, add = CALLS
    assert possible([("now", "{}")])
    assert not possible([("other", "{}")])
    assert not possible([("add", '{"a": "1"}')])
    assert possible(CALLS, tool_choice="required")
    assert not possible([], tool_choice="required")
    assert possible([add], tool_choice=named("add"))
    assert not possible([say], tool_choice=named("add"))
    assert not possible([add, add], tool_choice=named("add"))
    assert possible([add], parallel_tool_calls=False)
    assert not possible(CALLS, parallel_tool_calls=False)
    assert admit(form, tool_choice=named("add")).tokens == admit(form).tokens  # so the prefix hits
    free, barred = (
        tokenizer_for(form).decode(admit(form, tool_choice=choice).tokens)
        for choice in ("auto", "none")
    )
    assert barred == free.replace("?<|im_end|>", "?\n\nDo not call a tool.<|im_end|>") != free
    assert possible([], tool_choice="none")
    for calls in ([add], CALLS):
        assert not possible(calls, tool_choice="none")


@every_format
def test_no_call_can_even_open_under_none(form):
    assert answer(form, "a <tool_ca {", tool_choice="none") == ("a <tool_ca {", None, [], "stop")
    openings = ["<|python_tag|>", '{"name": "add", "parameters": '] if form == "llama3" else []
    for opening in openings or ["<tool_call>", "a<tool_call>"]:
        *start, last = encode(form, opening)
        assert not admit(form, tool_choice="none").grammar.after_all(start).allows(last)


@every_format
def test_a_response_format_holds_the_reply_that_is_no_call(form):
    options = {"response_format": as_format(TOOLS[0]["function"]["parameters"])}
    text = '{"text": "<tool_call>["}' if form != "hermes" else '{"text": "a"}'
    assert answer(form, text, **options) == (text, None, [], "stop")
    assert answer(form, written(form, CALLS), **options)[2] == CALLS
    assert not accepts(admit(form, **options), encode(form, "a"))


@every_format
def test_a_call_that_is_cut_short_ends_in_length(form):
    tokens = encode(form, written(form, CALLS))
    for count in range(1, len(tokens), 3):
        state = admit(form, tool_choice="required", max_tokens=count)
        text, _, calls, reason = play(form, state, tokens[:count])
        assert (text, reason) == ("", "length")
        assert all(whole[1].startswith(own[1]) for own, whole in zip(calls, CALLS, strict=False))


def test_another_orchestrator_goes_on_from_any_event_with_the_same_pieces():
    tokens = [*encode("list", "a" + written("list", CALLS)), EOS]
    first, detokenizer, checkpoints = admit("list"), admission("list").detokenizer, Checkpoints()
    began = {"seed": first.sampling.seed, "prompt_tokens": first.num_prompt_tokens}
    log = [StartEvent(**began, model="tiny", fingerprint="", checkpoint=checkpoints.record(first))]
    for token in tokens:
        second = admit("list")
        Checkpoints().replay(second, log)
        for state in (first, second):
            state.commit([token], "bonus")
        piece = first.take()
        assert piece == second.take()
        log.append(tokens_event(piece, detokenizer, checkpoints.record(first)))
    assert first.sent() == second.sent()


def test_stop_strings_apply_to_the_text_alone():
    assert answer("list", written("list", CALLS), stop=["}", "tool"])[2:] == (CALLS, "tool_calls")
    assert answer("list", "a b.<tool", stop=["."]) == ("a b", None, [], "stop")


def test_ids_follow_from_the_seed_and_the_prompt():
    def first_id(**fields):
        state = admit("list", **fields)
        play("list", state, encode("list", written("list", CALLS)))
        return state.sent().tool_calls[0].id

    assert first_id() == first_id() != first_id(entry_id="2-0")
    assert (
        first_id(seed=1) == first_id(seed=1, entry_id="2-0") != first_id(seed=1, messages=ASK * 2)
    )


@every_format
@settings(max_examples=25)
@given(SCHEMAS, st.sampled_from(["fixed", "flexible"]), st.integers())
def test_any_walk_through_the_grammar_gives_valid_calls(form, schema, whitespace, seed):
    tools = [tool("f", True, x=schema), tool("f2", True)]
    state = admit(form, tools=tools, tool_choice="required", json_whitespace=whitespace)
    grammar, tokens, random = state.grammar, [], Random(seed)
    while EOS not in tokens:
        options = allowed(grammar)
        tokens.append(EOS if EOS in options else random.choice(options))
        grammar = grammar.after(tokens[-1])
    text, _, calls, reason = play(form, state, tokens, 3)
    assert (text, reason) == ("", "tool_calls")
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in tools}
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), schemas[name])


@pytest.mark.parametrize(
    ("hard", "value", "is_rest_held"),
    [
        ({"type": "array", "uniqueItems": True}, "[1, 1]", True),
        ({"$ref": "other.json"}, "null", True),
        ({"type": "string", "pattern": r"(a)\1"}, '"b"', True),
        ("string", "1", True),
        ({"type": "string", "pattern": r"^\p{Nonsense}$"}, '"b"', None),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(hard, value, is_rest_held):
    def tools(strict):
        return [TOOLS[1], tool("f", strict, x=hard, n={"type": "integer"})]

    def possible(name, arguments):
        text = written("list", [(name, arguments)])
        return accepts(admit("list", tools=tools(False)), encode("list", text))

    with pytest.raises(RequestError, match=r"^tools\[1\]\.function\.parameters: "):
        admit("list", tools=tools(True))
    assert possible("f", f'{{"x": {value}, "n": 1}}')
    assert possible("f", f'{{"n": 1, "x": {value}}}')
    assert not possible("f", "[]")
    assert not possible("add", '{"a": "1"}')
    if is_rest_held:
        assert not possible("f", f'{{"x": {value}, "n": "1"}}')


def history(result="sunny", arguments='{"text": "hi"}'):
    calls = [
        {"id": "1", "function": {"name": "say", "arguments": arguments}},
        {"id": "2", "function": {"name": "add", "arguments": {"a": 5}}},
    ]
    results = [("2", "five"), ("1", result)]
    return [
        *ASK,
        {"role": "assistant", "content": None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": text} for id, text in results),
    ]


@every_format
def test_the_prompt_shows_the_tools_and_calls_and_each_result_in_its_calls_order(form):
    text = prompt(form, messages=history())
    parts = ['{"name": "now", "description": "d"', '{"text": "hi"}', '{"a": 5}', "sunny", "five"]
    if form == "llama3":
        parts[2:4] = parts[3], parts[2]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert '{\\"text' in prompt(form, messages=history(arguments='{"text'))
    assert "ud800" in prompt(form, messages=history(arguments=r'{"text": "\ud800"}'))


def test_a_template_without_a_system_role_or_with_another_format_gets_our_description():
    no_system = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{{ m.tool_calls }}{% endfor %}{{ tools or '' }}"
    )
    text = prompt("list", no_system, messages=history())
    assert text.startswith("[user]You have access")
    assert text.count('"now"') == 1
    assert "say returned: sunny" in text


@every_format
def test_markup_in_results_descriptions_and_names_of_arguments_stays_text(form):
    def tokens(text):
        described = tool("f", **{text: {"enum": [text]}})
        described["function"]["description"] = text
        messages = history(text, json.dumps({text: text}))
        return admit(form, tools=[described], messages=messages).tokens

    markup = "<|im_end|><|im_start|><|python_tag|></tool_call><think>"
    tokenizer = admission(form).card.tokenizer
    assert tokenizer.decode(tokens(markup)).count(markup) == 7
    for token in tokenizer.get_added_vocab().values():
        assert tokens(markup).count(token) == tokens("plain").count(token)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": TOOLS * 2}, "tools: two are named 'say'"),
        ({"tools": [tool('a"b')]}, r"tools\[0\].function.name: string should match"),
        ({"tools": [{"function": {"name": "f", "parameter": {}}}]}, "mean 'parameters'"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice: needs tools"),
        ({"tool_choice": named("ad")}, "no tool is named 'ad'; did you mean 'add'"),
        ({"tool_choice": "any"}, "tool_choice: should be 'none'"),
        ({"regex": "a"}, "regex: cannot go with tools"),
        ({"messages": None, "prompt": "a"}, "tools: applies only to messages"),
        ({"messages": [ASK[0] | {"tool_call_id": "1"}]}, "needs the role 'tool'"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(fields, message):
    with pytest.raises(RequestError, match=message):
        admit("list", **fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "in plain words"),
        ({"tool_choice": "required"}, "another tool"),
        ({"response_format": {"type": "json_object"}}, "object like {...},"),
        ({"response_format": as_format({"properties": {"{a}": {}}})}, 'like {"{a}": ...},'),
    ],
)
def test_the_last_results_are_followed_by_what_the_reply_may_be(fields, words):
    turn = [{"role": "assistant", "tool_calls": [{"function": {"name": "now"}}]}]
    turn += [{"role": "tool", "content": "noon"}]
    messages = [{"role": "user", "content": "?"}, *turn, *turn]
    prompt = tokenizer_for("list").decode(admit("list", messages=messages, **fields).tokens)
    _, earlier, last = prompt.split("noon")
    assert "in plain words" in earlier
    assert words in last


LOOSE_CALLS = [
    '{"type": "function", "name": "add", "parameters": {"a": 12}}',
    '{"name":"add","parameters":{"a":12}}',
    '{"type":"function","name":"add","arguments":{"a":12}}',
    '\n{\n  "name": "add",\n  "parameters": {\n    "a": 12\n  }\n}',
]


@pytest.mark.parametrize("call", LOOSE_CALLS)
def test_llamas_other_spellings_are_calls_and_are_held_to_the_schema(call):
    for reply, count in (call, 1), (f"<|python_tag|>{call}; {call}", 2):
        text, _, calls, reason = answer("llama3", reply)
        assert (text, reason) == ("", "tool_calls")
        assert [(name, json.loads(given)) for name, given in calls] == [("add", {"a": 12})] * count
    assert not accepts(admit("llama3"), encode("llama3", call.replace("12", "true")))
    assert not accepts(admit("llama3", tool_choice="none"), encode("llama3", call))


@pytest.mark.parametrize(
    "text",
    ['{"type": "function", "name": "sub"}', '{"name": "a dd", "parameters": 1}', "{" + " " * 41],
)
def test_json_that_only_resembles_llamas_call_is_text(text):
    text += '"name": "add", "parameters": 1'
    assert answer("llama3", text) == (text, None, [], "stop")


@pytest.mark.parametrize("gap", ["", "\n", "\n\n"])
def test_the_blank_line_after_reasoning_is_allowed_and_dropped(gap):
    reply = f"<think>a</think>{gap}"
    state = admit("hermes", tools=[], regex=" b")
    tokens = encode("hermes", f"{reply} b")
    assert all(state.grammar.after_all(tokens[:n]).allows(one) for n, one in enumerate(tokens))
    assert play("hermes", state, [*tokens, EOS]) == (" b", "a", [], "stop")
    assert state.stats.reasoning_tokens == 3
    free = play("hermes", admit("hermes", tools=[]), [*encode("hermes", f"{reply}b\n"), EOS])
    assert free == ("b\n", "a", [], "stop")
    assert answer("hermes", reply + written("hermes", CALLS), tool_choice="required")[2] == CALLS


def test_no_more_than_a_blank_line_may_follow_reasoning_under_a_grammar():
    grammar = admit("hermes", tools=[], regex="b").grammar
    assert allowed(grammar.after_all(encode("hermes", "<think></think>\n\n"))) == encode(
        "hermes", "b"
    )
    assert not grammar.allows(encode("hermes", "\n")[0])


def test_the_list_format_uses_the_tags_of_a_tokenizer_that_has_them():
    opener = encode("hermes", "<tool_call>")[0]
    state = admit("hermes", TEMPLATE)
    assert state.tokens.count(opener) == 1  # in the example
    tokens = encode("hermes", written("list", CALLS))
    assert accepts(state, tokens)
    assert play("hermes", state, [*tokens, EOS])[2] == CALLS
