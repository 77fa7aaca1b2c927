"""Bounds how deep rules refer to each other: llguidance follows them on the native stack."""

from collections.abc import Collection, Iterator, Mapping

from common.errors import RequestError

MAX_CHAIN = 500


def check_depth(graph: Mapping[str, Collection[str]]) -> None:
    """Rules that reach each other count in full, because one path may visit them all."""
    if len(graph) <= MAX_CHAIN:
        return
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
