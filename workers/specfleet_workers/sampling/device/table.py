"""Writes all that sampling knows of its requests as one array of integers.

    header    see `Header`
    rows      `Row`s: each step's in turn, then any that only lie on the path to another
    data      each request's `Settings` with its listed tokens, and the rows' masks

A float is held as the bits of a float64. A row may be one whose token the host does not know.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from specfleet_common.drafting.shape import MAX_STEPS, Shape
from specfleet_common.drafting.tree import TokenPath
from specfleet_common.sampling import Sampling
from specfleet_workers.sampling.device.listing import ListedTokens, Numbers
from specfleet_workers.sampling.logits import Rows
from specfleet_workers.sampling.noise import noise_key

NONE = -1


class Header(IntEnum):
    """Where the device has got to in the table."""

    FIRST = 0  # row of this step
    COUNT = 1  # of its rows
    STEP = 2
    COUNTS = 3  # of each step's rows


HEADER_SIZE = Header.COUNTS + MAX_STEPS


class Row(IntEnum):
    """The numbers of a row. The last three say where in the array those begin."""

    TOKEN = 0
    PARENT = 1
    RANK = 2  # among its parent's best tokens, if the device is to fill in its token
    NOISE_KEY = 3
    IS_EARLY = 4  # so that it may not end
    SETTINGS = 5
    MASK = 6
    CLOSERS = 7


class Settings(IntEnum):
    """The numbers of a request. Three lists follow: tokens in order, their marks, their bias."""

    WIDTH = 0
    TOP_K = 1
    PENALISES = 2
    NUM_LISTED = 3
    TEMPERATURE = 4  # 0 if greedy
    TOP_P = 5
    MIN_P_MARGIN = 6
    REPETITION = 7
    FREQUENCY = 8
    PRESENCE = 9


class Result(IntEnum):
    """What sampling gives of a row, all in float32, which holds any token id."""

    TOKENS = 0  # the three best
    CHANCES = 3  # theirs
    PEAK = 6  # of the processed logits
    LOG_TOTAL = 7  # of the processed logits, less their peak
    CHOSEN = 8  # the best token's processed logit
    IS_REACHED = 9


RESULT_SIZE = Result.IS_REACHED + 1


@dataclass(frozen=True)
class Wish:
    """One request's rows, and the levels that the device is to grow below the first of them."""

    rows: Rows
    sampling: Sampling
    shape: Shape = ()
    listed: ListedTokens = field(default_factory=ListedTokens)


@dataclass(frozen=True)
class Table:
    """The array on the host, and where each request's rows are in it."""

    numbers: Tensor
    counts: list[int]  # of each step's rows
    places: list[list[int]]  # for each request: its rows, then its shape's nodes


def write_table(wishes: Sequence[Wish], vocab_size: int) -> Table:
    """Lays out the requests, for logits that are `vocab_size` wide."""
    places: list[list[int]] = [[] for _ in wishes]
    counts = []
    num_rows = 0
    for step in range(1 + max(len(wish.shape) for wish in wishes)):
        first = num_rows
        for wish, its_places in zip(wishes, places, strict=True):
            if step <= len(wish.shape):
                size = len(wish.shape[step - 1] if step else wish.rows.paths)
                its_places += range(num_rows, num_rows + size)
                num_rows += size
        counts.append(num_rows - first)
    writer = _Writer(num_rows, vocab_size)
    for wish, its_places in zip(wishes, places, strict=True):
        writer.add(wish, its_places)
    header = np.zeros(HEADER_SIZE, np.int64)
    header[Header.COUNT] = counts[0]
    header[Header.COUNTS : Header.COUNTS + len(counts)] = counts
    return Table(torch.from_numpy(writer.joined(header)), counts, places)


