import numpy as np
import pytest

from tests.support import gguf_files, models
from tests.support.passes import runner_of


@pytest.mark.parametrize("is_gguf", [False, True])
def test_frequencies_come_from_correctly_rounded_powers(tmp_path, is_gguf):
    rope = {"rope_type": "default", "rope_theta": 130_000.0}
    model = models.random_model(head_dim=256, rope_parameters=rope)
    name = gguf_files.save(model, tmp_path / "a.gguf") if is_gguf else models.save(model, tmp_path)
    powers = np.float32([130_000.0 ** (n / 128) for n in range(128)])
    assert np.array_equal(
        runner_of(models.load(name, kernel="portable")).portable_steps.rotary.inv_freq, 1 / powers
    )
