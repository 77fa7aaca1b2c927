"""A GGUF model as the target, with a checkpoint as its drafter, and the other way round."""

import json
import subprocess
import sys

import pytest

from tests.support import gguf_files, models
from tests.support.fleet import Fleet
from tests.support.grammars import as_format

CHAT = [{"role": "user", "content": "red green"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["red", "blue"]}}, "required": ["a"]}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    return gguf_files.save(models.random_model(), path, shard_tensors=8)


@pytest.mark.parametrize("gguf_role", ["target", "draft"])
def test_a_gguf_model_and_its_original_serve_together(any_redis, tiny, converted, gguf_role):
    target, draft = (converted, tiny) if gguf_role == "target" else (tiny, converted)
    tokenizer = models.tokenizer_of(tiny)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    with Fleet(any_redis, target, steady_costs=True) as fleet:
        fleet.start(draft)
        result = fleet.both(messages=CHAT, temperature=0, max_tokens=24)
        assert result["token_ids"] == models.stock_greedy(tiny, prompt, 24)
        assert result["stats"]["accepted_tokens"] >= 10
        schema = SCHEMA | {"additionalProperties": False}
        result = fleet.both(messages=CHAT, seed=1, max_tokens=60, response_format=as_format(schema))
        assert json.loads(result["text"])["a"] in ("red", "blue")


@pytest.mark.slow
def test_the_card_loads_without_torch(converted):
    program = (
        "import sys; sys.modules['torch'] = None\n"  # as in the orchestrator
        "from specfleet_common.model.card import load_card\n"
        "from specfleet_common.settings import TargetSettings\n"
        "print(load_card(TargetSettings(model_name=sys.argv[1])).max_context)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, converted]).strip() == b"128"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "gpt_oss"])
def test_a_newer_family_gives_its_originals_tokens(any_redis, tmp_path, family):
    model = models.random_model(family, **gguf_files.AS_ASSUMED.get(family, {}))
    original = models.save(model, tmp_path / "original")
    tokenizer = models.tokenizer_of(original)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    with Fleet(any_redis, gguf_files.save(model, tmp_path / "m.gguf"), steady_costs=True) as fleet:
        fleet.start(original)
        result = fleet.both(messages=CHAT, temperature=0, max_tokens=24)
    assert result["token_ids"] == models.stock_greedy(original, prompt, 24)
