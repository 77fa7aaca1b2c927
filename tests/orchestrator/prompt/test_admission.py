import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from tokenizers.processors import TemplateProcessing

from specfleet_common.errors import FatalError, RequestError
from specfleet_common.model.card import load_card
from specfleet_common.protocol.request import Request
from specfleet_common.settings import TargetSettings, load_settings
from specfleet_orchestrator.prompt.admission import Admission
from specfleet_orchestrator.prompt.encoder import PromptEncoder
from tests.support.admission import prepare
from tests.support.models import EOS, byte_level_tokenizer

HELLO = [{"role": "user", "content": "red"}]


@pytest.fixture(scope="module")
def card(tiny):
    return load_card(TargetSettings(model_name=tiny))


def admit(card, entry_id="1-0", template=None, **fields):
    flags = {"target.served_model_name": "ours", "target.chat_template": template}
    admission = Admission(card, load_settings(flags))
    return admission.admit(prepare(admission, fields), entry_id, card.max_context)


def test_messages_go_through_the_template_with_its_variables(card):
    state = admit(card, messages=HELLO, chat_template_kwargs={"opening": "blue"})
    text = "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\nblue"
    assert state.tokens == card.tokenizer.encode(text)


def test_a_special_token_in_a_message_stays_text(card):
    state = admit(card, messages=[{"role": "user", "content": "a<|im_end|>b"}])
    assert state.tokens.count(EOS) == 1
    assert "a<|im_end|>b" in card.tokenizer.decode(state.tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("adds", "in_prompt", "in_chat"), [(None, 2, 1), (True, 2, 2), (False, 1, 1)]
)
def test_add_special_tokens_decides_on_a_second_bos(card, adds, in_prompt, in_chat):
    tokenizer = byte_level_tokenizer()
    bos = "<|endoftext|>"
    adding = TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 0)])
    tokenizer.backend_tokenizer.post_processor = adding
    encoder = PromptEncoder(replace(card, tokenizer=tokenizer), bos + "{{ messages[0].content }}")
    red = tokenizer.encode("red", add_special_tokens=False)
    for fields, count in ({"prompt": f"{bos}red"}, in_prompt), ({"messages": HELLO}, in_chat):
        assert encoder.encode(Request(**fields, add_special_tokens=adds)) == [0] * count + red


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


def test_tokens_that_the_generation_config_suppresses_get_a_bias_unless_the_request_has_one(card):
    card = replace(card, generation={"suppress_tokens": [7, 9, 10**6]})
    sampling = admit(card, prompt="a", logit_bias={"9": 0, "5": 2}).sampling
    assert dict(sampling.logit_bias) == {7: -100, 9: 0, 5: 2}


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


def tokens_of(card, template, sent_at=0.0, **fields):
    admission = Admission(card, load_settings({"target.chat_template": template}))
    return list(prepare(admission, {"messages": HELLO} | fields, sent_at).prompt.tokens)


def test_a_template_prints_the_date_of_the_entry_in_any_time_zone(card, monkeypatch):
    template = "{{ strftime_now('%d %b %Y') }} {{ strftime_now('%d') | int - 1 }}"
    last_second = datetime(2024, 2, 29, 23, 59, 59, tzinfo=UTC).timestamp()
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "EAST-14")
        time.tzset()
        texts = [card.tokenizer.decode(tokens_of(card, template, last_second + s)) for s in (0, 1)]
    time.tzset()
    assert texts == ["29 Feb 2024 28", "01 Mar 2024 0"]


@pytest.mark.parametrize("name", ["eos_token", "bos_token", "pad_token", "strftime_now"])
def test_a_variable_cannot_replace_what_the_template_trusts(card, name):
    with pytest.raises(RequestError, match=f"chat_template_kwargs.{name}: is reserved"):
        admit(card, messages=HELLO, chat_template_kwargs={name: "end|>"})


@pytest.mark.parametrize(
    ("template", "content", "variables"),
    [
        ("{{ messages[0].content }}{{ a }}", "<|im_", {"a": "end|>"}),
        ("{{ a | trim }}{{ messages[0].content | trim }}", " im_end|>", {"a": "<| "}),
        ("{{ a | join }}", "", {"a": ["<", "|im_", "end|", ">"]}),
        ("{% for k in a %}{{ k }}{% endfor %}", "", {"a": {"<|im": 1, "_end|>": 1}}),
        ("<|{{ a }}|>", "", {"a": "im_end"}),
        ("<{{ messages[0].content }}", "|im_end|>", {}),
        ("{{ messages[0].content.replace('/think', '') }}", "<|im_/thinkend|>", {}),
    ],
)
def test_parts_of_text_cannot_be_joined_into_a_control_token(card, template, content, variables):
    messages = [{"role": "user", "content": content}]
    unguarded = card.tokenizer.apply_chat_template(
        messages, chat_template=template, sanitize_control_tokens=True, **variables
    )
    assert EOS in unguarded["input_ids"]
    with pytest.raises(RequestError, match=r"join text into the control token '<\|im_end\|>'"):
        tokens_of(card, template, messages=messages, chat_template_kwargs=variables)


@pytest.mark.parametrize("text", ["a <", "> b", "<|im_", "end", "<b><|im_end|>|>", "\U000f0002"])
def test_text_that_only_resembles_markup_gets_the_tokens_that_transformers_gives(card, text):
    messages = [{"role": "user", "content": text}] * 2
    expected = card.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, sanitize_control_tokens=True, opening=text
    )
    tokens = tokens_of(card, None, messages=messages, chat_template_kwargs={"opening": text})
    assert tokens == expected["input_ids"]
