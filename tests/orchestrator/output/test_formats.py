"""Replies in the formats of Qwen3.5, gpt-oss, Gemma 4, Mistral and SmolLM3, with no model.

What a template writes for a turn with calls is what the grammar must take and the parser give back.
"""

import json
import re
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
from tests.support.models import EOS
from tests.support.replies import ASK, admission, admit, encode, play
from tests.support.templates import MODELS
from tests.support.tools import named, tool, written

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EDIT = {
    "text": STRING,
    "flag": {"type": "boolean"},
    "note": {"type": ["string", "null"]},
    "rows": {"type": "array", "items": {"properties": {"k": STRING}, "additionalProperties": True}},
}
TOOLS = [tool("edit", **EDIT), tool("add", a=INTEGER), tool("add.more", a=STRING), tool("now")]
TEXT = '歪 "}\\ <b>\n</parameter> x:[1,\n</function>\n'
ROWS = [{"k": "", "v": [1.5, None]}, {}]
CALLS = [
    ("edit", {"flag": True, "note": None, "rows": ROWS, "text": TEXT}),
    ("add.more", {"a": "12"}),
    ("add", {"a": 12}),
    ("now", {}),
]
ADD = CALLS[2]
NEXT = "<|end|><|start|>assistant"
THOUGHTS = {
    "gemma": "<|channel>thought\nhm<channel|>",
    "harmony": f"<|channel|>analysis<|message|>hm{NEXT}",
    **dict.fromkeys(("xml", "smol"), "<think>hm</think>\n\n"),
    **{form: "[THINK]hm[/THINK]" for form in MODELS if "mistral" in form},
}

every_format = pytest.mark.parametrize("form", MODELS)


def calling(form, calls):
    """The calls as the template writes them, with the token that ends them."""
    if form == "smol":
        return written("hermes", [(n, json.dumps(a, ensure_ascii=False)) for n, a in calls])
    listed = [{"id": "abcDEF123", "function": {"name": n, "arguments": a}} for n, a in calls]
    turn = {"role": "assistant", "content": "", "tool_calls": listed}
    text = admission(form).card.tokenizer.apply_chat_template([*ASK, turn], tokenize=False)
    return text[re.search(r"<\|?tool_call>|\[TOOL_CALLS| to=", text).start() :]


def saying(form, text, channel="final"):
    if form != "harmony":
        return text
    return f"<|channel|>{channel}<|message|>{text}" + NEXT * (channel != "final")


def start(form, **fields):
    return admit(form, **{"tools": TOOLS} | fields)


def tokens_of(form, state, reply):
    tokens = encode(form, reply)
    return tokens if tokens and tokens[-1] in state.sampling.end_tokens else [*tokens, EOS]


def takes(form, reply, **fields):
    state = start(form, **fields)
    *tokens, last = tokens_of(form, state, reply)
    return state.grammar.after_all(tokens).allows(last)


def read(form, state, tokens, size=1):
    text, reasoning, calls, reason = play(form, state, tokens, size)
    return text, reasoning, [(name, json.loads(given)) for name, given in calls], reason


def answer(form, reply, **fields):
    state = start(form, **fields)
    assert not state.grammar or takes(form, reply, **fields)
    return read(form, state, tokens_of(form, state, reply))


def as_many_as_fit(form):
    return CALLS[:1] if form == "harmony" else CALLS


@every_format
def test_reasoning_text_and_calls_come_back_at_any_split(form):
    calls = as_many_as_fit(form)
    reply = THOUGHTS[form] + saying(form, "a < b.", "commentary") + calling(form, calls)
    assert takes(form, reply)
    prepared = prepare(admission(form), {"messages": ASK, "tools": TOOLS})
    for size in (1, 2, 3, 5, 11, 1000):
        state = admission(form).admit(prepared, "1-0", 4096)
        message = read(form, state, tokens_of(form, state, reply), size)
        assert message == ("a < b.", "hm", calls, "tool_calls")
    thought = THOUGHTS[form].rstrip().removesuffix("<|start|>assistant")
    assert state.stats.reasoning_tokens == len(encode(form, thought))
    shape = "[a-zA-Z0-9]{9}" if "mistral" in form else "call_[0-9a-f]{24}"
    assert re.fullmatch(shape, state.sent().tool_calls[0].id)


