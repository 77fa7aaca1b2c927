"""What formats share that write strings and names as they are, where JSON would escape them.

llguidance's JSON compiler cannot write such a string, so its keywords become a terminal here.
"""

import re
from abc import ABC, abstractmethod

from specfleet_common.errors import RequestError
from specfleet_common.grammar.schema.formats import FORMAT_PATTERNS
from specfleet_common.grammar.schema.regex import as_whole_match
from specfleet_orchestrator.prompt.calls.any_order import Json, Writer
from specfleet_orchestrator.prompt.calls.terms import ANY_TEXT, literal, one_of, regex

# The alternatives of the schema `true`.
ANY_VALUE: list[Json] = [
    {"type": "string"},
    {"type": "number"},
    {"enum": [True, False, None]},
    {"type": "array", "prefixItems": [], "items": True},
    {"type": "object", "properties": {}, "required": [], "additionalProperties": True},
]


def constants(option: Json) -> list[object]:
    return [option["const"]] if "const" in option else list(option.get("enum", ()))


def string_terminal(schema: Json) -> str:
    """Gives the terminal for the text of a string that `rewrite_schema` has written."""
    terms = []
    for part in (schema, *schema.get("allOf", ())):
        if "minLength" in part or "maxLength" in part:
            terms.append(f"/(?s:.){{{part.get('minLength', 0)},{part.get('maxLength', '')}}}/")
        if "pattern" in part:
            terms.append(regex(as_whole_match(part["pattern"])))
        if "format" in part:
            terms.append(regex(FORMAT_PATTERNS[part["format"]]))
    return f"({' & '.join(terms)})" if terms else ANY_TEXT


class UnquotedWriter(Writer, ABC):
    """Writes every object itself, also one whose names follow patterns or are counted."""

    @abstractmethod
    def _other_member(self, name: str, keys: str, schema: Json | bool) -> str:
        """Gives the term for a member whose key is any of the terminal `keys`."""

    def _any_object(self, name: str, schema: Json) -> str:
        if not any(re.fullmatch("m..Properties", keyword) for keyword in schema):
            return self._object(name, schema)
        # Only an object with no optional property is counted.
        members = [self._member(key, schema["properties"][key]) for key in schema["required"]]
        low = max(0, schema.get("minProperties", 0) - len(members))
        room = schema["maxProperties"] - len(members) if "maxProperties" in schema else None
        other = self._unlisted(name, schema) if room != 0 else ""
        if low and not other:
            raise RequestError("invalid_request", "'minProperties' asks for names that it bars")
        body = f" {self._comma} ".join(members)
        if other and members:
            body += f" ({self._comma} {other}){{{low},{room or ''}}}"
        elif other:
            more = "" if room == 1 else f"({self._comma} {other}){{0,{room - 1 if room else ''}}}"
            body = f"({other} {more}){'?' * (not low)}"
        return f"{self._open} {body} {self._close}"

    def _unlisted(self, name: str, schema: Json) -> str:
        """Beside patterns, only names that match one are written: a pattern has no complement."""
        patterns = schema.get("patternProperties", {})
        kinds = [(regex(as_whole_match(pattern)), value) for pattern, value in patterns.items()]
        listed = f" & ~{one_of(map(literal, schema['properties']))}" if schema["properties"] else ""
        members = [
            self._other_member(f"{name.upper()}_KEY{place}", keys + listed, value)
            for place, (keys, value) in enumerate(
                kinds or [(ANY_TEXT, schema["additionalProperties"])]
            )
            if value is not False
        ]
        return one_of(members) if members else ""
