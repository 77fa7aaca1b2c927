"""Every type that is served, against transformers' own forward pass."""

import random
from dataclasses import replace

import pytest
import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.model.families import FAMILIES
from specfleet_workers.engine.backends.cuda.paged import PagedDecoder
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.models import stock
from specfleet_workers.engine.weights.skeleton import make_skeleton
from tests.support import models
from tests.support.every_family import CONFIGS, WINDOW, tiny_model
from tests.support.passes import assert_stock, run, runner_of
from tests.support.quantising import save_with_twin


def random_trees_equal_transformers(folder, engine, lengths=(WINDOW - 3, 3 * WINDOW), rounds=2):
    """By default one request's trees cross the window's end and another's are past it."""
    chance = random.Random(models.stock_model(folder).config.model_type)
    sequences = [Sequence(engine.cache) for _ in lengths]
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence.commit(0, chance.choices(range(3, 300), k=length))
    for _ in range(rounds):
        for sequence in sequences:
            sequence.tree = TokenTree()
            for node, token in enumerate(chance.sample(range(3, 300), 6)):
                sequence.tree.add(chance.randrange(max(ROOT, node - 3), node), token)
        for sequence, logits in zip(sequences, run(engine, sequences), strict=True):
            paths = [sequence.tree.path_tokens(node) for node in range(ROOT, len(sequence.tree))]
            for path, row in zip(paths, logits, strict=True):
                assert_stock(folder, row, sequence.tokens + path)
            sequence.commit(len(sequence.tokens), [*paths[-1], chance.randrange(3, 300)])
    for sequence in sequences:
        sequence.evict()


@pytest.fixture(scope="module", params=CONFIGS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    """A bfloat16 checkpoint, as most are published."""
    return models.save(tiny_model(family).bfloat16(), tmp_path_factory.mktemp(family))


@pytest.fixture(scope="module")
def on_torch(folder):
    return models.load(folder, kernel="portable")


@pytest.mark.slow
def test_each_row_of_a_random_tree_equals_its_path_run_alone(family, folder, on_torch):
    random_trees_equal_transformers(folder, on_torch)
    if FAMILIES[family].is_native:
        random_trees_equal_transformers(folder, models.load(folder))


@pytest.mark.slow
def test_paged_attention_gives_the_same_rows(interpreter, folder, on_torch):
    """Without the trial at start-up, whose long context is slow in Triton's interpreter."""
    num_heads = models.stock_model(folder).config.num_attention_heads
    paged = PagedDecoder(runner_of(on_torch), on_torch.cache, num_heads)
    random_trees_equal_transformers(folder, replace(on_torch, decoder=paged), [WINDOW - 1], 1)


@pytest.mark.slow
def test_quantised_weights_give_the_rows_of_their_dense_twin(family, tmp_path):
    original, twin = save_with_twin(tiny_model(family), tmp_path, "int8")
    engine = models.load(original, quantize="int8", kernel="portable")
    random_trees_equal_transformers(twin, engine, [WINDOW - 1], 1)


@pytest.mark.slow
def test_a_skeleton_has_the_buffers_that_no_checkpoint_holds(folder):
    """RoPE's, above all. A quantised checkpoint is loaded into such a skeleton."""
    model = models.stock_model(folder)
    saved = model.state_dict()
    expected = {name: buffer for name, buffer in model.named_buffers() if name not in saved}
    skeleton = make_skeleton(model.config, stock.ATTENTION).model
    torch.testing.assert_close(dict(skeleton.named_buffers()), expected)


@pytest.mark.parametrize(
    "option",
    [{"position_bias": torch.ones(1)}, {"dropout": 0.1}, {"attention_mask": torch.ones(1)}],
)
def test_an_option_that_attention_would_ignore_is_an_error(option):
    query = torch.ones(1, 1, 1, 1)
    options = {"attention_mask": None, "attend": None, "scaling": 1.0} | option
    with pytest.raises(ValueError, match=f"^Identity attends with {next(iter(option))}, which"):
        stock._attention(torch.nn.Identity(), query, query, query, **options)


def test_a_routers_bias_keeps_its_float32_digits_in_a_16_bit_model(tmp_path):
    model = tiny_model("glm4_moe", num_hidden_layers=2)
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    engine = models.load(models.save(model, tmp_path), dtype="bfloat16")
    assert torch.equal(runner_of(engine)._model.get_parameter(name), model.get_buffer(name))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["portable", "auto"])
def test_yarn_serves_positions_past_the_stated_context(kernel, tmp_path):
    folder = models.save(tiny_model("qwen3", max_position_embeddings=12), tmp_path)
    engine = models.load(folder, kernel=kernel)
    assert engine.max_context == 120
    random_trees_equal_transformers(folder, engine, [100])
