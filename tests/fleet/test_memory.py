"""Memory of earlier answers saves passes within its scope, and changes no token."""

import uuid

import httpx
import pytest

from tests.support.fleet import PATIENCE_S, PLAIN, Fleet, wait_until
from tests.support.gateway import gateway
from tests.support.grammars import as_format

ASK = {"prompt": "the quick brown fox", "max_tokens": 16, "temperature": 0, "ignore_eos": True}
CHAT = [{"role": "user", "content": "red"}]
RECORD = {"type": "object", "properties": {"red": {"type": "string"}}, "required": ["red"]}
# With memory as the only source, any guess at all is memory's.
FLAGS = {"orchestrator.lookup": False, "target.tree_rows": 16}


@pytest.fixture(scope="module")
def fleet(any_redis, tiny):
    with Fleet(any_redis, tiny, **FLAGS) as fleet:
        yield fleet.start()


@pytest.fixture
def ann():
    return {"tenant": uuid.uuid4().hex}


def recalls(fleet, **fields):
    """Whether the request gets any guess. It leaves nothing behind itself."""
    return fleet.generate(**ASK | {"store": False} | fields)["stats"]["drafted_tokens"] > 0


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1, "seed": 5},
        {"response_format": as_format(RECORD), "ignore_eos": False},
        {"regex": "((red|green|blue) ){9}", "temperature": 1, "seed": 5, "ignore_eos": False},
    ],
    ids=["greedy", "seeded", "schema", "regex"],
)
def test_an_earlier_answer_saves_passes_and_changes_no_token(fleet, ann, fields):
    request = ASK | ann | fields
    plain = fleet.generate(**request | PLAIN)
    again = fleet.generate(**request)
    assert again["token_ids"] == plain["token_ids"]
    assert again["stats"]["accepted_by"]["memory"] == again["stats"]["accepted_tokens"] > 0
    assert again["stats"]["target_passes"] < len(plain["token_ids"]) / 2


@pytest.mark.slow
@pytest.mark.parametrize("verification", ["match", "rejection"])
def test_near_misses_beside_the_other_sources_change_no_token(any_redis, tiny, fair, verification):
    with Fleet(any_redis, tiny, steady_costs=True) as fleet:
        fleet.start(draft=fair)
        temperature = 0.3 * (verification == "match")  # under `rejection`, only greedy is fixed
        request = ASK | {"tenant": "ann", "temperature": temperature, "max_tokens": 40}
        results = [
            fleet.both(**request, seed=seed, verification=verification, **constraint)
            for seed in range(3)
            for constraint in ({}, {"logit_bias": {str(40 + seed): 2}}, {"regex": "[a-m ]{200}"})
        ]
    assert sum(result["stats"]["accepted_by"].get("memory", 0) for result in results) > 0


def test_no_other_tenant_or_salt_gets_a_guess(fleet, ann):
    salt = {"cache_salt": uuid.uuid4().hex}
    fleet.generate(**ASK | ann | salt)
    fleet.generate(**ASK)
    for other in ({}, ann, salt, salt | {"tenant": "bob"}):
        assert not recalls(fleet, **other, max_tokens=6)
    assert recalls(fleet, **ann | salt)


def test_an_unstored_answer_is_not_recalled(fleet, ann):
    fleet.generate(**ASK | ann, store=False)
    assert not recalls(fleet, **ann)


def test_an_answer_goes_with_its_result(fleet, ann):
    fleet.result(request_id := fleet.send(**ASK | ann))
    assert recalls(fleet, **ann)
    fleet.redis.delete(f"{fleet.namespace}:results:{request_id}")
    assert not recalls(fleet, **ann)


@pytest.mark.slow
def test_an_operator_can_share_memory_and_it_expires_with_its_results(any_redis, tiny):
    flags = FLAGS | {"result_ttl_s": 3, "orchestrator.memory_shared": True}
    with Fleet(any_redis, tiny, **flags) as fleet:
        fleet.start().generate(**ASK, store=False)  # the first request is slow
        fleet.result(request_id := fleet.send(**ASK))
        assert recalls(fleet)
        wait_until(lambda: not fleet.entries(request_id))
        assert not recalls(fleet)


@pytest.fixture(scope="module")
def call(any_redis, fleet):
    """Calls a gateway that has no keys, and gives the answer."""
    headers = {"authorization": "Bearer unused"}
    with (
        gateway(any_redis, fleet.namespace) as url,
        httpx.Client(base_url=f"{url}/v1", headers=headers, timeout=PATIENCE_S) as http,
    ):

        def call(path, method="POST", **body):
            return http.request(method, path, json=body | {"temperature": 0}).raise_for_status()

        yield call


def recalls_chat(fleet, **fields):
    return recalls(fleet, prompt=None, messages=CHAT, **fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/chat/completions", {"messages": CHAT, "max_tokens": 16}),
        ("/completions", {"prompt": ASK["prompt"], "max_tokens": 16}),
        ("/responses", {"input": CHAT, "max_output_tokens": 16}),
        ("/messages", {"messages": CHAT, "max_tokens": 16}),
    ],
)
def test_every_dialect_honours_store(fleet, call, ann, path, body):
    ask = recalls if "prompt" in body else recalls_chat
    body = body | ann | {"model": fleet.fleet()["model"], "ignore_eos": True}
    call(path, **body, store=False)
    assert not ask(fleet, **ann)
    call(path, **body)
    assert ask(fleet, **ann)


@pytest.mark.slow
def test_a_deleted_response_is_forgotten_at_once(fleet, call, ann):
    response = call("/responses", input=CHAT, max_output_tokens=16, ignore_eos=True, **ann).json()
    assert recalls_chat(fleet, **ann)
    call(f"/responses/{response['id']}", "DELETE")
    assert not recalls_chat(fleet, **ann)


@pytest.mark.slow
def test_strangers_with_the_same_dummy_key_share_nothing(fleet, call):
    def num_guesses(**fields):
        request_id = call("/completions", **ASK | fields).json()["id"].removeprefix("cmpl-")
        return fleet.result(request_id)["stats"]["drafted_tokens"]

    assert [num_guesses(), num_guesses(), num_guesses(cache_salt="mine")] == [0, 0, 0]
    assert num_guesses(cache_salt="mine") > 0
