"""Holds a model's matrices on a GPU, dense or quantised, for the Triton matmul."""

from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import Tensor

from specfleet_workers.engine.backends.cuda.checks import check_can_run
from specfleet_workers.engine.backends.cuda.planes import StoredPlanes, to_planes
from specfleet_workers.engine.backends.torch.stored import StoredDense, gather
from specfleet_workers.engine.backends.torch.widening import Part, WideningMatrix
from specfleet_workers.engine.weights.packing import Linear, LinearKernel
from specfleet_workers.engine.weights.quantised import Blocks, Factors, Weight

if TYPE_CHECKING:
    from specfleet_workers.engine.backends.cuda.matmul import MatmulKernel

TRITON = "triton"


class Matmuls:
    """The matrices of one engine. They use torch's operations until `switch_on`."""

    def __init__(self) -> None:
        self.matrices: WeakSet[TritonMatrix] = WeakSet()  # a head that fails to load frees its own

    def linear_kernel(self, *, takes_dense: bool) -> LinearKernel:
        """Gives the kernel that packs them. Unless it takes dense ones, a later kernel must."""
        return LinearKernel(
            TRITON,
            lambda weight, bias: self._pack([weight], bias, weight.device, weight.dtype),
            tolerance=1e-4,
            holds=lambda weight: takes_dense,
            pack_parts=self._pack,
            prefers_parts=takes_dense,
            for_logits=_in_float32,
        )

    def switch_on(self, device: torch.device) -> None:
        """Gives each matrix its launchers. Raises if Triton cannot run here."""
        # Triton comes only with torch's CUDA build.
        from specfleet_workers.engine.backends.cuda import matmul

        check_can_run(device, matmul.IS_INTERPRETED)
        counters = torch.zeros(matmul.NUM_COUNTERS, dtype=torch.int32, device=device)
        for matrix in self.matrices:
            matrix.kernels = [
                matmul.MatmulKernel(stored, shape, bias, counters, matrix.dtype)
                for stored, shape, bias in matrix.pieces()
            ]

    def switch_off(self) -> None:
        for matrix in self.matrices:
            matrix.kernels = []

    def keep_to_one_tile(self) -> None:
        """Leaves a card no way to sum by the number of rows. Wide passes are slower for it."""
        for matrix in self.matrices:
            for kernel in matrix.kernels:
                kernel.tiles = kernel.tiles[:1]

    def _pack(
        self, parts: list[Weight], bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> "TritonMatrix":
        self.matrices.add(matrix := TritonMatrix(parts, bias, device, dtype))
        return matrix


class TritonMatrix(WideningMatrix):
    """A `PackedMatrix` that takes one launch for each run of its parts that are stored alike.

    Without `kernels` it is the portable path, on the same memory.
    """

    def __init__(
        self, parts: list[Weight], bias: Tensor | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(parts, bias, device, dtype)
        self.device = device
        self.dtype = dtype
        self.output_dtype = dtype
        self.num_inputs = parts[0].shape[1]
        self.kernels: list[MatmulKernel] = []
        ends = list(accumulate(part.height for part in self._parts))
        self._columns = [slice(*bounds) for bounds in pairwise([0, *ends])]

    def __call__(self, x: Tensor) -> Tensor:
        if not self.kernels:
            return self.widened(x)
        rows = x.reshape(-1, self.num_inputs).contiguous()
        output = x.new_empty((len(rows), self._columns[-1].stop), dtype=self.output_dtype)
        if len(rows):
            for part, kernel, columns in zip(self._parts, self.kernels, self._columns, strict=True):
                kernel(part.in_order(rows), output[:, columns])
        return output.view(*x.shape[:-1], output.shape[1])

    def widened(self, x: Tensor) -> Tensor:
        """Gives the product by the portable path."""
        return super().__call__(x).to(self.output_dtype)

    def pieces(self) -> list[tuple[Any, tuple[int, int], Tensor | None]]:
        """Gives the stored weights of each launch, with their shape and their bias."""
        bias = self._bias
        return [
            (part.stored, (part.height, self.num_inputs), None if bias is None else bias[columns])
            for part, columns in zip(self._parts, self._columns, strict=True)
        ]

    @staticmethod
    def _hold(weights: list[Weight], device: torch.device, dtype: torch.dtype) -> list[Part]:
        inputs = weights[0].shape[1]
        gathered = [(weight, gather(weight, device, dtype, to_planes)) for weight in weights]
        parts = []
        for _, run in groupby(gathered, lambda pair: _make_of(*pair)):
            alike, pieces = zip(*run, strict=True)
            whole = _join(pieces)
            stored = (
                StoredDense(whole, dtype)
                if isinstance(whole, Tensor)
                else StoredPlanes(whole, inputs, dtype)
            )
            shape = sum(len(weight) for weight in alike), inputs
            parts.append(Part(stored, shape, getattr(alike[0], "order", None), device))
        return parts


def _in_float32(head: Linear) -> Linear:
    """Makes an output layer give its sums unrounded. As an embedding it is unchanged."""
    if isinstance(head, TritonMatrix):
        head.output_dtype = torch.float32
    return head


def _make_of(weight: Weight, stored: Blocks | Tensor) -> list[Any]:
    """Gives all but the numbers. Weights of one make can be one matrix."""

    def outline(part: Any) -> Any:
        if isinstance(part, Blocks | Factors):
            return [outline(field) for field in vars(part).values()]
        return (part.dtype, part.shape[1]) if isinstance(part, Tensor) else part

    order = getattr(weight, "order", None)
    return [outline(stored), None if order is None else order.tolist()]


def _join(pieces: tuple[Any, ...]) -> Any:
    """Puts the outputs of weights of one make side by side."""
    first = pieces[0]
    if len(pieces) > 1 and isinstance(first, Tensor):
        return torch.cat(pieces)
    if isinstance(first, Blocks | Factors):
        fields = {name: _join(tuple(vars(p)[name] for p in pieces)) for name in vars(first)}
        return replace(first, **fields)
    return first
