"""A prediction finds its place again after each edit, and its counts follow from the texts."""

import re
from difflib import SequenceMatcher

import pytest

from specfleet_common.drafting.prediction import PredictedText, Prediction
from specfleet_common.model.detokenizer import Detokenizer
from tests.support import models

NAMES = ("apple", "berry", "cherry", "damson", "elder", "fig", "grape", "hazel", "lemon", "mango")
LINES = [
    line
    for number, name in enumerate(NAMES)
    for line in (
        f"def pick_{name}(basket, count):\n",
        "    if count <= 0:\n",
        "        return None\n",
        f"    return basket.take({number}, '{name}')\n",
    )
]
FILE = "".join(LINES)


class Words:
    """A vocabulary of whatever pieces it is shown."""

    def __init__(self):
        self.pieces = []

    def __call__(self, token):
        return self.pieces[token]

    def token_of(self, data):
        return self.pieces.index(data) if data in self.pieces else None

    def encode(self, text):
        pieces = [one.encode() for one in re.findall(r" ?[a-z]+|\r?\n *|.", text)]
        self.pieces += [piece for piece in dict.fromkeys(pieces) if piece not in self.pieces]
        return list(map(self.pieces.index, pieces))


def follow(predicted, answer, words=None):
    """Gives the answer's pieces that were not the best guess, and the prediction at its end."""
    words = words or Words()
    tokens = words.encode(answer) if isinstance(answer, str) else answer
    prediction = Prediction(PredictedText.of(words.encode(predicted), words), words, 0)
    missed = []
    for position, token in enumerate(tokens):
        prediction.follow(tokens[:position])
        best = max(prediction.hints((), lambda _: True), key=lambda h: h.prior, default=None)
        if best is None or best.token != token:
            missed.append(words(token).decode())
    prediction.follow(tokens)
    return missed, prediction


def size(text):
    return len(Words().encode(text))


def num_shared(one, other):
    words = Words()
    matcher = SequenceMatcher(None, words.encode(one), words.encode(other), autojunk=False)
    return sum(block.size for block in matcher.get_matching_blocks())


def test_a_right_prediction_guesses_every_token_through_repeated_lines():
    missed, prediction = follow(FILE, FILE)
    assert (missed, prediction.num_accepted, prediction.num_rejected) == ([], size(FILE), 0)


@pytest.mark.parametrize(
    ("start", "end", "added"),
    [
        pytest.param(9, 9, "    log(42)\n", id="inserted"),
        pytest.param(8, 20, "", id="deleted"),
        pytest.param(13, 14, "    while busy():\n", id="replaced"),
        pytest.param(14, 14, LINES[13], id="repeated"),
        pytest.param(0, 0, "```python\n", id="fence"),
        pytest.param(0, 0, "Sure! Here it is, with your changes:\n\n", id="sentence"),
        pytest.param(0, 24, "", id="only the end"),
    ],
)
def test_an_edit_costs_its_new_tokens_and_a_few_more(start, end, added):
    missed, prediction = follow(FILE, answer := "".join([*LINES[:start], added, *LINES[end:]]))
    assert 0 < len(missed) <= size(added) + 3, missed
    assert prediction.num_accepted == pytest.approx(num_shared(FILE, answer), abs=2)
    assert prediction.num_accepted + prediction.num_rejected == size(FILE)


def test_a_renaming_is_guessed_from_its_second_time_on():
    missed, prediction = follow(FILE, FILE.replace("count", "how_many"))
    assert missed.count(" how") == 1
    assert len(missed) <= 4
    assert prediction.num_rejected == FILE.count("count")


@pytest.mark.parametrize(("predicted", "written"), [("\r\n", "\n"), ("\n", "\r\n"), ("\r\n",) * 2])
def test_line_ends_may_differ(predicted, written):
    missed, prediction = follow(FILE.replace("\n", predicted), FILE.replace("\n", written))
    assert len(missed) <= 1
    assert prediction.num_rejected == 0


def test_another_split_of_the_same_text_costs_one_guess():
    words = Words()
    before, after = FILE.split("herry(")
    missed, prediction = follow(FILE, words.encode(before) + words.encode(f"herry({after}"), words)
    assert (missed, prediction.num_rejected) == (["c"], 0)


def test_a_place_far_into_a_long_prediction_is_found():
    missed, _ = follow("# nothing to see here\n" * 1000 + FILE, FILE)
    assert len(missed) < 15


def test_a_useless_prediction_is_all_rejected_and_sure_of_nothing():
    text = "It was a dark and stormy night; the rain fell.\n" * 5
    _, prediction = follow(text, FILE)
    assert (prediction.num_accepted, prediction.num_rejected) == (0, size(text))
    assert all(hint.prior < 0.5 for hint in prediction.hints((), lambda _: True))
    assert follow("", FILE)[1].num_rejected == 0


def test_the_place_does_not_depend_on_how_the_answer_came():
    words = Words()
    text = PredictedText.of(words.encode(FILE), words)
    tokens = words.encode("".join([*LINES[:5], "    pass\n", *LINES[9:30]]).replace("None", "nil"))
    stepwise, at_once = Prediction(text, words, 0), Prediction(text, words, 0)
    for position in range(len(tokens) + 1):
        stepwise.follow(tokens[:position])
        stepwise.hints(tokens[3:9], lambda _: True)
    at_once.follow(tokens)
    assert stepwise.hints((), lambda _: True) == at_once.hints((), lambda _: True) != []
    assert stepwise.num_accepted == at_once.num_accepted


@pytest.mark.parametrize("make", [models.byte_level_tokenizer, models.word_marker_tokenizer])
def test_a_token_that_the_grammar_bars_gives_way_to_its_start(make):
    tokenizer = make()
    detokenizer = Detokenizer(tokenizer)
    tokens = tokenizer.encode(" brown", add_special_tokens=False)
    prediction = Prediction(PredictedText.of(tokens, detokenizer), detokenizer, 0)
    (hint,) = prediction.hints((), lambda token: token != tokens[0])
    whole, start = detokenizer(tokens[0]), detokenizer(hint.token)
    assert whole != start
    assert whole.startswith(start)
