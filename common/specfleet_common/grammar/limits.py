"""Bounds what llguidance does not: the depth of its native stack, and the size of its regexes."""

import re
from collections.abc import Collection, Iterator, Mapping

from specfleet_common.errors import RequestError

MAX_CHAIN = 500
MAX_REGEX_PARTS = 4_000

_COSTLY = re.compile(r"(?<![(\\])[?*]|\{\s*[0,]|[(|:]\||\|\)|\\[pPwWdD]")


def check_regex(regex: str) -> None:
    """Memory grows with the square of the optional parts, and by kilobytes for a Unicode class."""
    if len(_COSTLY.findall(regex)) > MAX_REGEX_PARTS:
        why = f"has over {MAX_REGEX_PARTS:,} optional parts and classes in one regex or rule"
        raise RequestError("too_large", why)


def check_depth(graph: Mapping[str, Collection[str]], extra: Mapping[str, float]) -> None:
    """Rules that reach each other count in full, because one path may visit them all.

    A rule counts as one, plus its `extra`.
    """
    users: dict[str, list[str]] = {name: [] for name in graph}
    for name, used in graph.items():
        for other in used:
            users[other].append(name)
    # Kosaraju's algorithm, which meets each group of mutually recursive rules after its users.
    seen: set[str] = set()
    order = [found for name in graph for found in _postorder(name, graph, seen)]
    depths: dict[str, float] = {}
    seen.clear()
    for name in reversed(order):
        group = list(_postorder(name, users, seen))
        above = (depths.get(user, 0) for member in group for user in users[member])
        depth = sum(1 + extra.get(member, 0) for member in group) + max(above, default=0)
        if depth > MAX_CHAIN:
            why = f"has a chain of over {MAX_CHAIN} rules or schemas that refer to each other"
            raise RequestError("too_large", why)
        depths |= dict.fromkeys(group, depth)


def _postorder(start: str, graph: Mapping[str, Collection[str]], seen: set[str]) -> Iterator[str]:
    if start in seen:
        return
    seen.add(start)
    stack = [(start, iter(graph[start]))]
    while stack:
        child = next((name for name in stack[-1][1] if name not in seen), None)
        if child is None:
            yield stack.pop()[0]
        else:
            seen.add(child)
            stack.append((child, iter(graph[child])))
