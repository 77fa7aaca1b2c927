"""A later release, whose targets have the same weights but round in another way."""

import json
import logging
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from safetensors.torch import load_file, save_file

from specfleet_common.errors import FatalError
from specfleet_workers import service
from tests.compatibility.checks import MORE_THAN_UNWRITTEN, tokens_in
from tests.compatibility.releases import MODEL
from tests.compatibility.snapshot import events_in
from tests.support import models
from tests.support.fleet import wait_until

ENDLESS = {"prompt": "red", "ignore_eos": True, "seed": 1}


@pytest.fixture
def raise_numerics(monkeypatch):
    """Gives a function after which new workers are a later release's. Running ones are not."""
    describe, at_start = service.Worker.describe, {}

    def describe_as_at_start(worker):
        member = describe(worker)
        numerics = at_start.setdefault(member.name, member.numerics)
        return member.model_copy(update={"numerics": numerics})

    monkeypatch.setattr(service.Worker, "describe", describe_as_at_start)
    return lambda: monkeypatch.setattr(service, "NUMERICS", service.NUMERICS + 1)


def with_other_head(folder, rows):
    """The model, with those rows of its last matrix in the opposite order."""
    shutil.copytree(MODEL, folder, dirs_exist_ok=True)
    weights = load_file(MODEL / "model.safetensors")
    weights["lm_head.weight"][rows] = weights["lm_head.weight"][rows].flip(0)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


def targets_of(fleet):
    return [member for member in fleet.members() if member["role"] == "target"]


def goes_on(fleet, request_id):
    key = f"{fleet.namespace}:results:{request_id}"
    before = fleet.redis.xlen(key)
    wait_until(lambda: fleet.redis.xlen(key) > before + MORE_THAN_UNWRITTEN)


def assert_ends_as_an_undisturbed_run(fleet, request_id):
    fleet.cancel(request_id)
    tokens = fleet.result(request_id)["token_ids"]
    assert fleet.generate(**ENDLESS, max_tokens=len(tokens))["token_ids"] == tokens


def test_a_request_goes_on_from_its_tokens_though_the_target_would_have_chosen_others(
    release, fleet_on, raise_numerics, tmp_path
):
    # A fingerprint reads the middle of each tensor, so this stands for rounding that flips ties.
    later = with_other_head(tmp_path, slice(3, 140))
    keys, answers = release.read("requests/redis.json"), release.read("requests/answers.json")
    raise_numerics()
    with fleet_on(keys, later) as fleet:
        fleet.start()
        for name in ("greedy", "sampled", "penalised", "schema", "tool", "bulk"):
            earlier = events_in(keys, answers[name]["id"])
            result = fleet.result(answers[name]["id"])
            assert (result.events[: len(earlier)], result["type"]) == (earlier, "done")
            assert result["token_ids"] != json.loads(answers[name]["last"]["token_ids"])
        tokens = fleet.result("greedy")["token_ids"]

    prompt = models.tokenizer_of(later).encode(answers["greedy"]["fields"]["prompt"])
    sent = tokens_in(events_in(keys, "greedy"))
    assert models.stock_greedy(later, prompt, len(sent), eos_token_id=None) != sent
    rest = models.stock_greedy(later, prompt + sent, len(tokens) - len(sent), eos_token_id=None)
    assert tokens == sent + rest


@pytest.mark.slow
def test_a_target_stands_by_until_those_with_other_numerics_have_left(
    fleet_on, raise_numerics, caplog
):
    def waiting_lines():
        return [line for line in caplog.messages if "another release" in line]

    caplog.set_level(logging.INFO)
    with fleet_on({}) as fleet, ThreadPoolExecutor() as pool:
        running = fleet.start().send(**ENDLESS)
        goes_on(fleet, running)
        (old,) = targets_of(fleet)
        raise_numerics()
        joining = pool.submit(fleet.add_worker, "target", metrics_port=0)
        try:
            wait_until(lambda: waiting_lines() or joining.done())
            (url,) = re.findall(r"(http://\S+)/metrics", caplog.text)
            assert httpx.get(f"{url}/ready", trust_env=False).status_code == 200
            # Two heartbeats of the old one, in which the new one looks several times.
            for _ in range(2):
                (seen,) = targets_of(fleet)
                wait_until(lambda seen=seen: targets_of(fleet) != [seen])
            assert [target["name"] for target in targets_of(fleet)] == [old["name"]]
        finally:
            fleet.target.stop()
        joining.result()
        (new,) = targets_of(fleet)
        assert (new["fingerprint"], new["numerics"]) == (old["fingerprint"], old["numerics"] + 1)
        assert [old["name"] in line for line in waiting_lines()] == [True]
        goes_on(fleet, running)
        assert_ends_as_an_undisturbed_run(fleet, running)


def test_other_weights_are_refused_whatever_their_numerics(fleet_on, raise_numerics, tmp_path):
    other = {"target.model_name": with_other_head(tmp_path, slice(None))}
    with fleet_on({}) as fleet:
        fleet.add_worker("target")
        with pytest.raises(FatalError, match="weights"):
            fleet.add_worker("target", **other)
        raise_numerics()
        with pytest.raises(FatalError, match="weights"):
            fleet.add_worker("target", **other)


def test_a_new_request_shows_another_fingerprint_and_can_be_taken_over(
    release, fleet_on, raise_numerics
):
    released = events_in(release.read("requests/redis.json"), "finished")[0]["fingerprint"]
    raise_numerics()
    with fleet_on({}) as fleet:
        running = fleet.start().send(**ENDLESS)
        goes_on(fleet, running)
        assert fleet.entries(running)[0][1]["fingerprint"] not in ("", released)
        fleet.orchestrator.stop()
        fleet.add_orchestrator()
        goes_on(fleet, running)
        assert_ends_as_an_undisturbed_run(fleet, running)
