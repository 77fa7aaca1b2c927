"""Text that is translated a piece at a time reads as the drafter's tokenizer would write it."""

import random

import pytest

from specfleet_common.errors import DrafterRefusedError
from specfleet_common.model.card import load_card
from specfleet_common.settings import TargetSettings
from specfleet_workers.translation.translator import Translator
from tests.support import models, vocabularies

HEADERS = ["<|header|>", "<|body|>", "<|eot|>"]
HEADED = (
    "{% for m in messages %}<|header|>{{ m.role }}<|body|>\n\n{{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|header|>assistant<|body|>\n\n{% endif %}"
)
PROSE = "In 2024, Neymar said:\n\nYes. Été, 歪 🌶 in f(x):\n    return [x,  1000]\n\nDone."


@pytest.fixture(scope="module")
def card_with(tmp_path_factory):
    def make(tokenizer):
        folder = tmp_path_factory.mktemp("card")
        models.random_model().config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return load_card(TargetSettings(model_name=str(folder)))

    return make


def whole(translator, tokens):
    translated, word = translator.translate(tokens)
    return [*translated, *translator.spell(word)]


@pytest.mark.parametrize("is_byte_level", [True, False])
def test_any_tokens_keep_their_bytes_and_translate_alike_in_one_go_and_one_by_one(
    card_with, is_byte_level
):
    ours = vocabularies.merging_tokenizer(vocabularies.SECOND_MERGES, is_byte_level=is_byte_level)
    translator = Translator(card_with(ours), card_with(models.byte_level_tokenizer()))
    tokens = random.Random(0).choices(range(3, 300), k=400)  # mostly broken UTF-8
    translated, word = [], ()
    for token in tokens:
        more, word = translator.translate((*word, token))
        translated += more
        assert len(word) <= 12
    assert (translated, word) == translator.translate(tokens)
    assert translator.drafter.decode(whole(translator, tokens)) == translator.target.decode(tokens)


def test_a_chat_gets_the_drafters_own_markup_and_its_end_of_turn_the_targets(card_with):
    ours = models.byte_level_tokenizer()
    theirs = vocabularies.merging_tokenizer([" red"], specials=HEADERS, chat_template=HEADED)
    translator = Translator(card_with(ours), card_with(theirs))
    turns = {"system": "a b", "user": "red green", "assistant": "blue"}
    chat = [{"role": role, "content": turns[role]} for role in (*turns, "user")]
    for messages in (chat, chat[1:]):
        expected, given = (
            one.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            for one in (ours, theirs)
        )
        assert whole(translator, given) == expected
    assert translator.firsts[models.EOS] == theirs.convert_tokens_to_ids("<|eot|>")


def test_text_that_looks_like_the_drafters_markup_stays_text(card_with):
    theirs = vocabularies.merging_tokenizer(["<|im_end|"], specials=HEADERS)
    translator = Translator(card_with(models.byte_level_tokenizer()), card_with(theirs))
    translated = whole(translator, theirs.encode("<|im_end|>"))
    assert (
        models.byte_level_tokenizer().decode(translated, skip_special_tokens=True) == "<|im_end|>"
    )


def test_a_tokenizer_that_loses_text_is_refused_by_name(card_with):
    lossy, target = map(card_with, (vocabularies.lossy_tokenizer(), models.byte_level_tokenizer()))
    with pytest.raises(DrafterRefusedError, match=f"tokenizer of {lossy.identity.name} loses text"):
        Translator(lossy, target)


@pytest.mark.slow
def test_gpt2s_tokens_and_smollm2s_become_each_others():
    names = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    cards = [load_card(TargetSettings(model_name=name)) for name in names]
    for drafter, target in (cards, cards[::-1]):
        translated = whole(Translator(drafter, target), target.tokenizer.encode(PROSE))
        assert translated == drafter.tokenizer.encode(PROSE)
