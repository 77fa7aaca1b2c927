"""One quantised layer's tensors, and what the formats have in common."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from specfleet_workers.engine.weights.safetensors.files import MappedTensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass
class Layer:
    """The tensors that a file has for one matrix, such as `qweight` and `scales`."""

    name: str  # in the file
    outputs: int  # by the model's config
    inputs: int
    tensors: dict[str, MappedTensor]  # those not yet taken
    file_name: str
    taken: dict[str, MappedTensor] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name} in {self.file_name}"

    def take(self, key: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...]) -> Tensor:
        """Gives a tensor, which must be as described. Dimensions of 1 may be left out."""
        if key not in self.tensors:
            raise ValueError(f"{self} lacks its {key}")
        tensor = self.taken[key] = self.tensors.pop(key)
        check_dtype(tensor, dtypes)
        if tensor.values.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ValueError(
                f"{tensor} has the shape {list(tensor.values.shape)}, "
                f"but the config calls for {list(shape)}"
            )
        return tensor.values.view(shape)

    def group(self, size: int | None) -> int:
        """Gives the inputs in a group. A config may call a whole row -1."""
        return min(size, self.inputs) if size and size > 0 else self.inputs

    def take_order(self, key: str, group: int) -> Tensor | None:
        """Reads each input's group, and gives the order that brings the groups together."""
        if key not in self.tensors:
            return None
        groups = self.take(key, (torch.int32, torch.int64), (self.inputs,)).long()
        plain = torch.arange(self.inputs) // group
        if groups.equal(plain) or (groups == -1).all():  # which means that it was never set
            return None
        ordered, order = groups.sort(stable=True)
        if not ordered.equal(plain):
            raise ValueError(f"{self.taken[key]} does not put {group} inputs in each group")
        return order

    def finite(self, scales: Tensor) -> Tensor:
        if not scales.isfinite().all():
            raise ValueError(f"{self} has scales that are not finite")
        return scales


def check_dtype(tensor: MappedTensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if tensor.values.dtype not in dtypes:
        found, *wanted = (str(d).removeprefix("torch.") for d in (tensor.values.dtype, *dtypes))
        raise ValueError(f"{tensor} is {found}, but the config calls for {' or '.join(wanted)}")


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Reads each row as one run of bits, lowest first. Gives its first `count` codes, in uint8."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        codes = [data >> shift & mask for shift in range(0, 8, bits)]
    else:  # eight codes take `bits` bytes, and each lies within two
        runs = pad(data, (0, -data.shape[1] % bits)).view(len(data), -1, bits)
        runs = pad(runs, (0, 1)).int()
        places = (divmod(index * bits, 8) for index in range(8))
        codes = [(runs[..., n] | runs[..., n + 1] << 8) >> shift & mask for n, shift in places]
    return torch.stack(codes, -1).flatten(1)[:, :count].to(torch.uint8).contiguous()


def as_zeros(zeros: Tensor) -> Tensor | int:
    """Gives a matrix's zero points as one number if they are all alike, which spares the kernel."""
    smallest, largest = map(int, zeros.aminmax())
    return smallest if smallest == largest else zeros


def signed(codes: Tensor, bits: int) -> Tensor:
    """Gives the levels of codes, in int8."""
    return (codes - (1 << bits - 1)).view(torch.int8)
