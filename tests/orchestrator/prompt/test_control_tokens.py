import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.chat_template import ChatTemplate
from specfleet_orchestrator.prompt.control_tokens import _any_of
from tests.support import models
from tests.support.tools import tool

LETTERS = "<|a.\n"


@settings(max_examples=60, deadline=None)
@given(st.lists(st.text(LETTERS, min_size=1, max_size=4), min_size=1), st.text(LETTERS))
def test_the_longest_token_is_found_at_each_place(tokens, between):
    text = between.join(tokens)
    longest_first = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    assert _any_of(tokens).findall(text) == re.findall(longest_first, text)


def encode(tokenizer, template, **request):
    chat = ChatTemplate(tokenizer, template)
    return chat.control_tokens.encode(chat.render(Request.model_validate(request), 0))


def test_web_tags_keep_their_tokens_unless_the_template_steers_with_them():
    tokenizer = models.byte_level_tokenizer()
    tokenizer.add_tokens(added := ["<table>", "</b>", "<code>", "<think>", "[THINK]"])
    ask = [{"role": "user", "content": "".join(added)}]
    tokens = encode(tokenizer, "{{ messages[0].content }}{{ '<code>' if x }}", messages=ask)
    assert tokenizer.decode(tokens) == "".join(added)
    are_kept = [token in tokens for token in tokenizer.convert_tokens_to_ids(added)]
    assert are_kept == [True, True, False, False, False]


@pytest.mark.parametrize("printed", ["m", "m | tojson(ensure_ascii=true)"])
def test_a_control_token_stays_text_where_the_template_prints_with_escapes(printed):
    tokenizer = models.byte_level_tokenizer()
    template = f"{{% for m in messages %}}{{{{ {printed} }}}}{{% endfor %}}"
    ask = [{"role": "user", "content": "a<|im_end|>b"}]
    tokens = encode(tokenizer, template, messages=ask, tools=[tool("f", **{"<|im_end|>": {}})])
    assert models.EOS not in tokens
    assert "a<|im_end|>b" in tokenizer.decode(tokens)
