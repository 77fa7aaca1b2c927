import pytest
from hypothesis import given
from hypothesis import strategies as st

from specfleet_common.model.detokenizer import Detokenizer
from specfleet_orchestrator.output.text import OutputText
from tests.support import models


@pytest.fixture(scope="module", params=[models.byte_level_tokenizer, models.word_marker_tokenizer])
def tokenizer(request):
    return request.param()


def stream(pieces, stops=(), prompt_end=b""):
    text, sent = OutputText(stops, prompt_end), []
    for piece in pieces:
        if text.add(piece):
            break
        sent.append(text.take(final=False))
    return [*sent, text.take(final=True)]


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_spelling_gives_back_the_bytes_that_were_encoded(tokenizer, text):
    tokens = tokenizer.encode(f"#{text}")
    spelt = b"".join(map(Detokenizer(tokenizer), tokens))
    assert spelt.removeprefix(b" ") == f"#{text}".encode()  # a word marker opens the text


def test_a_first_token_keeps_its_space_and_special_tokens_have_no_text(tokenizer):
    detokenize = Detokenizer(tokenizer)
    assert detokenize(tokenizer.encode("a b")[-1]) == b" b"
    assert detokenize(models.EOS) == b""


def test_a_character_is_sent_only_when_it_is_whole():
    pieces = stream(bytes([byte]) for byte in "a 歪 🌶 b".encode())
    assert [piece for piece in pieces if piece] == list("a 歪 🌶 b")


def test_a_character_cut_short_by_the_end_is_left_out():
    assert "".join(stream([b"a ", "歪".encode()[:2]])) == "a "


def test_a_character_that_the_prompt_leaves_open():
    opening, rest = "x歪".encode()[:-1], "歪".encode()[-1:]
    assert "".join(stream([rest, b" b"], prompt_end=opening)) == "歪 b"
    assert "".join(stream([b" b"], prompt_end=opening)) == " b"


def test_only_what_may_become_a_stop_is_held_back():
    assert stream([b"red gre", b"at e"], ["en bl"]) == ["red gr", "eat ", "e"]


@given(
    st.lists(st.text("abé", max_size=3), max_size=8),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_streaming_equals_searching_the_whole_text_after_each_token(pieces, stops):
    expected = ""
    for piece in pieces:
        expected += piece
        if starts := [expected.index(stop) for stop in stops if stop in expected]:
            expected = expected[: min(starts)]
            break
    assert "".join(stream([piece.encode() for piece in pieces], stops)) == expected
