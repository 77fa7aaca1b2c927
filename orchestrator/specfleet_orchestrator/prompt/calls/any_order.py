"""Writes a tool's arguments as Lark in which an object's properties come in any order, each once.

llguidance's `%json` keeps the schema's order, so a model that has written a later property can no
longer write an earlier one, and leaves it out. Here a rule's parameter has a bit for each property
that has been written. For a required `a` and an optional `b`:

    object: "{" member::0x0
    member::_: "\\"a\\"" ": " @a rest::set_bit(0)  %if bit_clear(0)
             | "\\"b\\"" ": " @b rest::set_bit(1)  %if bit_clear(1)
    rest::_: ", " member::_  %if not(is_ones([0:2]))
           | "}"             %if is_ones([0:1])

Objects and arrays are written so. Every other value is left to llguidance's JSON compiler.
Formats whose arguments are not JSON change the parts of `Writer` that spell them.
"""

import json
from typing import Any

from specfleet_common.errors import RequestError
from specfleet_common.grammar.constraint import MAX_SOURCE_BYTES
from specfleet_orchestrator.prompt.calls.terms import literal

Json = dict[str, Any]

GROUP_SIZE = 64  # the bits of a parameter
# Each of `prefixItems` is a rule within the last, and llguidance's stack overflows at 2,500 deep.
_MAX_PREFIX_ITEMS = 500

_PREFIX = "#/$defs/"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "prefixItems", "items", "minItems", "maxItems"}
_STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'


