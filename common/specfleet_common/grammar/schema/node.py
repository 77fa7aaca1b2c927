"""A JSON schema as a graph of nodes, with one form of each keyword."""

from dataclasses import dataclass, field
from typing import Any

from specfleet_common.errors import ErrorCode, RequestError

# "number" stands for the numbers with a fraction, so that types intersect as plain sets.
TYPES = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})
NUMBERS = frozenset({"number", "integer"})
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}

# A constant with its type, because Python has True == 1.
Value = tuple[str, str | int | float | bool | None]
WORDS: list[Value] = [("boolean", True), ("boolean", False), ("null", None)]


@dataclass(eq=False)
class Node:
    """A schema. `$ref`, `if` and the dependency keywords have become `allOf` and `anyOf`.

    Some keywords are our own:

    - `exclude` holds scalars that are not allowed.
    - `closed` says that the author listed the properties.
    - `assumed` holds what the declared draft would ignore. Output obeys that too, but breaking it
      proves nothing. `beside` leads from there back to the schema that it was written in.
    - `unless_null` repeats the branch of a `nullable` schema that is not null.
    - `evaluates` repeats `contains`, if the draft exempts its matches from `unevaluatedItems`.
    """

    path: str
    keywords: dict[str, Any] = field(default_factory=dict)
    is_written: bool = False  # by the author, and not derived from other keywords
    _negation: "Node | None" = field(default=None, repr=False)

    def get(self, keyword: str, default: Any = ()) -> Any:
        return self.keywords.get(keyword, default)

    def derive(self, **keywords: Any) -> "Node":
        return Node(self.path, keywords)

    def negation(self) -> "Node":
        """Returns its opposite: always the same node, so that negating a recursion ends."""
        if self._negation is None:
            self._negation = Node(self.path, {"not": [self]}, _negation=self)
        return self._negation


Shape = tuple[Node, ...]  # nodes that all apply to one value

ANYTHING = Node("#")
NOTHING = Node("#", {"type": frozenset()})
NULL = Node("#", {"type": frozenset({"null"})})
NOT_NULL = Node("#", {"type": TYPES - {"null"}})


def gather(shape: Shape, keyword: str) -> list[Any]:
    """Lists a keyword's value in each node that has it."""
    return [node.keywords[keyword] for node in shape if keyword in node.keywords]


def names(shape: Shape, keyword: str) -> list[Any]:
    """Lists the members of a keyword in all the nodes, each once, in the author's order."""
    return list(dict.fromkeys(name for members in gather(shape, keyword) for name in members))


def step(path: str, name: object) -> str:
    """Extends a JSON pointer."""
    return f"{path}/{str(name).replace('~', '~0').replace('/', '~1')}"


class SchemaError(RequestError):
    """A refusal that says which keyword of which subschema is at fault."""

    path: str
    keyword: str


def refusal(path: str, keyword: str, why: str, code: ErrorCode = "invalid_request") -> RequestError:
    place = repr(path if len(path) <= 160 else f"{path[:60]}...{path[-97:]}")[1:-1]
    error = SchemaError(code, f"'{keyword}' at {place} {why}")
    error.path, error.keyword = path, keyword
    return error
