"""A prompt's log-probabilities by transformers, and the means to get ours from a `Harness`."""

import pytest
import torch

from specfleet_common.protocol.messages import ScoreJob
from specfleet_common.request_setup import RequestSetup
from specfleet_common.sampling import Sampling
from tests.support import models
from tests.support.scheduling import context


def prompt_of(length, seed=0):
    return torch.randint(3, 300, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def assert_stock_scores(folder, tokens, scores, num_top, start=1):
    """`scores` has a logprob, the top pairs and a rank for each token from `start` on."""
    with torch.no_grad():
        rows = models.stock_model(folder)(torch.tensor([tokens])).logits[0].log_softmax(1)
    for row, token, score in zip(rows[start - 1 : -1], tokens[start:], scores, strict=True):
        chosen, top, rank = score
        assert chosen == pytest.approx(row[token].item(), abs=2e-4)
        # Rounding may swap two tokens that are nearly tied.
        assert (row > row[token] + 4e-4).sum() < rank <= (row >= row[token] - 4e-4).sum()
        values = [value for _, value in top]
        assert values == pytest.approx(row.topk(num_top).values.tolist(), abs=2e-4)
        assert values == pytest.approx(row[[other for other, _ in top]].tolist(), abs=2e-4)


def assert_prompt_logprobs(folder, tokens, items, num_top):
    first, *rest = items
    assert [item["token_id"] for item in items] == tokens
    assert set(first) == {"token", "token_id", "logprob", "bytes", "top_logprobs", "rank"}
    assert (first["logprob"], first["rank"], first["top_logprobs"]) == (None, None, [])
    tops = ([(top["token_id"], top["logprob"]) for top in item["top_logprobs"]] for item in rest)
    scores = [(item["logprob"], top, item["rank"]) for item, top in zip(rest, tops, strict=True)]
    assert_stock_scores(folder, tokens, scores, num_top)


def score(request, tokens, start=1, num_top=2, *, is_first=True, salt=""):
    fields = context(request, tokens, 0) if is_first else context(request, [], len(tokens))
    if is_first:
        fields["setup"] = RequestSetup(len(tokens), Sampling(300), cache_salt=salt)
    return ScoreJob(**fields | {"round": start}, start=start, num_top=num_top)


def score_all(target, prompts, start=1, num_top=2, salt="", between=lambda: None):
    """Sends each prompt's jobs as its owner would, and gives their scores by request."""
    scores = {request: [] for request in prompts}
    target.receive(*(score(*item, start, num_top, salt=salt) for item in prompts.items()))
    while any(start + len(scores[name]) < len(prompts[name]) for name in prompts):
        is_busy, replies = target.scheduler.step(), target.scheduler.take_replies()
        assert is_busy or replies, "the target is stuck"
        for reply in replies:
            tokens, held = prompts[reply.request], scores[reply.request]
            held += [(one.chosen, one.top, one.rank) for one in reply.scores]
            if (at := start + len(held)) < len(tokens):
                target.receive(score(reply.request, tokens, at, num_top, is_first=False))
            else:
                target.table.forget(("o", reply.request))
        between()
    return scores
