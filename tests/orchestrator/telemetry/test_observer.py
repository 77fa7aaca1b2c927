from specfleet_common.settings import TargetSettings
from specfleet_orchestrator.telemetry.observer import is_quantised


def test_a_gguf_file_of_floats_is_not_taken_for_a_quantised_one():
    for name in ("some/model:Q4_K_M", "some/model:ud-iq2_xxs", "/models/m-Q8_0.gguf"):
        assert is_quantised(TargetSettings(model_name=name))
    for name in ("some/model:F16", "/models/m-BF16.gguf", "model.gguf", "some/model-Q4"):
        assert not is_quantised(TargetSettings(model_name=name))
    assert is_quantised(TargetSettings(model_name="some/model:F16", quantize="int4"))
