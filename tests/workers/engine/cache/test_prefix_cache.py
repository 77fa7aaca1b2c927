import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_workers.engine.batch import Chunk
from specfleet_workers.engine.cache import memory
from specfleet_workers.engine.cache.pages import PAGE_SIZE, Pages, runs_of
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support import models

PREFIX = list(range(10, 60))


def load(folder, num_pages, **settings):
    return models.load(folder, kv_cache_gb=(num_pages * PAGE_SIZE + 1) * 512 / 1e9, **settings)


def prefill(engine, folder, sequence, base, tokens):
    """Returns the rows that it took, or None if there was no room."""
    sequence.commit(base, tokens)
    sequence.borrow()
    if not sequence.reserve(0):
        return None
    (logits,) = engine.run([Chunk(sequence, num_rows := sequence.num_uncached)])
    expected = models.stock_logits(folder, sequence.tokens)
    torch.testing.assert_close(logits[0], expected, atol=2e-4, rtol=0)
    return num_rows


def rows_for(engine, folder, tokens, salt=""):
    num_rows = prefill(engine, folder, sequence := Sequence(engine.cache, salt), 0, tokens)
    sequence.evict()
    return num_rows


def test_whole_pages_of_a_prefix_are_not_prefilled_again(tiny):
    engine = load(tiny, 64)
    assert rows_for(engine, tiny, PREFIX) == 50
    assert rows_for(engine, tiny, [*PREFIX, 7]) == 3
    assert rows_for(engine, tiny, PREFIX[:48]) == 16  # the last token's row gives the logits
    assert rows_for(engine, tiny, [*PREFIX[:20], 7, *PREFIX[21:]]) == 34
    assert rows_for(engine, tiny, [7, *PREFIX[1:]]) == 50


def leave(engine, folder, tokens, salt=""):
    """Ends a request whose last pass ran `tokens`, and gave the token 7."""
    prefill(engine, folder, sequence := Sequence(engine.cache, salt), 0, tokens)
    sequence.commit(len(tokens), [7])
    sequence.close()


@pytest.mark.parametrize("kernel", ["auto", "portable"])
@pytest.mark.parametrize("length", [17, 47, 48, 50])
def test_a_text_that_goes_on_from_another_reads_only_what_that_never_ran(tiny, kernel, length):
    engine = load(tiny, 64, kernel=kernel)
    leave(engine, tiny, PREFIX[:length])
    assert rows_for(engine, tiny, [*PREFIX[:length], 7, 8, 9]) == 3
    assert engine.cache.pages.num_free == 64


def test_an_open_page_goes_to_one_text_that_has_all_of_it_and_more(tiny):
    engine = load(tiny, 64)
    leave(engine, tiny, PREFIX)
    assert rows_for(engine, tiny, PREFIX) == 2
    assert rows_for(engine, tiny, [*PREFIX[:49], 5, 7]) == 3
    assert rows_for(engine, tiny, [*PREFIX, 7], salt="another's") == 51
    first, second = Sequence(engine.cache), Sequence(engine.cache)
    assert prefill(engine, tiny, first, 0, [*PREFIX, 7]) == 1
    assert prefill(engine, tiny, second, 0, [*PREFIX, 8]) == 3
    assert prefill(engine, tiny, first, 51, [9]) == 1


def test_an_open_page_is_not_taken_by_a_prompt_that_is_scored(tiny):
    engine = load(tiny, 64)
    leave(engine, tiny, PREFIX)
    sequence = Sequence(engine.cache)
    sequence.commit(0, [*PREFIX, 7, 8])
    sequence.score_from(48)
    sequence.borrow()
    assert sequence.num_cached == 48


def test_a_salt_or_the_setting_keeps_requests_apart(tiny):
    engine, without = load(tiny, 64), load(tiny, 64, prefix_cache=0)
    assert [rows_for(engine, tiny, PREFIX, salt) for salt in ("", "a", "b", "a")] == [50, 50, 50, 2]
    assert [rows_for(without, tiny, PREFIX) for _ in range(2)] == [50, 50]