class _Writer:
    """The rows and the data of a table in the making."""

    def __init__(self, num_rows: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._rows: list[list[int]] = [[] for _ in range(num_rows)]
        self._data: list[Numbers] = []
        self._data_size = 0
        self._masks: dict[int, int] = {}  # where each lies

    def add(self, wish: Wish, places: list[int]) -> None:
        rows, sampling = wish.rows, wish.sampling
        width = min(self._vocab_size, sampling.vocab_size)
        settings = self._keep(_settings(sampling, width, wish.listed.follow(rows, sampling)))
        positions = rows.positions
        by_path = dict(zip(map(tuple, rows.paths), places, strict=False))
        for index, path in enumerate(rows.paths):
            mask = None if rows.masks is None else rows.masks[index]
            closers = rows.closers[index] if rows.closers else 0
            self._rows[places[index]] = [
                *self._link(tuple(path), by_path),
                NONE,
                *_at_position(sampling, positions[index], mask, width),
                settings,
                NONE if mask is None else self._keep_mask(mask),
                self._keep_mask(closers) if closers else NONE,
            ]
        by_ranks: dict[TokenPath, int] = {(): places[0]}
        later = iter(places[len(rows.paths) :])
        for depth, level in enumerate(wish.shape, 1):
            shared = *_at_position(sampling, positions[0] + depth, None, width), settings
            for ranks in level:
                by_ranks[ranks] = place = next(later)
                self._rows[place] = [0, by_ranks[ranks[:-1]], ranks[-1], *shared, NONE, NONE]

    def joined(self, header: Numbers) -> Numbers:
        rows = np.array(self._rows, np.int64)
        starts = rows[:, Row.SETTINGS :]
        starts[starts != NONE] += len(header) + rows.size
        return np.concatenate([header, rows.ravel(), *self._data])

    def _link(self, path: TokenPath, by_path: dict[TokenPath, int]) -> tuple[int, int]:
        """Gives a row's token and parent. An ancestor that has no row is given one."""
        if not path:
            return 0, NONE
        if (above := path[:-1]) not in by_path:
            link = self._link(above, by_path)
            by_path[above] = len(self._rows)
            self._rows.append([*link, *[NONE] * (len(Row) - len(link))])
        return path[-1], by_path[above]

    def _keep(self, numbers: Numbers) -> int:
        self._data.append(numbers)
        self._data_size += len(numbers)
        return self._data_size - len(numbers)

    def _keep_mask(self, mask: int) -> int:
        if (start := self._masks.get(mask)) is None:
            bits = mask & ((1 << self._vocab_size) - 1)
            data = bits.to_bytes(8 * mask_size(self._vocab_size), "little")
            start = self._masks[mask] = self._keep(np.frombuffer(data, np.int64))
        return start


def mask_size(vocab_size: int) -> int:
    return -(-vocab_size // 64)


def _at_position(
    sampling: Sampling, position: int, mask: int | None, width: int
) -> tuple[int, int]:
    """Gives a row's noise key, and whether it is too early to end."""
    is_early = position < sampling.min_tokens
    if is_early:  # a grammar that allows only the end overrides `min_tokens`
        others = _all_but(sampling.end_tokens, width)
        is_early = bool(others if mask is None else others & mask)
    return 0 if sampling.greedy else noise_key(sampling.seed, position), is_early


@lru_cache(maxsize=16)
def _all_but(tokens: tuple[int, ...], width: int) -> int:
    is_kept = np.ones(width, np.bool_)
    is_kept[[token for token in tokens if token < width]] = False
    return int.from_bytes(np.packbits(is_kept, bitorder="little").tobytes(), "little")


def _settings(sampling: Sampling, width: int, listed: Numbers) -> Numbers:
    top_k = sampling.top_k if sampling.top_k < width else 0
    temperature = 0.0 if sampling.greedy else sampling.temperature
    floats = [
        temperature,
        sampling.top_p,
        temperature * math.log(sampling.min_p) if sampling.min_p else -math.inf,
        sampling.repetition_penalty,
        sampling.frequency_penalty,
        sampling.presence_penalty,
    ]
    integers = np.array([width, top_k, sampling.penalises, listed.shape[1]], np.int64)
    return np.concatenate([integers, np.array(floats, np.float64).view(np.int64), listed.ravel()])
