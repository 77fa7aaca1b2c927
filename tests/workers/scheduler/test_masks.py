"""A worker whose tree holds a node with a mask that hangs."""

import pytest

from specfleet_common.drafting.tree import ROOT, TokenTree
from specfleet_common.grammar.state import GrammarSpec
from specfleet_common.protocol.messages import Drafted, Failed, Verified
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import LogitBias, Sampling
from specfleet_workers.draft import Drafter
from tests.support import models
from tests.support.grammars import HANGS_LATER, Grammars, lark
from tests.support.scheduling import Harness, draft, verify

GRAMMARS = Grammars(models.byte_level_tokenizer())
(DIGIT,), (NAME,), (STOP,) = map(GRAMMARS.encode, "0x.")


def favouring(token, job):
    """Puts a job whose first token is its prompt under the grammar."""
    spec = GrammarSpec(lark(HANGS_LATER), 300, (models.EOS,))
    sampling = Sampling(300, logit_bias=LogitBias([token], [100]))
    return job.model_copy(update={"setup": RequestSetup(1, sampling, spec)})


def with_a_stuck_node(token):
    tree = TokenTree()
    tree.add(ROOT, NAME)
    return favouring(token, verify("stuck", [5, DIGIT], tree=tree))


@pytest.fixture
def target(tiny):
    return Harness(tiny, start_grammar=GRAMMARS.pool.start)


@pytest.mark.slow
def test_a_target_answers_the_neighbour_first_and_then_goes_without_the_guess(target):
    jobs = with_a_stuck_node(STOP), verify("neighbour", [6])
    target.receive(*jobs)
    neighbour, stuck = target.ask_once(*jobs)
    assert (neighbour.request, type(neighbour)) == ("neighbour", Verified)
    assert (stuck.path, stuck.bonus) == ([], STOP)


@pytest.mark.slow
def test_a_target_fails_the_request_whose_answer_gets_there(target):
    (reply,) = target.ask(favouring(STOP, verify("stuck", [5, DIGIT, NAME])))
    assert (type(reply), reply.code) == (Failed, "too_large")


def test_a_drafter_whose_root_is_slow_says_so_and_keeps_the_request(tiny):
    drafter = Harness(tiny, Drafter, start_grammar=GRAMMARS.pool.start)
    (reply,) = drafter.ask(favouring(STOP, draft("stuck", [5, DIGIT, NAME])))
    assert (type(reply), reply.code) == (Failed, "timeout")
    (held,) = drafter.table.requests.values()
    held.context.close()


def test_a_drafter_replies_without_waiting_for_the_mask(tiny):
    drafter = Harness(tiny, Drafter, start_grammar=GRAMMARS.pool.start)
    (reply,) = drafter.ask(favouring(NAME, draft("stuck", [5, DIGIT])))
    (held,) = drafter.table.requests.values()
    assert (type(reply), reply.first_guess) == (Drafted, NAME)
    assert not held.context.masks.use.has_ended_a_child
    held.context.close()
    assert not held.context.masks.use.grammar.session