@pytest.mark.slow
@every_format
def test_the_choice_decides_what_may_be_called(form):
    add, text = calling(form, [ADD]), saying(form, "a")
    assert answer(form, text) == ("a", None, [], "stop")
    assert not takes(form, calling(form, [("other", {})]))
    assert not takes(form, calling(form, [("add", {"a": "x"})]))
    assert not takes(form, calling(form, [("add", {})]))
    assert not takes(form, calling(form, [("add", {"a": 1, "b": 1})]))
    for choice in ("required", named("add")):
        assert answer(form, THOUGHTS[form] + add, tool_choice=choice)[1:3] == ("hm", [ADD])
        assert not takes(form, text, tool_choice=choice)
    assert not takes(form, calling(form, CALLS[3:]), tool_choice=named("add"))
    assert answer(form, THOUGHTS[form] + text, tool_choice="none") == ("a", "hm", [], "stop")
    assert not takes(form, add, tool_choice="none")
    assert takes(form, add, parallel_tool_calls=False)
    if form != "harmony":
        assert not takes(form, calling(form, [ADD, ADD]), parallel_tool_calls=False)


@pytest.mark.slow
@every_format
@pytest.mark.parametrize("tools", [TOOLS, []], ids=["with tools", "alone"])
def test_a_response_format_holds_the_reply_that_is_no_call(form, tools):
    options = {
        "tools": tools,
        "response_format": as_format(tool("", a=STRING)["function"]["parameters"]),
    }
    text = '{"a": "<function=now>"}'
    assert answer(form, THOUGHTS[form] + saying(form, text), **options) == (text, "hm", [], "stop")
    assert not takes(form, saying(form, "a"), **options)
    assert not takes(form, saying(form, "a", "commentary") + saying(form, text), **options)
    if tools:
        assert answer(form, calling(form, [ADD]), **options)[2] == [ADD]


@pytest.mark.slow
@every_format
def test_another_orchestrator_goes_on_from_any_event_with_the_same_pieces(form):
    reply = THOUGHTS[form] + saying(form, "a", "commentary") + calling(form, as_many_as_fit(form))
    prepared = prepare(admission(form), {"messages": ASK, "tools": TOOLS})
    first, checkpoints = admission(form).admit(prepared, "1-0", 4096), Checkpoints()
    began = {"seed": first.sampling.seed, "prompt_tokens": first.num_prompt_tokens}
    log = [StartEvent(**began, model="tiny", fingerprint="", checkpoint=checkpoints.record(first))]
    for token in tokens_of(form, first, reply):
        second = admission(form).admit(prepared, "1-0", 4096)
        Checkpoints().replay(second, log)
        for state in (first, second):
            state.commit([token], "bonus")
        piece = first.take()
        assert (piece, first.stats) == (second.take(), second.stats)
        log.append(tokens_event(piece, admission(form).detokenizer, checkpoints.record(first)))
    assert (first.sent(), first.finish_reason) == (second.sent(), "tool_calls")


@pytest.mark.slow
@every_format
def test_a_call_that_is_cut_short_gives_the_start_of_its_arguments(form):
    tokens = encode(form, calling(form, CALLS[:1]))
    whole = json.dumps(CALLS[0][1], ensure_ascii=False)
    for count in range(1, len(tokens) - 1, 5):
        text, _, calls, reason = play(form, start(form, max_tokens=count), tokens[:count])
        assert (text, reason) == ("", "length")
        assert all(whole.startswith(given) for _, given in calls)


