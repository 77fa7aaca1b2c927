"""The front door. The names in `__all__` are the whole public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specfleet.client import (
        AsyncClient,
        AsyncStream,
        Client,
        FleetError,
        ParseError,
        Piece,
        Result,
        Stream,
    )
else:
    # On first use, because every process of a fleet imports this package.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'specfleet' has no attribute {name!r}")
        return getattr(import_module("specfleet.client"), name)

    def __dir__() -> list[str]:
        return __all__


__version__ = "0.1.0"
__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "FleetError",
    "ParseError",
    "Piece",
    "Result",
    "Stream",
    "__version__",
]
