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
from specfleet_common.protocol.tuning import Tuning
from specfleet_common.settings import TargetSettings
from specfleet_workers.engine import building
from specfleet_workers.engine.backends.cuda import switching
from specfleet_workers.engine.batch import Batch
from specfleet_workers.engine.cache.sequence import Sequence
from specfleet_workers.engine.parallel.ranks import Ranks
from specfleet_workers.engine.parallel.sharding import check_split
from tests.support import checkpoints, models
from tests.support.command import alive
from tests.support.every_family import CONFIGS, NOT_SPLIT, tiny_model
from tests.support.fleet import Fleet, wait_until
from tests.support.passes import rounds_equal_transformers, run
from tests.support.quantising import save_with_twin

CPU = torch.device("cpu")
LLAMA_WITH_BIASES = {"attention_bias": True, "mlp_bias": True}
# Their plans leave every rank to attend with all heads.
WHOLE_HEADS = ("flex_olmo", "gpt_oss", "minimax_m2", "olmo2", "olmo3", "olmoe", "phi3")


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides", "size"),
    [
        *((family, {}, 2) for family in models.FAMILIES if family not in NOT_SPLIT),
        ("llama", LLAMA_WITH_BIASES | {"num_key_value_heads": 4, "vocab_size": 302}, 4),
        ("qwen2", {"vocab_size": 301}, 2),  # tied, and too odd to be split
    ],
)
def test_each_plan_gives_the_logits_of_transformers(family, overrides, size, tmp_path):
    folder = models.save(models.random_model(family, **overrides), tmp_path)
    assert_ranks_equal_transformers(folder, folder, size)


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in CONFIGS if family not in NOT_SPLIT])
def test_two_ranks_of_every_type_give_the_logits_of_transformers(family, tmp_path):
    # One KV head could not be shared.
    overrides = {"num_global_key_value_heads": 2} if family == "gemma4_unified_text" else {}
    folder = models.save(tiny_model(family, **overrides), tmp_path)
    assert_ranks_equal_transformers(folder, folder, 2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "llama4_text"])
def test_ranks_share_quantised_experts(family, tmp_path):
    folders = save_with_twin(tiny_model(family), tmp_path, "int8")
    assert_ranks_equal_transformers(*folders, 2, quantize="int8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "problem"),
    [*NOT_SPLIT.items(), ("gemma4_unified_text", r"its KV heads \(1\); these would do: 1$")],
)
def test_every_other_type_is_refused_with_the_cause(family, problem, tmp_path):
    with pytest.raises(FatalError, match=problem):
        models.load(models.save(tiny_model(family), tmp_path), tensor_parallel=2)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", {"sym": False}),  # the cut goes through a group of the MLP's
        ("llama", {"desc_act": True}),
        ("phi3", {"desc_act": True}),
        ("mixtral", {"desc_act": True}),
        ("qwen3_moe", {"group_size": -1}),
    ],
)
@pytest.mark.slow
def test_quantised_parts_give_the_logits_of_the_dense_twin(family, options, tmp_path):
    folders = checkpoints.write_gptq(models.random_model(family), tmp_path, **options)
    assert_ranks_equal_transformers(*folders, 2)


@pytest.mark.parametrize("family", ["qwen2", "phi3", "mixtral"])
def test_ranks_quantise_to_the_weights_of_a_single_one(family, tmp_path):
    folders = save_with_twin(models.random_model(family, intermediate_size=128), tmp_path, "int4")
    assert_ranks_equal_transformers(*folders, 2, quantize="int4")


def test_a_cut_that_the_quantised_blocks_do_not_allow_is_refused(tmp_path):
    folder, _ = checkpoints.write_gptq(models.random_model(num_key_value_heads=4), tmp_path)
    problem = r"its quantised blocks of 16 inputs in .*down_proj \(6\); these would do: 1, 2$"
    with pytest.raises(FatalError, match=problem):
        models.load(folder, tensor_parallel=4)


def assert_ranks_equal_transformers(folder, dense_folder, size, **options):
    settings = TargetSettings(model_name=folder, kv_cache_gb=0.001, kernel="portable", **options)
    card = load_card(settings)
    sources = [building.open_source(card, settings, CPU) for _ in range(size)]
    check_split(sources[0], size)
    shared, barrier = [None] * size, threading.Barrier(size)
    first, *others = (
        building.build_rank(source, card, settings, Threads(rank, shared, barrier))
        for rank, source in enumerate(sources)
    )
    whole = models.load(folder, kernel="portable", **options)
    assert first.fingerprint == whole.fingerprint
    parts = 1 if card.config.model_type in WHOLE_HEADS else size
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
        rounds_equal_transformers(dense_folder, engine)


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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "qwen3_5_text"])
def test_a_type_that_no_ranks_can_share_is_refused_before_the_download(
    family, tmp_path, monkeypatch
):
    folder = models.save(models.random_model(family), tmp_path / "model")
    with (
        checkpoints.on_the_hub({"a/b": folder}, tmp_path / "cache", monkeypatch) as requests,
        pytest.raises(FatalError, match=NOT_SPLIT[family]),
    ):
        models.load("a/b", tensor_parallel=2)
    assert not [path for path in requests if "safetensors" in path]


def test_too_few_gpus_are_named(tiny):
    with pytest.raises(FatalError, match="64 GPUs from cuda:1 are not available"):
        models.load(tiny, device="cuda:1", tensor_parallel=64)


@pytest.mark.slow
def test_two_gloo_ranks_equal_one_on_the_tuned_path_and_fail_together(interpreter, tiny):
    engine = models.load(tiny, tensor_parallel=2, graph_rows=16)
    with closing(engine):
        assert engine.tuning == Tuning(True, (1, 8, 16), tensor_parallel=2, fused_layers=True)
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


@pytest.mark.slow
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
    monkeypatch.setattr(switching, "_PATIENCE_S", 0)
    with pytest.raises(FatalError, match=r"on rank 0 alone.*CUDA out of memory"):
        switching.Trials(ranks).step(fail)


@pytest.mark.slow
def test_a_rank_that_cannot_load_says_why(tiny, monkeypatch):
    send = building.Followers._send
    monkeypatch.setattr(
        building.Followers, "_send", lambda self, m: send(self, m | {"device": "tpu"})
    )
    with pytest.raises(FatalError, match="rank 1 failed: 1 validation error"):
        models.load(tiny, tensor_parallel=2)


@pytest.mark.slow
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
        assert member["details"]["the number of ranks"] == "2"
        children = psutil.Process(leader.pid).children()
        (follower,) = (c for c in children if "specfleet_workers.engine.follower" in c.cmdline())
        port = int(real_redis.rpartition(":")[2])
        assert port in remote_ports(psutil.Process(leader.pid))
        assert port not in remote_ports(follower)

        (follower if victim == "follower" else leader).kill()
        errors = leader.communicate(timeout=60)[1]
        wait_until(lambda: not alive(children))
        if victim == "follower":
            assert leader.returncode == 1
            assert errors.endswith("error: rank 1 was killed by signal 9\n")
            assert [m["role"] for m in fleet.members()] == ["orchestrator"]

        before = len(fleet.entries("long"))
        fleet.callback(fleet.enter_context(subprocess.Popen(command)).kill)
        wait_until(lambda: len(fleet.entries("long")) > before + 3)
        fleet.cancel("long")
        tokens = fleet.result("long")["token_ids"]
        assert fleet.generate(**request, max_tokens=len(tokens))["token_ids"] == tokens
