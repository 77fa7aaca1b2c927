"""The requests that a run sends: a JSONL file, or one of the two that ship."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specfleet.bench.record import Case
from specfleet.console.files import parse_json, read_text
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.protocol.entry import read_entry

Body = dict[str, Any]

SHIPPED = ("chat", "json")
_SHIPPED_FOLDER = Path(__file__).with_name("workloads")
_DEFAULTS = {"temperature": 0, "seed": 0, "max_tokens": 256}
# These say who sends a request and where its answer goes, which is the benchmark's business.
_OURS_TO_SET = ("id", "reply_to", "metadata", "traceparent", "model")
_WARM_UP_TEXT = "Count from one to twenty in words."
_WARM_UP_TOKENS = 24
_WARM_UP_SCHEMA = {
    "type": "object",
    "properties": {"words": {"type": "array", "items": {"type": "string"}}},
    "required": ["words"],
}


@dataclass(frozen=True)
class Workload:
    """The requests of a run: each one's body, and its case in the record."""

    name: str
    bodies: list[Body]
    cases: list[Case]

    def warm_up(self) -> list[Body]:
        """Makes a request of each kind that the workload holds, with none of its text."""
        kinds: dict[tuple[bool, bool], Body] = {}
        for body, case in zip(self.bodies, self.cases, strict=True):
            request: Body = _DEFAULTS | {"max_tokens": _WARM_UP_TOKENS}
            if "messages" in body:
                request["messages"] = [{"role": "user", "content": _WARM_UP_TEXT}]
            else:
                request["prompt"] = _WARM_UP_TEXT
            if case.is_json:
                named = {"name": "words", "schema": _WARM_UP_SCHEMA}
                request["response_format"] = {"type": "json_schema", "json_schema": named}
            kinds["messages" in body, case.is_json] = request
        return list(kinds.values())


def read_workload(name: str, max_tokens: int | None, cache_salt: str | None = None) -> Workload:
    file = _SHIPPED_FOLDER / f"{name}.jsonl" if name in SHIPPED else Path(name)
    requests = [
        _read_request(line, number, f"{file}, line {number}", max_tokens)
        for number, line in enumerate(read_text(file).split("\n"), 1)
        if line.strip()
    ]
    if not requests:
        raise FatalError(f"{file} holds no requests")
    shared = {"cache_salt": cache_salt} if cache_salt else {}
    return Workload(
        file.name, [shared | body for body, _ in requests], [case for _, case in requests]
    )


def _read_request(line: str, number: int, where: str, max_tokens: int | None) -> tuple[Body, Case]:
    given = parse_json(line, where)
    if not isinstance(given, dict):
        raise FatalError(f"{where}: should be a JSON object")
    fields = {k: v for k, v in given.items() if v is not None and k not in _OURS_TO_SET}
    body: Body = _DEFAULTS | fields
    request = read_entry([(b"json", json.dumps(body).encode())]).request
    if isinstance(request, RequestError):
        raise FatalError(f"{where}: {request}")
    if max_tokens:
        body["max_tokens"] = min(fields.get("max_tokens", max_tokens), max_tokens)
        if request.min_tokens > max_tokens:
            body["min_tokens"] = max_tokens
    is_greedy = request.temperature == 0
    follows_the_tree = request.verification == "rejection" and not is_greedy
    may_vary = follows_the_tree or request.jump_forward == "respell"
    return body, Case(
        label=str(given.get("id") or f"line {number}"),
        is_json=request.constraint_field == "response_format",
        same_for="nobody" if may_vary else "all" if is_greedy else "fleet",
    )
