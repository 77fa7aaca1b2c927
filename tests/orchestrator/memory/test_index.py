"""The index and its hints, against a search of the texts themselves."""

import gc
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_orchestrator.memory.index import LENGTHS, MAX_FOLLOWERS, NgramIndex
from specfleet_orchestrator.memory.recall import Recall


def searched(texts, recent):
    """What follows each length of `recent`'s end. Each text comes with where its answer starts."""
    found = {
        length: Counter(
            text[place]
            for text, start in texts
            for place in range(max(start, length), len(text))
            if text[place - length : place] == recent[-length:]
        )
        for length in LENGTHS
    }
    return {length: dict(counts) for length, counts in found.items() if counts}


def histories(num_tokens, **lengths):
    text = st.lists(st.integers(0, num_tokens - 1), **lengths)
    return st.lists(st.tuples(text, st.integers(0, 3), st.booleans()), min_size=1, max_size=5)


def play(history):
    """Adds every text and removes some. Yields what the index and a search say at each place."""
    index = NgramIndex()
    for text, start, _ in history:
        index.add(text, start, len(text))
    for text, start, is_kept in history:
        if not is_kept:
            index.remove(text, start, len(text))
    kept = [(text, start) for text, start, is_kept in history if is_kept]
    for text, _, _ in history:
        for end in range(len(text) + 1):
            yield dict(index.matches(text[:end])), searched(kept, text[:end])
    for text, start in kept:
        index.remove(text, start, len(text))
    assert not index


@settings(max_examples=15)
@given(histories(3, min_size=3, max_size=24))
def test_counts_are_those_of_the_texts_that_remain(history):
    for ours, expected in play(history + history[:1]):
        assert ours == expected


@settings(max_examples=10)
@given(histories(40, min_size=8, max_size=12))
def test_with_too_many_followers_no_count_is_too_high(history):
    crowded = [([t for token in text for t in (0, token)], *rest) for text, *rest in history]
    for ours, expected in play(crowded):
        for length, followers in ours.items():
            assert len(followers) <= MAX_FOLLOWERS
            assert Counter(followers) <= Counter(expected[length])


def test_a_frequent_follower_outlasts_rare_ones_and_a_new_one_gets_in():
    index = NgramIndex()
    for token in [7, 7, 7, *range(100, 200)]:
        index.add([0, token], 1, 2)
    ((_, followers),) = index.matches([0])
    assert (followers[7], followers[199]) == (3, 1)


def test_the_garbage_collector_does_not_walk_the_table():
    index = NgramIndex()
    index.add([n % 13 * n % 17 for n in range(500)], 0, 500)
    assert not any(map(gc.is_tracked, index._shards.values()))


def recall_of(*texts):
    index = NgramIndex()
    for text in texts:
        index.add(text, 0, len(text))
    recall = Recall(index)
    recall.is_open = True
    return recall


def hints(recall, context, path=(), allows=lambda _: True):
    recall.follow(context)
    return recall.hints(path, allows)


def test_a_longer_or_more_frequent_match_has_a_higher_level_and_prior():
    text = list(range(40))
    short, long = (hints(recall_of(text), text[30 - n : 28], text[28:30])[0] for n in (2, 20))
    often = hints(recall_of(*[text] * 8), text[:30])[0]
    assert {(hint.token, hint.source) for hint in (short, long, often)} == {(30, "memory")}
    assert short.level < long.level < often.level
    assert short.prior < long.prior < often.prior
    assert 0.95 < often.prior < 1


def test_rival_followers_come_by_their_counts_and_only_if_the_grammar_allows():
    recall = recall_of([1, 2, 3, 4, 5], *[[1, 2, 3, 4, 6]] * 2)
    assert [hint.token for hint in hints(recall, [1, 2, 3, 4])] == [6, 5]
    assert [hint.token for hint in hints(recall, [1, 2, 3, 4], allows=lambda t: t != 6)] == [5]
    assert hints(recall, [9]) == []


def test_a_memory_that_has_not_helped_is_asked_only_at_a_good_match():
    recall = recall_of([1, 2, 3, 4, 5])
    assert recall.is_worth_asking([9], num_passes=3, num_hits=0)
    assert recall.is_worth_asking([9], num_passes=100, num_hits=30)
    assert not recall.is_worth_asking([9, 4], num_passes=100, num_hits=1)
    assert recall.is_worth_asking([1, 2, 3, 4], num_passes=100, num_hits=1)
    assert not recall_of().is_worth_asking([9], num_passes=0, num_hits=0)
