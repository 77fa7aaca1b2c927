"""Comparisons with what a release gave. Today's code may add to that, and must lose none of it."""

import json
import re

import pytest

# A stream that grows by so many events is being generated: no orchestrator is that far behind.
MORE_THAN_UNWRITTEN = 36

_JSON_FIELDS = ("token_ids", "logprobs", "tool_calls", "usage")
# How an answer was reached, which may differ each time.
_INCIDENTAL = ("stats", "crc", "checkpoint")
_FIGURE = re.compile(r"\d+(?:\.\d+)?")


def assert_holds(today, released, where="the whole"):
    """Objects may have gained fields, and floats may differ by another processor's rounding."""
    if isinstance(released, dict):
        assert released.keys() <= today.keys(), where
        for name, value in released.items():
            assert_holds(today[name], value, f"{where}.{name}")
    elif isinstance(released, list):
        assert len(today) == len(released), where
        for index, value in enumerate(released):
            assert_holds(today[index], value, f"{where}[{index}]")
    elif isinstance(released, float):
        assert today == pytest.approx(released, rel=1e-4), where
    else:
        assert today == released, where


def assert_ends_as_released(client, answer, earlier_events):
    """Its events are those that the release wrote, and then the rest of the release's answer."""
    events = client.result(answer["id"]).events
    assert events[: len(earlier_events)] == earlier_events
    assert_holds(_answer_in(events[-1]), _answer_in(answer["last"]), answer["id"])


def _answer_in(event):
    return {
        name: json.loads(value) if name in _JSON_FIELDS else value
        for name, value in event.items()
        if name not in _INCIDENTAL
    }


def tokens_in(events):
    pieces = (event["token_ids"] for event in events if event["type"] == "tokens")
    return [token for piece in pieces for token in json.loads(piece)]


def assert_shows_figures(today, released):
    """A report has the release's numbers in their order, whatever the words around them."""
    shown, figures = iter(_FIGURE.findall(today)), _FIGURE.findall(released)
    assert figures
    assert [figure for figure in figures if figure in shown] == figures
