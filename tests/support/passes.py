"""Passes of an engine, to compare with transformers."""

import torch
from hypothesis import strategies as st

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_workers.engine.backends.torch.attention import PortableDecoder
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support import models

TOKENS = st.integers(3, 299)


@st.composite
def trees(draw):
    tree = TokenTree()
    for _ in range(draw(st.integers(0, 10))):
        tree.add(len(tree) - 1 - draw(st.integers(0, len(tree))), draw(TOKENS))
    return tree


def run(engine, sequences):
    assert all(sequence.reserve(len(sequence.tree)) for sequence in sequences)
    return engine.run([Chunk(sequence, sequence.num_uncached) for sequence in sequences])


def runner_of(engine):
    """Gives the model on the portable decoder, and any other decoder as it is."""
    decoder = engine.decoder
    return decoder.model if isinstance(decoder, PortableDecoder) else decoder


def assert_stock(folder, logits, tokens):
    torch.testing.assert_close(logits.cpu(), models.stock_logits(folder, tokens), atol=2e-4, rtol=0)


def rounds_equal_transformers(folder, engine, lengths=(19, 3), run=run):
    """Two rounds of branching trees. The second reads KV that the first has moved."""
    sequences = [Sequence(engine.cache) for _ in lengths]
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence.commit(0, [(41 * length + 29 * n) % 300 for n in range(length)])
    for tokens in ([5, 160, 7, 299], [150, 9, 149, 11]):
        for sequence in sequences:
            sequence.tree = TokenTree(tokens, [ROOT, ROOT, 1, 2], [0.0] * 4, [False] * 4)
        for sequence, logits in zip(sequences, run(engine, sequences), strict=True):
            for node, row in zip(range(ROOT, 4), logits, strict=True):
                assert_stock(folder, row, sequence.tokens + sequence.tree.path_tokens(node))
            sequence.commit(len(sequence.tokens), [*tokens[1:3], 77])
    for sequence in sequences:
        sequence.evict()
