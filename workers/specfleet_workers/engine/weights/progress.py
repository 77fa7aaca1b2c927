"""Shows how far loading has come: a bar on a terminal, and else a log line now and then."""

import sys
import time

import structlog
from tqdm import tqdm

_LOG_EVERY_S = 5.0

log = structlog.get_logger()


class LoadingProgress:
    """The count of a model's weights that have been packed, out of `total`."""

    def __init__(self, model_name: str, total: int, *, is_shown: bool) -> None:
        self._model_name = model_name
        self._total = total
        self._done = 0
        self._logged_at = time.monotonic()
        self._bar = tqdm(
            desc=f"Loading {model_name}",
            total=total,
            leave=False,
            disable=not (is_shown and sys.stderr.isatty()),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        )

    def advance(self, amount: int) -> None:
        self._done += amount
        self._bar.update(amount)
        if self._bar.disable and time.monotonic() - self._logged_at > _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            log.info("loading", model=self._model_name, done=f"{self._done / self._total:.0%}")

    def close(self) -> None:
        self._bar.close()
