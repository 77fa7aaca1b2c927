"""The models that the benchmark has transformers load."""

import pytest

from specfleet.bench.contenders.transformers import Setup
from specfleet.bench.contenders.transformers_process import _Models
from tests.support import models


@pytest.mark.parametrize("vocab_size", [300, 340])
def test_transformers_takes_an_assistant_with_other_padding(tmp_path, vocab_size):
    setup = {"dtype": "auto"}
    for role, size in (("target", 320), ("draft", vocab_size)):
        folder = models.save(models.random_model(vocab_size=size), tmp_path / role)
        setup[role] = {"model_name": folder, "device": "cpu"}
    loaded = _Models(Setup(**setup))
    body = {"prompt": "red", "max_tokens": 6}
    plain, assisted = (loaded.generate(m, body) for m in ("transformers", "transformers-assisted"))
    assert (len(plain.token_ids), assisted.token_ids) == (6, plain.token_ids)
