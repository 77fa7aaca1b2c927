"""The work on a prompt grows no faster than the request, and stops once it cannot fit."""

import json
import sys
from dataclasses import replace

import pytest

from specfleet_common.errors import RequestError
from specfleet_common.model.card import load_card
from specfleet_common.protocol.entry import encode_request, read_entry
from specfleet_common.protocol.request import validate_request
from specfleet_common.settings import TargetSettings
from specfleet_orchestrator.prompt.preparer import Preparer
from tests.support.admission import HI, history, with_arguments
from tests.support.tools import FORMATS, tokenizer_for, tool


@pytest.fixture(scope="module")
def card(tiny):
    return load_card(TargetSettings(model_name=tiny))


def steps_of(work):
    """Counts the lines of Python that run, which a busy machine does not change."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("form", FORMATS[1:])
@pytest.mark.parametrize(
    "build",
    [
        lambda size: {"messages": history(5 * size)},
        lambda size: {"messages": history(1) * size},
        lambda size: {"messages": [HI], "tools": [tool(f"f{n}", a={}) for n in range(size)]},
    ],
)
def test_ten_times_the_size_takes_at_most_ten_times_the_steps(card, form, build):
    tokenizer = tokenizer_for(form)
    card = replace(card, tokenizer=tokenizer, vocab_size=len(tokenizer), max_context=10**6)
    preparer = Preparer(card, "", None)

    def steps(size):
        return steps_of(lambda: preparer.prepare(validate_request(build(size)), 0))

    steps(1)
    assert steps(100) < 10.5 * steps(10)


LONG = "x y " * 250_000


@pytest.mark.parametrize(
    ("context", "most"), [(128, 0), (100_000, 150_000)], ids=["by length", "by its beginning"]
)
@pytest.mark.parametrize(
    "body",
    [
        {"prompt": LONG},
        {"messages": [HI | {"content": LONG}]},
        {"messages": with_arguments(json.dumps({"a": LONG}))},
        {"messages": with_arguments({"a": LONG})},
        {"messages": [HI | {"role": "tool", "name": LONG}]},
        {"messages": [HI], "chat_template_kwargs": {"opening": LONG}},
    ],
    ids=["prompt", "content", "arguments", "parsed arguments", "name", "variable"],
)
def test_text_that_cannot_fit_is_not_tokenised_whole(card, monkeypatch, body, context, most):
    preparer = Preparer(replace(card, max_context=context), "", None)
    encode = card.tokenizer.encode
    lengths = []

    def counting(text, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(card.tokenizer, "encode", counting)
    with pytest.raises(RequestError, match="characters cannot fit the context") as caught:
        preparer.prepare(validate_request(body), 0)
    assert (caught.value.code, caught.value.limit) == ("too_large", "context")
    assert sum(lengths) <= most


def test_long_text_that_just_fits_is_served(card):
    tokens = card.tokenizer.encode(text := "<|im_start|>" * 12_000)
    assert len(text) > 5 * len(tokens)
    preparer = Preparer(replace(card, max_context=len(tokens) + 1), "", None)
    assert list(preparer.prepare(validate_request({"prompt": text}), 0).tokens) == tokens


def test_whitespace_in_arguments_does_not_count_against_the_context(card):
    preparer = Preparer(replace(card, max_context=400), "", None)
    tight, loose = (
        preparer.prepare(validate_request({"messages": with_arguments(text)}), 0)
        for text in ('{"a":1}', '{"a":' + " " * 100_000 + "1}")
    )
    assert tight == loose


@pytest.mark.parametrize(
    "body",
    [{"messages": [HI] * 5000}, {"messages": history(2500)}, {"prompt_token_ids": [1] * 5000}],
)
def test_too_many_items_are_refused_before_each_is_checked(body):
    fields = [(b"json", encode_request(body | {"id": "mine", "temperature": "wrong"}))]
    submission = read_entry(fields, max_context=4096)
    assert (submission.id, submission.request.limit) == ("mine", "context")
    assert read_entry(fields, max_context=8192).request.field == "temperature"
