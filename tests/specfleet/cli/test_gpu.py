"""A whole fleet of real processes on real weights, with every default of a GPU."""

import json

import pytest
import torch

from specfleet.console.status import read_status
from specfleet.local.launcher import local_fleet
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from tests.support import models
from tests.support.fleet import Client

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Name the largest city of France, and describe it."}]
SCHEMA = {
    "type": "object",
    "properties": {"name_of_the_city": {"type": "string", "maxLength": 20}},
    "required": ["name_of_the_city"],
}


async def check_fleet(target, draft, flags):
    """In float32, where speculation may not change a token."""
    flags |= {"target.model_name": target, "draft.model_name": draft, "target.dtype": "float32"}
    flags |= {"target.kv_cache_gb": 0.5, "draft.kv_cache_gb": 0.5, "target.tree_rows": 16}
    settings = load_settings(flags | {"orchestrator.draft_timeout_s": 60})
    async with local_fleet(settings) as fleet:
        async with connect(fleet.settings) as streams:
            _, *workers = (await read_status(streams)).as_json()["members"]
        assert [(one["tuning"]["graphs"], one["tuning"]["switched_off"]) for one in workers] == [
            (True, {})
        ] * 2
        client = Client(fleet.settings.redis_url, "specfleet")
        with client.redis:
            prompt = models.tokenizer_of(target).apply_chat_template(
                MESSAGES, add_generation_prompt=True, return_dict=False
            )
            result = client.both(messages=MESSAGES, temperature=0, max_tokens=32)
            assert result["token_ids"] == models.stock_greedy(target, prompt, 32)
            assert result["stats"]["accepted_tokens"] > 8
            client.both(messages=MESSAGES, temperature=0.8, top_p=0.9, seed=1, max_tokens=32)
            as_json = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
            result = client.both(messages=MESSAGES, temperature=0, response_format=as_json)
            assert list(json.loads(result["text"])) == ["name_of_the_city"]
            assert result["stats"]["forced_tokens"]
    return workers[0]


async def test_a_drafter_and_a_target_share_a_card():
    assert (await check_fleet(SMOL, SMOL, {}))["gpu"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
async def test_a_target_on_two_cards(tmp_path):
    model = models.random_model(max_position_embeddings=512)
    folder = models.save(model, tmp_path)
    target = await check_fleet(folder, folder, {"target.tensor_parallel": 2})
    assert target["tuning"]["tensor_parallel"] == 2
