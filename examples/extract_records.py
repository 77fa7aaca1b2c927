"""Extracts one record from each note, with nothing but a Redis client.

specfleet up                                    # in another terminal
python examples/extract_records.py [REDIS_URL [NAMESPACE]]
"""

import json
import sys
from typing import Any, Literal

import redis
from pydantic import BaseModel, Field


class Order(BaseModel):
    customer: str = Field(max_length=40)
    product: str = Field(max_length=40)
    quantity: int = Field(ge=1, le=1000)
    delivery: Literal["standard", "express", "pickup"]


NOTES = [
    "Harbour Cafe ordered 12 espresso cups and wants express delivery.",
    "The Hillside School needs 30 graphing calculators. Standard delivery is fine.",
    "Corner Bikes bought 4 floor pumps for pickup at our warehouse.",
]


def last_event(client: Any, key: str) -> dict[str, str]:
    cursor = "0"
    while True:
        for _, entries in client.xread({key: cursor}, block=1000):
            cursor, event = entries[-1]
            if event["type"] in ("done", "error"):
                return dict(event)


def main(url: str = "redis://localhost:6379", namespace: str = "specfleet") -> None:
    client: Any = redis.Redis.from_url(url, protocol=2, decode_responses=True)
    if not client.exists(f"{namespace}:fleet"):
        sys.exit(f"no fleet is running on {url}")
    schema = Order.model_json_schema()
    ids = []
    for note in NOTES:
        # The grammar holds the answer to the schema, but the model never sees it: name the fields.
        prompt = f"Extract the order as JSON with {', '.join(Order.model_fields)}.\n\n{note}"
        request = {
            "messages": [{"role": "user", "content": prompt}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "temperature": 0,
        }
        ids.append(client.xadd(f"{namespace}:requests", {"json": json.dumps(request)}))
    for request_id in ids:
        event = last_event(client, f"{namespace}:results:{request_id}")
        if event.get("finish_reason") != "stop":
            sys.exit(event.get("message", "the answer was cut short"))
        print(Order.model_validate_json(event["text"]).model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
