"""Compiles a layer's kernels for a GPU that is not here, from the calls that a pass makes.

A process of its own, since Triton chooses between compiler and interpreter when it is imported.
"""

import json
import sys
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from specfleet_common.model.layer_states import PagedState
from specfleet_workers.engine.backends.cuda.kernel import AttentionKernel
from specfleet_workers.engine.backends.cuda.steps import TritonSteps
from specfleet_workers.engine.batch import Tensors
from specfleet_workers.engine.models.steps import PortableSteps


@contextmanager
def compiling_for(capability):
    """Within it a launch is compiled and not run. Gives each kernel's binaries, by its name."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    variants = defaultdict(set)
    run = triton.JITFunction.run

    def compile_only(function, *args, **options):
        variants[function.__name__].add(run(function, *args, **options | {"warmup": True}))

    with patch.object(triton.JITFunction, "run", compile_only):
        yield variants


def attention(dtype, num_heads, num_kv_heads, dim, softcap, has_sinks=False):
    pool = torch.empty(num_kv_heads, 64, dim, dtype=dtype)
    attend = AttentionKernel(num_heads // num_kv_heads, num_kv_heads, dim, dtype)
    for rows, parts in [(1, 16), (7, 3), (256, 1)]:
        query = pool.new_empty(rows, num_heads, dim).transpose(0, 1)
        numbers = torch.empty(99, dtype=torch.long)
        state = PagedState(num_kv_heads, dim, 70 if rows == 7 else None)
        sinks = pool.new_empty(num_heads) if has_sinks else None
        attend(numbers, rows, rows * parts, query, pool, pool, 0.1, state, softcap, sinks)


def steps(dtype, num_heads, num_kv_heads, dim, width, inner_width, has_head_norms):
    pool = torch.empty(num_kv_heads, 64, dim, dtype=dtype)
    rotary = SimpleNamespace(inv_freq=torch.empty(dim // 2), attention_scaling=1.0)
    portable = PortableSteps(num_heads, num_kv_heads, dim, 1e-6, rotary)
    tuned = TritonSteps(portable, SimpleNamespace(pools={0: (pool, pool)}))
    norms = (pool.new_empty(dim),) * 2 if has_head_norms else None
    for rows in (1, 7, 256):
        x = pool.new_empty(rows, width)
        for more in (None, x):
            tuned.add_and_norm(x, more, x[0])
        tensors = Tensors(*torch.empty(4, rows, dtype=torch.long))
        tuned.rotation(tensors, x)(0, x.new_empty(rows, num_heads + 2 * num_kv_heads, dim), norms)
        tuned.activate(x.new_empty(rows, 2 * inner_width))


def describe(launches, capability, dtype, *sizes):
    with compiling_for(capability) as kernels:
        launches(getattr(torch, dtype), *sizes)
    return {
        name: {
            "variants": len(variants),
            "shared": max(variant.metadata.shared for variant in variants),
            "binaries": all(variant.asm["cubin"] for variant in variants),
            "tensor_cores": all("mma" in variant.asm["ptx"] for variant in variants),
            "rough_angles": any("cos.approx" in variant.asm["ptx"] for variant in variants),
        }
        for name, variants in kernels.items()
    }


if __name__ == "__main__":
    launches = {"attention": attention, "steps": steps}[sys.argv[1]]
    print(json.dumps([describe(launches, *case) for case in json.loads(sys.argv[2])]))
