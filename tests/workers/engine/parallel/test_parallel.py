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
from specfleet_common.model.families import FAMILIES
from specfleet_common.protocol.tuning import Tuning
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine import loading
from specfleet_workers.engine.backends.cuda import tuning
from specfleet_workers.engine.batch import Batch
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.models.stock import ATTENTION
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.weights.checkpoint import CheckpointSource
from tests.support import models
from tests.support.command import alive
from tests.support.fleet import Fleet, wait_until
from tests.support.passes import rounds_equal_transformers, run

CPU = torch.device("cpu")
LLAMA_WITH_BIASES = {"attention_bias": True, "mlp_bias": True}


class Threads(Ranks):
    """Ranks that take no process to start, so that every architecture can be tried."""

    def __init__(self, rank, shared, barrier):
        super().__init__(CPU, rank, len(shared))
        self._shared = shared
        self._barrier = barrier

    def exchange(self, text):
        return [text]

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
        *((family, {}, 2) for family in FAMILIES if family != "gpt2"),
        ("llama", LLAMA_WITH_BIASES | {"num_key_value_heads": 4, "vocab_size": 302}, 4),
        ("qwen2", {"vocab_size": 301}, 2),  # tied, and too odd to be split
    ],
)
def test_each_plan_gives_the_logits_of_transformers(family, overrides, size, tmp_path):
    folder = models.save(models.random_model(family, **overrides), tmp_path)
    settings = TargetSettings(model_name=folder, kv_cache_gb=0.001, kernel="portable")
    card = load_card(settings)
    shared, barrier = [None] * size, threading.Barrier(size)
    first, *others = (
        loading._build(
            CheckpointSource(settings, ATTENTION), card, settings, Threads(rank, shared, barrier)
        )
        for rank in range(size)
    )
    whole = models.load(folder, kernel="portable")
    assert first.fingerprint == whole.fingerprint
    parts = 1 if family == "phi3" else size
    assert first.cache.shape.bytes_per_token * parts == whole.cache.shape.bytes_per_token

    def follow(engine, message):
        with torch.no_grad():
            engine.decoder(Batch.from_message(message, engine.cache))

    def lead(batch):
        passes = [pool.submit(follow, engine, batch.to_message()) for engine in others]
        logits = first.decoder(batch)
        for followed in passes:
            followed.result()  # raises what that rank did
        return logits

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
    with closing(engine):
        assert engine.tuning == Tuning(True, (1, 8, 16), tensor_parallel=2)
        rounds_equal_transformers(tiny, engine)

        (follower,) = engine.followers.processes
        (sequence := Sequence(engine.cache)).commit(0, [5, 6])
        engine.check_ranks()
        assert not engine.has_lost_a_rank
        follower.kill()
        with pytest.raises(FatalError, match="rank 1 was killed by signal 9"):
            run(engine, [sequence])
        assert engine.has_lost_a_rank
        with pytest.raises(FatalError, match="rank 1 was killed by signal 9"):
            engine.check_ranks()
    assert not engine.followers.folder.exists()


def test_a_part_that_is_broken_on_one_rank_is_switched_off_on_both(
    interpreter, tmp_path, monkeypatch
):
    """With experts, which the ranks read in turn."""
    importlib.import_module("specfleet_workers.engine.backends.cuda.kernel")
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # this process has read it already
    folder = models.save(models.random_model("mixtral"), tmp_path)
    engine = models.load(folder, tensor_parallel=2, attention="paged")
    with closing(engine):
        assert "TRITON_INTERPRET" in engine.tuning.switched_off["paged attention"]
        rounds_equal_transformers(folder, engine)


def test_a_rank_that_is_left_waiting_in_the_trial_gives_its_cause(monkeypatch):
    def fail():
        raise torch.OutOfMemoryError("CUDA out of memory")

    ranks = Ranks(CPU, size=2)  # the other never answers
    monkeypatch.setattr(tuning, "_PATIENCE_S", 0)
    with pytest.raises(FatalError, match=r"on rank 0 alone.*CUDA out of memory"):
        tuning._on_all_ranks(ranks, fail)


def test_a_rank_that_cannot_load_says_why(tiny, monkeypatch):
    send = loading.Followers._send
    monkeypatch.setattr(
        loading.Followers, "_send", lambda self, m: send(self, m | {"device": "tpu"})
    )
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


def remote_ports(process):
    return {link.raddr.port for link in process.net_connections() if link.raddr}


@pytest.mark.parametrize("victim", ["follower", "leader"])
@pytest.mark.slow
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
        (member,) = (m for m in fleet.members() if m["role"] == "target")
        assert (member["pid"], member["tuning"]["tensor_parallel"]) == (leader.pid, 2)
        (follower,) = psutil.Process(leader.pid).children()
        port = int(real_redis.rpartition(":")[2])
        assert port in remote_ports(psutil.Process(leader.pid))
        assert port not in remote_ports(follower)

        (follower if victim == "follower" else leader).kill()
        errors = leader.communicate(timeout=60)[1]
        wait_until(lambda: not alive([follower]))
        if victim == "follower":
            assert leader.returncode == 1
            assert errors.endswith("error: rank 1 was killed by signal 9\n")
            assert [m["role"] for m in fleet.members()] == ["orchestrator"]

        before = len(fleet.entries("long"))
        fleet.add_worker("target")
        wait_until(lambda: len(fleet.entries("long")) > before + 3)
        fleet.cancel("long")
        tokens = fleet.result("long")["token_ids"]
        assert fleet.generate(**request, max_tokens=len(tokens))["token_ids"] == tokens
