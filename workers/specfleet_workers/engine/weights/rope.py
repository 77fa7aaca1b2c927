"""Makes RoPE's frequencies the same on every processor."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class ExactPowers(TorchFunctionMode):
    """A context in which a number to the power of a tensor is worked out in float64.

    transformers makes the frequencies so, and in float32 their last bit depends on the instruction
    set. All its other steps are rounded alike everywhere.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.__rpow__ and args[0].is_floating_point():
            exponents, base = args
            return (base ** exponents.double()).to(exponents.dtype)
        return func(*args, **kwargs or {})
