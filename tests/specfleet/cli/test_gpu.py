"""A whole fleet of real processes on generated models, with every default of a GPU."""

import json
from contextlib import asynccontextmanager

import pytest
import torch

from specfleet.console.status import read_status
from specfleet.local.launcher import local_fleet
from specfleet_common.redis.connection import connect
from specfleet_common.settings import load_settings
from tests.support import models
from tests.support.fleet import Client
from tests.support.seeded import seeded_requests_equal_plain_decoding

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]

ON_TWO_CARDS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
MESSAGES = [{"role": "user", "content": "Name the largest city of France, and describe it."}]
SCHEMA = {
    "type": "object",
    "properties": {"name_of_the_city": {"type": "string", "maxLength": 20}},
    "required": ["name_of_the_city"],
}


@asynccontextmanager
async def fleet_on(folder, flags):
    """Gives a client and the target's record. The drafter has the target's weights."""
    flags |= {"target.model_name": folder, "draft.model_name": folder}
    flags |= {"target.kv_cache_gb": 0.5, "draft.kv_cache_gb": 0.5, "target.tree_rows": 16}
    settings = load_settings(flags | {"orchestrator.draft_timeout_s": 60})
    async with local_fleet(settings) as fleet:
        async with connect(fleet.settings) as streams:
            members = (await read_status(streams)).as_json()["members"]
        workers = {one["role"]: one for one in members if one["role"] != "orchestrator"}
        tunings = [one["tuning"] for one in workers.values()]
        assert [(one["graphs"], one["switched_off"]) for one in tunings] == [(True, {})] * 2
        client = Client(fleet.settings.redis_url, "specfleet")
        with client.redis:
            yield client, workers["target"]


@pytest.mark.parametrize("num_cards", [1, pytest.param(2, marks=ON_TWO_CARDS)])
async def test_in_float32_it_answers_as_transformers_does(num_cards, tmp_path):
    folder = models.save(models.random_model(max_position_embeddings=512), tmp_path)
    flags = {"target.dtype": "float32", "target.tensor_parallel": num_cards}
    async with fleet_on(folder, flags) as (client, target):
        assert target["gpu"]
        assert target["tuning"]["tensor_parallel"] == num_cards
        prompt = models.tokenizer_of(folder).apply_chat_template(
            MESSAGES, add_generation_prompt=True, return_dict=False
        )
        result = client.both(messages=MESSAGES, temperature=0, max_tokens=32)
        assert result["token_ids"] == models.stock_greedy(folder, prompt, 32)
        assert result["stats"]["accepted_tokens"] > 8
        client.both(messages=MESSAGES, temperature=0.8, top_p=0.9, seed=1, max_tokens=32)
        as_json = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
        result = client.both(messages=MESSAGES, temperature=0, response_format=as_json)
        assert list(json.loads(result["text"])) == ["name_of_the_city"]
        assert result["stats"]["forced_tokens"]


@pytest.mark.parametrize("num_cards", [1, pytest.param(2, marks=ON_TWO_CARDS)])
async def test_in_bfloat16_200_seeded_requests_equal_plain_decoding(num_cards, tmp_path):
    model = models.random_model("qwen2", **models.LIKE_A_REAL_ONE)
    folder = models.save(model.bfloat16(), tmp_path)
    async with fleet_on(folder, {"target.tensor_parallel": num_cards}) as (client, target):
        assert target["tuning"]["same_bits"]
        seeded_requests_equal_plain_decoding(client, 200, range(1, 1200), max_tokens=32)
