"""Reads the fields of a request entry: flat text, or one `json` or `msgpack` object."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgpack

from specfleet_common.errors import RequestError, first_line, invalid, quote, too_large
from specfleet_common.protocol.prediction import is_wrapped
from specfleet_common.protocol.raw_json import dump_json
from specfleet_common.protocol.request import (
    MAX_COUNTED_TOKENS,
    Request,
    digest_of,
    is_valid_id,
    validate_request,
)
from specfleet_common.protocol.unpacking import unpack

MAX_ENTRY_BYTES = 8 * 2**20
MAX_FIELDS = 256
MAX_NESTING = 128
# These take a byte or two each in an entry, and far more memory and time once they are read.
MAX_NODES = 250_000  # lists, objects and their keys
MAX_ITEMS = 2**21  # in lists
# They say where an error goes, so they are read even from an entry that is too large.
ADDRESS_FIELDS = (b"id", b"reply_to")

Fields = Sequence[tuple[bytes, bytes]]

NUMBER_FIELDS = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "top_logprobs"),
    *("timeout_s", "priority", "prompt_logprobs"),
)
_BOOLEANS = (
    *("ignore_eos", "logprobs", "parallel_tool_calls", "clip_max_tokens", "return_prompt"),
    *("continue_final_message", "add_generation_prompt", "add_special_tokens", "tokenize_only"),
    *("store", "return_origins"),
)
_JSON_TEXT = (
    *("messages", "prompt_token_ids", "stop_token_ids", "chat_template_kwargs"),
    *("logit_bias", "response_format", "choice", "tools"),
)
_SHORT_INPUT = 1024
_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Submission:
    """A decoded entry: its request or its refusal, and whatever says where the answer goes."""

    id: str | None
    digest: str
    metadata: str | None
    request: Request | RequestError
    reply_to: str | None
    # Those of a large entry, whose `request` is then only an outline.
    fields: Fields | None = None
    size: int = 0


class _SizeCount:
    """A running count of an entry's values, which refuses one that has too many."""

    def __init__(self) -> None:
        self._nodes = self._items = 0

    def add(self, name: str, container: Sized, *, is_object: bool) -> None:
        self._nodes += 1 + len(container) * is_object
        self._items += len(container) * (not is_object)
        if self._nodes > MAX_NODES or self._items > MAX_ITEMS:
            raise too_large(
                name,
                f"an entry holds at most {MAX_NODES} lists, objects and keys, "
                f"and {MAX_ITEMS} items in lists",
            )


def read_entry(fields: Fields, size: int = 0, max_context: int | None = None) -> Submission:
    """Decodes and checks an entry. `size` is that of the whole, if `fields` is only a part."""
    body: dict[str, Any] = {}
    request: Request | RequestError
    digest: str | None
    metadata = None
    is_plain = False
    try:
        _read_body(fields, size, body)
        check_counts(body, max_context)
        _check_values(body)
        is_plain = True
        request = validate_request(body)
        digest = request.digest()
    except RequestError as error:
        request = error
        digest = digest_of(body) if is_plain else None
    if body.get("metadata") is not None:
        with suppress(RequestError):
            _check_plain("metadata", body["metadata"], _SizeCount())
            metadata = _metadata_text(body["metadata"], fields)
    reply_to = body.get("reply_to")
    return Submission(
        id=body["id"] if is_valid_id(body.get("id")) else None,
        digest=digest or hashlib.sha256(msgpack.packb(fields)).hexdigest()[:32],
        metadata=metadata,
        request=request,
        reply_to=reply_to if isinstance(reply_to, str) and _NAME.fullmatch(reply_to) else None,
        size=size,
    )


def check_counts(body: Mapping[str, Any], max_context: int | None) -> None:
    """Refuses an input by its number of ids, or of messages and calls, which take a token each.

    It spares checking them one by one. A short input gets the better message of later checks.
    """
    if not max_context:
        return
    most = max(max_context, MAX_COUNTED_TOKENS if body.get("tokenize_only") else _SHORT_INPUT)
    if isinstance(ids := body.get("prompt_token_ids"), list) and len(ids) > most:
        raise cannot_fit("prompt_token_ids", f"its {len(ids)} tokens", max_context)
    if isinstance(messages := body.get("messages"), list):
        calls = (one.get("tool_calls") for one in messages if isinstance(one, dict))
        count = len(messages) + sum(len(some) for some in calls if isinstance(some, list))
        if count > most:
            raise cannot_fit("messages", f"{count} messages and tool calls", max_context)


def cannot_fit(field: str, what: str, max_context: int) -> RequestError:
    problem = f"{what} cannot fit the context of {max_context} tokens"
    return RequestError("too_large", problem, field, "context")


def encode_request(request: object) -> bytes:
    """Writes an entry's `json` field. Half a surrogate pair is escaped, to be refused by name."""
    return dump_json(request)


def read_request(request: object) -> Submission:
    """Reads a request as the fleet would, once it was sent."""
    return read_entry([(b"json", encode_request(request))])


