"""The one form that every quantised format is read into, with no weight's value changed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# A matrix is read in slabs of about this many weights, and of a multiple of this many outputs.
_SLAB_WEIGHTS = 2**20
_SLAB_OUTPUTS = 128


@dataclass(frozen=True)
class Factors:
    """A number for each output and group of inputs: `coarse`, times `fine` if there is one."""

    coarse: Tensor  # [outputs, spans], in float16, bfloat16 or float32
    fine: Tensor | None = None  # [outputs, groups], in int8
    groups_a_span: int = 1  # above 1 only with `fine`

    def values(self) -> Tensor:
        """Gives [outputs, groups] in float32."""
        if self.fine is None:
            return self.coarse.float()
        coarse = self.coarse.float().repeat_interleave(self.groups_a_span, 1)
        return coarse[:, : self.fine.shape[1]] * self.fine


@dataclass(frozen=True)
class Blocks:
    """Some outputs of a matrix, as small codes in groups of neighbouring inputs.

    In float32, a weight is `scale * (level - zero) - offset`. A code's level is `table[code]`, or
    without a table `code - 2 ** (bits - 1)`. A float8 code is its own level.
    """

    codes: Tensor  # [outputs, inputs], in uint8 or float8_e4m3fn
    bits: int  # that a code uses, from 2 to 8
    group: int  # inputs that share a scale. The last group may be short
    scales: Factors
    zeros: Tensor | int = 0  # [outputs, groups] in int8, or one for all
    offsets: Factors | None = None
    table: tuple[int, ...] | None = None  # 16 levels within int8, for 4 bits

    def dense(self) -> Tensor:
        """Gives the weights in float32."""
        if self.codes.dtype != torch.uint8:
            levels = self.codes.float()
        elif self.table:
            table = torch.tensor(self.table, dtype=torch.float32, device=self.codes.device)
            levels = table[self.codes.int()]
        else:
            levels = self.codes.float().sub_(2 ** (self.bits - 1))
        levels -= self._by_input(self.zeros) if isinstance(self.zeros, Tensor) else self.zeros
        levels *= self._by_input(self.scales.values())
        return levels.sub_(self._by_input(self.offsets.values())) if self.offsets else levels

    def _by_input(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group, 1)[:, : self.codes.shape[1]]


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """A matrix that stays in its file's own format until a kernel reads it, a slab at a time.

    A source gives tied weights as one object under both names, and they are then packed once.
    """

    shape: tuple[int, int]  # outputs, inputs
    kind: str  # the format's own name for its type, such as Q4_K
    # Reads the outputs from `start` to `stop`. Every slab has the same bits, groups and dtypes.
    # A type that `Blocks` cannot hold gives its weights as a tensor. Several threads may call it.
    read: Callable[[int, int], Blocks | Tensor]
    order: Tensor | None = None  # the input that each column stands for, if they are shuffled

    def __len__(self) -> int:
        return self.shape[0]

    def numel(self) -> int:
        return self.shape[0] * self.shape[1]

    def dense(self) -> Tensor:
        """Gives the whole matrix in float32, with its inputs in their true order."""
        slabs = [self.read(*bounds) for bounds in slab_bounds(self.shape)]
        weight = torch.cat([s.dense() if isinstance(s, Blocks) else s.float() for s in slabs])
        return weight if self.order is None else weight[:, self.order.argsort()]


class DeferredMatrix(QuantisedMatrix):
    """A matrix that is not quantised, but is worked out a slab at a time as it is read."""

    def __getitem__(self, outputs: slice) -> Tensor:
        start, stop, step = outputs.indices(len(self))
        if step > 1:
            return torch.cat([self[row : row + 1] for row in range(start, stop, step)])
        slab = self.read(start, stop)
        assert isinstance(slab, Tensor)
        return slab


DenseMatrix = Tensor | DeferredMatrix
Weight = Tensor | QuantisedMatrix


def slab_bounds(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Cuts a matrix's outputs into slabs that are small enough to widen."""
    outputs, inputs = shape
    height = max(1, _SLAB_WEIGHTS // inputs // _SLAB_OUTPUTS) * _SLAB_OUTPUTS
    return ((start, min(start + height, outputs)) for start in range(0, outputs, height))
