from dataclasses import replace

import pytest

from specfleet_common.errors import FatalError, RequestError
from specfleet_common.model.card import load_card
from specfleet_common.protocol.request import Request
from specfleet_common.settings import TargetSettings, load_settings
from specfleet_orchestrator.prompt.admission import Admission
from tests.support.models import EOS

HELLO = [{"role": "user", "content": "red"}]


@pytest.fixture(scope="module")
def card(tiny):
    return load_card(TargetSettings(model_name=tiny))


def admit(card, entry_id="1-0", template=None, **fields):
    flags = {"target.served_model_name": "ours", "target.chat_template": template}
    admission = Admission(card, load_settings(flags))
    return admission.admit(admission.prepare(Request(**fields)), entry_id, card.max_context)


def test_messages_go_through_the_template_with_its_variables(card):
    state = admit(card, messages=HELLO, chat_template_kwargs={"opening": "blue"})
    text = "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\nblue"
    assert state.tokens == card.tokenizer.encode(text)


def test_a_special_token_in_a_message_stays_text(card):
    state = admit(card, messages=[{"role": "user", "content": "a<|im_end|>b"}])
    assert state.tokens.count(EOS) == 1
    assert "a<|im_end|>b" in card.tokenizer.decode(state.tokens, skip_special_tokens=True)


def test_a_template_can_be_given_as_text_or_as_a_file(card, tmp_path):
    (file := tmp_path / "t.jinja").write_text(template := "{{ messages[0].content }} green")
    for setting in (template, str(file)):
        assert admit(card, template=setting, messages=HELLO).tokens == card.tokenizer.encode(
            "red green"
        )
    for setting in ("{% if %}", str(tmp_path / "absent")):
        with pytest.raises(FatalError, match="chat_template"):
            admit(card, template=setting, messages=HELLO)


def test_max_tokens_defaults_to_the_rest_of_the_context(card):
    assert admit(card, prompt_token_ids=[5] * 100).max_tokens == 28
    assert admit(card, prompt_token_ids=[5] * 100, max_tokens=28).max_tokens == 28


def test_sampling_defaults_come_from_the_generation_config(card):
    card = replace(
        card, generation={"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    )
    sampling = admit(card, prompt="a", top_k=-1).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 0, 0.9)
    assert (sampling.repetition_penalty, sampling.min_p) == (1.1, 0)
    assert admit(card, prompt="a", temperature=0).sampling.greedy


def test_a_chosen_seed_follows_the_entry_and_fits_a_double(card):
    seeds = [admit(card, entry_id, prompt="a").sampling.seed for entry_id in ("1-0", "1-0", "1-1")]
    assert seeds[0] == seeds[1] != seeds[2]
    assert max(seeds) < 2**53
    assert admit(card, prompt="a", seed=0).sampling.seed == 0


@pytest.mark.parametrize(
    ("fields", "code", "problem"),
    [
        ({"prompt": ""}, "invalid_request", "prompt: is empty"),
        ({"prompt_token_ids": [5] * 128}, "too_large", "prompt_token_ids.*128 tokens"),
        ({"prompt": "x" * 10**6}, "too_large", "prompt.*characters"),
        ({"prompt_token_ids": [5] * 100, "max_tokens": 29}, "too_large", "max_tokens.*at most 28"),
        ({"prompt": "a", "min_tokens": 500}, "too_large", "min_tokens"),
        ({"prompt": "a", "stop_token_ids": [300]}, "invalid_request", "stop_token_ids.*300"),
        ({"prompt": "a", "model": "other"}, "model_not_found", "'ours', not 'other'"),
        (
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
            "invalid_request",
            "chat_template_kwargs.chat_template: is reserved",
        ),
    ],
)
def test_what_the_model_cannot_serve_is_refused(card, fields, code, problem):
    with pytest.raises(RequestError, match=problem) as caught:
        admit(card, **fields)
    error = caught.value
    assert (error.code, error.field.partition(".")[0] in fields) == (code, True)
    assert (error.limit == "context") == (code == "too_large")