class Values:
    """The schemas that are left to llguidance, as named grammars that all the tools share."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._size = 0
        self.grammars: list[Json] = []

    def term(self, schema: Json) -> str:
        text = json.dumps(schema)
        if text not in self._names:
            self._size += len(text)
            if self._size > MAX_SOURCE_BYTES:  # each holds a copy of all that it refers to
                raise RequestError("too_large", f"expands to over {MAX_SOURCE_BYTES:,} bytes")
            self._names[text] = f"value{len(self._names)}"
            self.grammars.append({"name": self._names[text], "json_schema": schema})
        return f"@{self._names[text]}"


def _is_plain_object(option: Json) -> bool:
    """Names by pattern, and counts of unlisted names, are left to llguidance."""
    return option.get("type") == "object" and option.keys() == _OBJECT_KEYWORDS


def _is_plain_array(option: Json) -> bool:
    return option.get("type") == "array" and option.keys() <= _ARRAY_KEYWORDS


def _key(name: str) -> str:
    return literal(json.dumps(name, ensure_ascii=False))


class Writer:
    """Writes a schema that `styled_schema` has made as a grammar of its own, for JSON.

    That grammar skips the whitespace that `%json` would.
    """

    _open = '"{"'
    _close = '"}"'

    def __init__(self, schema: Json, values: Values) -> None:
        self._schema = schema
        self._values = values
        self._style = schema["x-guidance"]
        self._comma = literal(self._style.get("item_separator", ","))
        self._colon = literal(self._style.get("key_separator", ":"))
        self._terms: dict[str, str] = {}
        self._queue: list[tuple[str, list[Json]]] = []
        self._lines: list[str] = []
        self._room = _MAX_PREFIX_ITEMS

    def write(self) -> str:
        """Gives the Lark term for the schema."""
        lines = self._lines
        lines.append('%llguidance {"ignore_once": true}')
        if whitespace := self._style.get("whitespace_pattern"):
            lines.append(f"%ignore /{whitespace}/")
        lines.append(f"start: {self._value(self._schema)}")
        for name, options in self._queue:  # grows as it goes
            terms, others = [], []
            for place, option in enumerate(options):
                if term := self._option(f"{name}_{place}", option):
                    terms.append(term)
                else:
                    others.append(option)
            terms += [self._left_to_llguidance({"anyOf": others})] if others else []
            lines.append(f"{name}: {' | '.join(terms)}")
        return "%lark {\n" + "\n".join(lines) + "\n}"

    def _option(self, name: str, option: Json) -> str | None:
        """Gives the term for one of a value's alternatives, unless llguidance is to write it."""
        if _is_plain_object(option):
            return self._object(name, option)
        if _is_plain_array(option) and len(option["prefixItems"]) <= self._room:
            self._room -= len(option["prefixItems"])
            return self._array(name, option)
        return None

    def _options(self, reference: Json) -> list[Json]:
        definition = self._schema["$defs"][reference["$ref"].removeprefix(_PREFIX)]
        options: list[Json] = definition.get("anyOf", [definition])
        return options

    def _rule(self, name: str, options: list[Json]) -> str:
        """Gives the rule for a definition, which is written later, and only once."""
        if name not in self._terms:
            self._terms[name] = f"v{len(self._queue)}"
            self._queue.append((self._terms[name], options))
        return self._terms[name]

    def _value(self, schema: Json | bool) -> str:
        """Gives the term for a reference, or for the schema `true`."""
        if isinstance(schema, bool):
            return self._left_to_llguidance({})
        if (name := schema["$ref"]) not in self._terms:
            options = self._options(schema)
            if any(_is_plain_object(option) or _is_plain_array(option) for option in options):
                return self._rule(name, options)
            definition = options[0] if len(options) == 1 else {"anyOf": options}
            self._terms[name] = self._left_to_llguidance(definition)
        return self._terms[name]

    def _member(self, key: str, schema: Json | bool) -> str:
        return f"{_key(key)} {self._colon} {self._value(schema)}"

    def _left_to_llguidance(self, schema: Json) -> str:
        used: Json = {}
        queue: list[Any] = [schema]
        for part in queue:  # grows as it goes
            if isinstance(part, list):
                queue += part
            elif isinstance(part, dict) and not isinstance(part.get("$ref"), str):
                queue += part.values()
            elif (
                isinstance(part, dict) and (name := part["$ref"].removeprefix(_PREFIX)) not in used
            ):
                used[name] = self._schema["$defs"][name]
                queue.append(used[name])
        definitions = {"$defs": used} if used else {}
        return self._values.term(schema | definitions | {"x-guidance": self._style})

    def _object(self, name: str, schema: Json) -> str:
        required = set(schema["required"])
        keys = [key for key, value in schema["properties"].items() if value is not False]
        unlisted = self._unlisted(name, schema)
        if not keys:
            some = unlisted and f"({unlisted} ({self._comma} {unlisted})*)?"
            return f"{self._open} {some} {self._close}"
        # Groups follow each other in the schema's order. Most objects have only one.
        groups = [keys[at : at + GROUP_SIZE] for at in range(0, len(keys), GROUP_SIZE)]
        missing = len(required)  # in the groups after this one
        for place, group in enumerate(groups):
            group.sort(key=lambda key: key not in required)
            num_required = len(required.intersection(group))
            missing -= num_required
            member, rest = f"{name}_member{place}", f"{name}_rest{place}"
            is_met = f" %if is_ones([0:{num_required}])" if num_required else ""
            members = [
                f"{self._member(key, schema['properties'][key])} "
                f"{rest}::set_bit({bit}) %if bit_clear({bit})"
                for bit, key in enumerate(group)
            ]
            members += [f"{unlisted} {rest}::_"] if unlisted else []
            rests = [f"{self._comma} {member}::_"]
            if place + 1 < len(groups):
                members.append(f"{name}_member{place + 1}::0x0{is_met}")
            elif not unlisted:
                rests[0] += f" %if not(is_ones([0:{len(group)}]))"
            rests += [] if missing else [self._close + is_met]
            self._lines.append(f"{member}::_: {' | '.join(members)}")
            self._lines.append(f"{rest}::_: {' | '.join(rests)}")
        empty = "" if required else f" | {self._open} {self._close}"
        return f"{self._open} {name}_member0::0x0{empty}"

    def _unlisted(self, name: str, schema: Json) -> str:
        """Gives the term for one property that the schema does not list, if it may have any."""
        if schema["additionalProperties"] is False:
            return ""
        listed = " | ".join(map(_key, schema["properties"]))
        self._lines.append(f"{name.upper()}_KEY: {_STRING}" + (listed and f" & ~({listed})"))
        return f"{name.upper()}_KEY {self._colon} {self._value(schema['additionalProperties'])}"

    def _array(self, name: str, schema: Json) -> str:
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        *prefix, rest = items = [*schema["prefixItems"], schema["items"]]
        if False in items:
            high = items.index(False) if high is None else min(high, items.index(False))
        prefix = (prefix or [rest])[:high]  # the first item has no comma, and so its own rule
        # Each rule is for what may follow so many items.
        for place, item in enumerate(prefix):
            more = f"{self._comma if place else ''} {self._value(item)} {name}_after{place + 1}"
            self._lines.append(f"{name}_after{place}: {more}" + (' | "]"' if place >= low else ""))
        others = ""
        if high is None or high > len(prefix):
            counts = f"{max(0, low - len(prefix))},{'' if high is None else high - len(prefix)}"
            others = f"({self._comma} {self._value(rest)}){{{counts}}}"
        self._lines.append(f'{name}_after{len(prefix)}: {others} "]"')
        return f'"[" {name}_after0'
