"""A target on several ranks against one on a single rank, and how it ends."""

import importlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from specfleet_common.errors import FatalError
from specfleet_common.model.card import load_card
from specfleet_common.model.families import SUPPORTED
from specfleet_common.protocol.tuning import Tuning
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine import loading
from specfleet_workers.engine.backends.cuda import choice
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.parallel import wire
from specfleet_workers.engine.parallel.ranks import FileStore, Ranks
from specfleet_workers.engine.weights.checkpoint import read_checkpoint
from tests.support import models
from tests.support.command import alive
from tests.support.fleet import Fleet, wait_until
from tests.support.passes import rounds_equal_transformers, run

LLAMA_WITH_BIASES = {"attention_bias": True, "mlp_bias": True}


class Threads(Ranks):
    """Ranks that take no process to start, so that every architecture can be tried."""

    def __init__(self, rank, shared, barrier):
        self.rank, self.size, self._shared, self._barrier = rank, len(shared), shared, barrier

    def exchange(self, text):
        return [text]

    def end_turn(self):
        pass

    def sum(self, tensor):
        return torch.stack(self._all(tensor)).sum(0)

    def side_by_side(self, tensor):
        return torch.cat(self._all(tensor), -1)

    def _all(self, tensor):
        self._shared[self.rank] = tensor
        self._barrier.wait(60)
        tensors = list(self._shared)
        self._barrier.wait(60)
        return tensors


@pytest.mark.parametrize(
    ("family", "overrides", "size"),
    [
        *((family, {}, 2) for family in SUPPORTED if family != "gpt2"),
        ("llama", LLAMA_WITH_BIASES | {"num_key_value_heads": 4, "vocab_size": 302}, 4),
        ("qwen2", {"vocab_size": 301}, 2),  # tied, and too odd to be split
    ],
)
def test_each_plan_gives_the_logits_of_transformers(family, overrides, size, tmp_path):
    folder = models.save(models.random_model(family, **overrides), tmp_path)
    settings = TargetSettings(model_name=folder, kv_cache_gb=0.001, kernel="portable")
    shared, barrier, card = [None] * size, threading.Barrier(size), load_card(settings)
    first, *others = (
        loading._build(
            read_checkpoint(settings),
            *(card, settings, torch.device("cpu"), Threads(rank, shared, barrier)),
            drafter=False,
        )
        for rank in range(size)
    )
    whole = models.load(folder, kernel="portable")
    assert first.fingerprint == whole.fingerprint
    parts = 1 if family == "phi3" else size
    assert first.cache.shape.bytes_per_token * parts == whole.cache.shape.bytes_per_token

    def follow(engine, message):
        with torch.no_grad():
            engine.decoder(wire.rebuild(message, engine.cache, engine.windows))

    def lead(batch):
        for engine in others:
            pool.submit(follow, engine, wire.describe(batch))
        return first.decoder(batch)

    with ThreadPoolExecutor(size) as pool:
        engine = replace(first, decoder=lead, vocab_size=card.config.vocab_size)
        rounds_equal_transformers(folder, engine)


