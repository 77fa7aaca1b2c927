from types import SimpleNamespace

import pytest

from specfleet_common.model.families import check_supported

GPTQ = {"quant_method": "gptq", "bits": 4}


def compressed(weights=None, **values):
    group = {"targets": ["Linear"], "weights": weights or {"num_bits": 4}}
    config = {"format": "pack-quantized", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors"} | config | values


def check(**values):
    check_supported(SimpleNamespace(model_type="llama", **values))


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"quant_method": "bitsandbytes"}, "method 'bitsandbytes' is not supported; these are: gp"),
        ({"load_in_8bit": True}, "method 'bitsandbytes' is not supported"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's format 'marlin' is not supported"),
        (GPTQ | {"is_marlin_format": True}, "marlin's format are not supported"),
        (GPTQ | {"rotation": "hadamard"}, "rotated weights are not supported"),
        (GPTQ | {"bits": 5}, "bits should be 2, 3, 4 or 8, got 5"),
        (GPTQ | {"dynamic": {"+:(": {}}}, r"the pattern '\(' is wrong"),
        (GPTQ | {"dynamic": {".*": 8}}, r"dynamic\.\.\* should be a valid dictionary"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ's format 'gemv' is not supported"),
        ({"quant_method": "fp8", "weight_block_size": [0, 1]}, r"size\[0\] should be greater"),
        (compressed(format="marlin-24"), "format 'marlin-24' is not supported"),
        (compressed(sparsity_config={"format": "sparse-bitmask"}), "sparse weights .*bitmask"),
        (compressed(transform_config={"config_groups": {}}), "transforms, such as rotations, are"),
        (compressed({"type": "float", "num_bits": 6}), "width of 6 is not supported"),
        (compressed({"type": "codebook"}), "type should be 'int' or 'float', got 'codebook'"),
    ],
)
def test_what_is_not_served_is_named_from_the_config(config, problem):
    with pytest.raises(ValueError, match=problem) as error:
        check(quantization_config=config)
    assert "\n" not in str(error.value)


def test_configs_under_other_keys_are_read_too():
    with pytest.raises(ValueError, match="method 'mlx' is not supported"):
        check(quantization={"bits": 4, "group_size": 64})
    with pytest.raises(ValueError, match="format 'marlin-24' is not supported"):
        check(compression_config=compressed(format="marlin-24"))
