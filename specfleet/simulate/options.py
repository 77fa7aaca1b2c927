"""Checks the command's options, and turns them into what a simulation needs."""

import re
from dataclasses import dataclass
from typing import Literal, cast, get_args

from specfleet.simulate.costs import RoundCosts
from specfleet.simulate.shape import MAX_DEPTH, MAX_WIDTH, TreeShape, fit_acceptance
from specfleet_common.errors import FatalError, quote
from specfleet_common.settings import MAX_TREE_NODES

Rule = Literal["match", "rejection"]

ACCEPTANCE = 0.75
DEPTH = 4
STEP_MS = 10.0
PASS_MS = 100.0
ROW_MS = 3.0
# The rarest sequence is then expected five times, which the chi-square approximation needs.
MIN_SAMPLES = 625

_LEAST = 0.001  # of anything that is divided by
_MAX_MS = 3_600_000
_MAX_RUNS = 1_000_000


@dataclass(frozen=True)
class Scenario:
    """What to simulate, and how many times."""

    shape: TreeShape
    acceptance: float
    costs: RoundCosts
    rule: Rule
    max_depth: int
    num_rounds: int
    num_samples: int
    seed: int

    def __post_init__(self) -> None:
        _within("--max-depth", self.max_depth, 1, MAX_DEPTH)
        _within("--rounds", self.num_rounds, 2, _MAX_RUNS)
        if self.num_samples:
            _within("--samples", self.num_samples, MIN_SAMPLES, _MAX_RUNS)


def read_rule(name: str) -> Rule:
    if name not in get_args(Rule):
        raise FatalError(f"--verification must be {' or '.join(get_args(Rule))}, got {quote(name)}")
    return cast(Rule, name)


def read_shape(depth: float | None, nodes: float | None, branching: str | None) -> TreeShape:
    _either("--depth", depth, "--branching", branching)
    _either("--nodes", nodes, "--branching", branching)
    if branching is not None:
        return _read_branching(branching)
    if nodes is not None and depth is None:
        raise FatalError("--nodes needs the --depth that was measured with it")
    depth = DEPTH if depth is None else depth
    _within("--depth", depth, _LEAST, MAX_DEPTH)
    _within("--nodes", nodes, depth, MAX_TREE_NODES)
    return TreeShape.chain(depth, nodes)


def read_acceptance(acceptance: float | None, accepted: float | None, shape: TreeShape) -> float:
    _either("--acceptance", acceptance, "--accepted", accepted)
    if accepted is None:
        _within("--acceptance", acceptance, 0, 1)
        return ACCEPTANCE if acceptance is None else acceptance
    if not shape.is_chain:
        raise FatalError("--accepted is fitted to a chain: give --depth instead of --branching")
    _within("--accepted", accepted, 0, shape.depth)
    return fit_acceptance(accepted, shape.depth)


def read_costs(
    shape: TreeShape,
    *,
    step_ms: float | None,
    draft_ms: float | None,
    pass_ms: float | None,
    row_ms: float | None,
    verify_ms: float | None,
    network_ms: float,
) -> RoundCosts:
    _either("--step-ms", step_ms, "--draft-ms", draft_ms)
    _either("--row-ms", row_ms, "--verify-ms", verify_ms)
    _within("--step-ms", step_ms, 0, _MAX_MS)
    _within("--draft-ms", draft_ms, 0, _MAX_MS)
    _within("--pass-ms", pass_ms, _LEAST, _MAX_MS)
    _within("--row-ms", row_ms, 0, _MAX_MS)
    _within("--verify-ms", verify_ms, _LEAST, _MAX_MS)
    _within("--network-ms", network_ms, 0, _MAX_MS)
    if verify_ms is not None and pass_ms is None:
        raise FatalError("--verify-ms needs --pass-ms, the plain pass to compare it with")
    pass_ms = PASS_MS if pass_ms is None else pass_ms
    root_ms = pass_ms
    # Measured times are turned into prices a step and a row, which price other shapes too.
    if draft_ms is not None:
        step_ms = draft_ms / shape.depth
    if verify_ms is not None:
        root_ms = min(pass_ms, verify_ms)
        row_ms = (verify_ms - root_ms) / shape.nodes
    step_ms = STEP_MS if step_ms is None else step_ms
    row_ms = ROW_MS if row_ms is None else row_ms
    return RoundCosts(step_ms, pass_ms, root_ms, row_ms, network_ms)


def _read_branching(text: str) -> TreeShape:
    levels = [level.strip() for level in text.split(",")]
    if len(levels) > MAX_DEPTH or not all(re.fullmatch(f"[1-{MAX_WIDTH}]", n) for n in levels):
        raise FatalError(
            f"--branching must be up to {MAX_DEPTH} numbers from 1 to {MAX_WIDTH}, "
            f"like 3,2,1, got {quote(text)}"
        )
    shape = TreeShape.tree(tuple(map(int, levels)))
    if shape.nodes > MAX_TREE_NODES:
        raise FatalError(
            f"--branching gives {shape.nodes} nodes, and a tree holds {MAX_TREE_NODES}"
        )
    return shape


def _within(option: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:  # NaN fails every comparison
        raise FatalError(f"{option} must be from {low} to {high}, got {quote(value)}")


def _either(option: str, value: object, other: str, other_value: object) -> None:
    if value is not None and other_value is not None:
        raise FatalError(f"give {option} or {other}, not both")
