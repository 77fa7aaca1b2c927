import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from specfleet_common.model.gguf.architectures.expected import UNCHANGED, Changes, Shuffle
from specfleet_common.model.gguf.header import StoredTensor
from specfleet_workers.engine.weights.gguf.reading import DTYPES, WeightReader
from tests.support.gguf_files import QUANTISED_KINDS, random_blocks


def matrix_of(folder, blocks, kind, changes=UNCHANGED):
    (path := folder / "blocks").write_bytes(bytes(32) + blocks.tobytes())
    stored = StoredTensor("m", kind, gguf.quant_shape_from_byte_shape(blocks.shape, kind), path, 32)
    return WeightReader([stored]).read(stored, changes)


def test_every_type_that_gguf_reads_is_served():
    def is_read(kind):
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            return False
        return True

    assert set(filter(is_read, Kind)) == {*DTYPES, *(Kind[name] for name in QUANTISED_KINDS)}


@pytest.mark.parametrize("name", QUANTISED_KINDS)
def test_any_blocks_have_exactly_the_weights_that_gguf_reads(tmp_path, name):
    blocks = random_blocks((200, 768), Kind[name])
    blocks[7] = 0
    matrix = matrix_of(tmp_path, blocks, Kind[name])
    expected = torch.from_numpy(gguf.dequantize(blocks, Kind[name]))
    assert (matrix.kind, matrix.shape) == (name, (200, 768))
    assert torch.equal(matrix.dense(), expected)
    slab = matrix.read(3, 4)
    assert torch.equal(slab.dense(), expected[3:4])
    assert slab.group in (16, 32)
    assert int(matrix.read(0, 200).codes.max()) < 2**slab.bits


@pytest.mark.parametrize("bounds", [(0, 36), (0, 1), (5, 19), (11, 13)])
def test_a_slab_may_cut_through_reordered_heads(tmp_path, bounds):
    blocks = random_blocks((36, 32), Kind.Q4_0)
    stored = torch.from_numpy(gguf.dequantize(blocks, Kind.Q4_0))
    expected = torch.cat([torch.cat([head[::2], head[1::2]]) for head in stored.split(12)])
    slab = matrix_of(tmp_path, blocks, Kind.Q4_0, Changes(Shuffle(2, 6))).read(*bounds)
    assert torch.equal(slab.dense(), expected[slice(*bounds)])


@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XS"])
def test_a_scale_that_is_not_finite_is_refused(tmp_path, name):
    blocks = random_blocks((4, 256), Kind[name])
    blocks[2, :2] = np.float16([np.inf]).view(np.uint8)
    with pytest.raises(ValueError, match="blocks is damaged: a scale in m is not finite"):
        matrix_of(tmp_path, blocks, Kind[name]).dense()
