"""Takes a request through admission's steps, as its lifecycle does; and some large chats."""

import asyncio

from specfleet_common.errors import RequestError
from specfleet_common.protocol.entry import encode_request
from specfleet_orchestrator.prompt.admission import Prepared

HI = {"role": "user", "content": "Hi"}


def history(num_calls, arguments="{}"):
    """A question, one turn with this many calls, and their results."""
    ids = [f"c{n}" for n in range(num_calls)]
    calls = [{"id": id_, "function": {"name": "f", "arguments": arguments}} for id_ in ids]
    results = [{"role": "tool", "tool_call_id": id_, "content": "ok"} for id_ in ids]
    return [HI, {"role": "assistant", "tool_calls": calls}, *results]


def with_arguments(arguments):
    return history(1, arguments)


async def preparing(admission, body, sent_at=0.0):
    data = encode_request(body)
    submission = await admission.read([(b"json", data)], len(data))
    if isinstance(request := submission.request, RequestError):
        raise request
    prompt = await admission.prompt(submission, sent_at)
    return Prepared(request, prompt, await admission.grammar(request, prompt))


def prepare(admission, body, sent_at=0.0):
    return asyncio.run(preparing(admission, body, sent_at))
