"""Runs the steps of a part's trial on all ranks, so that all keep the part or all go without."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch

from specfleet_common.errors import FatalError, first_line
from specfleet_workers.engine.parallel.ranks import Ranks

# A rank that fails alone may leave the others waiting in a collective, from which none returns.
_PATIENCE_S = 30.0
_ADVICE = "set `graph_rows` to 0, or `attention` to portable, to start without it"

P = ParamSpec("P")
T = TypeVar("T")


class _SwitchedOffError(Exception):
    """A tuned part has failed on some rank. The message is the cause."""


class Trials:
    """The trials of some parts, and the cause of each that has failed. All ranks call it alike."""

    def __init__(self, ranks: Ranks) -> None:
        self.causes: dict[str, str] = {}
        self._ranks = ranks

    @contextmanager
    def trying(self, part: str) -> Iterator[None]:
        """Ends at the first `step` that fails on any rank, and notes its cause."""
        try:
            yield
        except _SwitchedOffError as cause:
            self.causes[part] = str(cause)
            check_device(self._ranks.device)

    def step(self, run: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            result = run(*args, **kwargs)
            cause = ""
        except FatalError:
            raise
        except Exception as error:
            cause = reason_for(error)
        try:
            causes = self._ranks.exchange(cause, _PATIENCE_S if cause else math.inf)
        except TimeoutError:
            where = f"on rank {self._ranks.rank} alone, within a pass"
            raise FatalError(f"a tuned part failed {where} ({cause}); {_ADVICE}") from None
        if any(causes):
            raise _SwitchedOffError(next(filter(None, causes)))
        return result

    def passes(self, part: str, run: Callable[..., None], *args: Any) -> bool:
        """Runs a trial of one step."""
        with self.trying(part):
            self.step(run, *args)
        return part not in self.causes


def reason_for(error: BaseException) -> str:
    """Gives the innermost cause. Triton wraps an error once for each function."""
    while error.__cause__:
        error = error.__cause__
    return getattr(error, "error_message", None) or first_line(error)


def check_device(device: torch.device) -> None:
    """Raises if CUDA refuses all further work, as it does after a wrong address."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise FatalError(
                f"a tuned part left the GPU unusable ({first_line(error)}); {_ADVICE}"
            ) from None
        torch.cuda.empty_cache()
