"""A JSON schema as a graph of nodes, with one spelling for each keyword."""

from dataclasses import dataclass, field
from typing import Any, Literal

from specfleet_common.errors import RequestError

# "number" stands for the numbers with a fraction, so that types intersect as plain sets.
TYPES = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})
NUMBERS = frozenset({"number", "integer"})

Scalar = str | int | float | bool | None
Value = tuple[str, Scalar]  # with its type, because Python has True == 1


@dataclass(eq=False)
class Node:
    """A schema. `$ref`, `if` and the dependency keywords have become `allOf` and `anyOf`.

    Three keywords are our own: `exclude` holds scalars that are not allowed, `closed` says that the
    author listed the properties, and `assumed` holds what the declared draft would ignore. Output
    obeys that too, but breaking it proves nothing.
    """

    path: str
    keywords: dict[str, Any] = field(default_factory=dict)
    _negation: "Node | None" = field(default=None, repr=False)

    def get(self, keyword: str, default: Any = ()) -> Any:
        return self.keywords.get(keyword, default)

    def derive(self, **keywords: Any) -> "Node":
        return Node(self.path, keywords)

    def negation(self) -> "Node":
        """Always the same node, so that negating a recursive schema comes to an end."""
        if self._negation is None:
            self._negation = Node(self.path, {"not": [self]}, self)
        return self._negation


Shape = tuple[Node, ...]  # nodes that all apply to one value

ANYTHING = Node("#")
NOTHING = Node("#", {"type": frozenset()})


def typed(value: Scalar) -> Value:
    if value is None:
        return "null", None
    if isinstance(value, bool):
        return "boolean", value
    if isinstance(value, str):
        return "string", value
    return ("integer", int(value)) if value == int(value) else ("number", value)


def gather(shape: Shape, keyword: str) -> list[Any]:
    return [node.keywords[keyword] for node in shape if keyword in node.keywords]


def names(shape: Shape, keyword: str) -> list[Any]:
    """The members of a keyword in all the nodes, each once, in the author's order."""
    return list(dict.fromkeys(name for members in gather(shape, keyword) for name in members))


class SchemaError(RequestError):
    """Says which keyword of which subschema is at fault."""

    path: str
    keyword: str


def refusal(
    path: str, keyword: str, why: str, code: Literal["invalid_request", "too_large"] | None = None
) -> RequestError:
    place = repr(path if len(path) <= 160 else f"{path[:60]}...{path[-97:]}")[1:-1]
    error = SchemaError(code or "invalid_request", f"'{keyword}' at {place} {why}")
    error.path, error.keyword = path, keyword
    return error
