"""What `--draft-model auto` takes for the published shapes of each family."""

import pytest
from transformers import AutoConfig

from specfleet_common.errors import FatalError
from specfleet_common.model.card import ModelCard, ModelIdentity, load_card
from specfleet_common.model.drafters import choose_drafter, load_target_card, names_head
from specfleet_common.settings import DraftSettings, TargetSettings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def target(model_type, vocab_size, width, layers, inner, **others):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": vocab_size}
    if inner:
        sizes["intermediate_size"] = inner
    config = AutoConfig.for_model(model_type, num_attention_heads=8, **sizes | others)
    return ModelCard(ModelIdentity("./tuned", "", ""), config, None, vocab_size, 2048, (), {})


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("llama", 49152, 2048, 24, 8192), SMOL),
        (("llama", 49152, 576, 30, 1536), None),
        (("smollm3", 128256, 2048, 36, 11008), SMOL),
        (("llama", 128258, 4096, 32, 14336), "meta-llama/Llama-3.2-1B-Instruct"),
        (("llama", 128256, 3072, 28, 8192), None),  # 3B
        (("llama", 32000, 4096, 32, 11008), None),  # Llama 2
        (("qwen2", 152064, 3584, 28, 18944), "Qwen/Qwen2.5-0.5B-Instruct"),
        (("qwen2", 151665, 1536, 28, 8960), None),  # 1.5B
        (("qwen3", 151669, 2560, 36, 9728), "Qwen/Qwen3-0.6B"),
        (("qwen3_moe", 151669, 2048, 48, 6144), "Qwen/Qwen3-0.6B"),
        (("qwen3_5_text", 248077, 4096, 32, 12288), "Qwen/Qwen3.5-0.8B"),
        (("gemma3_text", 262145, 2560, 34, 10240), "google/gemma-3-270m-it"),
        (("gemma4_text", 262144, 1536, 35, 6144), "google/gemma-4-E2B-it-assistant"),
        (("gemma4_text", 262144, 1024, 35, 6144), None),
        (("gpt2", 50257, 1280, 36, None), "distilbert/distilgpt2"),
        (("gpt2", 50257, 768, 12, None), None),
        (("mistral", 32768, 4096, 32, 14336), None),
    ],
)
def test_auto_takes_a_relative_only_if_it_is_much_smaller(shape, expected):
    assert choose_drafter(DraftSettings(), target(*shape)) == expected


def test_a_count_of_experts_that_a_dense_models_config_has_kept_is_passed_over():
    card = target("llama", 49152, 2048, 24, 8192, num_experts_per_tok=2)
    assert choose_drafter(DraftSettings(), card) == SMOL


def test_a_name_or_none_beats_the_targets_head_and_that_beats_a_relative(monkeypatch):
    monkeypatch.setattr("specfleet_common.model.drafters.has_head", lambda *_: True)
    card = target("qwen3_5_text", 248077, 4096, 32, 12288)
    chosen = [choose_drafter(DraftSettings(model_name=n), card) for n in ("auto", "none", "a/b")]
    assert chosen == ["./tuned", None, "a/b"]


def test_what_is_no_head_or_cannot_be_read_counts_as_a_model(tiny):
    names = ("google/gemma-4-31B-it-assistant", SMOL, tiny, "./absent")
    assert [names_head(name, None) for name in names] == [True, False, False, False]


def test_a_drafter_reads_the_fleets_target_from_a_copy_or_else_by_its_name(tiny, stranger):
    served = load_card(TargetSettings(model_name=tiny)).identity
    elsewhere = ModelIdentity("/on/another/machine", served.token_map, served.config)
    assert load_target_card(TargetSettings(), served).identity == served
    assert load_target_card(TargetSettings(model_name=stranger), served).identity == served
    assert load_target_card(TargetSettings(model_name=tiny), elsewhere).identity == served
    with pytest.raises(FatalError, match="another tokenizer here than in the fleet"):
        load_target_card(TargetSettings(), ModelIdentity(stranger, served.token_map, ""))
