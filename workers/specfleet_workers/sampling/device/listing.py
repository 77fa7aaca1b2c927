"""Lists the tokens that a request's bias, penalties or `min_tokens` concern."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from specfleet_common.sampling import Sampling
from specfleet_workers.sampling.logits import Rows

Numbers = NDArray[np.int64]

# A token's marks: these two bits, and above them its count in the output.
IS_END, IS_IN_PROMPT, ONE_USE = 1, 2, 4


class ListedTokens:
    """One request's list. It is kept between rounds, so that only new tokens are sorted in."""

    def __init__(self) -> None:
        self._lines: Numbers = np.empty((3, 0), np.int64)
        self._followed: list[int] | None = None

    def follow(self, rows: Rows, sampling: Sampling) -> Numbers:
        """Gives three lines: the tokens in order, their marks, and the bits of their bias."""
        text = list(rows.context) if sampling.penalises else []
        if self._followed is None or text[: len(self._followed)] != self._followed:
            self._begin(sampling)
            self._followed = []
        start = len(self._followed)
        if prompt := text[start : rows.num_prompt_tokens]:
            places = self._find(prompt)
            self._lines[1, places] |= IS_IN_PROMPT
        if output := text[max(start, rows.num_prompt_tokens) :]:
            places = self._find(output)
            np.add.at(self._lines[1], places, ONE_USE)
        self._followed = text
        return self._lines

    def _begin(self, sampling: Sampling) -> None:
        self._lines = np.empty((3, 0), np.int64)
        if bias := sampling.logit_bias:
            places = self._find(bias.tokens)
            self._lines[2] = np.bincount(places, np.asarray(bias.values)).view(np.int64)
        if sampling.min_tokens:
            places = self._find(sampling.end_tokens)
            self._lines[1, places] |= IS_END

    def _find(self, tokens: Sequence[int]) -> NDArray[np.intp]:
        """Gives the places of these tokens, and first lists those that are new."""
        wanted = np.asarray(tokens, np.int64)
        listed = self._lines[0]
        is_new = listed.searchsorted(wanted) == listed.searchsorted(wanted, "right")
        if is_new.any():
            new = np.unique(wanted[is_new])
            columns = np.outer([1, 0, 0], new)
            self._lines = np.insert(self._lines, listed.searchsorted(new), columns, axis=1)
        places: NDArray[np.intp] = self._lines[0].searchsorted(wanted)
        return places
