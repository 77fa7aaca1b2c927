"""A request's listed tokens, as its text grows and is cut back."""

import random
from collections import Counter

import numpy as np

from specfleet_common.sampling import Sampling
from specfleet_workers.sampling.device.listing import IS_END, IS_IN_PROMPT, ONE_USE, ListedTokens
from specfleet_workers.sampling.logits import Rows


def test_it_equals_a_count_of_the_whole_text_after_every_change():
    bias = {3: 1.5, 90: -2.0}
    options = {"logit_bias": tuple(bias.items()), "min_tokens": 1, "end_tokens": (3, 70)}
    sampling = Sampling(100, repetition_penalty=1.1, **options)
    dice, listed = random.Random(0), ListedTokens()
    text = dice.choices(range(40), k=10)
    for _ in range(50):
        del text[max(10, len(text) - dice.choice([0, 0, 0, 3])) :]
        text += dice.choices(range(40), k=dice.randrange(4))
        tokens, marks, bits = listed.follow(Rows(text, 10, [[]]), sampling)
        counts = Counter(text[10:])
        assert tokens.tolist() == sorted({*text, 3, 70, 90})
        assert marks.tolist() == [
            ONE_USE * counts[token]
            + IS_IN_PROMPT * (token in text[:10])
            + IS_END * (token in (3, 70))
            for token in tokens
        ]
        assert bits.view(np.float64).tolist() == [bias.get(token, 0.0) for token in tokens]


def test_without_such_settings_nothing_is_listed():
    assert not ListedTokens().follow(Rows([1, 2], 1, [[]]), Sampling(9, end_tokens=(2,))).size
