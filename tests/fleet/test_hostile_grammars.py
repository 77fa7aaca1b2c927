"""Grammars that would hang or fill a process, and processes of the sandbox that are killed."""

import json
import re
from contextlib import suppress
from fractions import Fraction

import psutil
import pytest

from chaos import hostile
from specfleet_common.grammar import compiler
from specfleet_common.sandbox.owner import Sandbox
from specfleet_workers.draft import Drafter
from tests.support import models
from tests.support.fleet import PLAIN, Fleet, wait_until
from tests.support.grammars import HANGS_LATER
from tests.support.sandboxed import is_gone

TOKENIZER = models.byte_level_tokenizer()
MODEL = hostile.Model(context=100_000, vocab_size=len(TOKENIZER))
NEIGHBOUR = {"prompt": "red", "choice": ["yes", "no"], "seed": 1}
MAX_GROWTH = 200 * 2**20


def favouring(**biases):
    return {str(TOKENIZER.encode(text)[0]): bias for text, bias in biases.items()}


STUCK = {"prompt": "red", "grammar": HANGS_LATER, "logit_bias": favouring(x=100), "seed": 1}


@pytest.fixture(scope="module")
def fleet(any_redis, roomy):
    with Fleet(any_redis, roomy, steady_costs=True) as fleet:
        yield fleet.start(draft=roomy)


@pytest.fixture(autouse=True)
def no_role_is_lost_or_grows(fleet):
    """The roles are threads of this process."""
    before = psutil.Process().memory_info().rss
    yield
    assert all(role.thread.is_alive() for role in (fleet.orchestrator, fleet.target, fleet.drafter))
    assert psutil.Process().memory_info().rss - before < MAX_GROWTH


def requests_of(make, **more):
    return [request | more for request in make(MODEL).requests()]


def fork_servers():
    found = []
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            found += [process] if "specfleet_common.sandbox.server" in process.cmdline() else []
    return found


def busy_children():
    """The children that have worked for a while, and are running or waiting for their turn."""
    found = []
    for child in (child for server in fork_servers() for child in server.children()):
        with suppress(psutil.Error):
            is_at_work = child.status() in (psutil.STATUS_RUNNING, psutil.STATUS_STOPPED)
            found += [child] if is_at_work and child.cpu_times().user > 0.2 else []
    return found


def has_ended(fleet, request_id):
    return fleet.redis.ttl(f"{fleet.namespace}:results:{request_id}") > 0


@pytest.mark.parametrize("jump_forward", ["off", "exact"])
def test_a_grammar_whose_lexer_would_loop_is_served(fleet, jump_forward):
    options = {
        "jump_forward": jump_forward,
        "max_tokens": 30,
        "logit_bias": favouring(**{"=": 100}),
    }
    (request,) = requests_of(hostile.looping_mask, **options)
    del request["id"]
    assert re.fullmatch("[xy] * = [0-9]", fleet.both(**request)["text"])


def test_a_fine_multiple_is_served(fleet):
    (request,) = requests_of(hostile.fine_multiple, max_tokens=30)
    value = json.loads(fleet.generate(**request)["text"])
    assert isinstance(value, int)
    assert value % Fraction("0.123456789") == 0
    wait_until(lambda: not busy_children())


@pytest.mark.slow
@pytest.mark.parametrize("make", [hostile.wide_intersection, hostile.long_rule_chain])
def test_a_grammar_that_is_too_costly_is_refused(fleet, make):
    (request,) = requests_of(make)
    result = fleet.generate(**request)
    assert (result["code"], result["message"][:9]) == ("too_large", "grammar: ")
    wait_until(lambda: not busy_children())


