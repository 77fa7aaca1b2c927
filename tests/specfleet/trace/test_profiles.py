import re
from pathlib import Path

import pytest

from specfleet_common.errors import FatalError
from specfleet_common.telemetry.span_file import SpanRecord
from tests.support.command import invoke

RELEASED = Path(__file__).parents[2] / "compatibility/recorded/112bfa9/trace/spans.jsonl"


def write(folder, **profiles):
    lines = [
        SpanRecord(
            trace_id=f"{number:032x}",
            span_id=str(number),
            name="request",
            service="specfleet-orchestrator",
            start_ns=0,
            end_ns=10**9,
            attributes={f"specfleet.profile.{key}": value for key, value in profile.items()}
            | {"specfleet.request": name},
        ).model_dump_json()
        for number, (name, profile) in enumerate(profiles.items())
    ]
    (file := folder / "spans.jsonl").write_text("\n".join(lines))
    return file


def test_a_list_explains_all_its_requests_and_a_timeline_only_its_own(tmp_path):
    file = write(tmp_path, waited={"slot_s": 3}, long={"prompt_s": 1})
    assert re.search(r"queue 75%, prompt 25%.*\s+limit +the wait for a slot", invoke("trace", file))
    assert re.search(r"prompt 100%.*\s+limit +reading prompts", invoke("trace", file, "long"))


def test_a_request_of_an_earlier_release_is_explained_without_a_gain():
    shown = invoke("trace", RELEASED, "f1316cd794294acbb5e2cfb250c1f7ae")
    # Its span has 24 tokens in 4 passes, 5 accepted and 15 forced; and 12.38 and 20.04 of 94 ms.
    assert "6.00 tokens: target 1.00, guesses 1.25, grammar 3.75" in shown
    assert "drafting 13%, verifying 21%" in shown
    assert "gain" not in shown
    assert re.search(r"^limit ", invoke("trace", RELEASED), re.MULTILINE)


def test_a_damaged_profile_is_named(tmp_path):
    with pytest.raises(FatalError, match=r"request 'bad': specfleet.profile.slot_s: .*number"):
        invoke("trace", write(tmp_path, bad={"slot_s": "long"}))
