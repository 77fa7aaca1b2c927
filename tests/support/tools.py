"""A tokenizer and a template for each format of tool calls, and some tools."""

from tests.support import models, templates

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
)
_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
_OPENING = "<|im_start|>assistant\n"
HERMES_CALLS = (
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}"
)
LLAMA_CALLS = (
    "{% if 'tool_calls' in m %}"
    "{% if m.tool_calls | length != 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
    '{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", '
    '"parameters": {{ f.arguments | tojson }}}{% endif %}'
)
FORMATS = ("hermes", "hermes in text", "list", "llama3")


def tokenizer_for(form):
    """Some of its tokens straddle the borders of a call."""
    tokenizer = models.byte_level_tokenizer([*models.CORPUS, '>[{" "}}, "}}]</ ": {" .<'] * 2)
    if form in templates.MODELS:
        tokenizer.chat_template, added, special = templates.MODELS[form]
        tokenizer.add_tokens(added)
        tokenizer.add_tokens(special, special_tokens=True)
        return tokenizer
    tokenizer.add_tokens(["<think>", "</think>"])
    if form == "hermes":
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    if form == "llama3":
        tokenizer.add_tokens(["<|python_tag|>"], special_tokens=True)
    if form != "list":
        calls = LLAMA_CALLS if form == "llama3" else HERMES_CALLS
        tokenizer.chat_template = _TOOLS + _TURNS.replace("CALLS", calls) + _OPENING
    return tokenizer


def written(form, calls):
    """The calls, each a name and JSON text, as a model of that format writes them."""
    key = "parameters" if form == "llama3" else "arguments"
    objects = [f'{{"name": "{name}", "{key}": {arguments}}}' for name, arguments in calls]
    if form == "list":
        return f"<tool_call>[{', '.join(objects)}]</tool_call>"
    if form == "llama3":
        return "<|python_tag|>" + "; ".join(objects)
    return "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in objects)


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": "d", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def named(name):
    return {"type": "function", "function": {"name": name}}
