"""`specfleet draft`, and the launcher, with and without a model to run."""

import asyncio
import socket
from contextlib import suppress

import httpx
import pytest

from specfleet.local import drafter, launcher
from specfleet.local.drafter_choice import NothingToRunError, choose_model
from specfleet_common.errors import DrafterRefusedError
from specfleet_common.model import drafters
from specfleet_common.model.card import ModelIdentity
from specfleet_common.settings import load_settings
from specfleet_workers.service import Worker
from tests.support.fleet import Fleet, Running, wait_until


@pytest.fixture(autouse=True)
def tests_logging(monkeypatch):
    monkeypatch.setattr(drafter, "configure_logging", lambda *_: None)


def settings_for(fleet, **flags):
    return load_settings(fleet._flags | {"target.model_name": None} | flags)


def make_relative(monkeypatch, name, **options):
    monkeypatch.setattr(
        drafters, "RELATIVES", [drafters.Relative(name, ("llama",), 300, **options)]
    )


def test_the_default_target_and_one_that_cannot_be_read_here_keep_the_default_drafter():
    for served in (None, ModelIdentity("/on/another/machine", "", "")):
        assert choose_model(load_settings({}), served).name == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_none_no_relative_and_a_head_leave_nothing_to_run(tiny, monkeypatch):
    settings = load_settings({"target.model_name": tiny})
    with pytest.raises(NothingToRunError, match="is none"):
        choose_model(load_settings({"draft.model_name": "none"}), None)
    with pytest.raises(NothingToRunError, match=f"no small relative of {tiny}"):
        choose_model(settings, None)
    make_relative(monkeypatch, "a/head", hidden_size=64)
    with pytest.raises(NothingToRunError, match="a/head is a head"):
        choose_model(settings, None)
    monkeypatch.setattr(drafters, "has_head", lambda *_: True)
    with pytest.raises(NothingToRunError, match="has its own head"):
        choose_model(settings, None)


@pytest.mark.slow
def test_a_relative_that_does_not_load_costs_a_line_and_a_named_misfit_its_exit_code(
    any_redis, tiny, lossy, monkeypatch, caplog
):
    make_relative(monkeypatch, "./absent")
    with Fleet(any_redis, tiny) as fleet:
        fleet.add_orchestrator()
        drafter.run_drafter(settings_for(fleet))
        assert "no drafter runs: cannot load the model ./absent" in caplog.text
        with pytest.raises(DrafterRefusedError):
            drafter.run_drafter(settings_for(fleet, **{"draft.model_name": lossy}))


@pytest.mark.slow
def test_a_drafter_that_started_first_loads_again_for_the_target_that_comes(
    any_redis, tiny, permuted, monkeypatch
):
    serve, token_maps = Worker.serve, []

    async def serve_until_it_fits(worker, tracer):
        token_maps.append(worker.describe().model.token_map)
        if len(token_maps) == 2:
            worker._grammars.close()
            raise InterruptedError
        await asyncio.to_thread(fleet.add_orchestrator)
        await serve(worker, tracer)

    monkeypatch.setattr(Worker, "serve", serve_until_it_fits)
    with Fleet(any_redis, tiny) as fleet:
        with pytest.raises(InterruptedError):
            drafter.run_drafter(settings_for(fleet, **{"draft.model_name": permuted}))
        (orchestrator,) = fleet.members()
    assert token_maps[0] != token_maps[1] == orchestrator["model"]["token_map"]


@pytest.mark.slow
def test_one_that_stands_by_is_ready_until_the_fleet_serves_another_model(any_redis, tiny):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/ready", trust_env=False).is_success

    with Fleet(any_redis, tiny) as fleet:
        idle = Running(drafter._stand_by(settings_for(fleet, metrics_port=port), None, 600))
        fleet.callback(idle.stop)
        wait_until(is_ready)
        assert fleet.members() == []
        fleet.add_orchestrator()
        wait_until(lambda: not idle.thread.is_alive())
        assert idle.error is None


@pytest.mark.slow
def test_the_launcher_starts_no_drafter_for_a_target_with_no_relative(tiny, monkeypatch, caplog):
    started = []

    async def note(_, counts, registry):
        started.extend(role for role, count in counts.items() for _ in range(count))

    async def start(**flags):
        async with launcher.local_fleet(load_settings({"target.model_name": tiny} | flags)):
            pass

    monkeypatch.setattr(launcher.LocalFleet, "_start_roles", note)
    caplog.set_level("INFO")
    asyncio.run(start())
    assert started == ["orchestrator", "target"]
    assert "no model drafts; lookup does" in caplog.text
    asyncio.run(start(**{"draft.model_name": tiny}))
    assert started[2:] == ["orchestrator", "draft", "target"]
