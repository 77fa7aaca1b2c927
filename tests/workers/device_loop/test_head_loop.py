"""Trees that a head grows on the device, against its steps on the host."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.sampling import Sampling
from specfleet_workers import head_drafter
from specfleet_workers.target import Target
from tests.support import models
from tests.support.heads.rounds import text
from tests.support.on_device import HEADS, LIMITS, harness_on, target_and_head, with_sampling
from tests.support.scheduling import Harness, constrained, verify

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

PENALISED = Sampling(300, 5, 1.0, frequency_penalty=2.0)
# The host's loop then extends every node, so it has a guess wherever the device has one.
ALL_NODES = replace(LIMITS, prices=(1e-30,) * 39, step_nodes=16)


def verdicts_of(harness, *jobs):
    """Also gives the transfers that the trees took, and the guesses at each node of each."""
    harness.receive(*jobs)
    with patch.object(head_drafter, "download", wraps=head_drafter.download) as download:
        verdicts = harness.ask()
    pasts = harness.scheduler._runner.head._pasts
    builders = [pasts[request.context].builder for request in harness.table.requests.values()]
    guesses = [
        {
            one.path_tokens(n): [guess.token for guess in found[:2]]
            for n, found in one._extended.items()
        }
        for one in builders
    ]
    return verdicts, download.call_count, guesses


@pytest.mark.parametrize("kind", HEADS)
def test_a_tree_takes_one_transfer_and_has_the_hosts_guesses(device, kind, tiny, tmp_path):
    folder, head = target_and_head(kind, tiny, tmp_path)
    samplings = [Sampling(300), PENALISED] if kind in ("eagle3", "dflash") else [PENALISED]
    jobs = [
        with_sampling(verify(str(n), text(3 + n)), sampling, head_limits=ALL_NODES)
        for n, sampling in enumerate(samplings)
    ]
    narrow = replace(ALL_NODES, step_nodes=2)
    target = harness_on(device, folder, Target, head=head, graph_rows=0, attention="paged")
    assert target.engine.tuning.draft_loop
    ours, num_transfers, guesses = verdicts_of(
        target, *(job.model_copy(update={"head_limits": narrow}) for job in jobs)
    )
    theirs, num_steps, expected = verdicts_of(Harness(folder, head=head, kernel="portable"), *jobs)
    assert (num_transfers, num_steps) == (1, 3)
    assert [(v.bonus, v.first_guess) for v in ours] == [(v.bonus, v.first_guess) for v in theirs]
    for verdict, found, right in zip(ours, guesses, expected, strict=True):
        assert max(verdict.next_tree.depths()) == 3
        assert len(found) >= 5
        assert found == {path: right[path] for path in found}
    if kind == "dflash":  # with no penalty, one row for each depth serves every node
        assert guesses[0] == expected[0]


def test_under_a_grammar_it_takes_a_transfer_a_level(device, tiny, tmp_path):
    _, head = target_and_head("eagle3", tiny, tmp_path)
    grammars = GrammarPool(models.tokenizer_of(tiny), 300, [models.EOS])
    limits = replace(ALL_NODES, max_depth=2)
    job = constrained(verify("a", text(3)), "[a-z]{9}").model_copy(update={"head_limits": limits})
    options = {"head": head, "start_grammar": grammars.start, "kernel": "portable"}
    try:
        with patch.object(head_drafter, "_MASK_WAIT_S", 30):
            target = harness_on(device, tiny, Target, graph_rows=0, attention="paged", **options)
            (ours,), num_transfers, _ = verdicts_of(target, job)
            (theirs,), _, _ = verdicts_of(Harness(tiny, **options), job)
    finally:
        grammars.close()
    assert num_transfers == 2
    assert ours.next_tree.tokens == theirs.next_tree.tokens
    assert models.tokenizer_of(tiny).decode(ours.next_tree.tokens).isalpha()