@pytest.mark.parametrize(
    ("family", "size", "problem"),
    [
        ("gpt2", 2, "transformers has no plan for splitting gpt2"),
        ("llama", 4, r"4 does not divide its KV heads \(2\); these would do: 1, 2$"),
        ("mixtral", 3, r"3 does not divide its heads \(4\)"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused(family, size, problem, tmp_path):
    with pytest.raises(FatalError, match=problem):
        models.load(models.save(models.random_model(family), tmp_path), tensor_parallel=size)


def test_too_few_gpus_are_named(tiny):
    with pytest.raises(FatalError, match="64 GPUs from cuda:1 are not available"):
        models.load(tiny, device="cuda:1", tensor_parallel=64)


def test_two_gloo_ranks_equal_one_on_the_tuned_path_and_fail_together(interpreter, tiny):
    engine = models.load(tiny, tensor_parallel=2, graph_rows=16)
    with closing(engine.followers):
        assert engine.tuning == Tuning(True, (1, 8, 16), tensor_parallel=2)
        rounds_equal_transformers(tiny, engine)

        (follower,) = engine.followers.processes
        (sequence := Sequence(engine.cache)).commit(0, [5, 6])
        follower.kill()
        with pytest.raises(FatalError, match="rank 1 was killed by signal 9"):
            run(engine, [sequence])
    assert not engine.followers.folder.exists()


def test_a_part_that_is_broken_on_one_rank_is_switched_off_on_both(
    interpreter, tmp_path, monkeypatch
):
    """With experts, which the ranks read in turn."""
    importlib.import_module("specfleet_workers.engine.backends.cuda.kernel")
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # this process has read it already
    folder = models.save(models.random_model("mixtral"), tmp_path)
    engine = models.load(folder, tensor_parallel=2, attention="paged")
    with closing(engine.followers):
        assert "TRITON_INTERPRET" in engine.tuning.switched_off["paged attention"]
        rounds_equal_transformers(folder, engine)


def test_a_rank_that_is_left_waiting_in_the_trial_gives_its_cause(tmp_path, monkeypatch):
    def fail():
        raise torch.OutOfMemoryError("CUDA out of memory")

    ranks = Ranks()
    ranks.size, ranks._store, ranks._check = 2, FileStore(str(tmp_path / "store"), 2), lambda: None
    monkeypatch.setattr(choice, "_PATIENCE_S", 0)
    with pytest.raises(FatalError, match=r"on rank 0 alone.*CUDA out of memory"):
        choice._on_all_ranks(ranks, fail)


def test_a_rank_that_cannot_load_says_why(tiny, monkeypatch):
    send = loading.Followers._send
    monkeypatch.setattr(loading.Followers, "_send", lambda own, m: send(own, m | {"device": "tpu"}))
    with pytest.raises(FatalError, match="rank 1 failed: 1 validation error"):
        models.load(tiny, tensor_parallel=2)


def test_a_leader_that_is_stuck_in_a_collective_still_ends():
    script = (
        "import threading\n"
        "from specfleet_common.settings import TargetSettings\n"
        "from specfleet_workers.engine.parallel import leader\n"
        "leader._LEAVE_S = 0.1\n"
        "leader.Followers(TargetSettings(tensor_parallel=2)).processes[0].kill()\n"
        "threading.Event().wait()"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert ended.returncode == 1
    assert b"rank 1 was killed by signal 9" in ended.stdout + ended.stderr


@pytest.mark.parametrize("victim", ["follower", "leader"])
def test_the_worker_leaves_as_a_whole_and_its_stream_goes_on(real_redis, roomy, victim):
    request = {"prompt": "red", "ignore_eos": True, "seed": 1, "temperature": 1}
    with Fleet(real_redis, roomy, member_ttl_s=2) as fleet:
        fleet.add_orchestrator()
        command = [sys.executable, "-m", "specfleet", "target", "--tensor-parallel", "2"]
        command += ["--target-model", roomy, "--target-device", "cpu", "--target-threads", "1"]
        command += ["--redis-url", real_redis, "--namespace", fleet.namespace]
        leader = fleet.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        fleet.callback(leader.kill)
        fleet.send(id="long", **request)
        wait_until(lambda: len(fleet.entries("long")) > 8)
        (member,) = (own for own in fleet.members() if own["role"] == "target")
        assert (member["pid"], member["tuning"]["tensor_parallel"]) == (leader.pid, 2)
        (follower,) = psutil.Process(leader.pid).children()
        port = int(real_redis.rpartition(":")[2])
        assert not any(own.raddr[1:] == (port,) for own in follower.net_connections())

        (follower if victim == "follower" else leader).kill()
        errors = leader.communicate(timeout=60)[1]
        wait_until(lambda: not alive([follower]))
        if victim == "follower":
            assert leader.returncode == 1
            assert errors.endswith("error: rank 1 was killed by signal 9\n")
            assert [own["role"] for own in fleet.members()] == ["orchestrator"]

        before = len(fleet.entries("long"))
        fleet.add_worker("target")
        wait_until(lambda: len(fleet.entries("long")) > before + 3)
        fleet.cancel("long")
        tokens = fleet.result("long")["token_ids"]
        assert fleet.generate(**request, max_tokens=len(tokens))["token_ids"] == tokens
