import gc

import msgpack
import pytest

from specfleet_common.drafting.tree import TokenTree
from specfleet_common.protocol import messages
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling

PAIRS = [[token, token / 7] for token in range(49_000)]


def job_with(pairs):
    setup = RequestSetup(1, Sampling(50_000, logit_bias=pairs))
    header = {"request": "1-0", "owner": "o", "round": 1, "traceparent": ""}
    return messages.VerifyJob(**header, base=0, tokens=[1], setup=setup, tree=TokenTree())


def test_a_bias_of_a_whole_vocabulary_crosses_as_pairs_and_is_held_as_a_few_objects():
    data = messages.encode([job := job_with(PAIRS)])
    assert msgpack.unpackb(data)["messages"][0]["setup"]["sampling"]["logit_bias"] == PAIRS
    (read,) = messages.decode(data)
    assert read.setup.sampling.group == job.setup.sampling.group
    assert read.setup.sampling.group != job_with(PAIRS[1:]).setup.sampling.group
    assert len(gc.get_referents(*vars(read.setup.sampling.logit_bias).values())) < 10


@pytest.mark.parametrize("pairs", [[[-1, 0]], [[2**63, 0]], [[1]], [[0.5, 1]], [[1, "a"]], 3])
def test_a_bias_that_is_not_pairs_of_a_token_and_a_number_is_refused(pairs):
    with pytest.raises(ValueError, match="pairs of a token id and a number"):
        job_with(pairs)
