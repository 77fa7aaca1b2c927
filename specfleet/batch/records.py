"""A line of the output, in our form or OpenAI's. Later runs read it back."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

OPENAI_ID = "batch_req_specfleet_"
OPENINGS = (b'{"line": ', b'{"id": "' + OPENAI_ID.encode())

_DIGEST = re.compile(r"[0-9a-f]{32}(-[0-9]+)?")
# JSON allows these bare, but they command terminals, or end a line for `str.splitlines`.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class OutputRecord:
    """The answer to one line, or its error."""

    fields: dict[str, Any]

    @classmethod
    def parse(cls, data: bytes) -> Self | None:
        """Reads a line of the output. None if we did not write it."""
        try:
            record = cls(json.loads(data))
            if _DIGEST.fullmatch(record.digest) and (record.error or record.model):
                return record
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            pass
        return None

    @property
    def digest(self) -> str:
        """Names the request that it answers."""
        if self._is_openai:
            return str(self.fields["id"].partition(OPENAI_ID)[2])
        return str(self.fields["digest"])

    @property
    def error(self) -> str | None:
        if self._is_openai:
            error = self.fields["error"] or self.fields["response"]["body"].get("error")
            return error["message"] if error else None
        return self.fields["message"] if self.fields["type"] == "error" else None

    @property
    def model(self) -> str:
        """The model that answered. An error has none."""
        return str((self.fields["response"]["body"] if self._is_openai else self.fields)["model"])

    def at(self, number: int) -> "OutputRecord":
        """Returns the same record, for a request that has moved to another line."""
        return self if self._is_openai else OutputRecord(self.fields | {"line": number})

    def encode(self) -> bytes:
        text = json.dumps(self.fields, ensure_ascii=False)
        return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"

    @property
    def _is_openai(self) -> bool:
        return "custom_id" in self.fields
