"""Compiles the sampling kernels for a GPU that is not here, in a process of its own."""

import json
import sys

import torch

from specfleet_workers.sampling.device.buffers import Buffers
from tests.support.compile_kernels import describe


def sampling(_dtype, vocab_size):
    for rows in (1, 7):
        buffers = Buffers(vocab_size, torch.device("cpu"), rows, 99)
        buffers.sample_and_walk(rows)
        buffers.next_step(torch.empty(rows, dtype=torch.long))


if __name__ == "__main__":
    cases = json.loads(sys.argv[1])
    print(json.dumps([describe(sampling, card, "float32", size) for card, size in cases]))
