"""A stand-in for a perfect head: it keeps each token in its slot, and asks transformers."""

import torch

from specfleet_workers.engine.batch import Taps
from specfleet_workers.engine.head import Head
from tests.support import models


class Oracle(Head):
    name, taps, slot_width = "oracle", Taps((0,)), 1

    def __init__(self, folder, block=0):
        self.folder, self.block = folder, block

    def absorb(self, batch, hidden):
        batch.cache.write_head(batch.tensors.slots, 0, batch.tensors.tokens[:, None].float())

    def step(self, asked, wanted):
        rows = []
        for stem, paths in asked.items():
            tokens = stem.cache.head_slots[stem.slots, 0].long().tolist()
            rows += (models.stock_logits(self.folder, [*tokens, stem.root, *p]) for p in paths)
        return torch.stack(rows)
