"""Checks how a grammar's rules refer to each other: in how long a chain, and whether they end."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from specfleet_common.errors import RequestError

MAX_CHAIN = 500

Rule = TypeVar("Rule")


def check_depth(graph: Mapping[str, Collection[str]]) -> None:
    """Refuses too long a chain of rules that refer to each other.

    Rules that reach each other count in full, because one path may visit them all.
    """
    users: dict[str, list[str]] = {name: [] for name in graph}
    for name, used in graph.items():
        for other in used:
            users[other].append(name)
    # Kosaraju's algorithm, which meets each group of mutually recursive rules after its users.
    seen: set[str] = set()
    order = [found for name in graph for found in _postorder(name, graph, seen)]
    depths: dict[str, int] = {}
    seen.clear()
    for name in reversed(order):
        group = list(_postorder(name, users, seen))
        above = (depths.get(user, 0) for member in group for user in users[member])
        depth = len(group) + max(above, default=0)
        if depth > MAX_CHAIN:
            why = f"has a chain of over {MAX_CHAIN} rules or schemas that refer to each other"
            raise RequestError("too_large", why)
        depths |= dict.fromkeys(group, depth)


def productive(alternatives: Iterable[tuple[Rule, Iterable[Rule]]]) -> set[Rule]:
    """Finds the rules that some finite text meets. llguidance would recurse for ever in the others.

    Each alternative is its rule, and the rules that it cannot do without.
    """
    waiting = defaultdict(list)
    ready = []
    for rule, needs in alternatives:
        missing = set(needs)
        for need in missing:
            waiting[need].append((rule, missing))
        if not missing:
            ready.append(rule)
    for rule in ready:  # grows as it goes
        for user, missing in waiting.pop(rule, ()):
            missing.remove(rule)
            if not missing:
                ready.append(user)
    return set(ready)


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