@pytest.mark.slow
def test_a_neighbour_is_served_while_slow_grammars_compile(fleet):
    ids = [fleet.send(**request) for request in requests_of(hostile.folded_classes)]
    wait_until(lambda: len(busy_children()) > 1)
    assert fleet.generate(**NEIGHBOUR | {"choice": ["new", "fresh"]})["text"] in ("new", "fresh")
    assert not all(has_ended(fleet, request_id) for request_id in ids)
    for request_id in ids:
        fleet.cancel(request_id)
    for last in (fleet.result(request_id).events[-1] for request_id in ids):
        assert last.get("finish_reason") == "cancelled" or last["code"] == "too_large"
    wait_until(lambda: not busy_children())


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["cancel", pytest.param("timeout", marks=pytest.mark.slow)])
@pytest.mark.parametrize("stage", ["compile", "mask"])
def test_a_cancel_or_a_deadline_ends_the_work_on_a_grammar(fleet, stage, ending):
    request = STUCK if stage == "mask" else requests_of(hostile.folded_classes)[0]
    request_id = fleet.send(**request | PLAIN, timeout_s=4 if ending == "timeout" else None)
    (child,) = wait_until(busy_children)
    child.suspend()  # so that its own limit cannot be what ends it
    assert fleet.generate(**NEIGHBOUR)["text"] in NEIGHBOUR["choice"]
    if ending == "cancel":
        fleet.cancel(request_id)
        assert fleet.result(request_id)["finish_reason"] == "cancelled"
    else:
        assert fleet.result(request_id)["code"] == "timeout"
    wait_until(lambda: is_gone(child.pid) and not busy_children())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, PLAIN])
def test_a_mask_that_hangs_at_a_later_token_ends_its_request_there(fleet, options):
    result = fleet.generate(**STUCK | options)
    assert re.fullmatch("[0-9]x", "".join(result.pieces))
    assert result["code"] == "too_large"
    assert result["message"].startswith("grammar: the grammar cannot go on: takes too")
    wait_until(lambda: not busy_children())
    sound = fleet.generate(**STUCK | PLAIN | {"logit_bias": favouring(**{".": 100})})
    assert re.fullmatch(r"[0-9]\.", sound["text"])


@pytest.mark.parametrize("victims", ["children", pytest.param("servers", marks=pytest.mark.slow)])
def test_killing_the_sandbox_s_processes_changes_no_token(fleet, victims):
    request = {"prompt": "red", "regex": "([a-z]{3}: [0-9], ){10}", "seed": 2}
    expected = fleet.generate(**request)["token_ids"]
    request_id = fleet.send(**request)
    wait_until(lambda: len(fleet.entries(request_id)) > 1)
    with fleet.orchestrator.frozen():
        assert not has_ended(fleet, request_id)
        servers = fork_servers()
        children = [child for server in servers for child in server.children()]
        for process in children if victims == "children" else servers:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: all(is_gone(child.pid) for child in children))
    assert fleet.result(request_id)["token_ids"] == expected


def test_a_drafter_s_failure_costs_one_round(fleet, monkeypatch):
    rounds = []
    begin = Drafter.begin

    def fail_once(self, job, *args):
        rounds.append(job.round)
        if len(rounds) == 2:
            raise ValueError("a passing fault")
        return begin(self, job, *args)

    request = {"prompt": "red", "temperature": 0, "max_tokens": 60, "ignore_eos": True}
    expected = fleet.generate(**request | PLAIN)["token_ids"]
    monkeypatch.setattr(Drafter, "begin", fail_once)
    assert fleet.generate(**request)["token_ids"] == expected
    assert rounds[2] == rounds[1] + 1


def test_a_role_joins_with_its_tokenizer_read_by_another_process(any_redis, tiny, monkeypatch):
    members_when_ready = []
    wait_until_ready = Sandbox.wait_until_ready

    def note_members(self):
        wait_until_ready(self)
        members_when_ready.append([member["role"] for member in fleet.members()])

    monkeypatch.setattr(Sandbox, "wait_until_ready", note_members)
    monkeypatch.delattr(compiler, "LLTokenizer")  # reading it here would hold the GIL
    with Fleet(any_redis, tiny) as fleet:
        fleet.start()
        assert members_when_ready == [[], ["orchestrator"]]
        assert fleet.generate(**NEIGHBOUR)["text"] in NEIGHBOUR["choice"]
