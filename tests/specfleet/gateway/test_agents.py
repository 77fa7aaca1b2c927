"""Agent frameworks, with only their base URL and model changed. Importing them takes seconds."""

from typing import Literal

import pytest
from pydantic import BaseModel

from tests.support.gateway import KEY

pytestmark = pytest.mark.slow


class Verdict(BaseModel):
    is_warm: bool


@pytest.fixture
def look_up():
    def look_up(colour: Literal["red", "blue"]) -> str:
        """Tells about a colour."""
        look_up.asked.append(colour)
        return "warm"

    look_up.asked = []
    return look_up


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_an_agents_sdk_agent_calls_a_tool_and_gives_a_typed_result(url, look_up, is_streamed):
    import agents
    import openai

    agents.set_tracing_disabled(True)  # or it would report to OpenAI
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY)
    agent = agents.Agent(
        "judge",
        model=agents.OpenAIResponsesModel("tiny", client),
        model_settings=agents.ModelSettings(tool_choice="look_up", extra_body={"seed": 1}),
        tools=[agents.function_tool(look_up)],
        output_type=Verdict,
    )
    if is_streamed:
        result = agents.Runner.run_streamed(agent, "red?", auto_previous_response_id=True)
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(agent, "red?")
    assert isinstance(result.final_output, Verdict)
    assert look_up.asked


@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
async def test_a_pydantic_ai_agent_calls_a_tool_and_gives_a_typed_result(
    url, look_up, dialect, monkeypatch
):
    import pydantic_ai

    monkeypatch.setenv(f"{dialect.upper()}_BASE_URL", url + "/v1" * (dialect == "openai"))
    monkeypatch.setenv(f"{dialect.upper()}_API_KEY", KEY)

    def settings(context):
        """A random model would choose its tools by chance."""
        choice = "none" if look_up.asked else ["look_up"]
        return {"tool_choice": choice, "parallel_tool_calls": False, "extra_body": {"seed": 1}}

    agent = pydantic_ai.Agent(
        f"{dialect}:tiny", tools=[look_up], output_type=Verdict, model_settings=settings
    )
    assert isinstance((await agent.run("red?")).output, Verdict)
    assert look_up.asked
