"""What the start-up trial lets through, and what it switches off."""

import gc
import sys
import weakref
from dataclasses import replace

import pytest
import torch

from specfleet_common.protocol.tuning import Tuning
from specfleet_workers.engine.backends import cuda as tuned
from specfleet_workers.engine.backends.cuda import layout, tiers, tuning
from specfleet_workers.engine.cache.kv_cache import KVCache
from specfleet_workers.engine.cache.sequence import Sequence
from tests.support import models
from tests.support.passes import rounds_equal_transformers, run


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"kv_cache_gb": 16 * 512 / 1e9}, {"max_context": 2}])
def test_the_trial_fits_the_smallest_cache_and_leaves_nothing_in_it(device, tiny, options):
    engine = models.load(tiny, device=device, graph_rows=16, prefix_cache=1, **options)
    assert engine.tuning.tiers == (1, 8, 16)
    assert not any(engine.cache.pages._taken)


def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "specfleet_workers.engine.backends.cuda.kernel", raising=False)
    monkeypatch.delattr(tuned, "kernel", raising=False)


def kernel_that(change):
    def sabotage(monkeypatch):
        from specfleet_workers.engine.backends.cuda.kernel import AttentionKernel

        call = AttentionKernel.__call__
        monkeypatch.setattr(AttentionKernel, "__call__", lambda *args: change(call, *args))

    return sabotage


def without_window(call, *arguments):
    *before, state, softcap, sinks = arguments
    return call(*before, replace(state, window=None), softcap, sinks)


def fail(*_):
    raise RuntimeError("no kernel image is available")


def all_rows_take_one_path(monkeypatch):
    trace = layout._trace_paths

    def on_one_path(segment, rows):
        return [0] * len(rows), trace(segment, rows)[1]

    monkeypatch.setattr(layout, "_trace_paths", on_one_path)


def capturing_by(capture):
    return lambda monkeypatch: monkeypatch.setattr(tuning, "capturer", lambda device: capture)


def stale(forward):
    output = forward()
    return lambda: output


