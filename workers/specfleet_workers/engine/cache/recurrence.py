"""One sequence's recurrent state, which can follow a tree although it cannot be cut back.

The state stands at the start of the last token's page. For each token and node after that, the
sequence keeps only its small inputs, and a pass replays them. So a rejected node leaves no trace,
and a tree costs no copy of the state.
"""

from dataclasses import dataclass

from torch import Tensor

from specfleet_common.drafting.tree import ROOT
from specfleet_workers.engine.cache.pages import PAGE_SIZE
from specfleet_workers.engine.cache.states import Snapshot, States

# A long text gets a snapshot this often, for whoever shares only a part of it.
_SNAPSHOT_TOKENS = 1024
# A template may write the last few tokens of a prompt otherwise once the answer is history.
_OPENING_TOKENS = 8

NO_ROW = -1  # of a step that is replayed


@dataclass(frozen=True)
class Walk:
    """A sequence's part in a pass, for the recurrent layers: a tree of steps from a state.

    The steps are its tokens from the state on, then its nodes. The first are replayed, and the
    rest are the pass's rows. The pass fills `inputs` and `stops`, and writes nothing else.
    """

    state: Tensor
    parents: list[int]  # of each step; ROOT is the state
    num_tokens: int  # among the steps
    replayed: list[Tensor]  # their inputs, each [layers, inputs]
    rows: slice
    inputs: Tensor  # of the last rows, as [rows, layers, inputs]
    stops: dict[int, Tensor]  # the state after so many steps, rising

    def addresses(self) -> list[tuple[int, int, int]]:
        """Gives each step's row or NO_ROW, and the addresses of its inputs and its stop, or 0."""
        new_rows = range(self.rows.start, self.rows.stop)
        start = self.inputs.data_ptr()
        size = self.inputs.stride(0) * self.inputs.itemsize
        kept = range(start, start + len(self.inputs) * size, size)
        inputs = [old.data_ptr() for old in self.replayed]
        inputs += [*[0] * (len(new_rows) - len(kept)), *kept]
        rows = [*[NO_ROW] * len(self.replayed), *new_rows]
        stops = {count - 1: state.data_ptr() for count, state in self.stops.items()}
        return [
            (row, address, stops.get(index, 0))
            for index, (row, address) in enumerate(zip(rows, inputs, strict=True))
        ]


class Recurrence:
    """What a sequence holds for the recurrent layers. It covers just the rows that have KV."""

    def __init__(self, states: States) -> None:
        self.states = states
        self.is_held = False  # it is counted among the cache's states
        self._start = states.empty
        self._trail: list[Tensor] = []  # the inputs of the tokens after the state
        self._nodes: list[Tensor] = []
        self._marks: set[int] = set()  # lengths whose snapshots are worth keeping

    @property
    def length(self) -> int:
        """The fewest tokens that it can go back to."""
        return self._start.length

    @property
    def can_hold(self) -> bool:
        return self.is_held or self.states.num_free > 0

    def hold(self) -> bool:
        """Takes a place among the cache's states, if it needs one. Returns whether it has one."""
        if not self.is_held and self.states.num_free:
            self.states.take()
            self.is_held = True
        return self.is_held

    def release(self) -> None:
        self.resume(self.states.empty)
        if self.is_held:
            self.states.give_back()
            self.is_held = False

    def resume(self, snapshot: Snapshot) -> None:
        self._start = snapshot
        self._trail = list(snapshot.trail)
        self._nodes = []

    def mark(self, length: int) -> None:
        """Asks for a snapshot at the end of the last whole page within so many tokens."""
        self._marks.add(length - length % PAGE_SIZE)

    def mark_prompt(self, length: int) -> None:
        self.mark(length - 1)
        self.mark(length - _OPENING_TOKENS)

    def is_marked(self, length: int) -> bool:
        return length in self._marks or length % _SNAPSHOT_TOKENS == 0

    def snapshot(self, length: int) -> Snapshot:
        return Snapshot(self._start.state, self.length, tuple(self._trail[: length - self.length]))

    def inputs_from(self, length: int) -> list[Tensor]:
        """Gives the inputs of the tokens after so many."""
        return self._trail[length - self.length :]

    def extend(self, inputs: list[Tensor]) -> None:
        self._trail += inputs

    def keep(self, path: list[int], below: list[int]) -> None:
        """Makes the nodes of `path` tokens, and those of `below` the whole tree."""
        # Copies, because a node's inputs are a view of its whole pass's.
        self._trail += [self._nodes[node].clone() for node in path]
        self._nodes = [self._nodes[node] for node in below]

    def rewind(self, length: int) -> None:
        del self._trail[length - self.length :]
        self._nodes = []

    def walk(self, end: int, node_parents: list[int], rows: slice) -> Walk:
        """Plans a pass that runs the tokens up to `end`, and the new ones of these nodes."""
        state = self._start.state
        num_tokens = end - self.length
        parents = [*range(ROOT, num_tokens - 1), *(num_tokens + p for p in node_parents)]
        num_folded = (num_tokens - 1) // PAGE_SIZE * PAGE_SIZE
        stops = {
            steps: state.new_empty(state.shape)
            for steps in range(PAGE_SIZE, num_folded + 1, PAGE_SIZE)
            if steps == num_folded or self.is_marked(self.length + steps)
        }
        num_kept = min(rows.stop - rows.start, len(parents) - num_folded)
        inputs = state.new_empty((num_kept, len(state), self.states.shape.num_inputs))
        return Walk(state, parents, num_tokens, self._trail + self._nodes, rows, inputs, stops)

    def advance(self, walk: Walk) -> list[Snapshot]:
        """Takes in a walk that has run, and gives the snapshots that it made."""
        snapshots = [Snapshot(state, self.length + steps) for steps, state in walk.stops.items()]
        num_new_nodes = len(walk.parents) - walk.num_tokens - len(self._nodes)
        tokens, nodes = walk.inputs.split([len(walk.inputs) - num_new_nodes, num_new_nodes])
        trail = self._trail[max(walk.stops, default=0) :]
        self._trail = trail + [inputs.clone() for inputs in tokens]
        self._nodes += nodes
        self._start = snapshots[-1] if snapshots else self._start
        return snapshots
