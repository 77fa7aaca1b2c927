"""Dates, times and host names are real ones, and a number can be told from an integer."""

import json
import re
from datetime import date, datetime, time
from itertools import product

import pytest

from specfleet_common.errors import RequestError
from tests.common.grammar.schema.oracle import assert_agrees, served
from tests.common.grammar.schema.test_schema import INTEGER, STRING, accepts, matcher_of, walk


def parses(kind, text):
    try:
        kind.fromisoformat(text.upper())
    except ValueError:
        return False
    return True


YEARS = ["0000", "0001", "0004", "0400", "1900", "2000", "2023", "2024", "2100", "9996"]
DATES = [f"{year}-02-{day}" for year in YEARS for day in (28, 29, 30)]
DATES += [f"2023-{month:02}-{day:02}" for month in range(14) for day in (0, 1, 29, 30, 31, 32)]
TIMES = [
    f"{minute}:{second}{zone}"
    for minute in ("00:00", "10:15", "22:59", "23:58", "24:00", "10:60")
    for second in ("00", "59", "59.125", "60", "60.5", "61")
    for zone in ("Z", "z", "+00:00", "-08:30", "+24:00")
]


@pytest.mark.parametrize(
    ("name", "kind", "texts"),
    [
        ("date", date, DATES),
        ("time", time, TIMES),
        ("date-time", datetime, [f"{day}T12:00:00Z" for day in DATES]),
        ("date-time", datetime, [f"2016-12-31t{clock}" for clock in TIMES]),
    ],
)
def test_dates_and_times_are_those_that_python_reads(name, kind, texts):
    texts = [text for text in texts if "24:00:00" not in text]  # Pythons disagree about it
    assert served({"format": name}, texts) == [text for text in texts if parses(kind, text)]


def test_a_leap_second_ends_a_half_year_in_utc():
    real = ["23:59:60Z", "23:59:60.5+00:00"]
    assert served({"format": "time"}, [*real, "23:59:60+01:00", "23:59:60-00:30"]) == real
    real = ["2016-12-31T23:59:60Z", "2015-06-30T23:59:60Z"]
    assert served({"format": "date-time"}, [*real, "2016-12-30T23:59:60Z"]) == real


def test_a_format_holds_beside_a_pattern():
    schema = {"format": "time", "pattern": "^10:15"}
    assert served(schema, ["10:15:59Z", "10:15:60Z", "10:16:00Z"]) == ["10:15:59Z"]


def test_a_walk_through_a_date_meets_no_dead_end():
    matcher = matcher_of(STRING | {"format": "date", "pattern": "-02-29$"})
    assert all(parses(date, json.loads(walk(matcher, seed))) for seed in range(20))


def is_host_name(text):
    return len(text) <= 253 and all(
        re.fullmatch("(?!-|xn--)[a-z0-9-]{1,63}(?<!-)", label) for label in text.lower().split(".")
    )


def test_host_names_keep_their_lengths_and_claim_no_punycode():
    names = ["".join(letters) for n in range(5) for letters in product("xN-.", repeat=n)]
    starts = ("", "x", "x-", "xn", "xn-", "xn--", "XN--", "a.xn--", "ab--")
    names += [start.ljust(length, "a") for start in starts for length in (7, 63, 64)]
    names += [("a" * 49 + ".") * 5 + end for end in ("abc", "abcd")]
    assert served({"format": "hostname"}, names) == list(filter(is_host_name, names))


NUMBERS = [-9.5, -1, -0.25, 0, 0.5, 1, 1.5, 2, 2.001, 2.5, 2.9, 2.99, 3, 9.75]


@pytest.mark.parametrize(
    "schema",
    [
        {"not": INTEGER},
        {"oneOf": [INTEGER, {"minimum": 1.5}]},
        {"type": "number", "minimum": 0, "maximum": 2.9, "not": INTEGER},
        {"multipleOf": 0.5, "if": INTEGER, "then": {"minimum": 2}},
    ],
)
def test_a_number_can_fail_integer_by_its_fraction(schema):
    assert_agrees(schema, NUMBERS)


def test_a_whole_number_does_not_pass_for_a_fraction():
    matcher = matcher_of({"not": INTEGER})
    wholes = ["1.0", "2.00", "-0.0", "1.5e1", "0.99999999999999999999", "1.00000000000000000001"]
    assert not any(accepts(matcher, text) for text in wholes)


def test_a_few_fractions_do_not_stand_in_for_all():
    with pytest.raises(RequestError, match="'oneOf' at #"):
        served({"oneOf": [INTEGER, {"type": "number"}]}, [])
    assert served({"type": ["number", "null"], "not": INTEGER}, [None, 9.5, 10.5]) == [None, 9.5]