HARD = st.sampled_from(
    [
        {},
        {"type": ["string", "integer", "null"], "maxLength": 2, "maximum": 5, "minimum": 0},
        {"enum": ["1", 2, "true", "None", "[", "a\n</parameter>", "", [1, "a"], {"a:b": None}]},
        {"type": "string", "pattern": "^a[0-9/]{2}$|^b$", "minLength": 2},
        {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
        {"type": "object", "patternProperties": {"^k[:,]?$": INTEGER}, "minProperties": 1},
        {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
    ]
)


def walk(form, grammar, random):
    """Takes a random way through the masks, which soon ends any text that is free."""
    endings = encode(form, '\n</parameter>\n<|"|>' if form == "gemma" else "\n</parameter>\n")
    tokens = []
    while not tokens or not grammar.allows(EOS):
        options = allowed(grammar)
        steps = [random.choice(options)]
        if len(options) > 100 and random.random() < 0.5:
            end = encode(form, random.choice(['"', ":", ">\n"]))
            end = random.choice([end, endings[-1:] if form == "gemma" else endings])
            steps = end if grammar.after_all(end).mask else steps
        tokens += steps
        grammar = grammar.after_all(steps)
    return [*tokens, EOS]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["xml", "gemma", "mistral with ids", "mistral list"])
@settings(max_examples=60)
@given(SCHEMAS | HARD, st.booleans(), st.integers())
def test_any_walk_through_the_grammar_gives_valid_calls(form, schema, is_whole, seed):
    tools = [tool("f", True, x=schema)]
    if is_whole and schema.get("type") == "object":
        tools[0]["function"]["parameters"] = schema
    options = {"tool_choice": "required", "chat_template_kwargs": {"enable_thinking": False}}
    state = start(form, tools=tools, **options)
    text, _, calls, reason = read(form, state, walk(form, state.grammar, Random(seed)), 3)
    assert (text, reason) == ("", "tool_calls")
    for _, arguments in calls:
        jsonschema.validate(arguments, tools[0]["function"]["parameters"])


@pytest.mark.parametrize("form", ["xml", "gemma", "mistral"])
def test_a_call_ends_reasoning_that_was_not_closed(form):
    thought = re.sub(r"hm.*", "hm", THOUGHTS[form], flags=re.DOTALL)
    assert answer(form, thought + calling(form, [ADD])) == ("", "hm", [ADD], "tool_calls")


@pytest.mark.parametrize(
    ("form", "chosen"),
    [
        ("xml", "<tool_call>re"),
        ("gemma", "<|tool_call>re"),
        ("mistral", "[TOOL_CALLS]re"),
        ("harmony", "  jre"),
    ],
)
def test_a_formats_fixed_text_is_forced(form, chosen):
    """The model chooses only not to reason, the start of the value, and harmony's content type."""
    tools = [tool("paint", colour={"enum": ["red", "blue"]})]
    grammar = start(form, tools=tools, tool_choice=named("paint")).grammar
    free = []
    for token in encode(form, calling(form, [("paint", {"colour": "red"})]))[:-1]:
        free += [token] * (grammar.forced != token)
        grammar = grammar.after(token)
    assert admission(form).card.tokenizer.decode(free) == chosen


def test_gemmas_label_is_forced_and_no_part_of_the_reasoning():
    grammar = start("gemma").grammar.after(encode("gemma", "<|channel>")[0])
    for token in encode("gemma", "thought\n"):
        assert grammar.forced == token
        grammar = grammar.after(token)
    assert grammar.forced is None
    off = {"tools": [], "chat_template_kwargs": {"enable_thinking": False}}
    assert answer("gemma", "<|channel>thought\n<channel|>a<turn|>", **off) == (
        "a",
        None,
        [],
        "stop",
    )


def test_gemmas_string_may_end_where_its_pattern_and_length_leave_no_letter():
    tools = [tool("f", True, x=STRING | {"pattern": "^( = [ab ])*$", "maxLength": 5})]
    reply = calling("gemma", calls := [("f", {"x": " = b"})])
    grammar = start("gemma", tools=tools).grammar
    for token in encode("gemma", reply):
        assert grammar.allows(token), grammar.error
        grammar = grammar.after(token)
    assert answer("gemma", reply.replace("= b", "= b\0"), tools=tools)[2] == calls


def test_gemmas_channel_is_no_text_after_the_answer_either():
    reply = "a<|channel>thought\n<channel|>b<channel|>"
    assert answer("gemma", reply, tools=[]) == ("ab", None, [], "stop")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12", "12"),
        (STRING, "", ""),
        (STRING, "\n a\n", "\n a\n"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": ["string", "null"]}, "[1]", "[1]"),
        ({}, '{"a": [false]}', {"a": [False]}),
        ({}, "False", False),
        (STRING | {"pattern": "1", "maxLength": 5000}, "12", "12"),
    ],
)
def test_the_schema_says_whether_an_xml_parameter_is_a_string(schema, text, value):
    reply = calling("xml", [("f", {"x": text})])
    assert answer("xml", reply, tools=[tool("f", x=schema)])[2] == [("f", {"x": value})]