BROKEN = {
    "missing": (without_triton, "paged attention", "triton"),
    "raises": (kernel_that(fail), "paged attention", "no kernel image"),
    "NaN": (kernel_that(lambda call, *a: call(*a) * torch.nan), "paged attention", "by nan"),
    "no window": (kernel_that(without_window), "paged", "differs"),
    "no soft cap": (kernel_that(lambda call, *a: call(*a[:-2], None, a[-1])), "paged", "differs"),
    "no tree mask": (all_rows_take_one_path, "paged attention", "differs"),
    "no capture": (capturing_by(fail), "graphs", "no kernel image"),
    "stale graph": (capturing_by(stale), "graphs", "differs"),
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its window is longer than the trial's context, as real ones are."""
    model = models.random_model("gemma2", sliding_window=500)
    return models.save(model, tmp_path_factory.mktemp("gemma"))


@pytest.mark.slow
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_part_is_switched_off_with_a_warning(device, gemma, fault, monkeypatch, caplog):
    sabotage, part, cause = BROKEN[fault]
    sabotage(monkeypatch)
    engine = models.load(gemma, device=device, graph_rows=1, kernel="portable")
    (name, why), *others = engine.tuning.switched_off.items()
    assert name.startswith(part)
    assert cause in why
    assert others == ([] if part == "graphs" else [("graphs", "they need paged attention")])
    assert (engine.tuning.paged_attention, engine.tuning.tiers) == (part == "graphs", ())
    assert any(f"switching off {name}" in line and cause in line for line in caplog.messages)
    rounds_equal_transformers(gemma, engine, lengths=[9])


def test_a_cpu_is_tuned_only_on_request(tiny):
    assert models.load(tiny).tuning == Tuning()


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """One layer, since the interpreter is slow, and a context that holds the trial's text."""
    model = models.random_model("qwen3", num_hidden_layers=1, max_position_embeddings=256)
    return models.save(model, tmp_path_factory.mktemp("shallow"))


def rotating(change):
    return "_rotate", lambda rotate, steps, tensors, layer, qkv, norms: change(
        lambda tensors=tensors, norms=norms: rotate(steps, tensors, layer, qkv, norms), tensors
    )


BROKEN_STEPS = {
    "no residual": ("add_and_norm", lambda call, steps, x, _, weight: call(steps, x, None, weight)),
    "gate for up": ("activate", lambda call, steps, x: call(steps, x.roll(x.shape[1] // 2, 1))),
    "no head norms": rotating(lambda call, _: call(norms=None)),
    "positions": rotating(lambda call, t: call(replace(t, positions=t.positions + 1))),
    "no KV write": rotating(lambda call, t: call(replace(t, slots=t.slots[:1].repeat(99)))),
    "raises": ("activate", fail),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", BROKEN_STEPS)
def test_a_broken_step_switches_off_only_the_fused_layers(device, shallow, fault, monkeypatch):
    from specfleet_workers.engine.backends.cuda.steps import TritonSteps

    name, change = BROKEN_STEPS[fault]
    call = getattr(TritonSteps, name)
    monkeypatch.setattr(TritonSteps, name, lambda *args: change(call, *args))
    engine = models.load(shallow, device=device, graph_rows=1, kernel="portable")
    ((part, why),) = engine.tuning.switched_off.items()
    assert part == "fused layers"
    assert ("no kernel image" if fault == "raises" else "differs") in why
    assert (engine.tuning.fused_layers, engine.tuning.tiers) == (False, (1,))
    assert "fused layers" not in engine.details
    rounds_equal_transformers(shallow, engine, lengths=[9])


def nudged(x):
    return torch.nextafter(x, x + 1)


def a_last_bit_follows_the_width(monkeypatch):
    kernel_that(lambda call, *a: nudged(call(*a)) if a[4].shape[1] == 8 else call(*a))(monkeypatch)


def moves_stop_at_the_end_of_a_page(monkeypatch):
    move = KVCache.move

    def within_pages(cache, sources, destinations):
        pairs = [(a, b) for a, b in zip(sources, destinations, strict=True) if a // 16 == b // 16]
        move(cache, [source for source, _ in pairs], [to for _, to in pairs])

    monkeypatch.setattr(KVCache, "move", within_pages)


def load_exact(folder, device, **settings):
    return models.load(folder, device=device, kernel="triton", attention="paged", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sabotage", [a_last_bit_follows_the_width, moves_stop_at_the_end_of_a_page]
)
def test_the_same_bits_are_promised_only_if_they_hold(device, shallow, sabotage, monkeypatch):
    sabotage(monkeypatch)
    engine = load_exact(shallow, device, graph_rows=0)
    assert not engine.tuning.same_bits
    assert list(engine.tuning.switched_off) == ["the same bits"]
    assert "a pass of 8 rows differs" in engine.tuning.switched_off["the same bits"]


@pytest.mark.slow
def test_a_tier_that_is_off_by_a_last_bit_goes_and_the_same_bits_stay(device, shallow, monkeypatch):
    call = tiers.Tier.__call__

    def off_at_8_rows(tier, batch):
        return nudged(call(tier, batch)) if tier.layout.width == 8 else call(tier, batch)

    monkeypatch.setattr(tiers.Tier, "__call__", off_at_8_rows)
    engine = load_exact(shallow, device, graph_rows=8)
    assert (engine.tuning.same_bits, engine.tuning.tiers) == (True, (1,))
    assert "must be equal" in engine.tuning.switched_off["graphs wider than 1"]


def write_no_kv(numbers, where, batch):
    where.tensors(numbers).slots.fill_(batch.cache.capacity)


def take_the_first_branch(numbers, where, _batch):
    numbers[layout.HEADER_SIZE + where.width + 1 :][: where.width] = 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "kernel", "cause"),
    [(write_no_kv, "portable", "by nan"), (take_the_first_branch, "triton", "must be equal")],
)
def test_a_tier_with_a_fault_that_moves_its_logits_little_goes(
    device, shallow, spoil, kernel, cause, monkeypatch
):
    fill = tiers._fill

    def spoiled_at_8_rows(numbers, where, batch):
        fill(numbers, where, batch)
        if where.width == 8:
            spoil(numbers, where, batch)

    monkeypatch.setattr(tiers, "_fill", spoiled_at_8_rows)
    engine = models.load(shallow, device=device, dtype="bfloat16", kernel=kernel, graph_rows=8)
    assert cause in engine.tuning.switched_off["graphs wider than 1"]


class Pools:
    """Notes which widths are captured in each pool, and has `fault` spoil one width."""

    def __init__(self, monkeypatch, width, fault):
        self.widths = []
        self.graphs = weakref.WeakSet()
        capturer = tuning.capturer

        def new_pool(device):
            gc.collect()
            assert not self.graphs
            self.widths.append(widths := [])
            capture = capturer(device)

            def spoiling(forward):
                widths.append(rows := len(forward.args[0].tokens))
                self.graphs.add(graph := (fault if rows == width else capture)(forward))
                return graph

            return spoiling

        monkeypatch.setattr(tuning, "capturer", new_pool)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "first_pool", "cause"),
    [(fail, [24, 16], "no kernel image"), (stale, [24, 16, 8, 1], "a pass of 16 rows differs")],
)
def test_after_a_fault_in_one_tier_all_that_stay_are_captured_anew(
    device, shallow, fault, first_pool, cause, monkeypatch
):
    pools = Pools(monkeypatch, 16, fault)
    engine = models.load(shallow, device=device, graph_rows=24, kernel="portable")
    assert pools.widths == [first_pool, [8, 1]]
    assert engine.tuning.tiers == (1, 8)
    assert list(engine.tuning.switched_off) == ["graphs wider than 8"]
    assert cause in engine.tuning.switched_off["graphs wider than 8"]
    rounds_equal_transformers(shallow, engine, lengths=[3])


@pytest.mark.slow
def test_a_tier_that_fails_while_serving_is_not_captured_again(device, shallow, monkeypatch):
    pools = Pools(monkeypatch, None, None)
    engine = models.load(shallow, device=device, graph_rows=8, kernel="portable")
    (sequence := Sequence(engine.cache)).commit(0, [5, 6])
    with monkeypatch.context() as faulty:
        faulty.setattr(tiers, "upload", fail)
        with pytest.raises(RuntimeError, match="no kernel image"):
            run(engine, [sequence])
    sequence.evict()
    rounds_equal_transformers(shallow, engine, lengths=[3])
    assert pools.widths == [[8, 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("drafter", [False, True])
def test_a_gpu_gets_every_part_by_default(dtype, drafter, tmp_path):
    folder = models.save(models.random_model("qwen2", **models.LIKE_A_REAL_ONE), tmp_path)
    engine = models.load(folder, drafter, device="cuda", dtype=dtype, kv_cache_gb=0.2)
    parts = engine.tuning
    assert (parts.switched_off, parts.tiers) == ({}, (1, 8, 16, 32, 64, 128, 256))
    assert (parts.graphs, parts.fused_layers, parts.same_bits) == (True, True, not drafter)
    (sequence := Sequence(engine.cache)).commit(0, prompt := list(range(20, 220)))
    logits = run(engine, [sequence])[0][0].cpu()
    assert torch.cosine_similarity(logits, models.stock_logits(folder, prompt), 0) > 0.97
