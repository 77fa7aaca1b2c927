"""A role's pool of grammars: what it keeps, what it shares, and children that end."""

import asyncio
from contextlib import closing
from functools import partial

import psutil
import pytest

from specfleet_common.errors import RequestError
from specfleet_common.grammar import pool as module
from specfleet_common.grammar.pool import GrammarPool
from specfleet_common.grammar.state import GrammarSpec, NotYetError
from tests.support import models, sandboxed
from tests.support.fleet import wait_until
from tests.support.grammars import HANGS_LATER, allowed, lark

TOKENIZER = models.byte_level_tokenizer()


@pytest.fixture
def pool():
    imports = (sandboxed.__name__,)
    with closing(GrammarPool(TOKENIZER, len(TOKENIZER), [models.EOS], imports)) as pool:
        yield pool


@pytest.fixture
def log(tmp_path):
    """A file with a line for each source that a child has written."""
    (file := tmp_path / "log").touch()
    return file


def only(text):
    return lark(f'start: "{text}"')


def start(pool, source):
    return pool.start(GrammarSpec(source, len(TOKENIZER), (models.EOS,)))


def tokens(text):
    return TOKENIZER.convert_tokens_to_ids([TOKENIZER.tokenize(one)[0] for one in text])


def child_of(state):
    grammar = state.use.grammar
    assert grammar.get_ready()
    return psutil.Process(grammar.session.child.call(sandboxed.pid, cpu_s=5))


async def compile_(pool, log, source):
    return await pool.compile(partial(sandboxed.write, source, str(log)), "grammar")


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_CACHED_SOURCES", 2), ("MAX_CACHED_BYTES", 2 * len(only("a")))]
)
async def test_the_least_recently_used_source_leaves(pool, log, monkeypatch, limit, value):
    monkeypatch.setattr(module, limit, value)
    for text in "abacab":
        assert await compile_(pool, log, only(text)) == only(text)
    assert log.read_text().splitlines() == [only(text) for text in "abcb"]


async def test_equal_requests_share_a_compilation_that_outlives_one_of_them(pool, log):
    tasks = [asyncio.create_task(compile_(pool, log, only("a"))) for _ in range(3)]
    await asyncio.sleep(0)
    tasks[0].cancel()
    assert await asyncio.gather(*tasks[1:]) == [only("a")] * 2
    assert log.read_text().splitlines() == [only("a")]


async def test_a_refusal_names_the_field(pool, log):
    with pytest.raises(RequestError, match=r"^grammar: .*missing") as caught:
        await compile_(pool, log, lark("start: missing"))
    assert caught.value.code == "invalid_request"


def test_requests_for_one_grammar_share_a_child_and_each_starts_afresh(pool):
    source = lark("start: /[01]{2}/")
    first = start(pool, source)
    assert allowed(first.after_all(tokens("01"))) == [models.EOS]
    second = start(pool, source)
    assert allowed(second) == tokens("01")
    assert child_of(first) == child_of(second) != child_of(start(pool, only("a")))


def test_the_grammar_that_is_idle_longest_hands_its_child_on(pool, monkeypatch):
    monkeypatch.setattr(module, "MAX_IDLE_CHILDREN", 2)
    busy = start(pool, lark("start: /[01]+/"))
    assert busy.mask
    grammars = {}
    for text in "xyxz":
        state = start(pool, only(text))
        assert state.forced == tokens(text)[0]
        grammars[text] = state.use.grammar
        state.use.close()
    assert [text for text, grammar in grammars.items() if grammar.session] == ["x", "z"]
    assert busy.use.grammar.session
    assert start(pool, only("y")).forced == tokens("y")[0]


def test_a_child_drops_the_matchers_of_states_that_are_gone(pool):
    state = start(pool, lark("start: /[01]+/"))
    for token in tokens("01") * 100:
        state = state.after(token)
        assert state.mask
    child = state.use.grammar.session.child
    assert child.call(sandboxed.num_matchers, cpu_s=5) <= 4


@pytest.mark.parametrize("victim", ["child", "server"])
def test_a_killed_process_changes_no_mask(pool, victim):
    state = start(pool, lark("start: /[01]{3}[ab]/")).after_all(tokens("01"))
    assert allowed(state) == tokens("01")
    child = child_of(state)
    (child if victim == "child" else child.parent()).kill()
    wait_until(lambda: sandboxed.is_gone(child.pid))
    assert allowed(state.after_all(tokens("1"))) == tokens("ab")
    assert not state.use.has_ended_a_child


def test_an_unforeseen_error_in_a_child_ends_only_its_grammar(pool):
    state = start(pool, lark("start: /[01]+/"))
    assert state.mask
    assert state.after(2**70).error.code == "internal"
    assert allowed(start(pool, state.spec.source)) == tokens("01")


def test_leaving_stops_a_mask_that_hangs_and_the_other_request_goes_on(pool):
    stuck = start(pool, lark(HANGS_LATER)).after_all(tokens("0x "))
    other = start(pool, stuck.spec.source).after_all(tokens("0"))
    assert allowed(other)
    child = child_of(other)
    with pytest.raises(NotYetError), stuck.use.impatient(60):
        allowed(stuck)
    stuck.use.close()
    wait_until(lambda: sandboxed.is_gone(child.pid))
    assert allowed(other.after_all(tokens("."))) == [models.EOS]


@pytest.mark.slow
def test_a_mask_that_hangs_fails_alone(pool):
    root = start(pool, lark(HANGS_LATER))
    stuck = root.after_all(tokens("0x "))
    sound = root.after_all(tokens("0."))
    root.fetch([root, stuck, sound])
    assert (stuck.mask, stuck.error.code) == (0, "too_large")
    assert allowed(sound) == [models.EOS]