@pytest.mark.slow
def test_a_large_request_keeps_the_types_of_its_xml_parameters():
    tools = [tool("f", x=STRING, y=INTEGER | {"description": " " * 40_000})]
    ask = {"messages": ASK, "tools": tools}
    admitting = admission(
        "xml", MODELS["xml"][0].replace("tools | tojson", "tools[0].function.description")
    )
    prepared = prepare(admitting, ask)
    assert prepared.request.tools[0].function.parameters is None  # it is an outline
    tokens = encode("xml", calling("xml", calls := [("f", {"x": "1", "y": 1})]))
    assert read("xml", admitting.admit(prepared, "1-0", 4096), tokens)[2] == calls


@pytest.mark.slow
@pytest.mark.parametrize("schema", [STRING, STRING | {"maxLength": 30}, {}])
def test_an_empty_xml_parameter_needs_no_line(schema):
    for value in ("", "</parameter", "</parameter>x"):
        reply = calling("xml", calls := [("f", {"x": value, "y": 1})]).replace("\n\n", "\n")
        assert answer("xml", reply, tools=[tool("f", x=schema, y=INTEGER)])[2] == calls


@pytest.mark.slow
@pytest.mark.parametrize(
    "schema", [{"minLength": 1}, {"pattern": "p"}, {"enum": ["a", "</parameter>"]}]
)
def test_no_xml_string_starts_with_its_end(schema):
    reply = calling("xml", [("f", {"x": "</parameter>"})])
    for text in reply, reply.replace("</parameter>\n", "", 1):
        assert not takes("xml", text, tools=[tool("f", x=STRING | schema)])


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{}, {"minLength": 1}, {"pattern": r"\S"}])
@pytest.mark.parametrize("value", [None, "None of\nthese", "a\n</parameter>."])
def test_an_optional_xml_string_with_a_long_limit_has_a_mask_at_every_token(keywords, value):
    tools = [tool("f", True, x={"type": ["string", "null"], "maxLength": 1000} | keywords)]
    reply = calling("xml", calls := [("f", {"x": value})])
    grammar = start("xml", tools=tools).grammar
    for token in encode("xml", reply):
        assert not grammar.error
        grammar = grammar.after(token)
    assert answer("xml", reply, tools=tools)[2] == calls


@pytest.mark.slow
@pytest.mark.parametrize("name", ["-n", '<|"|>-n<|"|>'])
def test_gemma_may_quote_a_name_that_is_no_identifier(name):
    reply = f"<|tool_call>call:f{{{name}:true}}<tool_call|>"
    tools = [tool("f", **{"-n": {"type": "boolean"}})]
    assert answer("gemma", reply, tools=tools)[2] == [("f", {"-n": True})]


def test_an_xml_call_may_lack_its_first_tag_and_end_in_a_newline():
    reply = calling("xml", [ADD]).removeprefix("<tool_call>\n").replace("<|im_end|>", "\n")
    assert answer("xml", f"<functional> {reply}") == ("<functional> ", None, [ADD], "tool_calls")
    assert not takes("xml", reply, tool_choice="none")


