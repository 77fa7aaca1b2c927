"""Seeded requests to a fleet whose target promises the same bits."""

import random

from tests.support.fleet import PLAIN

_SAMPLINGS = [
    {"temperature": 1},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05},
]


def seeded_requests_equal_plain_decoding(client, count, prompt_lengths, max_tokens):
    """Sends all at once with speculation, and then each alone without, and with nothing cached."""
    requests = []
    for seed in range(count):
        draws = random.Random(seed)
        prompt = draws.choices(range(3, 300), k=draws.choice(prompt_lengths))
        request = {"prompt_token_ids": prompt, "seed": seed, "max_tokens": max_tokens}
        requests.append(request | {"ignore_eos": True, "logprobs": True} | _SAMPLINGS[seed % 3])
    results = [client.result(sent) for sent in [client.send(**request) for request in requests]]
    for request, result in zip(requests, results, strict=True):
        plain = client.generate(**request | PLAIN, cache_salt="alone")
        assert len(plain["token_ids"]) == plain["stats"]["target_passes"] == max_tokens
        assert (result["token_ids"], result["logprobs"]) == (plain["token_ids"], plain["logprobs"])
    assert sum(result["stats"]["accepted_tokens"] for result in results) >= count
