"""Which tenant a call's requests get."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from specfleet.gateway.endpoints.choices.chat import ChatEndpoint
from specfleet.gateway.endpoints.errors import HttpError
from specfleet.gateway.fleets import Fleet
from specfleet.gateway.tenants import Tenants
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.protocol.request import validate_request
from specfleet_common.settings import load_settings

KEYS = "ann=secret-one, bob = secret-two==\n\nann=secret-three\r\n"


def tenants_of(api_keys=None, api_key=None):
    return Tenants(load_settings({"gateway.api_keys": api_keys, "api_key": api_key}))


def sent(tenants, key=None, **fields):
    requests = [dict(fields), dict(fields)]
    tenants.authorize({"authorization": f"Bearer {key}"} if key else {}).assign(requests)
    assert requests[0] == requests[1]
    return requests[0]


def test_each_key_names_a_tenant_that_a_body_cannot_change():
    tenants = tenants_of(KEYS)
    one = sent(tenants, "secret-one", tenant="bob")
    assert one == sent(tenants, "secret-one") == sent(tenants, "secret-three")
    assert (one["tenant"], sent(tenants, "secret-two==")["tenant"]) == ("ann", "bob")


def test_no_salt_leads_into_another_tenants_cache():
    tenants = tenants_of(KEYS, "plain")
    anns = sent(tenants, "secret-one")["cache_salt"]
    others = [sent(tenants, "secret-one", cache_salt="mine"), sent(tenants, "plain")]
    others += [sent(tenants, "secret-two==", cache_salt=salt) for salt in ("", "mine", anns)]
    assert len({anns, *(one["cache_salt"] for one in others)}) == 6


def test_the_salt_does_not_depend_on_the_number_of_choices():
    tenants = tenants_of(KEYS)
    requests = ChatEndpoint({"messages": [{"role": "user", "content": "red"}], "n": 3}).requests
    tenants.authorize({"x-api-key": "secret-one"}).assign(requests)
    salts = [request["cache_salt"] for request in requests]
    assert salts == [sent(tenants, "secret-one")["cache_salt"]] * 3


def test_the_single_key_leaves_the_salt_alone_and_is_hidden_in_its_tenants_name():
    one = sent(tenants_of(api_key="a=secret, b\n"), "a=secret, b", tenant="theirs", cache_salt="s")
    assert one["cache_salt"] == "s"
    assert one["tenant"].startswith("key-")
    assert "secret" not in one["tenant"]


@pytest.mark.parametrize(
    "header", ["", "Bearer ", "Bearer secret", "Basic secret-one", "Bearer ann"]
)
def test_a_wrong_or_empty_key_is_refused(header):
    with pytest.raises(HttpError) as refusal:
        tenants_of(KEYS).authorize({"authorization": header})
    assert refusal.value.status == 401


def test_either_header_may_hold_the_key():
    tenants = tenants_of(KEYS)
    for bearer, other in (("unused", "secret-one"), ("secret-one", "unused")):
        headers = {"authorization": f"Bearer {bearer}", "x-api-key": other}
        assert tenants.authorize(headers).tenant == "ann"


@pytest.mark.parametrize(
    "keys", ["secret", "a=k,secret", "a=", "=secret", "a=secret,b=secret", ","]
)
def test_unreadable_keys_stop_the_start_and_are_not_shown(keys):
    with pytest.raises(FatalError, match=r"gateway\.api_keys") as refusal:
        tenants_of(keys)
    assert "secret" not in str(refusal.value)


def test_a_file_may_give_keys_as_a_mapping_and_origins_as_a_list(tmp_path):
    text = "gateway:\n  api_keys: {ann: k1, bob: k2}\n  cors_origins: [http://a, http://b]"
    (file := tmp_path / "fleet.yaml").write_text(text)
    gateway = load_settings({}, file).gateway
    assert gateway.tenants_by_key() == {"k1": "ann", "k2": "bob"}
    assert gateway.cors_origins == "http://a,http://b"


def test_without_keys_the_body_or_else_any_bearer_token_names_the_tenant():
    tenants = tenants_of()
    assert sent(tenants) == {}
    assert sent(tenants, "a", tenant="mine") == {"tenant": "mine"}
    named = sent(tenants, "a")
    assert named != sent(tenants, "b")
    with pytest.raises(RequestError, match="API keys"):
        sent(tenants, **named)


async def test_an_orchestrator_of_the_last_release_is_sent_neither_field():
    async def members():
        return [SimpleNamespace(role="orchestrator", knows_tenants=one) for one in (True, False)]

    fleet = Fleet(Mock())
    fleet._registry = SimpleNamespace(members=members)
    await fleet.suit(requests := [{"tenant": "ann", "priority": 1, "prompt": "red"}])
    assert requests == [{"prompt": "red"}]


async def test_store_reaches_a_mixed_fleet_in_a_field_that_all_of_it_knows():
    async def members():
        return [SimpleNamespace(role="orchestrator", knows_store=one) for one in (True, False)]

    fleet = Fleet(Mock())
    fleet._registry = SimpleNamespace(members=members)
    requests = [{"prompt": "red", "store": False, "cache_salt": salt} for salt in "aab"]
    await fleet.suit(requests)
    assert all(request.keys() == {"prompt", "cache_salt"} for request in requests)
    assert not any(validate_request(request).is_stored for request in requests)
    assert requests[0] == requests[1] != requests[2]


def test_each_line_of_the_single_setting_is_a_tenant_with_a_cache_of_its_own():
    tenants = tenants_of(api_key="one\r\n\ntwo\n")
    first, second = sent(tenants, "one"), sent(tenants, "two")
    assert all(first[name] != second[name] for name in ("tenant", "cache_salt"))
    with pytest.raises(HttpError):
        sent(tenants)
