"""Compiles the attention kernels for a GPU that is not here, from the calls that a pass makes.

A process of its own, since Triton chooses between compiler and interpreter when it is imported.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from specfleet_workers.engine.backends.cuda import kernel


class Compiling:
    """Stands in for a Triton function, and compiles each launch instead of running it."""

    def __init__(self, function):
        self._function, self.variants = function, set()

    def __getitem__(self, grid):
        return lambda *args, **options: self.variants.add(
            self._function.warmup(*args, grid=grid, **options)
        )


def compile_for(capability, dtype, num_heads, num_kv_heads, dim, softcap):
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    attending, joining = map(Compiling, KERNELS)
    kernel._attend_to_part, kernel._join_parts = attending, joining
    pool = torch.empty(num_kv_heads, 64, dim, dtype=getattr(torch, dtype))
    attend = kernel.AttentionKernel(num_heads // num_kv_heads, num_kv_heads, dim, pool.dtype)
    for rows, parts in [(1, 16), (7, 3), (256, 1)]:
        query = pool.new_empty(rows, num_heads, dim).transpose(0, 1)
        numbers = torch.empty(99, dtype=torch.long)
        attend(
            numbers,
            rows,
            rows * parts,
            query,
            pool,
            pool,
            0.1,
            70 if rows == 7 else None,
            softcap,
        )
    variants = [*attending.variants, *joining.variants]
    return {
        "variants": len(variants),
        "shared": max(variant.metadata.shared for variant in variants),
        "binaries": all(variant.asm["cubin"] for variant in variants),
        "tensor_cores": "mma" in variants[0].asm["ptx"],
    }


if __name__ == "__main__":
    KERNELS = kernel._attend_to_part, kernel._join_parts
    print(json.dumps([compile_for(*case) for case in json.loads(sys.argv[1])]))
