"""Each character of an answer is laid to the token that wrote it, whatever was held back."""

from itertools import cycle, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specfleet_common.protocol.events import StartEvent, decode_event, encode_event
from specfleet_orchestrator.events import done_event, tokens_event
from specfleet_orchestrator.queue.takeover import Checkpoints
from tests.support.admission import prepare
from tests.support.models import EOS
from tests.support.replies import ASK, TOOLS, admission, encode

SOURCES = {"bonus": "target", "forced": "grammar"} | {
    name: name for name in ("model", "head", "lookup", "memory", "prediction")
}


def play(form, parts, *, is_taken_over=False, **fields):
    """Commits each (source, text or tokens) a token an event. Gives the pieces and `done`."""
    admitting = admission(form)
    prepared = prepare(admitting, {"return_origins": True} | (fields or {"messages": ASK}))
    state, checkpoints = admitting.admit(prepared, "1-0", 4096), Checkpoints()
    began = {"seed": state.sampling.seed, "prompt_tokens": state.num_prompt_tokens}
    log = [StartEvent(**began, model="", fingerprint="", checkpoint=checkpoints.record(state))]
    for source, part in [*parts, ("bonus", [EOS])]:
        for token in encode(form, part) if isinstance(part, str) else part:
            if state.finish_reason:
                break
            if is_taken_over:
                state, checkpoints = admitting.admit(prepared, "1-0", 4096), Checkpoints()
                checkpoints.replay(state, log)
            state.stats.target_passes += 1
            state.commit([token], source)
            log.append(tokens_event(state.take(), admitting.detokenizer, checkpoints.record(state)))
    done = decode_event(encode_event(done_event(state, list(map(encode_event, log)))))
    return log[1:], done


def by_source(done, field="text"):
    """Cuts the text as docs/protocol.md says to, and joins each run of one source."""
    characters, runs = iter(getattr(done, field)), []
    for origin in done.origins:
        if text := "".join(islice(characters, origin.get(f"{field}_length", 0))):
            is_run = runs and runs[-1][0] == origin["source"]
            runs.append((origin["source"], (runs.pop()[1] if is_run else "") + text))
    assert not list(characters)
    return runs


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(st.text("ab é歪🌶", min_size=1, max_size=3), max_size=7),
    st.lists(st.text("ab歪", min_size=2, max_size=3), max_size=2),
    st.booleans(),
)
def test_text_is_cut_where_its_sources_changed(texts, stops, is_taken_over):
    parts = list(zip(cycle(SOURCES), texts))
    pieces, done = play("hermes", parts, is_taken_over=is_taken_over, prompt="?", stop=stops)
    written = [(SOURCES[source], letter) for source, text in parts for letter in text]
    found = [(source, letter) for source, text in by_source(done) for letter in text]
    assert found == written[: len(done.text) if done.stop_string else None]
    assert done.origins == [origin for piece in pieces for origin in piece.origins]
    assert [origin["pass"] for origin in done.origins] == list(range(1, len(done.token_ids) + 1))


@pytest.mark.parametrize("is_taken_over", [False, True])
def test_a_character_counts_for_the_token_that_completes_it(is_taken_over):
    first, second, third = encode("hermes", "歪")
    parts = [
        ("lookup", [second]),
        ("head", [third]),
        ("model", [first, second]),
        ("memory", [third]),
    ]
    _, done = play("hermes", parts, is_taken_over=is_taken_over, prompt_token_ids=[first])
    assert by_source(done) == [("head", "歪"), ("memory", "歪")]


def test_a_special_token_that_is_held_for_a_stop_string_has_no_length():
    parts = [("model", "a<|im_start|>"), ("lookup", "b")]
    _, done = play("hermes", parts, prompt="?", stop="<|im_start|>c")
    assert by_source(done) == [("model", "a"), ("lookup", "b")]


@pytest.mark.parametrize("is_taken_over", [False, True])
def test_reasoning_and_text_are_measured_apart(is_taken_over):
    parts = [("model", "<think>hé"), ("head", "m</think>\n\nso"), ("memory", " it is")]
    _, done = play("hermes", parts, is_taken_over=is_taken_over)
    assert by_source(done, "reasoning") == [("model", "hé"), ("head", "m")]
    assert by_source(done) == [("head", "so"), ("memory", " it is")]


@pytest.mark.slow
def test_text_that_might_have_opened_a_call_keeps_its_source():
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    parts = [("model", "a <tool"), ("lookup", "s b"), ("memory", call)]
    _, done = play("hermes in text", parts, messages=ASK, tools=TOOLS)
    assert by_source(done) == [("model", "a <tool"), ("lookup", "s b")]
    assert done.tool_calls


def test_a_request_that_does_not_ask_gets_none():
    pieces, done = play("hermes", [("model", "red")], prompt="?", return_origins=False)
    assert not any("origins" in encode_event(event) for event in [*pieces, done])
