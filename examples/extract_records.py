"""Extracts one record from each line of a text file, all at once, and prints them in order.

python examples/extract_records.py examples/notes.txt
"""

import asyncio
import sys
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from specfleet import AsyncClient, FleetError, ParseError


class Order(BaseModel):
    customer: str = Field(max_length=40)
    product: str = Field(max_length=40)
    quantity: int = Field(ge=1, le=1000)
    delivery: Literal["standard", "express", "pickup"]


# The grammar holds the answer to the schema, but the model never sees it: name the fields.
TASK = f"Extract the order as JSON with {', '.join(Order.model_fields)}."


async def main(file: Path) -> None:
    notes = [line for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    async with AsyncClient() as client:
        asked = (client.parse(Order, f"{TASK}\n\n{note}", temperature=0) for note in notes)
        for order in await asyncio.gather(*asked):
            print(order.model_dump_json())


if __name__ == "__main__":
    try:
        asyncio.run(
            main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("notes.txt"))
        )
    except (FleetError, ParseError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")
