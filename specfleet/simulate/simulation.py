"""One whole simulation: the sweep, then the check of both rules."""

from typing import get_args

import torch

from specfleet.simulate.exactness import check_exactness
from specfleet.simulate.options import Options, Rule
from specfleet.simulate.prediction import predict, sweep_shapes
from specfleet.simulate.results import Report


def run_simulation(options: Options) -> Report:
    torch.set_num_threads(1)  # the tensors are tiny, and idle threads spin
    shapes = sweep_shapes(options.shape, options.max_depth)
    costs, seed = options.costs, options.seed
    sweep = predict(shapes, options.acceptance, costs, options.rule, options.num_rounds, seed)
    rules = get_args(Rule) if options.num_samples else ()
    return Report(
        seed=seed,
        rounds=options.num_rounds,
        verification=options.rule,
        acceptance=options.acceptance,
        costs=costs,
        plain_tokens_per_s=1000 / costs.plain_ms,
        prediction=sweep[shapes.index(options.shape)],
        best=max(sweep, key=lambda prediction: prediction.speedup),
        sweep=sweep,
        exactness=[check_exactness(rule, options.num_samples, seed) for rule in rules],
    )
