"""Takes an engine's head through all that can happen to a request, beside a reference.

A reference takes the text, whose last token is the root, and a path below it. It gives the logits
that the head should have there.
"""

import torch

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.head import Stem
from tests.support.passes import run

# The second step has siblings, and the third goes below nodes that were never asked for.
STEPS = ([()], [(8,), (120,)], [(120, 31), (8, 44, 9)])


def text(length):
    return [(41 * length + 29 * n) % 297 + 3 for n in range(length)]


@torch.no_grad()
def head_follows(engine, reference, atol=5e-4):
    """Checks two requests at once: after a prompt in chunks, an accepted branch, a prefix hit."""
    assert engine.head

    def check(sequences, path):
        texts = [[*s.tokens, *(s.tree.tokens[n] for n in path), 77] for s in sequences]
        stems = [Stem.of(engine.cache, sequence, path, 77) for sequence in sequences]
        for paths in STEPS:
            logits = engine.head.step(dict.fromkeys(stems, paths), None).cpu()
            expected = [reference(tokens, path) for tokens in texts for path in paths]
            torch.testing.assert_close(logits, torch.stack(expected), atol=atol, rtol=0)
        for sequence, tokens in zip(sequences, texts, strict=True):
            sequence.commit(len(sequence.tokens), tokens[len(sequence.tokens) :])

    sequences = [Sequence(engine.cache), Sequence(engine.cache)]
    for sequence, length in zip(sequences, (29, 2), strict=True):
        sequence.commit(0, text(length))
    assert sequences[0].reserve(0)
    engine.run([Chunk(sequences[0], 7)])
    for path in ([], [1, 2], [0]):
        for sequence in sequences:
            sequence.tree = TokenTree([5, 160, 7, 299], [ROOT, ROOT, 1, 2], [0.0] * 4, [False] * 4)
        run(engine, sequences)
        check(sequences, path)
    later = Sequence(engine.cache)
    later.commit(0, [*sequences[0].tokens[:32], 11])
    for sequence in sequences:
        sequence.evict()
    later.borrow()
    assert later.num_borrowed == 32
    run(engine, [later])
    check([later], [])
    later.close()
    turn = Sequence(engine.cache)
    turn.commit(0, [*later.tokens, 12])
    turn.borrow()
    assert turn.num_borrowed == 33
    run(engine, [turn])
    check([turn], [])
    turn.evict()


@torch.no_grad()
def head_is_near(engine, reference):
    """For rounded weights or activations. A wrongly wired head is off by ten times as much."""
    logits = reference(text(9), ())
    head_follows(engine, reference, atol=0.3 * float(logits[logits.isfinite()].std()))
