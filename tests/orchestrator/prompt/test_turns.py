"""Chats as agents write them, under templates that are strict about turns."""

import pytest

from specfleet_common.protocol.request import Request
from specfleet_orchestrator.prompt.chat_template import ChatTemplate
from tests.support import models

SHOW = "[{{ m.role[0] }}:{{ m.content }}]"
REFUSE = "{{ raise_exception('no') }}"
LATE = "m.role == 'system' and not loop.first"
RUN = "not loop.first and loop.previtem.role == m.role"
ROLES = {"s": "system", "u": "user", "a": "assistant"}


@pytest.mark.parametrize(
    ("when", "then", "prompt"),
    [
        ("false", "", "[s:0][s:1][u:2][u:3][s:4][a:5][u:6]"),
        (LATE, REFUSE, "[s:0 1][u:2][u:3][u:4][a:5][u:6]"),
        (LATE, "", "[s:0 1][u:2][u:3][u:4][a:5][u:6]"),
        (f"({LATE}) or ({RUN})", REFUSE, "[s:0 1][u:2 3 4][a:5][u:6]"),
        (f"m.role == 'system' or ({RUN})", REFUSE, "[u:0 1 2 3 4][a:5][u:6]"),
    ],
)
def test_every_message_is_shown_with_as_little_change_as_the_template_allows(when, then, prompt):
    body = f"{{% if {when} %}}{then}{{% else %}}{SHOW}{{% endif %}}"
    source = f"{{% for m in messages %}}{body}{{% endfor %}}"
    messages = [{"role": ROLES[role], "content": str(n)} for n, role in enumerate("ssuusau")]
    request = Request.model_validate({"messages": messages})
    rendered = ChatTemplate(models.byte_level_tokenizer(), source).render(request, 0)
    assert rendered == prompt.replace(" ", "\n\n")
