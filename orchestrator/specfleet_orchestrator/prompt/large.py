"""What a child process does with a large entry, whose objects never reach the orchestrator."""

import gc
import pickle
import sys
from dataclasses import replace

from specfleet_common.errors import RequestError
from specfleet_common.protocol.chat import ChatMessage, Function, Tool
from specfleet_common.protocol.entry import Fields, Submission, read_entry
from specfleet_common.protocol.request import NamedSchema, Request
from specfleet_orchestrator.prompt.preparer import Preparer, Prompt

# As much as a trace shows of a prompt.
_SHOWN_MESSAGES = 100
_SHOWN_LENGTH = 2**14


def load_preparer(pickled: bytes) -> Preparer:
    # transformers would import torch, which costs seconds and 200 MB, only because it is there.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    preparer: Preparer = pickle.loads(pickled)
    preparer.encoder.warm_up()
    gc.disable()  # a child ends after one call, and collecting would double its time
    return preparer


def read_outline(preparer: Preparer, fields: Fields, size: int) -> Submission:
    submission = read_entry(fields, size, preparer.max_context)
    if isinstance(submission.request, Request):
        return replace(submission, request=outline_of(submission.request))
    return submission


def prepare_entry(preparer: Preparer, fields: Fields, sent_at: float) -> Prompt:
    """Reads the entry again, which is no slower than carrying its objects between processes."""
    if isinstance(request := read_entry(fields).request, RequestError):
        raise request
    return preparer.prepare(request, sent_at)


def outline_of(request: Request) -> Request:
    """Cuts a request down to its settings, the kind of its constraint, and its tools' names."""
    messages = (request.messages or [])[-_SHOWN_MESSAGES:]
    length = _SHOWN_LENGTH // max(1, len(messages))
    cut: dict[str, object] = {
        "messages": [
            ChatMessage(role=one.role, content=(one.content or "")[:length]) for one in messages
        ],
        "tools": [Tool(function=Function(name=tool.function.name)) for tool in request.tools],
        "chat_template_kwargs": {},
        "stop_token_ids": [],
        "logit_bias": {},
        "metadata": None,
        "prediction": "",
        "choice": [""],
    }
    for name in ("prompt", "prompt_token_ids", "regex", "grammar"):
        cut[name] = (getattr(request, name) or "")[:_SHOWN_LENGTH]
    if (wanted := request.response_format) and wanted.json_schema:
        cut["response_format"] = wanted.model_copy(update={"json_schema": NamedSchema(schema=True)})
    given = {name: value for name, value in cut.items() if getattr(request, name) is not None}
    return request.model_copy(update=given)
