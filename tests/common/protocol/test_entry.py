import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chaos.fuzz import fuzz, try_entry
from specfleet_common.errors import RequestError
from specfleet_common.protocol.entry import MAX_ENTRY_BYTES, MAX_ITEMS, MAX_NODES, read_entry
from specfleet_common.protocol.request import Request


def flat(**fields):
    return read_entry(
        [(k.encode(), v if isinstance(v, bytes) else v.encode()) for k, v in fields.items()]
    )


def as_json(**body):
    return flat(json=json.dumps(body))


def test_the_three_forms_give_one_request():
    body = {
        "id": "a",
        "messages": [{"role": "user", "content": "é"}],
        "max_tokens": 5,
        "temperature": 1,
        "stop": ["x", "y"],
        "ignore_eos": True,
        "metadata": {"row": 7},
    }
    as_text = {k: v if isinstance(v, str) else json.dumps(v) for k, v in body.items()}
    forms = [as_json(**body), flat(msgpack=msgpack.packb(body)), flat(**as_text)]
    assert forms[0] == forms[1] == forms[2]
    assert (forms[0].id, forms[0].request.max_tokens, forms[0].request.stop) == ("a", 5, ["x", "y"])


@pytest.mark.parametrize("text", ["123", "true", "null", '["a"]', '{"a": 1}', " x\r\n", "\0"])
def test_a_flat_prompt_stays_text(text):
    assert flat(prompt=text).request.prompt == text


@pytest.mark.parametrize(
    ("text", "stops"),
    [("END", ["END"]), ("[1]", ["[1]"]), ("[X", ["[X"]), ("7", ["7"]), ('["a","b"]', ["a", "b"])],
)
def test_a_flat_stop_is_a_list_of_strings_or_else_one_string(text, stops):
    assert flat(prompt="p", stop=text).request.stop == stops


@pytest.mark.parametrize(("text", "value"), [("1", True), ("0", False), ("True", True)])
def test_flat_booleans(text, value):
    assert flat(prompt="p", ignore_eos=text).request.ignore_eos is value


def test_every_boolean_field_can_be_flat():
    fields = Request.model_fields
    for name in (name for name in fields if fields[name].annotation in (bool, bool | None)):
        assert flat(prompt="p", **{name: "false"}) == as_json(prompt="p", **{name: False}), name


def test_null_means_not_given():
    assert as_json(prompt="p", messages=None, stop=None, regex=None).request == Request(prompt="p")


def test_msgpack_may_key_a_bias_by_integers():
    submission = flat(msgpack=msgpack.packb({"prompt": "p", "logit_bias": {5: 1}}))
    assert submission.request.logit_bias == {"5": 1.0}


def test_schemas_that_differ_in_order_are_different_bodies():
    def digest(names):
        named = {"schema": {"properties": dict.fromkeys(names, True)}}
        return as_json(
            prompt="p", response_format={"type": "json_schema", "json_schema": named}
        ).digest

    assert digest("az") == digest("az") != digest("za")


def test_flat_metadata_comes_back_to_the_letter():
    assert flat(prompt="p", metadata='{"a":  1.50}').metadata == '{"a":  1.50}'


def test_the_digest_ignores_the_trace_but_not_the_body():
    traceparent = f"00-{'a' * 32}-{'b' * 16}-01"
    assert as_json(prompt="p").digest == as_json(prompt="p", traceparent=traceparent).digest
    assert as_json(prompt="p").digest != as_json(prompt="p", seed=1).digest


