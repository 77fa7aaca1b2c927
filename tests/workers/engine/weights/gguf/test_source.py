import shutil

import pytest
import torch
from structlog.testing import capture_logs

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.model.gguf.config import GGUF_MODEL_TYPES
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.weights.gguf.source import GgufSource
from specfleet_workers.engine.weights.quantised import QuantisedMatrix
from tests.support import every_family, gguf_files, models, passes

PROMPT = list(range(10, 70))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
    "long_factor": [9.0] * 6,
    "factor": 2.0,
    "attention_factor": 1.25,
}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
BY_POSITION = {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 0.5}
WITH_OPTIONS = ("glm4", "glm4_moe", "granite", "olmo2", "olmo3")
VARIANTS = {
    **{family: (family, {}) for family in sorted(GGUF_MODEL_TYPES)},
    **{family: (family, every_family.CONFIGS[family]) for family in WITH_OPTIONS},
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": YARN | BY_POSITION}),
    "gemma4 mixture": ("gemma4_text", models.GEMMA4_MIXTURE),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "window": ("mistral", {"sliding_window": 8}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "yarn": ("qwen2", {"rope_parameters": YARN | {"beta_fast": 2.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 64}),
    "two ropes": ("gemma3_text", {"rope_parameters": GEMMA_ROPES}),
}


def random_model(family="llama", **overrides):
    return models.random_model(family, **gguf_files.AS_ASSUMED.get(family, {}) | overrides).eval()


def source_of(name):
    card = load_card(TargetSettings(model_name=name))
    return GgufSource(card.gguf, card.config, ATTENTION)


def logits_of(name, **settings):
    engine = models.load(name, kernel="portable", **settings)
    sequence = Sequence(engine.cache)
    sequence.commit(0, PROMPT)
    return passes.run(engine, [sequence])[0][0]


@torch.no_grad()
def stock_logits(model):
    model.set_attn_implementation("eager")
    return model(torch.tensor([PROMPT])).logits[0, -1]


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(name, marks=pytest.mark.slow if name in WITH_OPTIONS else ())
        for name in VARIANTS
    ],
)
@pytest.mark.slow
def test_a_converted_model_gives_the_originals_logits(tmp_path, variant):
    family, overrides = VARIANTS[variant]
    model = random_model(family, **overrides)
    logits = logits_of(gguf_files.save(model, tmp_path / "m.gguf"))
    torch.testing.assert_close(logits, stock_logits(model)[: len(logits)], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("llama", "F16"), ("llama", "BF16"), ("mixtral", "Q4_0"), ("gpt2", "Q5_1")],
)
def test_a_model_in_another_type_gives_the_logits_of_its_weights(tmp_path, family, kind):
    model = random_model(family)
    logits = logits_of(gguf_files.save(model, tmp_path / "m.gguf", kind, shard_tensors=7))
    expected = stock_logits(gguf_files.as_stored(model, kind))[: len(logits)]
    assert torch.cosine_similarity(logits, expected, 0) > 0.999  # activations may be rounded


def test_mixed_types_stay_as_they_are_and_a_tied_embedding_is_one_matrix(tmp_path):
    def kind_of(name):
        return {"token_embd": "Q6_K", "attn_v": "F16", "attn_k": "IQ2_S"}.get(
            name.split(".")[-2], "Q4_K"
        )

    model = random_model(**gguf_files.WIDE, tie_word_embeddings=True, num_hidden_layers=1)
    with capture_logs() as logs:
        tensors = source_of(gguf_files.save(model, tmp_path / "m.gguf", kind_of)).tensors
    assert [line["event"][:21] for line in logs] == ["no kernel keeps IQ2_S"]
    assert tensors["lm_head.weight"] is tensors["model.embed_tokens.weight"]
    assert tensors["lm_head.weight"].kind == "Q6_K"
    assert tensors["model.layers.0.self_attn.v_proj.weight"].dtype == torch.float16
    expected = gguf_files.as_stored(model, kind_of).state_dict()
    assert tensors.keys() == expected.keys()
    for name, weight in tensors.items():
        dense = weight.dense() if isinstance(weight, QuantisedMatrix) else weight.float()
        assert torch.equal(dense, expected[name]), name


def test_the_fingerprint_follows_types_contents_and_rope_but_not_files(tmp_path):
    def fingerprint(name):
        return source_of(name).fingerprint(torch.device("cpu"), torch.float32)

    model = random_model()
    first = gguf_files.save(model, tmp_path / "a.gguf", "Q8_0")
    same = [
        str(shutil.copy(first, tmp_path / "copy.GGUF")),
        gguf_files.save(model, tmp_path / "b.gguf", "Q8_0", shard_tensors=5),
    ]
    others = [
        gguf_files.save(model, tmp_path / "c.gguf", "Q4_0"),
        gguf_files.save(random_model(seed=1), tmp_path / "d.gguf", "Q8_0"),
        gguf_files.save(random_model(rope_parameters=YARN), tmp_path / "e.gguf", "Q8_0"),
        gguf_files.save(random_model(rope_parameters=LLAMA3), tmp_path / "f.gguf", "Q8_0"),
    ]
    assert set(map(fingerprint, same)) == {fingerprint(first)}
    assert len(set(map(fingerprint, [first, *others]))) == 5


def test_a_type_that_gguf_cannot_read_is_named(tmp_path):
    gguf_files.save(random_model(), path := tmp_path / "m.gguf")
    entry = b"output_norm.weight" + (1).to_bytes(4, "little") + (64).to_bytes(8, "little")
    path.write_bytes(path.read_bytes().replace(entry + b"\0", entry + b"\x1a"))
    with pytest.raises(FatalError, match=r"m\.gguf has output_norm\.weight in the type I32"):
        models.load(str(path))
