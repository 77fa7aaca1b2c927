"""Compiles the matmul and the kernels beside it for a GPU that is not here, as a pass calls them.

A process of its own, since Triton chooses between compiler and interpreter when it is imported.
"""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile

import torch
import triton
from gguf import GGMLQuantizationType as Kind

from specfleet_common.drafting.tree import ROOT
from specfleet_common.model.layer_states import RecurrentState
from specfleet_workers.engine.backends.cuda import delta_kernel, matmul, means
from specfleet_workers.engine.backends.cuda.matrix import Matmuls
from specfleet_workers.engine.cache.recurrence import Recurrence
from specfleet_workers.engine.cache.states import States
from specfleet_workers.engine.weights.gguf.blocks import unpack
from specfleet_workers.engine.weights.quantised import Blocks, Factors
from tests.support.blocks import matrix_of
from tests.support.compile_kernels import compiling_for
from tests.support.delta_nets import random_net
from tests.support.gguf_files import random_blocks

CPU = torch.device("cpu")
OUTPUTS, INPUTS = 128, 3584


def weight_of(layout, dtype):
    codes = torch.zeros(OUTPUTS, INPUTS, dtype=torch.uint8)
    scales = Factors(torch.ones(OUTPUTS, INPUTS // 128, dtype=torch.float16))
    if layout == "dense":
        return codes.to(dtype)
    if layout == "awq":
        return matrix_of(Blocks(codes, 4, 128, scales, scales.coarse.to(torch.int8)))
    if layout == "float8":
        return matrix_of(Blocks(codes.view(torch.float8_e4m3fn), 8, 128, scales))
    return matrix_of(unpack(random_blocks((OUTPUTS, INPUTS), Kind[layout]), Kind[layout]))


def multiply(layout, dtype, widths):
    pack = Matmuls().linear_kernel(takes_dense=True).pack_parts
    matrix = pack([weight_of(layout, dtype)], torch.zeros(OUTPUTS, dtype=dtype), CPU, dtype)
    counters = torch.zeros(matmul.NUM_COUNTERS, dtype=torch.int32)
    (piece,) = matrix.pieces()
    matrix.kernels = [kernel := matmul.MatmulKernel(*piece, counters, dtype)]
    for rows in widths or [*kernel.widths, 1, 16, 32, 256, 1000]:
        matrix(torch.empty(rows, INPUTS, dtype=dtype))


def recur(dtype):
    shape = RecurrentState(16, 32, 128, 128, 4)  # Qwen3.5's
    net = random_net(shape, CPU, dtype)
    kernel = delta_kernel.DeltaKernel(shape, torch.device("cuda"))
    states = States([shape] * 2, 1, 0, CPU)
    for tokens, parents in [(1, []), (16, []), (20, [ROOT, 0, 0])]:
        rows = tokens + len(parents)
        walks = [Recurrence(states).walk(tokens, parents, slice(0, rows))]
        for layer in range(2):
            kernel.mix(net, layer, torch.empty(rows, shape.num_inputs, dtype=dtype), walks)
        means.row_means(torch.empty(rows, 2048))


def spilled_bytes(variant):
    with NamedTemporaryFile() as file:
        file.write(variant.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def is_serial(variant):
    """Tells whether ptxas has made each of Hopper's products wait for the one before."""
    code = variant.asm["sass"] if "wgmma" in variant.asm["ptx"] else ""
    return code.count("WARPGROUP.DEPBAR") >= code.count("HGMMA") > 0


def variants_of(capability, dtype, layout, widths=()):
    with compiling_for(capability) as kernels:
        if layout == "recurrent":
            recur(getattr(torch, dtype))
        else:
            multiply(layout, getattr(torch, dtype), widths)
    return [variant for variants in kernels.values() for variant in variants]


def describe(variant):
    # Without a tile's width, which changes no sum.
    products = re.findall(r"\b(w?g?mma)\.\S*?\.m\d+n\d+(k\d+)", variant.asm["ptx"])
    return {
        "shared": variant.metadata.shared,
        "spilled": spilled_bytes(variant),
        "is_serial": is_serial(variant),
        "products": sorted({" ".join(product) for product in products}),
    }


if __name__ == "__main__":
    cases = json.loads(sys.argv[1])
    print(json.dumps([[describe(variant) for variant in variants_of(*case)] for case in cases]))
