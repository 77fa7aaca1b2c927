"""Small chat templates that write calls as some models' own do, and are as strict as those."""

_TOOLS = "{{ tools | tojson if tools }}"
_EACH = "{% for m in messages %}"
_CALLS = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
_END = "{% endfor %}"


def _refuse(when):
    return "{% if " + when + " %}{{ raise_exception('no') }}{% endif %}"


def _open(text):
    return "{% if add_generation_prompt %}{{ '" + text + "' }}{% endif %}"


_XML = (
    f"{_TOOLS}{_EACH}"
    "<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>\n\n{% endif %}"
    f"{{{{ m.content }}}}{_CALLS}"
    "{{ '\\n' if not loop.first }}<tool_call>\n<function={{ f.name }}>\n"
    "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n"
    f"</parameter>\n{_END}</function>\n</tool_call>{_END}<|im_end|>{_END}"
) + _open("<|im_start|>assistant\\n")

# It asks for Hermes's calls, prints its tools in Python, and has no place for a call.
_SMOL = (
    '{% if tools %}{{ tools }} <tool_call>{"name": NAME, "arguments": {...}}</tool_call>{% endif %}'
    f"{_EACH}<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}<|im_end|>{_END}"
) + _open("<|im_start|>assistant\\n")

_GEMMA = (
    "{% macro show(x) %}"
    '{% if x is string %}<|"|>{{ x }}<|"|>'
    "{% elif x is mapping %}{{ '{' }}{% for key in x | sort %}{{ key }}:{{ show(x[key]) }}"
    "{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is iterable %}[{% for item in x %}{{ show(item) }}{{ ',' if not loop.last }}"
    "{% endfor %}]{% else %}{{ x if x is none else x | tojson }}{% endif %}{% endmacro %}"
    f"{_TOOLS}{_EACH}"
    "{% if loop.first or not loop.previtem.tool_responses %}<|turn>{{ m.role }}\n{% endif %}"
    "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    f"{_CALLS}<|tool_call>call:{{{{ f.name }}}}{{{{ show(f.arguments) }}}}<tool_call|>{_END}"
    "{% for r in m.tool_responses or [] %}<|tool_response>{{ r.name }}={{ r.response }}"
    f"{_END}{{{{ m.content }}}}"
    "{% if m.content or not m.tool_calls %}<turn|>"
    "{% elif not m.tool_responses %}<|tool_response>{% endif %}"
    f"{_END}"
    "{{ '<|turn>assistant\\n' if add_generation_prompt and not messages[-1].tool_responses }}"
)

_HARMONY = (
    "effort={{ reasoning_effort or 'medium' }}"
    "{% for tool in tools or [] %}{{ tool.function.description }}"
    "{% for p in tool.function.parameters.properties.values() if p.enum and 'default' in p %}"
    f"{{{{ 'default=' + p.default }}}}{_END}{_END}{_EACH}"
    + _refuse("m.tool_calls and (m.tool_calls | length > 1 or m.content and m.thinking)")
    + "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    f"{{% endif %}}<|start|>{{{{ m.role }}}}{_CALLS}"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}"
    f"<|message|>{{{{ m.content }}}}<|end|>{_END}{_END}"
) + _open("<|start|>assistant")


def _mistral(calls, system="{{ system }}"):
    """Its users and assistants alternate, calls and results aside. Its ids have nine letters."""
    return (
        "{% set has_system = messages[0].role == 'system' %}"
        "{% set system = messages[0].content if has_system else '' %}"
        "{% set messages = messages[1:] if has_system else messages %}"
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        + _refuse("m.role != loop.cycle('user', 'assistant') or not m.content")
        + f"{_END}{_TOOLS}{system}{_EACH}"
        + "{% for id in [m.tool_call_id] if m.role == 'tool' %}"
        + _refuse("not (id | length == 9 and id.isalnum())")
        + "[RESULT]{{ id }}={% endfor %}{{ '[INST]' if m.role == 'user' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for block in m.content %}"
        "{{ '[THINK]' + block.thinking + '[/THINK]' if block.thinking else block.text }}"
        f"{_END}{{% endif %}}{_CALLS}"
        + _refuse("not (call.id | length == 9 and call.id.isalnum())")
        + f"{calls}{_END}{{{{ '<|im_end|>' if m.role == 'assistant' }}}}{_END}"
    )


_IN_A_LIST = (
    "{{ '[TOOL_CALLS][' if loop.first else ', ' }}"
    '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}, "id": "{{ call.id }}"}'
    "{{ ']' if loop.last }}"
)
_WITH_ID = "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"

# Formats that can share a tokenizer do, since each tokenizer takes a fork server.
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_CHANNELS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
_CHANNELS += ["<|return|>", "<|call|>"]
_BRACKETS = ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[INST]", "[RESULT]", "[THINK]", "[/THINK]"]
_GEMMAS = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"]

# Each has a template, added tokens and special tokens.
MODELS = {
    "xml": (_XML, _TAGS, _CHANNELS),
    "smol": (_SMOL, _TAGS, _CHANNELS),
    "harmony": (_HARMONY, _TAGS, _CHANNELS),
    "gemma": (_GEMMA, _GEMMAS, ["<|turn>", "<turn|>"]),
    "mistral": (_mistral(_WITH_ID.replace("[CALL_ID]{{ call.id }}", "")), [], _BRACKETS),
    "mistral with ids": (_mistral(_WITH_ID), [], _BRACKETS),
    "mistral list": (
        _mistral(_IN_A_LIST, "{{ system if messages[-1].role == 'user' }}"),
        [],
        _BRACKETS,
    ),
}
