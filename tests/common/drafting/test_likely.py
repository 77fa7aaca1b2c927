from specfleet_common.drafting.likely import LikelyTokens, frequent_tokens

FREQUENT = 0b1111


def bits(*tokens):
    return sum(1 << token for token in tokens)


def test_the_frequent_tokens_are_the_first_and_the_special_ones():
    assert frequent_tokens(300, [2]) == 2**300 - 1
    assert frequent_tokens(60_000, [5, 59_999, 60_000]) == 2**10_000 - 1 + 2**59_999


def test_a_requests_own_tokens_become_likely():
    likely = LikelyTokens(FREQUENT)
    likely.follow([1, 50, 60], 3)
    assert likely.for_rows([]) == FREQUENT | bits(50, 60)
    likely.follow([1, 50, 60, 70], 3)
    assert likely.for_rows([]) == FREQUENT | bits(50, 60, 70)


def test_a_narrow_mask_is_taken_whole_and_a_wide_one_adds_nothing():
    likely = LikelyTokens(FREQUENT)
    assert likely.for_rows([bits(80, 90)]) == bits(80, 90)
    assert likely.for_rows([bits(80, 90), 2**100 - 1]) == FREQUENT | bits(80, 90)
    assert likely.for_rows([bits(80, 90)], has_closers=True) == FREQUENT | bits(80, 90)


def test_all_tokens_are_wanted_while_an_answer_keeps_using_rare_ones():
    likely = LikelyTokens(FREQUENT)
    text = [1, *range(100, 120)]
    likely.follow(text, 1)
    assert likely.for_rows([]) is None
    likely.follow(text * 4, 1)
    assert likely.for_rows([]) == FREQUENT | bits(*range(100, 120))