@pytest.mark.parametrize(
    ("submission", "words"),
    [
        (flat(prompt="p", temprature="1"), ["temprature", "did you mean 'temperature'"]),
        (flat(prompt="p", temperature="nan"), ["temperature", "finite"]),
        (flat(prompt="p", temperature="hot"), ["temperature", "number", "'hot'"]),
        (as_json(prompt="p", temperature=-1), ["temperature", "greater than or equal to 0"]),
        (as_json(prompt="p", top_p=0), ["top_p", "greater than 0"]),
        (as_json(prompt="p", max_tokens=0), ["max_tokens"]),
        (as_json(prompt="p", max_tokens=True), ["max_tokens", "integer"]),
        (as_json(prompt="p", max_tokens=2, min_tokens=3), ["min_tokens", "at most max_tokens"]),
        (as_json(prompt="p", seed=2**64), ["seed"]),
        (as_json(prompt="p", stop=[""]), ["stop[0]"]),
        (as_json(prompt="p", speculation="on"), ["speculation", "'auto' or 'off'"]),
        (flat(prompt="p", min_p="inf"), ["min_p", "finite"]),
        (flat(prompt="p", presence_penalty="3"), ["presence_penalty", "less than or equal to 2"]),
        (flat(prompt="p", repetition_penalty="0"), ["repetition_penalty"]),
        (flat(prompt="p", logit_bias='{"5": NaN}'), ["logit_bias", "finite"]),
        (flat(prompt="p", logit_bias='{"5": 101}'), ["logit_bias.5", "100"]),
        (flat(prompt="p", logit_bias='{"-5": 1}'), ["logit_bias", "token ids", "'-5'"]),
        (flat(prompt="p", top_logprobs="2"), ["top_logprobs", "needs logprobs"]),
        (flat(prompt="p", regex="a", choice='["a"]'), ["at most one", "regex and choice"]),
        (flat(prompt="p", choice="[]"), ["choice", "at least 1"]),
        (as_json(prompt="p", response_format={"type": "json_schema"}), ["give json_schema"]),
        (as_json(prompt="p", response_format={"type": "text", "schema": 1}), ["'json_schema'"]),
        (as_json(prompt="p", traceparent="x"), ["traceparent", "W3C"]),
        (as_json(prompt="p", id="1-0"), ["id", "entry id"]),
        (as_json(prompt="p", id="a\n"), ["id", "should match"]),
        (as_json(prompt="\ud800"), ["prompt", "surrogate"]),
        (as_json(max_tokens=1), ["exactly one", "none"]),
        (as_json(prompt="p", prompt_token_ids=[1]), ["exactly one", "prompt and prompt_token_ids"]),
        (as_json(prompt_token_ids=[1, -1]), ["prompt_token_ids[1]"]),
        (as_json(messages=[{"role": "user"}]), ["messages[0]", "needs content"]),
        (as_json(messages=[{"role": "user", "content": "", "nme": ""}]), ["nme", "'name'"]),
        (flat(messages="[{"), ["messages", "JSON"]),
        (flat(prompt=b"\xff"), ["prompt", "UTF-8"]),
        (flat(json="[1]"), ["json", "object"]),
        (flat(json='{"prompt": "p"}', seed="1"), ["json", "only field"]),
        (flat(msgpack=msgpack.packb({"prompt": "hello"})[:-2]), ["msgpack", "incomplete"]),
        (flat(msgpack=msgpack.packb({"prompt": b"p"})), ["prompt", "JSON does not have"]),
        (read_entry([(b"prompt", b"a"), (b"prompt", b"b")]), ["prompt", "twice"]),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(submission, words):
    assert submission.request.code == "invalid_request"
    assert all(word in str(submission.request) for word in words), submission.request


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "x" * MAX_ENTRY_BYTES},
        {"prompt": "p", "metadata": "[" * 200 + "]" * 200},
        {"messages": "[" * 100_000},
        {"prompt_token_ids": json.dumps([1] * (MAX_ITEMS + 1))},
        {"prompt": "p", "logit_bias": json.dumps(dict.fromkeys(range(MAX_NODES), 1))},
        {"prompt": "p", "stop": json.dumps(["s"] * 1000)},
        {"prompt": "p", "stop": "s" * 5000},
    ],
)
def test_an_entry_past_a_limit_is_too_large_under_its_own_id(fields):
    submission = flat(id="mine", **fields)
    assert (submission.id, submission.request.code) == ("mine", "too_large")


def test_a_refused_entry_keeps_its_id_and_metadata():
    submission = flat(prompt=b"\xff", id="mine", metadata="tag")
    assert (submission.id, submission.metadata) == ("mine", "tag")


NAMES = st.sampled_from([*Request.model_fields, "json", "msgpack"])
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.binary(), inner),
    max_leaves=6,
)


@given(
    st.lists(st.tuples(NAMES.map(str.encode) | st.binary(), st.binary()), max_size=4)
    | st.dictionaries(NAMES | st.binary(), VALUES).map(lambda b: [(b"msgpack", msgpack.packb(b))])
)
def test_any_entry_gives_a_request_or_an_error(fields):
    assert isinstance(read_entry(fields).request, Request | RequestError)


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"\x91" * 5000, "too_large"),
        (msgpack.packb({"metadata": [[]] * MAX_NODES}), "too_large"),
        (msgpack.packb(dict.fromkeys(map(str, range(300)))), "too_large"),
        (b"\xdd\x00\x70\x00\x00" * 1000 + bytes(MAX_ENTRY_BYTES - 10_000), "invalid_request"),
    ],
    ids=["deep", "many lists", "many fields", "lists that are only announced"],
)
def test_msgpack_that_would_fill_memory_is_refused(data, code):
    assert read_entry([(b"msgpack", data)]).request.code == code


def test_a_short_fuzzing_run_finds_no_crash():
    assert fuzz(try_entry, range(1000)).keys() == {"valid", "invalid_request", "too_large"}
