"""Stop strings and split characters, with models that say a set text."""

import pytest

from tests.support import models
from tests.support.fleet import Fleet

TOKENIZER = models.byte_level_tokenizer()
OPENING = TOKENIZER.encode("say:")
COLOURS = TOKENIZER.encode("red green blue")
WIDE = TOKENIZER.encode("a 歪 🌶 b")
# The model follows its script by position, so a prompt's length chooses what it says.
SCRIPT = [*OPENING, *COLOURS, models.EOS, *WIDE]
BEFORE_WIDE = SCRIPT[: -len(WIDE)]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return models.save(models.scripted_model(SCRIPT), tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module", params=["scripted", "useless"])
def fleet(request, redis_url, scripted):
    with Fleet(redis_url, scripted, steady_costs=True) as fleet:
        fleet.has_good_drafter = request.param == "scripted"
        yield fleet.start(request.getfixturevalue(request.param))


def say(fleet, prompt, **options):
    return fleet.both(prompt_token_ids=prompt, temperature=0, **options)


def test_eos_ends_the_ids_and_is_not_text(fleet):
    result = say(fleet, OPENING)
    assert (result["text"], result["finish_reason"]) == ("red green blue", "stop")
    assert result["token_ids"] == [*COLOURS, models.EOS]


def test_ignore_eos_goes_on(fleet):
    result = say(fleet, OPENING, ignore_eos=True, max_tokens=len(SCRIPT) - len(OPENING))
    assert (result["text"], result["finish_reason"]) == ("red green bluea 歪 🌶 b", "length")


@pytest.mark.parametrize(
    ("stop", "text"),
    [("blue\nX", "red green blue"), ("en bl", "red gre"), (["blue", "d g"], "re"), ("red", "")],
)
def test_a_stop_string_ends_the_text_and_nothing_sent_is_taken_back(fleet, stop, text):
    result = say(fleet, OPENING, stop=stop)
    assert ("".join(result.pieces), result["finish_reason"]) == (text, "stop")


def test_a_stop_string_early_in_an_accepted_run_ends_the_ids_there(fleet):
    result = say(fleet, BEFORE_WIDE, stop="歪", logprobs=True, top_logprobs=1)
    assert (result["text"], result["token_ids"]) == ("a ", TOKENIZER.encode("a 歪"))
    assert fleet.has_good_drafter <= result["stats"]["accepted_tokens"] <= len(result["token_ids"])


def test_held_back_text_is_sent_when_the_length_runs_out(fleet):
    result = say(fleet, OPENING, stop="blue\nX", max_tokens=len(COLOURS))
    assert (result["text"], result["finish_reason"]) == ("red green blue", "length")


def test_stop_strings_wait_for_min_tokens(fleet):
    first = len(TOKENIZER.encode("red"))
    assert say(fleet, OPENING, stop="e", min_tokens=first)["text"] == "red gr"


def test_characters_of_several_tokens_arrive_whole(fleet):
    assert len(WIDE) > len("a 歪 🌶 b")
    assert say(fleet, BEFORE_WIDE)["text"] == "a 歪 🌶 b"
    assert say(fleet, BEFORE_WIDE, max_tokens=3)["text"] == "a "


def test_a_prompt_that_ends_inside_a_character(fleet):
    assert TOKENIZER.decode(WIDE[:3]) == "a \ufffd"
    assert say(fleet, BEFORE_WIDE + WIDE[:3])["text"] == "歪 🌶 b"
    assert say(fleet, BEFORE_WIDE + WIDE[:1])["text"] == " 歪 🌶 b"
