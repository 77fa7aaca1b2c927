"""Writes the list of steps that decoder.c runs, and packs the weights that they name."""

import ctypes
from ctypes import addressof, c_float, c_int, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from specfleet_workers.engine.backends.native.matrix import NativeMatrix, address, fields
from specfleet_workers.engine.weights.packing import Packer

Kind = IntEnum(
    "Kind", "NORM ACTIVATE SCALE SOFT_CAP ANGLES MULTIPLY STORE ATTEND RECUR MIX NARROW", start=0
)


class Place(NamedTuple):
    """Where each row's numbers begin: in a named buffer, at a column."""

    buffer: str
    column: int = 0

    def at(self, column: int) -> "Place":
        return Place(self.buffer, self.column + column)


LOGITS = Place("logits")
X = Place("x")  # the residual stream, which begins as the embeddings
SLIM = Place("slim")  # a block's input
WIDE = Place("wide")  # what its first matrix makes of that


class Activation(ctypes.Structure):
    """`Activation` in rowwise.h."""

    _fields_ = (("kind", c_int), *fields(c_float, "steepness limit"))


class _CStep(ctypes.Structure):
    """`Step` in decoder.c."""

    _fields_ = (
        ("kind", c_int),
        *fields(c_int * 2, "source other out"),
        *fields(c_int, "width repeats adds"),
        ("number", c_float),
        ("data", c_void_p),
    )


class CProgram(ctypes.Structure):
    """`Program` in decoder.c."""

    _fields_ = (
        *fields(c_void_p, "steps widths"),
        *fields(c_int, "num_steps num_buffers most_inputs"),
    )


class Program:
    """A pass, as steps from buffer to buffer. The caller of a pass supplies those of `given`.

    The structs hold only addresses, so it keeps alive what they point to.
    """

    def __init__(self, packer: Packer, given: dict[Place, int]) -> None:
        self.packer = packer
        self.config = packer.source.skeleton.config
        self._widths = {place.buffer: width for place, width in given.items()}
        self._steps: list[_CStep] = []
        self.kept: list[Any] = []
        self._unpacked: list[tuple[list[list[str]], Any]] = []
        self._most_inputs = 0

    def keep(self, data: Tensor | ctypes.Structure | ctypes.Array[Any] | None) -> c_void_p:
        """Gives an address that stays valid."""
        self.kept.append(data)
        if data is None or isinstance(data, Tensor):
            return address(data)
        return c_void_p(addressof(data))

    def vector(self, name: str, offset: int = 0) -> Tensor | None:
        """Takes a tensor out of the source, if it has one of that name."""
        return self.packer.place(name) + offset if name in self.packer.source.tensors else None

    def matrices(self, groups: list[list[str]]) -> Any:
        """Gives an array of `Linear`, one for each group of layers. `pack` fills it in."""
        linears = (NativeMatrix * len(groups))()
        for linear, layers in zip(linears, groups, strict=True):
            shapes = [self.packer.source.tensors[f"{layer}.weight"].shape for layer in layers]
            linear.outputs = sum(outputs for outputs, _ in shapes)
            linear.inputs = shapes[0][1]
            self._most_inputs = max(self._most_inputs, linear.inputs)
        self._unpacked.append((groups, linears))
        return linears

    def add(
        self,
        kind: Kind,
        source: Place,
        out: Place,
        width: int,
        data: Tensor | ctypes.Structure | ctypes.Array[Any] | None = None,
        *,
        other: Place | None = None,
        number: float = 0.0,
        repeats: int = 1,
        adds: bool = False,
    ) -> None:
        """Appends a step that writes `width` numbers to each row of `out`, `repeats` times."""
        end = out.column + width * repeats
        self._widths[out.buffer] = max(end, self._widths.get(out.buffer, 0))
        buffers = list(self._widths)
        places = ((buffers.index(p.buffer), p.column) for p in (source, other or source, out))
        self._steps.append(_CStep(kind, *places, width, repeats, adds, number, self.keep(data)))

    def multiply(self, layers: list[str], source: Place, out: Place, *, adds: bool = False) -> int:
        """Appends a product with these linear layers side by side, and gives its outputs."""
        linears = self.matrices([layers])
        outputs: int = linears[0].outputs
        self.add(Kind.MULTIPLY, source, out, outputs, linears, adds=adds)
        return outputs

    def norm(
        self, weight: Tensor | None, source: Place, out: Place, repeats: int = 1, adds: bool = False
    ) -> None:
        assert weight is not None
        eps = self.config.rms_norm_eps
        self.add(
            Kind.NORM, source, out, len(weight), weight, number=eps, repeats=repeats, adds=adds
        )

    def narrow(self) -> None:
        """Appends the step after which only the rows with logits are left."""
        self.add(Kind.NARROW, X, X, 0)

    def pack(self) -> None:
        """Packs the matrices that have been named so far."""
        packed = iter(self.packer.pack([group for groups, _ in self._unpacked for group in groups]))
        for _, linears in self._unpacked:
            for index in range(len(linears)):
                self.kept.append(matrix := next(packed))
                linears[index] = matrix
        self._unpacked = []

    def finish(self) -> CProgram:
        self.pack()
        steps = (_CStep * len(self._steps))(*self._steps)
        widths = (c_int * len(self._widths))(*self._widths.values())
        sizes = len(steps), len(widths), self._most_inputs
        return CProgram(self.keep(steps), self.keep(widths), *sizes)
