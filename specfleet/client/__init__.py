"""The Python client. Import its names from `specfleet`."""

from specfleet.client.asynchronous import AsyncClient, AsyncStream
from specfleet.client.blocking import Client, Stream
from specfleet.client.results import FleetError, ParseError, Piece, Result

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "FleetError",
    "ParseError",
    "Piece",
    "Result",
    "Stream",
]
