"""A fleet that a test plays by hand, to control what each event holds and when it comes."""

import json
from itertools import count

from tests.support.fleet import Client, wait_until

START = {"type": "start", "model": "m", "fingerprint": "f", "seed": "1", "prompt_tokens": "9"}
PIECE = {"type": "tokens", "text": "a", "token_ids": "[1]", "reasoning": "hm"}
DONE = PIECE | {
    "type": "done",
    "finish_reason": "stop",
    "usage": '{"prompt_tokens": 9, "completion_tokens": 1}',
    "stats": '{"cached_tokens": 8}',
}


def error(code):
    return {"type": "error", "code": code, "retryable": "true", "message": "why"}


class Played(Client):
    def announce(self, ready, model="m"):
        record = {"ready": ready, "max_context": 8192, "model": model}
        self.redis.set(f"{self.namespace}:fleet", json.dumps(record))

    def received(self, number):
        key = f"{self.namespace}:requests"
        wait_until(lambda: self.redis.xlen(key) >= number)
        return [json.loads(fields["json"])["id"] for _, fields in self.redis.xrange(key)]

    def request(self):
        """Waits for a request that was not given before."""
        self._num_given = getattr(self, "_num_given", 0) + 1
        self.received(self._num_given)
        _, fields = self.redis.xrange(f"{self.namespace}:requests")[self._num_given - 1]
        return json.loads(fields["json"])

    def write(self, request_id, *events):
        entries = self.redis.xrange(f"{self.namespace}:requests")
        (entry_id,) = [at for at, body in entries if json.loads(body["json"])["id"] == request_id]
        for number, own in zip(count(len(self.entries(request_id)) + 1), events):
            event = own | {"entry_id": entry_id} if number == 1 else own
            self.redis.xadd(f"{self.namespace}:results:{request_id}", event, id=f"{number}-0")

    def cancelled(self):
        return {fields["id"] for _, fields in self.redis.xrange(f"{self.namespace}:cancel")}


def events_of(*parts, finish_reason="stop", **ending):
    """A whole result. Each part is a piece's fields, with `call` for (name or None, arguments)."""
    pieces, calls = [], []
    for part in parts:
        piece = {"type": "tokens", "text": "", "token_ids": "[1]"} | part
        if call := piece.pop("call", None):
            name, arguments = call
            given = {"function": {"arguments": arguments}}
            if name:
                given = {"id": f"call_{len(calls)}", "type": "function"}
                given["function"] = {"name": name, "arguments": arguments}
                calls.append(json.loads(json.dumps(given)))
            else:
                calls[-1]["function"]["arguments"] += arguments
            piece["tool_calls"] = json.dumps([{"index": len(calls) - 1} | given])
        pieces.append(piece)
    whole = {key: "".join(one.get(key, "") for one in pieces) for key in ("text", "reasoning")}
    whole |= {"tool_calls": json.dumps(calls), "finish_reason": finish_reason}
    whole["token_ids"] = json.dumps([1] * len(pieces))
    whole["usage"] = json.dumps({"prompt_tokens": 9, "completion_tokens": len(pieces)})
    return [START, *pieces, DONE | whole | ending]
