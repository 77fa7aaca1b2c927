"""How large a tree a request may ask for in a round."""

from common.drafting.limits import TreeLimits

# Likely nodes may take a pass to this many times its nearly free rows.
_STRETCH = 3
_PATIENCE = 6
_MAX_PAUSE = 16


def tree_limits(
    tree_rows: int, num_requests: int, max_nodes: int, num_remaining: int
) -> TreeLimits:
    """Shares a target's rows among its requests. A saturated target gets no trees."""
    cheap = tree_rows // num_requests - 1  # the root takes one
    most = min(max_nodes, _STRETCH * tree_rows // num_requests - 1) if cheap > 0 else 0
    max_depth = num_remaining - 1  # the bonus takes the last place
    return TreeLimits(max(0, min(cheap, most)), most if max_depth else 0, max_depth)


class DrafterRest:
    """Rests a drafter that keeps missing, for longer each time."""

    def __init__(self) -> None:
        self._num_misses = 0
        self._pause = 0

    def take_turn(self) -> bool:
        """Whether to ask the drafter in this round."""
        if not self._pause:
            return True
        self._pause -= 1
        return False

    def begin(self) -> None:
        """At once and in full, for a drafter that has missed its deadline."""
        self._pause = _MAX_PAUSE

    def record(self, *, hit: bool) -> None:
        self._num_misses = 0 if hit else self._num_misses + 1
        if self._num_misses >= _PATIENCE:
            self._pause = min(2 ** (self._num_misses - _PATIENCE), _MAX_PAUSE)
