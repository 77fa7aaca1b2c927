"""What a simulation finds. The field names are the keys of `--json`."""

from dataclasses import dataclass

from specfleet.simulate.costs import RoundCosts


@dataclass(frozen=True)
class Outcome:
    """A sequence of tokens: its chance under each model, and how often it was generated."""

    tokens: tuple[int, ...]
    exact: float
    draft: float
    observed: float


@dataclass(frozen=True)
class Exactness:
    """How far one rule's outputs lie from the target's distribution."""

    verification: str
    samples: int
    total_variation: float
    noise_total_variation: float  # what as many samples of the target itself would show
    draft_total_variation: float
    chi_square: float
    degrees_of_freedom: int
    p_value: float
    outcomes: list[Outcome]  # the likeliest first


@dataclass(frozen=True)
class Prediction:
    """The tokens a pass and the speed of one tree shape."""

    shape: str
    is_chain: bool
    depth: float
    nodes: float
    tokens_per_pass: float
    standard_error: float
    closed_form: float | None
    draft_ms: float
    verify_ms: float
    round_ms: float
    tokens_per_s: float
    speedup: float
    drafters_per_target: float


@dataclass(frozen=True)
class Report:
    """All that one simulation found."""

    seed: int
    rounds: int
    verification: str
    acceptance: float
    costs: RoundCosts
    plain_tokens_per_s: float
    prediction: Prediction
    best: Prediction
    sweep: list[Prediction]
    exactness: list[Exactness]