@pytest.mark.parametrize("form", ["mistral with ids", "mistral list"])
def test_mistral_need_not_write_an_id(form):
    reply = re.sub(r'\[CALL_ID\]\w+|, "id": "\w+"', "", calling(form, CALLS))
    assert "abcDEF123" not in reply
    assert answer(form, reply)[2] == CALLS


@pytest.mark.parametrize("kind", ["", " json", " <|constrain|>json", "<|constrain|>json"])
def test_harmony_may_name_the_tool_after_the_channel(kind):
    reply = f'<|channel|>commentary to=functions.add{kind}<|message|>{{"a": 12}}<|call|>'
    assert answer("harmony", reply) == ("", None, [ADD], "tool_calls")


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_harmony_may_call_from_its_analysis_channel(choice):
    reply = '<|channel|>analysis to=functions.add <|constrain|>json<|message|>{"a": 12}<|call|>'
    assert answer("harmony", reply, tool_choice=choice) == ("", None, [ADD], "tool_calls")


@pytest.mark.slow
@pytest.mark.parametrize("given", ['{"a":12}', '{\n  "a": 12\n}'])
def test_harmonys_arguments_may_have_other_whitespace_than_its_templates(given):
    reply = f"<|channel|>commentary to=functions.add<|message|>{given}<|call|>"
    assert answer("harmony", reply) == ("", None, [ADD], "tool_calls")
    assert not takes("harmony", reply.replace("12", "true"))


@pytest.mark.slow
@pytest.mark.parametrize("tools", [TOOLS, []], ids=["with tools", "alone"])
@pytest.mark.parametrize("first", ["<|channel|>commentary", "<|channel|>commentary to=assistant"])
def test_harmony_may_name_commentary_before_the_channel_that_it_means(tools, first):
    reply = first + THOUGHTS["harmony"] + first + saying("harmony", "a")
    assert answer("harmony", reply, tools=tools) == ("a", "hm", [], "stop")


@pytest.mark.parametrize(
    ("reply", "text", "reasoning"),
    [
        (THOUGHTS["harmony"] * 2 + "<|channel|>final<|message|>a<|return|>", "a", "hm\n\nhm"),
        (saying("harmony", "a", "commentary") + saying("harmony", "b"), "a\n\nb", None),
        ("<|channel|>commentary to=python<|message|>1+1<|call|>", "", "1+1"),
        (" the lazy dog", " the lazy dog", None),
    ],
)
def test_harmonys_channels_come_apart_without_a_grammar(reply, text, reasoning):
    assert answer("harmony", reply, tools=[]) == (text, reasoning, [], "stop")


@pytest.mark.parametrize(
    "constraint", [{"regex": "a+"}, {"choice": ["aa"]}, {"grammar": 'root ::= "a" "a"'}]
)
def test_any_constraint_holds_harmonys_final_channel_alone(constraint):
    options = constraint | {"tools": []}
    reply = THOUGHTS["harmony"] + saying("harmony", "aa") + "<|return|>"
    assert answer("harmony", reply, **options) == ("aa", "hm", [], "stop")
    assert not takes("harmony", saying("harmony", "b"), **options)
    begun = {
        "messages": [*ASK, {"role": "assistant", "content": "x"}],
        "continue_final_message": True,
    }
    assert answer("harmony", "aa", **options | begun) == ("aa", None, [], "stop")
    assert answer("harmony", "aa", **options, messages=None, prompt="?") == ("aa", None, [], "stop")


@pytest.mark.parametrize(("form", "name"), [("gemma", "a{b"), ("harmony", "a b")])
def test_a_name_that_the_format_cannot_end_is_refused(form, name):
    with pytest.raises(RequestError, match=r"^tools\[0\]\.function\.name: .*end a name at"):
        start(form, tools=[tool(name)])
