"""How large a tree a request may ask for in a round."""

_PATIENCE = 6
_MAX_PAUSE = 16


class Budget:
    """Shares a target's rows among its requests, and rests a drafter that keeps missing."""

    def __init__(self, max_nodes: int) -> None:
        self._max_nodes = max_nodes
        self._num_misses = 0
        self._pause = 0

    def nodes(self, tree_rows: int, num_requests: int) -> int:
        """Each request's root takes one of the rows. A saturated target gets no trees."""
        return max(0, min(self._max_nodes, tree_rows // num_requests - 1))

    @property
    def resting(self) -> bool:
        return self._pause > 0

    def record(self, num_drafted: int, num_accepted: int) -> None:
        if num_accepted:
            self._num_misses = self._pause = 0
        elif num_drafted:
            self._num_misses += 1
            if self._num_misses >= _PATIENCE:
                self._pause = min(2 ** (self._num_misses - _PATIENCE), _MAX_PAUSE)
        elif self._pause:
            self._pause -= 1
