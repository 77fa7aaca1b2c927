"""What the files of Google's own Gemma models leave out, against their published configs."""

import pytest

from specfleet_common.model.gguf.config import config_values
from specfleet_common.model.gguf.file import GgufFile
from specfleet_common.model.gguf.vocabulary import read_vocabulary


def file_of(architecture, sizes=(), tokens=("a", "b", "c")):
    metadata = {f"{architecture}.{key}": value for key, value in dict(sizes).items()}
    metadata |= {"general.architecture": architecture, "tokenizer.ggml.tokens": list(tokens)}
    return GgufFile("m.gguf", metadata, dict.fromkeys(map(str, range(100))))


@pytest.mark.parametrize(
    ("architecture", "layers", "width", "heads", "head_dim", "scalar", "full_layers"),
    [
        ("gemma2", 42, 3584, 16, 256, 256, range(1, 42, 2)),
        ("gemma2", 46, 4608, 32, 128, 144, range(1, 46, 2)),
        ("gemma3", 48, 3840, 16, 256, 256, range(5, 48, 6)),
        ("gemma3", 62, 5376, 32, 128, 168, range(5, 62, 6)),
    ],
)
def test_the_size_decides_the_scale_of_attention_and_the_windows(
    architecture, layers, width, heads, head_dim, scalar, full_layers
):
    sizes = {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": 4 * width,
        "context_length": 8192,
        "attention.head_count": heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 1024,
    }
    values = config_values(file_of(architecture, sizes))
    assert values["query_pre_attn_scalar"] == scalar
    kinds = values["layer_types"]
    assert [n for n, kind in enumerate(kinds) if kind == "full_attention"] == list(full_layers)


def test_a_small_gemma3_has_the_token_map_of_a_large_one():
    small = [f"t{token}" for token in range(262_144)]
    large = [*small, "<image_soft_token>"]
    drafter, target = (read_vocabulary(file_of("gemma3", tokens=t), True) for t in (small, large))
    assert drafter.ids == target.ids