def number_from_text(text: str) -> int | float | str:
    """Reads a number field. Text that is no number is left for validation to refuse."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text


def _read_body(fields: Fields, size: int, body: dict[str, Any]) -> None:
    """Fills `body` as far as possible before it raises, so that an error finds its reader."""
    body.update(
        (name.decode(), value.decode(errors="replace"))
        for name, value in fields
        if name in ADDRESS_FIELDS
    )
    if (size := size or sum(len(name) + len(value) for name, value in fields)) > MAX_ENTRY_BYTES:
        raise RequestError("too_large", f"the entry has {size} bytes; at most {MAX_ENTRY_BYTES}")
    if len(fields) > MAX_FIELDS:
        raise _too_many_fields()
    packed = [name.decode() for name, _ in fields if name in (b"json", b"msgpack")]
    if not packed:
        _read_flat(fields, body)
    elif len(fields) == 1:
        body.update(_read_object(packed[0], fields[0][1]))
    else:
        raise invalid(packed[0], "holds the whole request, so it should be the only field")
    if len(body) > MAX_FIELDS:
        raise _too_many_fields()


def _check_values(body: dict[str, Any]) -> None:
    sizes = _SizeCount()
    for key, value in body.items():
        _check_plain("field name", key, sizes)
        _check_plain(key, value, sizes)


def _read_object(form: str, data: bytes) -> dict[str, Any]:
    try:
        value = json.loads(data) if form == "json" else _unpack(data)
    except (RecursionError, msgpack.StackError):
        raise _too_deep(form) from None
    except (ValueError, msgpack.UnpackException) as error:
        raise invalid(form, f"cannot be read: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise invalid(form, f"should hold an object, got {quote(value)}")
    return value


def _unpack(data: bytes) -> object:
    """Reads msgpack. Integer keys, as `logit_bias` may have, become text as they would in JSON."""
    sizes = _SizeCount()

    def to_list(items: list[object]) -> list[object]:
        sizes.add("msgpack", items, is_object=False)
        return items

    def to_dict(pairs: list[tuple[object, object]]) -> dict[str, object]:
        sizes.add("msgpack", pairs, is_object=True)
        if any(type(key) not in (str, int) for key, _ in pairs):
            raise ValueError("a key is neither text nor an integer")
        return {str(key): value for key, value in pairs}

    def refuse(*_: object) -> None:
        raise ValueError("it holds an extension type, which JSON does not have")

    hooks = {"list_hook": to_list, "object_pairs_hook": to_dict, "ext_hook": refuse}
    return unpack(data, strict_map_key=False, **hooks)


def _read_flat(fields: Fields, body: dict[str, Any]) -> None:
    seen = set()
    problems = []
    for raw_name, raw_value in fields:
        name = raw_name.decode(errors="backslashreplace")
        if name in seen:
            problems.append(invalid(name, "is given twice"))
        seen.add(name)
        try:
            body[name] = _from_text(name, raw_value.decode())
        except UnicodeDecodeError as error:
            problems.append(invalid(name, f"is not UTF-8 at byte {error.start}"))
        except RecursionError:
            problems.append(_too_deep(name))
        except ValueError as error:
            problems.append(invalid(name, f"should be JSON text: {first_line(error)}"))
    if problems:
        raise problems[0]


def _from_text(name: str, text: str) -> object:
    """Converts a flat field. Text that does not convert is left for validation to refuse."""
    if name in _JSON_TEXT or (name == "tool_choice" and text.lstrip().startswith(("{", '"'))):
        return json.loads(text)
    if name in _BOOLEANS:
        return _TRUTH.get(text.lower(), text)
    if name in NUMBER_FIELDS:
        return number_from_text(text)
    if name == "prediction":
        with suppress(ValueError, RecursionError):
            if is_wrapped(value := json.loads(text)):
                return value
    if name in ("stop", "metadata"):
        # Either may be plain text: the stop string `[1]` is no list of stop strings.
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
            if name == "metadata" and isinstance(value, dict | list):
                return value
            if isinstance(value, list) and all(isinstance(item, str) for item in value):
                return value
    return text


def _check_plain(name: str, value: object, sizes: _SizeCount, depth: int = 0) -> None:
    """Refuses what JSON in UTF-8 could not write back."""
    if depth > MAX_NESTING:
        raise _too_deep(name)
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise invalid(name, f"holds half a surrogate pair at {error.start}") from None
    elif isinstance(value, dict | list):
        sizes.add(name, value, is_object=isinstance(value, dict))
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            kind = type(item)
            if not (kind is int or (kind is str and item.isascii())):  # most need no call
                _check_plain(name, item, sizes, depth + 1)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise invalid(name, f"should be a finite number, got {value}")
    elif value is not None and not isinstance(value, int):
        raise invalid(name, f"holds a value that JSON does not have: {quote(value)}")


def _metadata_text(metadata: object, fields: Fields) -> str:
    if (as_sent := dict(fields).get(b"metadata")) is not None:
        return as_sent.decode(errors="replace")
    return metadata if isinstance(metadata, str) else json.dumps(metadata, ensure_ascii=False)


def _too_deep(name: str) -> RequestError:
    return too_large(name, f"nested deeper than {MAX_NESTING} levels")


def _too_many_fields() -> RequestError:
    return RequestError("too_large", f"the entry has more than {MAX_FIELDS} fields")