def test_the_oldest_prefix_is_forgotten_first_and_from_its_end(tiny):
    engine = load(tiny, 10, prefix_cache=0.5)
    for first in (5, 6):
        rows_for(engine, tiny, [first, *PREFIX])
    assert engine.cache.pages.num_free == 10
    assert rows_for(engine, tiny, [6, *PREFIX]) == 51 - 48
    assert rows_for(engine, tiny, [5, *PREFIX]) == 51 - 32


def test_prefixes_keep_all_the_room_that_running_requests_leave(tiny):
    engine = load(tiny, 10)
    for first in (5, 6, 7):
        rows_for(engine, tiny, [first, *PREFIX])
    assert [rows_for(engine, tiny, [first, *PREFIX]) for first in (5, 6, 7)] == [3, 3, 3]
    assert rows_for(engine, tiny, list(range(100, 228))) == 128


@pytest.mark.parametrize(("num_spare_pages", "num_rows"), [(0, 51), (3, 3)])
def test_prefixes_take_no_more_memory_than_a_machine_can_spare(
    tiny, monkeypatch, num_spare_pages, num_rows
):
    engine = load(tiny, 64)
    rows_for(engine, tiny, [5, *PREFIX])
    monkeypatch.setattr(memory, "free_bytes", lambda _: 10**9 + num_spare_pages * PAGE_SIZE * 512)
    memory.limit_prefixes(engine.cache)
    rows_for(engine, tiny, [6, *PREFIX])
    assert rows_for(engine, tiny, [6, *PREFIX]) == 3
    assert rows_for(engine, tiny, [5, *PREFIX]) == num_rows
    assert rows_for(engine, tiny, list(range(100, 228))) == 128  # a running request is not limited


def test_a_cache_full_of_prefixes_still_has_a_run_for_nearly_all_new_requests():
    pool, num_runs = Pages(1000, idle_share=1), []
    for request in range(200):
        pages = []
        for num_pages in range(1 + request % 20, 9 + request % 20):
            assert pool.grow(pages, num_pages * PAGE_SIZE)
        num_runs.append(len(runs_of(pages, len(pages) * PAGE_SIZE)))
        for page in pages:
            pool.publish(page, f"{request} {page}".encode())
        pool.free(pages)
    assert num_runs.count(1) > 190


@pytest.fixture(scope="module", params=["auto", "portable"])
def crowded(request, tiny):
    return load(tiny, 8, kernel=request.param)


@settings(max_examples=20)
@given(st.data())
def test_sequences_that_share_and_rewrite_pages_never_disturb_each_other(tiny, crowded, data):
    engine = crowded
    sequences = [Sequence(engine.cache) for _ in range(3)]
    num_run = 0
    for _ in range(10):
        sequence = data.draw(st.sampled_from(sequences))
        if data.draw(st.integers(0, 4)) == 0:
            data.draw(st.sampled_from([sequence.evict, sequence.close]))()
        length = data.draw(st.sampled_from([15, 16, 17, 32, 33, 48, 50]))
        tokens = PREFIX[:length]
        tokens[data.draw(st.sampled_from([0, 14, -1]))] += data.draw(st.integers(0, 1))
        num_run += prefill(engine, tiny, sequence, 0, tokens) is not None
    assert num_run > 0  # a prefill that finds no room checks nothing
    for sequence in sequences:
        sequence.evict()
    assert engine.cache.pages.num_free == 8


def test_without_runs_no_more_pages_are_ever_touched_than_are_held():
    pool = Pages(1000, idle_share=0.1, needs_runs=False)
    highest = 0
    for request in range(200):
        pages = []
        assert pool.grow(pages, (1 + request % 20) * PAGE_SIZE)
        highest = max(highest, *pages)
        for page in pages:
            pool.publish(page, f"{request} {page}".encode())
        pool.free(pages)
    assert highest < 100 + 20
