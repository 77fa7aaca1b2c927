"""The openai package against the gateway: a streamed answer, a pydantic model and a tool call.

pip install openai && python examples/openai_package.py
"""

import json
import os
from typing import Any, Literal

import openai
from pydantic import BaseModel, Field

client = openai.OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://localhost:8000/v1"),
    api_key=os.environ.get("SPECFLEET_API_KEY", "none"),
)
model = client.models.list().data[0].id


def stream_an_answer() -> None:
    for chunk in client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": "Why is the sky blue?"}],
        max_completion_tokens=48,
        stream=True,
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


class City(BaseModel):
    name: str = Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe", "Oceania"]


def parse_a_model() -> None:
    question = "Give the name and continent of Japan's capital as JSON."
    completion = client.chat.completions.parse(
        model=model, messages=[{"role": "user", "content": question}], response_format=City
    )
    print(repr(completion.choices[0].message.parsed))


class Weather(BaseModel):
    """Gets the weather in a city."""

    city: str = Field(max_length=30)


def call_a_tool() -> None:
    tools = [openai.pydantic_function_tool(Weather, name="get_weather")]
    messages: list[Any] = [{"role": "user", "content": "How warm is it in Oslo?"}]
    asked = client.chat.completions.create(
        model=model,
        messages=messages,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
    )
    messages.append(message := asked.choices[0].message)
    for call in message.tool_calls or []:
        assert call.type == "function"
        print(f"{call.function.name}({call.function.arguments})")
        report = {"city": json.loads(call.function.arguments)["city"], "celsius": 7}  # made up
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(report)})
    answer = client.chat.completions.create(
        model=model, messages=messages, tools=tools, tool_choice="none", max_completion_tokens=48
    )
    print(answer.choices[0].message.content)


if __name__ == "__main__":
    stream_an_answer()
    parse_a_model()
    call_a_tool()
